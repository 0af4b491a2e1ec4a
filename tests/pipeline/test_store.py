import json

import numpy as np
import pytest

import passglm
from support import logistic, refusal, write


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_a_saved_fit_loads_whole(frame, family, tmp_path):
    fit = passglm.fit("y ~ a + g", frame, family=family, out=tmp_path / "new" / "fit")
    loaded = passglm.load(tmp_path / "new" / "fit")
    assert loaded.to_dict() == fit.to_dict()
    assert loaded.summary() == fit.summary()
    np.testing.assert_array_equal(loaded.draws, fit.draws)
    np.testing.assert_array_equal(loaded.covariance, fit.covariance)


def test_a_saved_fit_holds_no_rows(frame, tmp_path):
    frame.loc[7, "a"] = 900.123456789
    fit = logistic(frame, witnesses=1_000, out=tmp_path)
    assert all(np.float64(900.123456789).tobytes() not in data for data in contents(tmp_path).values())
    assert "900.12" not in (tmp_path / "fit.json").read_text()
    with np.load(next(tmp_path.glob("*.npz"))) as arrays:
        assert {name: arrays[name].shape for name in arrays} == {"draws": fit.draws.shape, "covariance": (7, 7)}


def test_an_earlier_fit_is_replaced(frame, tmp_path):
    logistic(frame, out=tmp_path)
    logistic(frame, "y ~ a").save(tmp_path)
    assert passglm.load(tmp_path).names == ["Intercept", "a"]
    assert len(contents(tmp_path)) == 2


@pytest.mark.parametrize("foreign", ["notes.txt", "fit.json", "older/fit.json", ".git/HEAD"])
def test_any_other_folder_is_refused_and_left_alone(frame, foreign, tmp_path):
    fit = logistic(frame, out=tmp_path)
    (tmp_path / foreign).parent.mkdir(exist_ok=True)
    (tmp_path / foreign).write_text("{}")
    before = contents(tmp_path)
    assert "only an empty folder or one with an earlier fit.json" in refusal(frame, out=tmp_path)
    with pytest.raises(passglm.InputError):
        fit.save(tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_that_is_holds_or_lies_inside_a_source_is_refused(frame, tmp_path):
    lake = write(frame, tmp_path / "lake" / "part.parquet").parent
    (tmp_path / "link").symlink_to(lake)
    logistic(lake, out=tmp_path / "lake-fit")
    for out in (lake, tmp_path, lake / "fit", tmp_path / "link" / "fit", lake / "part.parquet"):
        assert "is, holds or lies inside the source" in refusal(lake, out=out)
        with pytest.raises(passglm.InputError, match="inside the source"):
            passglm.load(tmp_path / "lake-fit").save(out)
    assert "inside the source" in refusal(f"{lake}/*", out=lake / "fit")


def test_a_failed_job_or_write_leaves_the_earlier_fit(frame, tmp_path, monkeypatch):
    fit = logistic(frame, out=tmp_path)
    before = contents(tmp_path)
    refusal(frame.assign(y=2), out=tmp_path)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(passglm.InputError, match="No space left"):
        fit.save(tmp_path)
    assert contents(tmp_path) == before


def test_what_cannot_be_loaded_says_why(frame, tmp_path):
    with pytest.raises(passglm.InputError, match="no readable fit"):
        passglm.load(tmp_path)
    logistic(frame, out=tmp_path)
    manifest = json.loads((tmp_path / "fit.json").read_text())
    np.savez(tmp_path / manifest["arrays"], draws=np.array([object()]), covariance=np.eye(7))
    with pytest.raises(passglm.InputError, match="damaged"):
        passglm.load(tmp_path)
    (tmp_path / "fit.json").write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(passglm.InputError, match=r"version 99.*Upgrade"):
        passglm.load(tmp_path)
