import json

import numpy as np
import pandas as pd
import pytest

import passglm
from exact import exact_fit
from hard_lakes import CASES
from passglm.cli import main
from support import assert_agrees, logistic, refusal, write, write_job


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(3)
    frame = CASES["ordinary"](90_000, rng).frame
    frame["shop"] = rng.choice([2, 10, 30, 400], len(frame), p=[0.6, 0.3, 0.09, 0.01])
    return frame.assign(a=frame["a"] * np.log(frame["shop"]) + frame["shop"]).sort_values("shop")


@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_each_segment_agrees_with_its_own_exact_fit(rows, family, tmp_path):
    lake = write(rows, tmp_path / "rows.parquet", row_group_size=7_000)
    segments = passglm.fit("y ~ .", lake, family=family, by="shop", prior="flat", witnesses=4_000, where="b > -2")
    assert list(segments) == ["2", "10", "30", "400"]
    assert segments.passes < 4
    for shop, own in rows[rows["b"] > -2].groupby("shop"):
        assert segments[shop].rows == len(own)
        assert_agrees(segments[shop], exact_fit("y ~ a + b + g", own, family))
    assert segments.coefficients.loc[("10", "a"), "mode"] == segments["10"].coefficients.loc["a", "mode"]


def test_a_segment_that_fails_is_named_and_stops_no_other(frame, tmp_path, capsys):
    parts = [
        frame.assign(k="good"),
        frame.assign(k="bad", y=2),
        frame.assign(k="flat", b=frame["a"]),
        frame[:9].assign(k=None),
    ]
    lake = write(pd.concat(parts), tmp_path / "rows.parquet")
    model = ["--formula", "y ~ a + b", "--family", "binomial", "--prior", "flat", "--by", "k"]
    assert main(["fit", str(lake), *model, "--out", str(tmp_path / "out"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (list(found["segments"]), found["rows_in_no_segment"]) == (["good"], 9)
    assert str(lake) in found["failures"]["bad"]
    assert "collinear" in found["failures"]["flat"]
    loaded = passglm.load(tmp_path / "out")
    assert loaded.to_dict() == found
    assert "The segment 'bad' could not be fitted" in loaded.summary()
    np.testing.assert_allclose(
        loaded["good"].predict(frame), logistic(frame, "y ~ a + b", prior="flat").predict(frame), atol=0.01
    )
    assert "No segment could be fitted" in refusal(frame.assign(y=2), by="g")
    assert "from 1 to 5,000" in refusal(pd.concat([frame] * 3).assign(k=range(6_000)), by="k")


def test_a_job_of_segments_has_runs_and_a_history(frame, tmp_path):
    job = write_job(tmp_path, formula="y ~ a", family="binomial", by="g")
    for number, part in enumerate((frame[:1_000], frame[1_000:])):
        write(part, tmp_path / "lake" / f"{number}.parquet")
        found = passglm.run(job)
    assert passglm.load(job).to_dict() == found.to_dict()
    first, last = passglm.history(job)
    assert (first["rows"], last["rows"]) == (1_000, len(frame))
    assert last["modes"]["b: a"] == found["b"].coefficients["mode"]["a"]
    assert "b: a" in last["moved_sd"]


def test_a_transform_learns_before_it_splits_and_cannot_filter(frame):
    above = (frame["a"] > frame["a"].mean()).sum()
    segments = logistic(frame, "y ~ b", by="center(a) > 0")
    assert (segments[np.True_].rows, segments[False].rows) == (above, len(frame) - above)
    assert "center(a) > 0 is true" in segments[True].summary()
    assert logistic(frame, "y ~ b", by="cut(a, [-inf, 0, inf])")["(0.0, inf]"].rows == (frame["a"] > 0).sum()
    by_bin = passglm.evaluate(segments[True], frame, by="cut(a, [-inf, 0, inf])").by("cut(a, [-inf, 0, inf])")
    assert by_bin["rows"].tolist() == [(frame["a"] <= 0).sum(), (frame["a"] > 0).sum()]
    with pytest.raises(passglm.InputError, match="one fit"):
        passglm.evaluate(segments, frame)
    for where in ("center(a) > 0", "pool(g) == 'b'"):
        assert "would learn" in refusal(frame, where=where)
