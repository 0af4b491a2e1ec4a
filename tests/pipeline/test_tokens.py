"""Lists of tokens, against the same model with a column for each token."""

import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import passglm
from exact import exact_fit
from support import logistic, refusal, write, write_job

WORDS = [f"w{number}" for number in range(8)]
COLUMNS = "y ~ x + g + " + " + ".join(WORDS)


@pytest.fixture(scope="module")
def tagged():
    rng, rows = np.random.default_rng(0), 20_000
    tags = [rng.choice(WORDS, count, p=np.arange(1, 9) / 36).tolist() for count in rng.integers(5, size=rows)]
    frame = pd.DataFrame({"x": rng.normal(size=rows), "g": rng.choice([*"abc"], rows), "tags": tags})
    frame[WORDS] = [[float(word in own) for word in WORDS] for own in tags]
    return frame.assign(y=1 * (rng.logistic(size=rows) < frame["x"] + frame[WORDS] @ rng.normal(size=8)))


def renamed(table):
    return table.rename(lambda name: name.removeprefix("tokens(tags)[").rstrip("]") if "tokens" in name else name)


@pytest.mark.parametrize("witnesses", [None, 2_000])
def test_each_token_is_an_indicator(tagged, witnesses, tmp_path):
    write(tagged, tmp_path / "lake" / "rows.parquet")
    fit = logistic(tmp_path / "lake", "y ~ x + g + tokens(tags)", prior="flat", witnesses=witnesses)
    mode, se = exact_fit(COLUMNS, tagged, "binomial").errors(renamed(fit.coefficients))
    assert mode < 0.05
    assert se < 0.02


@pytest.mark.parametrize("errors", ["robust", "cluster:bucket"])
def test_sandwich_errors_predictions_and_effects(tagged, errors, tmp_path):
    frame = tagged[:4_000].assign(bucket=np.arange(4_000) % 90)
    fit, plain = (logistic(frame, each, prior="flat", errors=errors) for each in ("y ~ x + g + tokens(tags)", COLUMNS))
    np.testing.assert_allclose(fit.coefficients[["mode", "se"]], plain.coefficients[["mode", "se"]], rtol=1e-6)
    np.testing.assert_allclose(fit.predict(frame), plain.predict(frame), atol=0.005)
    odd = fit.predict({"x": 0, "g": "a", "tags": [["w1"], ["w1", "new", None, "w1"], [], None]})["mean"]
    assert odd[0] == odd[1] != odd[2]
    assert np.isnan(odd[3])
    np.testing.assert_allclose(fit.effect("tags")["effect"], fit.coefficients["mean"][4:])
    assert len(fit.rating_table()) == 1 + 1 + 3 + 8
    passglm.report(fit, frame, out=tmp_path / "report.html")
    passglm.predict(fit, frame, out=tmp_path / "scored", keep=["tags"])
    assert [list(each) for each in pd.read_parquet(tmp_path / "scored")["tags"]] == frame["tags"].tolist()


def test_buckets_are_crc32_and_two_lists_can_stand_side_by_side(tagged):
    frame = tagged[:3_000].assign(ids=[[k % 3, 7][: k % 5] for k in range(3_000)])
    hashed = frame.assign(tags=[[zlib.crc32(word.encode()) % 5 for word in own] for own in frame["tags"]])
    fit = logistic(frame, "y ~ tokens(tags, buckets=5) + tokens(ids)")
    plain = logistic(hashed, "y ~ tokens(tags) + tokens(ids)")
    assert [name.partition("[")[2] for name in fit.names] == [name.partition("[")[2] for name in plain.names]
    np.testing.assert_allclose(fit.coefficients["mode"], plain.coefficients["mode"], atol=1e-6)


def test_lists_as_writers_store_them(tagged, tmp_path):
    """Beside a struct, whose leaves shift the list's place in the file."""
    table, expected = pa.table(tagged[["y", "x", "tags"]][:3_000]), logistic(tagged[:3_000], "y ~ x + tokens(tags)")
    kinds = pa.list_(pa.string()), pa.large_list(pa.large_string()), pa.list_(pa.binary())
    for number, kind in enumerate(kinds):
        part = table.slice(1_000 * number, 1_000).set_column(
            2, "tags", table["tags"].slice(1_000 * number, 1_000).cast(kind)
        )
        part = part.add_column(0, "s", pa.array([{"a": 1, "b": [2]}] * 1_000))
        pq.write_table(part, tmp_path / f"{number}.parquet", use_compliant_nested_type=bool(number), row_group_size=300)
    np.testing.assert_allclose(
        logistic(tmp_path, "y ~ x + tokens(tags)").coefficients["mode"], expected.coefficients["mode"], atol=1e-6
    )


def test_a_job_takes_a_new_token(tagged, tmp_path):
    job = write_job(tmp_path, formula="y ~ x + g + tokens(tags)", family="binomial", prior="flat", witnesses=3_000)
    is_late = tagged["w0"] > 0
    write(tagged[~is_late], tmp_path / "lake" / "a.parquet")
    passglm.run(job)
    write(tagged[is_late], tmp_path / "lake" / "b.parquet")
    fit = passglm.run(job)
    assert exact_fit(COLUMNS, tagged, "binomial").errors(renamed(fit.coefficients))[0] < 0.05
    assert fit.warnings == []


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ tags", {}, "tokens(tags)"),
        ("y ~ tokens(g)", {}, "a column of lists"),
        ("y ~ x:tokens(tags)", {}, "term of its own"),
        ("y ~ (1 | tokens(tags))", {}, "tokens("),
        ("y ~ I(tokens(tags) + 1)", {}, "term of its own"),
        ("tokens(tags) ~ x", {}, "must be a number"),
        ("y ~ tokens(tags, 0)", {}, "whole number"),
        ("y ~ tokens(tags, buckets=50000)", {}, "20.0 GB"),
        ("y ~ tokens(tags)", {"method": "isgd"}, "default method"),
        ("y ~ x", {"by": "tags"}, "holds lists"),
        ("y ~ x", {"errors": "cluster:tags"}, "holds lists"),
    ],
)
def test_what_is_not_supported_is_refused(tagged, formula, options, cause):
    assert cause in refusal(tagged[:100], formula, **options)
