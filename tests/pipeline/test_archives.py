"""What each earlier version stored opens whole, and gives the answers that it gave then."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import passglm

ARCHIVES = sorted((Path(__file__).parents[1] / "stored").glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def answers(request, tmp_path, monkeypatch):
    """By folder, in the working directory."""
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("answers.json").read_text())


def assert_holds(now, then):
    """A later version may add keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    else:
        assert now == then


def assert_predicts(result, then, share):
    """Within a share of each interval's width."""
    now, then = result.predict(pd.read_parquet("rows.parquet")), pd.DataFrame(then["predictions"])
    assert np.all((now[then.columns] - then).abs().max(axis=1) <= share * (then["upper"] - then["lower"]))


def test_fits_segments_and_runs(answers):
    folders = [name for name in answers if name != "stream"]
    assert len(folders) >= 10
    for folder in folders:
        result = passglm.load(folder)
        assert_holds(json.loads(json.dumps(result.to_dict())), answers[folder]["record"])
        assert_predicts(result, answers[folder], 1e-4)


def test_a_stream(answers):
    assert_predicts(passglm.Stream.load("stream").posterior(), answers["stream"], 0.05)


@pytest.mark.skipif(not os.path.isdir("/proc/self/cwd"), reason="the states know their lake by a path under /proc")
@pytest.mark.parametrize("name", ["robust", "integrated"])
def test_a_job_goes_on_without_reading(answers, name):
    fit = passglm.run(f"{name}.toml")
    assert fit.passes == 0
    assert [run["notes"] for run in passglm.history(f"runs/{name}")] == [[], []]
    assert_predicts(fit, answers[f"runs/{name}"], 0.1)
