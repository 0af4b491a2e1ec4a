"""An integrated term, against quadrature and against the same model with its levels as columns."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import passglm
from passglm.driver import routes
from passglm_workers.design import factors
from passglm_workers.reading.columns import Kind
from support import assert_matches, assert_same_groups, logistic, moments, refusal, shops, write, write_job


def is_integrated(fit):
    return fit.to_dict()["design"]["integrated"]


@pytest.mark.parametrize("spread", [0.0, 1.2, 3.0, 7.0])
def test_thousands_of_tiny_logistic_groups(rng, spread):
    sizes = np.array([*rng.integers(1, 5, 7_000), *[400] * 3])
    shop = np.repeat(np.arange(len(sizes)), sizes)
    frame = pd.DataFrame({"shop": shop, "y": rng.logistic(size=len(shop)) < rng.normal(-1, spread, len(sizes))[shop]})
    fit = logistic(frame, "y ~ (1 | shop)", prior="flat", witnesses=2_000)
    assert is_integrated(fit) == "shop"
    assert fit.passes < (3.5 if spread <= 3 else 6)
    (level, scale), z = (each.iloc[0] for each in (fit.coefficients, fit.parameters)), np.linspace(-6, 6, 1_201)
    axes = (
        np.linspace(max(each["mean"] - 6 * each["sd"], low), each["mean"] + 6 * each["sd"], 31)
        for each, low in ((level, -9), (scale, 1e-3))
    )
    levels, scales = (each[..., None] for each in np.meshgrid(*axes))
    eta, pairs = levels + scales * z, pd.Series(list(zip(frame.groupby("shop")["y"].sum(), sizes, strict=True)))
    joints = {pair: pair[0] * eta - pair[1] * np.logaddexp(0, eta) - z**2 / 2 for pair in set(pairs)}
    marginals = {pair: special.logsumexp(joint, axis=2, keepdims=True) for pair, joint in joints.items()}
    density = sum(count * marginals[pair] for pair, count in pairs.value_counts().items()) - scales
    assert_matches(level, *moments(levels, density))
    assert_matches(scale, *moments(scales, density))
    for number in (0, 1, 2, 7_001):
        row, (mean, sd) = (
            fit.groups["shop"].loc[number],
            moments(scales * z, density + joints[pairs[number]] - marginals[pairs[number]]),
        )
        assert (row["mean"], row["sd"]) == (pytest.approx(mean, abs=0.15 * sd), pytest.approx(sd, rel=0.1))


def test_a_scale_that_the_rows_hardly_tell_carries_the_slope_with_it(rng):
    frame = pd.DataFrame({"id": np.arange(1_500), "x": rng.integers(2, size=1_500) - 0.5})
    frame["y"] = rng.logistic(size=1_500) < 2 * frame["x"] + rng.normal(size=1_500)
    fit, (z, shares) = (
        logistic(frame, "y ~ 0 + x + (1 | id)", prior="normal(0,5)"),
        np.polynomial.hermite_e.hermegauss(99),
    )
    slopes, scales = np.meshgrid(np.linspace(0.5, 12, 400), np.linspace(0.01, 9, 200))
    chance = special.expit(slopes[..., None] / 2 + scales[..., None] * z) @ shares / shares.sum()
    agreeing = (frame["y"] == (frame["x"] > 0)).sum()
    density = agreeing * np.log(chance) + (1_500 - agreeing) * np.log1p(-chance) - slopes**2 / 50 - scales
    assert_matches(fit.coefficients.loc["x"], *moments(slopes, density))
    assert_matches(fit.parameters.iloc[0], *moments(scales, density))


@pytest.mark.parametrize(("level", "spread"), [(0, 3), (13, 0.5)])
def test_counts_far_from_the_first_centres(rng, level, spread):
    effects, frame = (
        rng.normal(0, spread, 1_000),
        pd.DataFrame({"g": np.arange(10_000) % 1_000, "x": rng.normal(size=10_000)}),
    )
    frame["y"] = rng.poisson(np.exp(level + frame["x"] / 2 + effects[frame["g"]]))
    fit = passglm.fit("y ~ x + (1 | g)", frame, family="poisson")
    for row, truth in ((fit.parameters.iloc[0], effects.std()), (fit.coefficients.loc["x"], 0.5)):
        assert abs(row["mean"] - truth) < 3 * row["sd"]
    assert fit.warnings == []


@pytest.mark.parametrize(
    ("formula", "family", "cause"),
    [
        ("I(g % 2) ~ x + (1 | g)", "binomial", "hardly varies"),
        ("I(g + x) ~ x + (1 | g)", "gaussian", "hardly varies"),
        ("x ~ (1 | id)", "gaussian", "one row"),
    ],
)
def test_a_term_that_leaves_no_noise_is_refused(rng, formula, family, cause):
    frame = pd.DataFrame({"g": np.arange(8_000) % 400, "x": rng.normal(size=8_000), "id": np.arange(8_000)})
    assert cause in refusal(frame, formula, family)


@pytest.mark.parametrize(
    ("family", "link", "term"),
    [
        ("binomial", "probit", "(1 | shop)"),
        ("poisson", "log", "(1 | area/shop)"),
        ("gaussian", "identity", "(1 | shop) + (1 | area)"),
    ],
)
def test_it_agrees_with_the_levels_as_columns(family, link, term, monkeypatch):
    frame, formula = shops(family, 3_000), f"y ~ x + size + g + {term}"
    fit = passglm.fit(formula, frame, family=family, link=link, witnesses=1_000)
    monkeypatch.setattr(routes, "_MANY_LEVELS", np.inf)
    exact = passglm.fit(formula, frame, family=family, link=link)
    assert is_integrated(fit)
    assert not is_integrated(exact)
    assert_same_groups(fit, exact, frame)


def test_it_is_stored_evaluated_and_explained(tmp_path):
    frame = shops("poisson").assign(
        shop=lambda rows: "s:%" + rows["shop"].astype(str), area=lambda rows: rows["area"] > 5
    )
    passglm.fit("y ~ x + (1 | area:shop)", frame, family="poisson", out=tmp_path / "fit")
    fit = passglm.load(tmp_path / "fit")
    row, table = fit.groups["area:shop"].loc["True:s:%6"], fit.rating_table().set_index(["term", "level"])
    assert table.loc["(area:shop)", "True : s:%6"][["effect", "sd", "lower", "upper"]].tolist() == pytest.approx(
        row[:4].tolist()
    )
    found = fit.predict({"x": 0, "area": True, "shop": ["s:%6", "new"]}, scale="link")
    assert found["mean"].tolist() == pytest.approx(fit.coefficients["mean"]["Intercept"] + np.array([row["mean"], 0]))
    assert found["upper"][1] - found["mean"][1] == pytest.approx(1.645 * fit.parameters["mean"].item(), rel=0.05)
    assert passglm.evaluate(fit, frame).metrics["ratio"].item() == pytest.approx(1, abs=0.01)
    assert "sd(area:shop)" in fit.to_arviz().posterior
    passglm.report(fit, frame, out=tmp_path / "report.html")
    assert "Group effects of area:shop" in (tmp_path / "report.html").read_text()


def test_a_job_reads_only_new_files_and_forgets_deleted_levels(tmp_path):
    frame, formula = shops("binomial", 40_000), "y ~ x + g + (1 | shop)"
    frame.loc[39_000:39_030, "shop"], frame.loc[:30, "shop"] = 777, 888
    job = write_job(tmp_path, formula=formula, family="binomial", witnesses=10_000)
    for start in range(0, 38_000, 2_000):
        write(frame[start : start + 2_000], tmp_path / "lake" / f"{start}.parquet")
    assert 888 in passglm.run(job).groups["shop"].index
    assert passglm.run(job).passes == 0
    write(frame[38_000:], tmp_path / "lake" / "new.parquet")
    (tmp_path / "lake" / "0.parquet").unlink()
    fit, fresh = passglm.run(job), logistic(frame[2_000:], formula)
    assert fit.passes < 0.5
    assert_matches(fit.parameters.iloc[0], *fresh.parameters.iloc[0][["mean", "sd"]])
    ours, theirs = fit.groups["shop"], fresh.groups["shop"]
    assert list(ours.index) == list(theirs.index)
    assert ((ours["mean"] - theirs["mean"]).abs() < 0.15 * theirs["sd"]).all()


def test_the_larger_of_two_crossed_terms_is_integrated(rng):
    frame = pd.DataFrame({"a": rng.integers(20, size=30_000), "b": np.arange(30_000) // 3})
    frame["y"] = rng.normal(size=30_000) + rng.normal(0, 2, 10_000)[frame["b"]]
    fit = passglm.fit("y ~ (1 | a) + (1 | b)", frame, family="gaussian")
    assert fit.parameters["mean"][["sd(b)", "sigma"]].tolist() == pytest.approx([2, 1], rel=0.03)
    assert is_integrated(fit) == "b"


def test_tokens_beside_an_integrated_term():
    frame = shops("binomial", 2_000)
    tokens = logistic(frame.assign(tags=[[each] for each in frame["g"]]), "y ~ tokens(tags) + (1 | shop)", draws=1)
    assert_matches(tokens.parameters.iloc[0], *logistic(frame, "y ~ g + (1 | shop)").parameters.iloc[0][["mean", "sd"]])


def test_a_saved_fit_gives_no_lone_row_away():
    frame = shops("binomial", 1_500)
    fit = logistic(frame, "y ~ x + (1 | shop)")
    loadings, counts = fit._arrays["level_loadings"], frame.groupby("shop").size()
    means = loadings[:, 1] / loadings[:, 0]
    assert np.ptp(means[counts < 5]) < 1e-9 < np.ptp(means[counts >= 5])


def test_too_many_levels_are_refused(monkeypatch):
    monkeypatch.setattr(factors, "MAX_LEVELS", 350)
    assert "more than 350 levels" in refusal(shops("binomial"), "y ~ (1 | shop)")


@given(
    st.lists(
        st.tuples(
            st.text("a:%;\n", max_size=4),
            st.integers(0, 2**64 - 1),
            st.booleans(),
            st.floats(allow_nan=False, allow_infinity=False),
        ),
        min_size=1,
    )
)
def test_a_key_gives_its_labels_back(labels):
    kinds = Kind.TEXT, Kind.INTEGER, Kind.BOOLEAN, Kind.REAL
    keys = factors.keys_of(labels, kinds)
    assert keys.type == pa.large_string()
    assert factors.labels_of(keys, kinds) == labels
