import datetime
import json
import shutil
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics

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
    assert "up to 5,000" in refusal(pd.concat([frame] * 3).assign(k=range(6_000)), by="k")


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


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_job_keeps_its_cuts_its_centres_and_each_segments_references(frame, tmp_path, keeps_state):
    job = write_job(tmp_path, formula="y ~ center(a) + g", by="cut(b, 2)", state="state")
    is_low = frame["b"] <= (frame["b"].min() + frame["b"].max()) / 2
    write(frame.assign(g=frame["g"].mask(is_low, frame["g"].str.upper())), tmp_path / "lake" / "0.parquet")
    first = passglm.run(job)
    write(frame.assign(a=frame["a"] + 2, b=frame["b"] + 1, g="0"), tmp_path / "lake" / "1.parquet")
    if not keeps_state:
        shutil.rmtree(tmp_path / "state")
    later = passglm.run(job)
    assert list(later) == list(first)
    assert len({fit.levels["g"][0] for fit in first.values()}) == 2
    for label, fit in later.items():
        assert fit.levels["g"][:2] == [first[label].levels["g"][0], "0"]
        assert fit.to_dict()["design"]["transforms"] == first[label].to_dict()["design"]["transforms"]
    assert bool(later.warnings) != keeps_state
    (tmp_path / "lake" / "0.parquet").unlink()
    assert f"of 'g' in the segment {next(iter(first))!r} has no rows left" in passglm.run(job).summary()
    assert list(passglm.run(job, relearn=True)) != list(first)


def test_the_filter_comes_before_the_split(frame, tmp_path):
    lake, where, kept = write(frame, tmp_path / "rows.parquet"), "0 < a <= 2", frame["a"].between(0, 2)
    segments = logistic(lake, "y ~ b", by="cut(a, [0, 1, 2])", where=where)
    assert sum(fit.rows for fit in segments.values()) == kept.sum()
    measured = passglm.evaluate(segments, lake, where=where).to_dict()
    assert (measured["rows"], measured["dropped"]) == (kept.sum(), {"where": (~kept).sum()})
    passglm.predict(segments, lake, out=tmp_path / "scores", where=where)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "scores"), segments.predict(frame[kept]).reindex(frame.index)
    )


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize("by", ["k", "C(k)", "k * 2"])
def test_nan_is_a_null_label(frame, by, kind):
    labels = np.resize(np.array([0.5, 1, np.nan, np.nan], kind), len(frame))
    table = pa.Table.from_pandas(frame).append_column("k", pa.array(labels))
    segments = logistic(table, "y ~ a", by=by)
    assert passglm.evaluate(segments, table).rows == sum(fit.rows for fit in segments.values()) == len(frame) / 2
    np.testing.assert_array_equal(segments.predict(table)["mean"].is_null(), np.isnan(labels))


@pytest.mark.parametrize(
    "values",
    [
        [1e-7, 2.0],
        [np.float32(0.1), np.float32(3)],
        [Decimal("1.10"), Decimal("2.00")],
        [datetime.datetime(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)],
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
    ],
)
def test_a_segment_is_found_by_its_own_value(frame, values):
    segments = logistic(frame.assign(k=[values[0]] * 500 + [values[1]] * 1_500), "y ~ a", by="k")
    assert [segments[each].rows for each in values] == [500, 1_500]
    assert not any(other in segments for other in (None, object(), 10**30, [1], 7))


def test_a_prior_holds_in_the_segments_that_have_its_level(frame):
    rows = frame.assign(k=frame["a"] > 0, g=frame["g"].mask((frame["a"] > 0) & (frame["b"] > 4), "z"))
    segments = logistic(rows, "y ~ g", by="k", prior="g[T.z]=normal(3,0.001)")
    assert list(segments) == ["false", "true"]
    assert segments[True].coefficients["mode"]["g[T.z]"] == pytest.approx(3, abs=0.001)
    assert "Did you mean 'g[T.z]'" in refusal(rows, "y ~ g", by="k", prior="g[T.zz]=flat")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"by": ""}, "names none"),
        ({"by": "g, y"}, "takes one column"),
        ({"by": "g:y"}, "takes one column"),
        ({"by": "g", "where": "a > 99"}, "No row is left"),
        ({"by": "long"}, "10,001 bytes"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(frame, options, cause):
    assert cause in refusal(frame.assign(long="x" * 10_001), "y ~ a", **options)


def test_a_dry_run_knows_the_column(frame, tmp_path, capsys):
    words = ["fit", str(write(frame, tmp_path / "rows.parquet")), "--formula", "y ~ a", "--family", "binomial"]
    assert main([*words, "--by", "nope", "--dry-run"]) == 2
    assert main([*words, "--by", "g", "--dry-run", "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)["columns"]) == ["y", "a", "g"]


def test_a_dry_run_counts_the_rows_that_segments_keep(frame, tmp_path, capsys):
    lake = write(frame.sample(400_000, replace=True, random_state=0), tmp_path / "rows.parquet")
    words = ["fit", str(lake), "--formula", "y ~ a", "--family", "binomial", "--dry-run", "--json"]

    def mib(*more):
        assert main([*words, *more]) == 0
        return json.loads(capsys.readouterr().out)["memory"][0]["mib"]

    assert mib("--by", "g") > mib() + 20


def test_a_report_measures_a_segment_on_its_own_rows(frame, tmp_path):
    lake, page = write(frame.assign(g=frame["g"].mask(frame["a"] > 1)), tmp_path / "rows.parquet"), tmp_path / "r.html"
    segments = logistic(lake, "y ~ a", by="g")
    for source in (None, lake):
        passglm.report(segments, source, out=page, segment="b")
        assert f"Measured on {segments['b'].rows:,} rows" in page.read_text()


def test_a_transform_learns_before_it_splits_and_cannot_filter(frame):
    above = (frame["a"] > frame["a"].mean()).sum()
    segments = logistic(frame, "y ~ b", by="center(a) > 0")
    assert (segments[np.True_].rows, segments[False].rows) == (above, len(frame) - above)
    assert "center(a) > 0 is true" in segments[True].summary()
    assert logistic(frame, "y ~ b", by="cut(a, [-inf, 0, inf])")["(0.0, inf]"].rows == (frame["a"] > 0).sum()
    by_bin = passglm.evaluate(segments[True], frame, by="cut(a, [-inf, 0, inf])").by("cut(a, [-inf, 0, inf])")
    assert by_bin["rows"].tolist() == [(frame["a"] <= 0).sum(), (frame["a"] > 0).sum()]
    later = frame[frame["a"] > 0.5]  # its own mean would split it otherwise
    pd.testing.assert_frame_equal(segments.predict(later), segments[True].predict(later))
    for where in ("center(a) > 0", "pool(g) == 'b'"):
        assert "would learn" in refusal(frame, where=where)


@pytest.fixture(scope="module")
def shops(rows):
    """The shop 400 cannot be fitted."""
    own = rows.assign(y=rows["y"].mask(rows["shop"] == 400, 2)).sample(12_000, random_state=0).reset_index(drop=True)
    return logistic(own, "y ~ a + b + g", by="shop"), own[own["shop"] != 400]


def each_alone(segments, frame, **options):
    parts = [segments[shop].predict(own, **options) for shop, own in frame.groupby("shop") if shop in segments]
    return pd.concat(parts).reindex(frame.index)


@pytest.mark.parametrize("kind", ["int64", "int16", "float32", "category"])
def test_each_row_is_predicted_by_its_own_segment(shops, kind):
    segments, frame = shops
    found = segments.predict(frame.astype({"shop": kind}), level=0.8)
    pd.testing.assert_frame_equal(found, each_alone(segments, frame, level=0.8))


def test_a_row_with_no_fit_is_refused_or_null(shops):
    segments, frame = shops
    row = {"a": 1.0, "b": 0.0, "g": "b"}
    for shop, message in ((400, "could not be fitted"), (31, "no segment")):
        with pytest.raises(passglm.InputError, match=message):
            segments.predict(row | {"shop": shop})
    found = segments.predict(row | {"shop": [400, 31, None, 2]}, unseen="null")
    assert found["mean"].isna().tolist() == [True, True, True, False]
    assert segments.predict(row | {"shop": None})["mean"].isna().all()
    assert segments.predict(pd.DataFrame(row | {"shop": [np.nan, 2]}))["mean"].isna().tolist() == [True, False]
    with pytest.raises(passglm.InputError, match="'z' in the segment '10'"):
        segments.predict(frame.assign(g=frame["g"].mask(frame["shop"] == 10, "z")))
    with pytest.raises(passglm.InputError, match="no column 'shop'"):
        segments.predict(row)


def test_the_commands_take_segments(shops, tmp_path, capsys):
    (segments, frame), fit, scores = shops, str(tmp_path / "fit"), tmp_path / "scores"
    frame = frame.assign(shop=frame["shop"].mask(frame["b"] > 10, 31), id=frame.index)
    lake, known = str(write(frame, tmp_path / "rows.parquet", row_group_size=5_000)), frame[frame["shop"] != 31]
    segments.save(fit)
    assert main(["predict", fit, lake, "--out", str(scores), "--keep", "id", "--where", "b <= 10"]) == 0
    found = pd.read_parquet(scores).set_index("id").rename_axis(None)
    pd.testing.assert_frame_equal(found, each_alone(segments, frame))

    logistic(known, "y ~ a + b + g").save(pooled := str(tmp_path / "pooled"))
    capsys.readouterr()
    assert main(["evaluate", pooled, fit, lake, "--unseen", "null", "--by", "shop", "--json"]) == 0
    measured, means = json.loads(capsys.readouterr().out), found["mean"].dropna()
    assert (measured["rows"], measured["dropped"]["unpredicted"]) == (len(known), len(frame) - len(known))
    own, other = measured["fits"][fit], measured["fits"][pooled]
    assert own["deviance"] == pytest.approx(2 * metrics.log_loss(known["y"], means, normalize=False))
    assert own["auc"] == pytest.approx(metrics.roc_auc_score(known["y"], means), abs=1e-4)
    assert other["deviance"] == pytest.approx(passglm.evaluate(pooled, known).metrics["deviance"].iloc[0])
    assert [each["expected"] for each in own["by"]["shop"]] == pytest.approx(
        means.groupby(known["shop"]).sum().tolist()
    )

    assert main(["show", fit, "--segment", "10", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == segments[10].to_dict()
    assert main(["export", fit, str(tmp_path / "rates.parquet"), "--segment", "10"]) == 0
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "rates.parquet"), segments[10].rating_table())
    assert main(["report", fit, "--segment", "10", "--out", str(tmp_path / "report.html")]) == 0
    for words, message in (([], "--segment"), (["--segment", "400"], "must be 0 or 1"), (["--segment", "3"], "'30'")):
        assert main(["export", fit, str(tmp_path / "rates.csv"), *words]) == 2
        assert message in capsys.readouterr().err


def test_segments_compare_only_with_the_same_split(shops):
    segments, frame = shops
    fewer = logistic(frame[frame["shop"] != 30], "y ~ a", by="shop")
    assert passglm.evaluate([segments, fewer], frame, unseen="null").rows == (frame["shop"] != 30).sum()
    with pytest.raises(passglm.InputError, match="same column"):
        passglm.evaluate([segments, logistic(frame, "y ~ a", by="g")], frame)
    for one, other in (("b>3", "b > 3"), ("shop", "C(shop)")):
        assert passglm.evaluate([logistic(frame, "y ~ a", by=by) for by in (one, other)], frame).rows == len(frame)
    halves = [logistic(rows, "y ~ a", by="center(b) > 0") for rows in (frame, frame[:500])]
    with pytest.raises(passglm.InputError, match="same column"):
        passglm.evaluate(halves, frame)
