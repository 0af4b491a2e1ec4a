"""Job files as users save them, and the commands around them."""

import json
import shlex
import tomllib
from pathlib import Path

import pytest

import passglm
from passglm.cli import main
from passglm.jobs.jobfile import job_request, read_job
from support import assert_same_estimates, logistic, write, write_job

TEXT = """\
# Größe
source = ["lake/*.parquet"]
formula = "y ~ a + größe"
family = "binomial"
prior = ["flat", "a=normal(0,1)"]
allow-missing = true
out = "fits/nightly"
"""


@pytest.fixture
def folder(frame, tmp_path):
    return write(frame.assign(größe=frame["b"]), tmp_path / "a [b]" / "lake" / "part.parquet").parents[1]


def run(capsys, *arguments):
    status, printed = main(list(map(str, arguments))), capsys.readouterr()
    return status, printed.out, printed.err


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace(" = ", "\t=\t").replace('"', "'").rstrip().encode(),
        TEXT.replace('["flat", "a=normal(0,1)"]', '["a = normal(0, 1)", "flat",]').encode(),
        TEXT.replace('["lake/*.parquet"]', '"./lake/"').replace("allow-", "allow_").encode(),
    ],
)
def test_the_same_job_however_it_is_saved(folder, data):
    (folder / "job.toml").write_bytes(data)
    expected = logistic(folder / "lake", "y ~ a + größe", prior=["flat", "a=normal(0,1)"])
    assert_same_estimates(passglm.run(folder / "job.toml"), expected)
    assert_same_estimates(passglm.load(folder / "fits" / "nightly"), expected)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode("utf-16"), "UTF-8"),
        (TEXT.encode("utf-16-le"), "UTF-8"),
        (TEXT.replace("ö", "o").replace("ß", "s").encode("utf-16-le"), "UTF-8"),
        (TEXT.encode("cp1252"), "UTF-8"),
        (TEXT.replace('"binomial"', "\u201cbinomial\u201d").encode(), "straight quotes"),
        (TEXT.replace("fits/nightly", r"C:\Users\x").encode(), "backslashes"),
        (TEXT.replace("fits/nightly", r"fits\nightly").encode(), "backslash"),
        (TEXT.replace("formula", "formular").encode(), "Did you mean 'formula'"),
        (TEXT.replace("prior", "priors").encode(), "Did you mean 'prior'"),
        (f"[job]\n{TEXT}".encode(), "no [heading]"),
        (f"{TEXT}allow_missing = true".encode(), "twice"),
        (TEXT.replace("true", '"false"').encode(), "true or false"),
        (f'{TEXT}draws = "5000"'.encode(), "whole number"),
        (f'{TEXT}date = "01/02/2027"'.encode(), "2027-01-31"),
        (TEXT.replace('["lake/*.parquet"]', "[]").encode(), "source must be a path"),
        (TEXT.replace('family = "binomial"', "").encode(), "needs a family"),
        (b"", "needs a source"),
    ],
)
def test_a_message_names_the_cause(folder, data, cause, capsys):
    (folder / "job.toml").write_bytes(data)
    status, out, error = run(capsys, "run", folder / "job.toml")
    assert (status, out) == (2, "")
    assert cause in error


def test_runs_are_immutable_folders_with_a_history(folder, frame, capsys):
    job = write_job(folder, prior={"a": "normal(0,1)"})
    job.write_text(job.read_text().replace('{"a":', "{a ="))
    status, out, _ = run(capsys, "run", job, "--json")
    first, files = json.loads(out), {path: path.read_bytes() for path in (folder / "out" / "runs").glob("*/*")}
    assert status == 0
    assert first.keys() - {"job"} == logistic(frame).to_dict().keys()
    write(frame.assign(a=-frame["a"], g="new"), folder / "lake" / "more.parquet")
    second = passglm.run(job)
    assert all(path.read_bytes() == data for path, data in files.items())
    assert passglm.load(folder / "out").to_dict() == second.to_dict()
    assert passglm.load(folder / "out" / "runs" / first["job"]["run"]).to_dict() == first

    runs = json.loads(run(capsys, "history", folder / "out", "--json")[1])["runs"]
    now = second.coefficients.loc["a"]
    assert next(iter(runs[1]["moved_sd"].items())) == (
        "a",
        (now["mode"] - first["coefficients"]["a"]["mode"]) / now["se"],
    )
    assert (runs[0]["moved_sd"], runs[1]["new"]) == ({}, ["g[T.new]"])
    assert passglm.history(job, last=1) == runs[1:]
    assert f"a {runs[1]['moved_sd']['a']:+.1f}" in run(capsys, "history", job)[1]


def test_a_dry_run_reads_no_rows_and_writes_nothing(folder, frame, capsys, monkeypatch):
    job = write_job(folder, formula="y ~ bs(a, df=5) + g", state="state")
    passglm.run(job)
    write(frame[:300], folder / "lake" / "more.parquet")
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    monkeypatch.setattr("passglm_workers.reading.shards.read_batches", None)
    plan = json.loads(run(capsys, "run", job, "--dry-run", "--json")[1])
    assert (plan["files"], plan["rows"], plan["rows_to_read"], [*plan["columns"]]) == (2, 2_300, 300, ["y", "a", "g"])
    model = ["--formula", "y ~ cr(a, df=4) + pool(g)", "--family", "binomial", "--out", folder / "fit"]
    status, out, _ = run(capsys, "fit", folder / "lake", *model, "--dry-run")
    assert status == 0
    assert all(word in out for word in ("2,300", "a (double)", "MiB"))
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_only_finished_partitions_are_taken(frame, tmp_path):
    for name in ("day=1/hour=1", "day=1/hour=2", "day=2/hour=1", "day=2/hour=2", "day=3"):
        write(frame[:100], tmp_path / "lake" / name / "part.parquet")
    for name in ("", "day=1", "day=2/hour=1"):
        (tmp_path / "lake" / name / "_SUCCESS").touch()
    (tmp_path / "lake" / "day=3" / "unfinished.parquet").write_bytes(b"PAR1")
    assert passglm.run(write_job(tmp_path, require_success=True)).rows == 300
    with pytest.raises(passglm.InputError, match="_SUCCESS"):
        logistic(tmp_path / "lake" / "day=3", require_success=True)


def test_the_deploy_examples_are_valid():
    deploy = Path(__file__).parents[2] / "deploy" / "schedule"
    assert (
        job_request(deploy / "nightly.toml", read_job(deploy / "nightly.toml")).options.where
        == tomllib.loads((deploy / "nightly.toml").read_text())["where"]
    )
    compile((deploy / "airflow_dag.py").read_text(), "airflow_dag.py", "exec")
    for name in ("crontab", "passglm-nightly.service"):
        line = next(line for line in (deploy / name).read_text().splitlines() if "passglm run" in line)
        assert shlex.split(line.partition("passglm run")[2])[0].endswith("nightly.toml")
