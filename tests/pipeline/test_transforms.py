import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import passglm
from exact import exact_fit
from hard_lakes import CASES, Case
from passglm_workers.survey import POINTS, Sketch
from support import assert_same_estimates, logistic, refusal, write


def assert_same_numbers(fit, other):
    np.testing.assert_allclose(fit.coefficients[["mode", "se"]], other.coefficients[["mode", "se"]], rtol=1e-6)


@pytest.mark.parametrize(
    "terms",
    [
        "bs(a, df=5)",
        "bs(b, knots=[4, 8], degree=2) + g:bs(a, 3)",
        "0 + bs(log(b), df=6, include_intercept=True)",
        "cr(a, df=4, constraints='center')",
        "0 + cr(b, knots=[5], lower_bound=2, upper_bound=12)",
        "poly(b, 3) + poly(a, 2, raw=True)",
        "center(b) * g + scale(a)",
        "I(center(b) ** 2) + bs(scale(a), df=4)",
        "C(g, contr.treatment(base='d')) * a",
        "C(g, Treatment('e'))",
        "C(g, levels=['f', 'e', 'd', 'c', 'b'])",
    ],
)
def test_agrees_with_formulaic_on_a_sorted_lake(terms, frame, tmp_path):
    frame = frame.sort_values("a")
    fit = logistic(Case(frame).write(tmp_path), f"y ~ {terms}", prior="flat")
    exact = exact_fit(f"y ~ {terms}", frame, "binomial")
    assert sorted(fit.names) == sorted(exact.estimate.index)
    assert max(exact.errors(fit.coefficients.loc[exact.estimate.index])) < 1e-4


def test_knots_come_from_the_whole_of_a_large_lake_and_are_stored(rng, tmp_path):
    case, formula = CASES["sorted_by_feature"](600_000, rng), "y ~ bs(a, df=6) + poly(b, 2) + g"
    logistic(case.write(tmp_path / "lake"), formula, prior="flat", out=tmp_path / "fit")
    fit = passglm.load(tmp_path / "fit")
    mode_error, se_error = exact_fit(formula, case.frame, "binomial").errors(fit.coefficients)
    assert mode_error <= 0.05
    assert se_error <= 0.02
    knots = fit.to_dict()["design"]["transforms"]["bs(a, df=6)"]["knots"]
    np.testing.assert_allclose(knots, case.frame["a"].quantile([0.25, 0.5, 0.75]), atol=2e-4)
    assert fit.passes > 1.5
    assert fit.terms.loc["bs(a, df=6)", "df"] == 6


def test_a_sketch_keeps_ends_ties_and_moments(rng):
    values = np.where(rng.random(900_000) < 0.3, 1.0, rng.lognormal(0, 1.5, 900_000))
    sketch = sum(map(Sketch.of, np.split(values, 9)[1:]), Sketch.of(values[:100_000]))
    assert len(sketch.points) <= POINTS
    assert sketch.quantiles(np.array([0, 0.5, 1]), sketch.counts).tolist() == [values.min(), 1.0, values.max()]
    np.testing.assert_allclose(
        [sketch.counts @ sketch.points**k for k in (1, 2, 4)], [np.sum(values**k) for k in (1, 2, 4)], rtol=1e-6
    )


@pytest.mark.parametrize(("written", "bins"), [("4", 4), ("[0, 3, 10, inf]", [0, 3, 10, np.inf])])
def test_cut_is_that_of_pandas(written, bins, frame):
    fit, binned = logistic(frame, f"y ~ cut(b, {written})"), pd.cut(frame["b"], bins)
    assert fit.names[1:] == [f"cut(b, {written})[T.{level}]" for level in binned.cat.categories[1:]]
    assert_same_numbers(fit, logistic(frame.assign(k=binned.cat.codes), "y ~ C(k)"))


def test_a_bin_can_be_the_reference(frame):
    fit = logistic(frame, "y ~ C(cut(b, [0, 4, 8, 99]), Treatment('(4, 8]'))")
    assert [name.partition("[T.")[2] for name in fit.names[1:]] == ["(0, 4]]", "(8, 99]]"]


def test_rare_levels_are_pooled_over_the_whole_lake(frame, tmp_path):
    frame = pd.concat([frame] * 10, ignore_index=True)
    frame["shop"] = frame["g"].where(frame.index % 2 == 0, "tiny" + frame.index.astype(str))
    fit = logistic(Case(frame).write(tmp_path), "y ~ pool(shop, 200)")
    assert fit.names[-1] == "pool(shop, 200)[T.(other)]"
    assert_same_numbers(fit, logistic(frame.assign(shop=frame["g"].where(frame.index % 2 == 0, "z")), "y ~ shop"))


def test_fill_keeps_the_rows(frame, tmp_path):
    frame = frame.assign(a=frame["a"].mask(frame.index < 1_500), g=frame["g"].mask(frame.index % 3 == 0))
    fit = logistic(Case(frame).write(tmp_path), "y ~ fill(a, 0) + isnull(a) + fill(g, 'c')")
    filled = frame.assign(m=frame["a"].isna()).fillna({"a": 0, "g": "c"})
    assert_same_numbers(fit, logistic(filled, "y ~ a + m + g"))
    assert fit.dropped == {}


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_parts_of_a_time(zone, frame, rng, tmp_path):
    times = pd.Series(pd.to_datetime(rng.integers(1.6e9, 1.7e9, len(frame)), unit="s", utc=True)).dt.tz_convert(zone)
    write(frame[:900].assign(t=times.dt.as_unit("ms")), tmp_path / "a.parquet")
    write(frame[900:].assign(t=times.dt.as_unit("ns")), tmp_path / "b.parquet")
    fit = logistic(tmp_path, "y ~ C(month(t)) + C(weekday(t)) + hour(t) + year(t)")
    parts = frame.assign(m=times.dt.month, w=times.dt.weekday, h=times.dt.hour, r=times.dt.year)
    assert_same_numbers(fit, logistic(parts, "y ~ C(m) + C(w) + h + r"))


def test_a_date_can_be_a_factor(frame):
    days = pd.to_datetime("2024-03-01") + pd.to_timedelta(frame.index % 2, "D")
    assert logistic(frame.assign(day=days.date), "y ~ C(day)").names[1] == "C(day)[T.2024-03-02]"


def test_offsets_in_the_formula_and_the_option_add(frame):
    both = logistic(frame, "y ~ g + offset(a)", offset="b / 10")
    assert_same_estimates(both, logistic(frame, "y ~ g", offset="a + b / 10"))


def test_comparisons_use_the_column_s_own_type(frame):
    table = pa.table({"y": frame["y"], "r": np.float32([0.1, 0.2, 0.3, 0.4] * 500), "k": 2**60 + frame.index % 5})
    fit = logistic(table, f"y ~ I(r > 0.2) + I(r == 0.1) + I(k == {2**60 + 1})")
    plain = frame.assign(a=frame.index % 4 > 1, b=frame.index % 4 == 0, k=frame.index % 5 == 1)
    assert_same_numbers(fit, logistic(plain, "y ~ a + b + k"))
    assert "below 2**53" in refusal(table, "y ~ I(k % 2)")
    assert "explains nothing" in logistic(frame, "y ~ I(g == 'zz')").warnings[0]


def test_a_file_from_pandas_gives_the_frame_s_model(frame, tmp_path):
    frame = frame.assign(k=pd.Categorical(frame.index % 3), id=frame.index * 7).set_index("id")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_parquet(tmp_path / "a.parquet.bak")
    assert_same_estimates(logistic(tmp_path, "y ~ ."), logistic(frame, "y ~ ."))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("bs(a, df=2)", "df must be a whole number from 3"),
        ("bs(a, df=4, knots=[0])", "df or knots"),
        ("bs(a, lower_bound=0)", "beyond upper and/or lower bounds"),
        ("bs(a, spline=1)", "Write bs(x, df, knots"),
        ("bs(g)", "treats text as a number"),
        ("log(bs(a))", "must stand alone"),
        ("poly(y, 2)", "distinct values"),
        ("cut(b, [1, 2])", "in no bin"),
        ("cut(b, [3, 2])", "increase monotonically"),
        ("cut(b)", "from 1 to 200 bins"),
        ("fill(a, 'x')", "fill a numeric column with a number"),
        ("fill(log(a), 0)", "takes a column itself"),
        ("month(a)", "needs a timestamp"),
        ("a:offset(b)", "a term of its own"),
        ("C(g, Treatment('x'))", "no row that is used has"),
        ("C(y, Treatment('1'))", "Write it as 1."),
        ("C(g, contr.sum)", "Treatment('b')"),
        ("factor(g)", "Use C(x)"),
        (". - A", "Did you mean 'a'"),
    ],
)
def test_refusals(terms, message, frame):
    assert message in refusal(frame, f"y ~ {terms}")
