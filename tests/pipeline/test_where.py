import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import passglm
from hard_lakes import CASES
from support import assert_same_estimates, logistic, refusal, write

ROWS = 600
FRAME = pd.DataFrame(
    {
        "y": np.random.default_rng(0).normal(size=ROWS),
        "x": np.where(np.arange(ROWS) % 7, np.arange(ROWS) // 100 / 2, np.nan),
        "k": pd.array([None if row % 11 == 0 else row // 50 for row in range(ROWS)], "Int64"),
        "g": pd.array([None if row % 13 == 0 else "abc"[row // 200] for row in range(ROWS)], "string"),
        "t": pd.date_range("2024-01-01", periods=ROWS, freq="h"),
        "part": np.arange(ROWS) // 300,
    }
)
KNOWN = FRAME.astype({"x": "Float64"})  # pandas has SQL's logic for these types
TESTS = {
    "x > 1": KNOWN["x"] > 1,
    "0.5 >= x": KNOWN["x"] <= 0.5,
    "x != 2": KNOWN["x"] != 2,
    "2 < k <= 7": (KNOWN["k"] > 2) & (KNOWN["k"] <= 7),
    "k in [0, 3.0]": (KNOWN["k"] == 0) | (KNOWN["k"] == 3),
    "k > 4 * x": KNOWN["k"] > 4 * KNOWN["x"],
    "g == 'b'": KNOWN["g"] == "b",
    "g not in ('a', 'z')": KNOWN["g"] != "a",
    "g is None": KNOWN["g"].isna(),
    "t < '2024-01-09'": KNOWN["t"] < "2024-01-09",
    "t >= '2024/1/12 06:00'": KNOWN["t"] >= "2024-01-12 06:00",
    "weekday(t) == 0": KNOWN["t"].dt.weekday == 0,
    "part == 1": KNOWN["part"] == 1,
}
CONDITIONS = st.recursive(
    st.sampled_from(list(TESTS)).map(lambda text: (text, TESTS[text].astype("boolean"))),
    lambda inner: (
        inner.map(lambda a: (f"not ({a[0]})", ~a[1]))
        | st.builds(lambda a, b: (f"({a[0]}) and ({b[0]})", a[1] & b[1]), inner, inner)
        | st.builds(lambda a, b: (f"({a[0]}) | ({b[0]})", a[1] | b[1]), inner, inner)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    for part, rows in FRAME.groupby("part"):
        table = pa.Table.from_pandas(rows.drop(columns=["part", "x"]), preserve_index=False)
        table = table.append_column("x", pa.array(rows["x"].to_numpy()))  # NaN, and not null
        write(table, folder / f"part={part}" / "data.parquet", row_group_size=50)
    return folder


@settings(max_examples=120)
@given(condition=CONDITIONS)
def test_a_filter_keeps_the_rows_that_sql_would(lake, condition):
    text, kept = condition[0], FRAME["y"][condition[1].fillna(False).to_numpy(bool)]
    if len(kept) < 2:
        assert refusal(lake, "y ~ 1", "gaussian", where=text)
        return
    fit = passglm.fit("y ~ 1", lake, family="gaussian", where=text, prior="flat", draws=1)
    assert (fit.rows, fit.coefficients["mode"].item()) == pytest.approx((len(kept), kept.mean()))
    assert fit.dropped.get("where", {text: 0}) == {text: ROWS - len(kept)}


@pytest.mark.parametrize(
    ("where", "share"),
    [("part == 0", 1 / 2), ("g == 'c'", 1 / 3), ("t >= '2024-01-24'", 1 / 12), ("not k >= 3", 1 / 4)],
)
def test_row_groups_are_skipped_by_their_statistics(lake, where, share):
    assert passglm.fit("y ~ 1", lake, family="gaussian", where=where).passes == pytest.approx(share)


def test_a_selective_filter_on_a_large_lake(rng, tmp_path):
    case = CASES["ordinary"](600_000, rng)
    fit = logistic(case.write(tmp_path), "y ~ scale(a) + b", where="g == 'f' and b > 4")
    assert_same_estimates(fit, logistic(case.frame.query("g == 'f' and b > 4"), "y ~ scale(a) + b"), sd=0.02)
    assert not fit.warnings


def test_rows_that_are_filtered_out_may_be_bad(frame):
    frame.loc[:9, ["y", "b"]] = 7, 0
    assert logistic(frame, "y ~ log(b)", where="b > 0").rows == len(frame) - 10


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("x", "not a condition"),
        ("k = 1", "compare with =="),
        ("g == 1", "compares a number with text"),
        ("g == b", "no column 'b'"),
        ("t > 'soon'", "as times"),
        ("k > 99", "holds in none"),
        ("x > 0 & k > 0", "bracket it beside &"),
        ("k == 1 or 2", "k == 1 or k == 2"),
        ("x != None", "is not None"),
        ("k < 1,000", "has a comma"),
        *((f"t >= '{day}'", "as times") for day in ("01/02/2024", "13.01.2024", "2024-01", "Feb", "now", "", "NaT")),
        ("__import__('os').system('true')", "cannot run code"),
    ],
)
def test_refusals(lake, where, message):
    assert message in refusal(lake, "y ~ 1", "gaussian", where=where)


def test_ordered_labels_are_not_compared_by_spelling(frame, tmp_path):
    frame["g"] = pd.Categorical(frame["g"], [*"fedcb"], ordered=True)
    for source in (frame, write(frame, tmp_path / "a.parquet")):
        assert "by their spelling" in refusal(source, where="g >= 'd'")


def test_null_predictors_may_not_drop_most_rows_unasked(frame):
    sparse = frame.assign(b=frame["b"].where(frame.index < 900))
    assert "1,100 of 2,000 rows, most of them for 'b'" in refusal(sparse)
    assert logistic(sparse, allow_missing=True).rows == 900
    assert logistic(frame.assign(y=frame["y"].where(frame.index < 900))).rows == 900
