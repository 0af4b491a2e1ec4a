"""Jobs that outlive their client, on a cluster of processes that the tests kill."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
from dask.utils import key_split
from distributed import Client, PipInstall, get_task_stream

import passglm
from exact import exact_fit
from hard_lakes import CASES
from own_cluster import OwnCluster
from passglm.cli import main
from passglm.driver import run
from passglm.wide.estimator import fit_wide
from support import assert_agrees, logistic, refusal, until, write, write_job

FORMULA, ROOT = "y ~ a + b + g", Path(__file__).parents[2]
MODEL = {"family": "binomial", "prior": "flat", "witnesses": 5_000}


@pytest.fixture(scope="module")
def rows():
    return CASES["ordinary"](96_000, np.random.default_rng(5)).frame


@pytest.fixture(scope="module")
def lake(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    for number in range(24):
        write(rows[4_000 * number :][:4_000], folder / f"{number}.parquet")
    return folder


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with OwnCluster(tmp_path_factory.mktemp("cluster"), 0, settings={}) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    """With one worker of one thread."""
    for name in list(shared_cluster.workers)[1:]:
        shared_cluster.kill(name)
    if not shared_cluster.workers:
        shared_cluster.add_worker()
    until(lambda: len(shared_cluster.client.nthreads()) == 1)
    monkeypatch.setenv("PASSGLM_SCHEDULER", shared_cluster.address)
    return shared_cluster


def add_worker(cluster, **options):
    name = cluster.add_worker(**options)
    cluster.client.wait_for_workers(len(cluster.workers), timeout=60)
    return name


def slow_job(s3, bucket, proxy, lake, tmp_path, **settings):
    """Its store holds back all but the first rows' requests, until `proxy.fault` is reset."""
    source, job = s3.upload(lake, f"{bucket}/lake"), {"state": "state", "endpoint": proxy.endpoint, **MODEL, **settings}
    enough = lambda: len(list(tmp_path.glob("state/group-*"))) >= 4  # noqa: E731
    proxy.fault = lambda *_: 499 if enough() else None
    name = passglm.submit(write_job(tmp_path, source=source, **job))
    until(enough)
    return name


def test_submit_then_collect_the_threaded_answer_from_another_client(cluster, lake, tmp_path, capsys, monkeypatch):
    flags = ["--formula", FORMULA, *(f"--{name}={value}" for name, value in MODEL.items())]
    command = [sys.executable, "-m", "passglm", "submit", lake.name, *flags, "--out", str(tmp_path)]
    with get_task_stream(cluster.client) as stream:
        job = subprocess.run(command, cwd=lake.parent, capture_output=True, text=True, check=True).stdout.strip()
        assert main(["wait", job, "--json"]) == 0
    collected = json.loads(capsys.readouterr().out)
    assert main(["status", job, "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"id": job, "state": "done", "progress": 1.0}.items()
    assert main(["status"]) == 0
    assert job in capsys.readouterr().out
    assert passglm.cancel(job)["state"] == "done"
    assert {"passglm-summarize", "passglm-read-footers"} <= {key_split(task["key"]) for task in stream.data}
    monkeypatch.delenv("PASSGLM_SCHEDULER")
    assert collected == passglm.load(tmp_path).to_dict() == passglm.fit(FORMULA, lake, **MODEL).to_dict()


def test_several_jobs_share_one_thread(cluster, lake, rows, tmp_path):
    jobs = [passglm.submit(FORMULA, lake, **MODEL, seed=seed, out=tmp_path / str(seed)) for seed in range(4)]
    for job in jobs:
        assert_agrees(passglm.wait(job, timeout=120), exact_fit(FORMULA, rows, "binomial"))
    until(lambda: not cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))


def test_a_failed_job_keeps_its_error(cluster, lake, tmp_path, capsys):
    job = passglm.submit("y ~ agee", lake, family="binomial", out=tmp_path)
    for _ in range(2):
        assert main(["wait", job]) == 2
        assert "no column 'agee'" in capsys.readouterr().err
    assert passglm.status(job)["state"] == "failed"
    with pytest.raises(passglm.InputError, match=f"no job .* Did you mean '{job}'"):
        passglm.status(job[:-1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"out": None}, "needs `out`"),
        ({"family": "binomal"}, "Did you mean 'binomial'"),
        ({"source": "/no/such/lake"}, "cannot see /no/such/lake"),
        ({"state": "{out}/state"}, "apart from out"),
        ({"out": "{lake}/fit"}, "inside the source"),
    ],
)
def test_what_can_be_refused_at_once_is(cluster, lake, tmp_path, options, cause):
    options = {name: value and value.format(out=tmp_path, lake=lake) for name, value in options.items()}
    with pytest.raises(passglm.InputError, match=cause):
        passglm.submit(FORMULA, **{"source": lake, "family": "binomial", "out": tmp_path} | options)


def test_cancelling_frees_the_worker(cluster, s3, bucket, proxy, lake, tmp_path):
    job = slow_job(s3, bucket, proxy, lake, tmp_path)
    assert passglm.status(job).items() >= {"state": "running", "stage": "summarizing"}.items()
    with pytest.raises(passglm.TransientError, match="still running"):
        passglm.wait(job, timeout=0)
    with pytest.raises(passglm.InputError, match="Give a job's id"):
        passglm.cancel(None)
    with pytest.raises(passglm.InputError, match=f"{job} is still to write"):
        passglm.submit(FORMULA, lake, family="binomial", out=tmp_path / "out")
    assert passglm.cancel(job)["state"] == "cancelled"
    until(lambda: not any(cluster.client.run(lambda dask_worker: len(dask_worker.active_keys)).values()))
    with pytest.raises(passglm.PassglmError, match="cancelled"):
        passglm.wait(job)
    assert not (tmp_path / "out" / "runs").exists()


@pytest.mark.parametrize("fault", ["driver killed", "other killed", "other paused"])
def test_a_fault_loses_no_row(cluster, s3, bucket, proxy, lake, rows, tmp_path, fault):
    add_worker(cluster)
    job = slow_job(s3, bucket, proxy, lake, tmp_path)
    driver = cluster.driver_of(job)
    victim = driver if "driver" in fault else next(name for name in cluster.workers if name != driver)
    cluster.kill(victim) if "killed" in fault else cluster.workers[victim].send_signal(signal.SIGSTOP)
    proxy.fault = lambda *_: None
    if "paused" in fault:
        time.sleep(1)
        cluster.workers[victim].send_signal(signal.SIGCONT)
    fit = passglm.wait(job, timeout=120)
    assert fit.rows == len(rows)
    assert_agrees(fit, exact_fit(FORMULA, rows, "binomial"))


def test_after_a_scheduler_restart_the_job_resumes(cluster, s3, bucket, proxy, lake, rows, tmp_path):
    job = slow_job(s3, bucket, proxy, lake, tmp_path, witnesses=30_000)
    cluster.stop()
    proxy.fault = lambda *_: None
    cluster.start_scheduler()
    add_worker(cluster)
    with pytest.raises(passglm.InputError, match="a restart forgets"):
        passglm.wait(job)
    fit = passglm.wait(passglm.submit(tmp_path / "job.toml"), timeout=120)
    assert fit.passes < 1
    assert_agrees(fit, exact_fit(FORMULA, rows, "binomial"))


def test_folders_that_a_worker_does_not_share(cluster, lake, tmp_path):
    """/proc/self/cwd is another folder in each process."""
    (tmp_path / "own").mkdir()
    add_worker(cluster, before=("env", "-C", str(tmp_path / "own")))
    with pytest.raises(passglm.InputError, match="do not share"):
        passglm.submit(FORMULA, lake, family="binomial", out="/proc/self/cwd/out")
    with pytest.warns(UserWarning, match="starts afresh"):
        job = passglm.submit(FORMULA, lake, family="binomial", out=tmp_path / "out", state="/proc/self/cwd/state")
    assert passglm.wait(job).rows == 96_000
    assert not [*tmp_path.glob("own/*/*"), *cluster.folder.glob("state/*")]


def test_a_worker_with_other_code_is_named_and_can_be_mended_while_it_runs(frame, tmp_path):
    """The cluster's environment has the libraries, and no passglm."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    (site / "libraries.pth").write_text(str(Path(np.__file__).parents[1]))
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with OwnCluster(tmp_path, 0, python=tmp_path / "env" / "bin" / "python", settings={"PYTHONPATH": ""}) as bare:
        bare.add_worker(nanny=True)
        bare.client.wait_for_workers(1, timeout=60)
        assert "has no working passglm" in refusal(frame, scheduler=bare.address)
        options = ["--no-index", "--no-deps", "--ignore-installed"]
        bare.client.register_plugin(PipInstall([str(next(tmp_path.glob("*.whl")))], options, restart_workers=True))
        assert logistic(frame, scheduler=bare.address).rows == len(frame)
        shutil.copytree(site, tmp_path / "older", ignore=shutil.ignore_patterns("__pycache__", "*.pth"))
        (tmp_path / "older" / "passglm" / "request.py").open("a").write("# another build\n")
        add_worker(bare, PYTHONPATH=str(tmp_path / "older"))
        assert "has passglm 0." in refusal(frame, scheduler=bare.address)


def test_no_scheduler_and_no_workers(cluster, frame, s3, bucket, proxy, lake, tmp_path):
    job = slow_job(s3, bucket, proxy, lake, tmp_path)
    cluster.kill(next(iter(cluster.workers)))
    until(lambda: passglm.status(job)["stage"] == "waiting for a worker")
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        with pytest.raises(passglm.TransientError, match="no workers for 1 s"):
            passglm.wait(job)
        assert passglm.cancel(job)["state"] == "cancelled"
        for address, cause in (
            (cluster.address, "no workers for 1 s"),
            ("tcp://127.0.0.1:1", "Cannot reach .* in 1 s"),
        ):
            with pytest.raises(passglm.TransientError, match=cause):
                logistic(frame, scheduler=address)
    assert "tcp://HOST:PORT" in refusal(frame, scheduler="htp://127.0.0.1:1")
    with Client(cluster.address, set_as_default=False) as closed:
        pass
    assert "closed" in refusal(frame, scheduler=closed)


def test_the_wide_route_gives_the_threaded_answer_on_a_cluster(cluster, lake, monkeypatch):
    monkeypatch.setitem(run._METHODS, "auto", fit_wide)
    there = passglm.fit(FORMULA, lake, **MODEL)
    monkeypatch.delenv("PASSGLM_SCHEDULER")
    pd.testing.assert_frame_equal(there.coefficients, passglm.fit(FORMULA, lake, **MODEL).coefficients)


def test_segments_and_an_integrated_term_can_be_submitted(cluster, rows, tmp_path):
    lake = write(rows[:20_000].assign(shop=np.arange(20_000) % 400), tmp_path / "lake" / "rows.parquet")
    segments = passglm.wait(passglm.submit("y ~ a + b", lake, by="g", out=tmp_path / "segments", **MODEL))
    for label, own in rows[:20_000].groupby("g"):
        assert_agrees(segments[label], exact_fit("y ~ a + b", own, "binomial"))
    fit = passglm.wait(passglm.submit("y ~ a + (1 | shop)", lake, out=tmp_path / "fit", **MODEL))
    assert (
        fit.to_dict()["parameters"]
        == passglm.fit("y ~ a + (1 | shop)", lake, **MODEL, scheduler=cluster.client).to_dict()["parameters"]
    )
