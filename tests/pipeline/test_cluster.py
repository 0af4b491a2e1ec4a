"""A real cluster of two processes, on loopback."""

import json

import dask
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream

from hard_lakes import CASES
from passglm.cli import main
from support import assert_same_estimates, logistic, refusal, shops, write

WITNESSES, SHOPS = 4_000, shops("binomial")


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def case():
    return CASES["reference_level_last"](200_000, np.random.default_rng(5))


@pytest.fixture(scope="module")
def lake(case, tmp_path_factory):
    return case.write(tmp_path_factory.mktemp("lake"))


@pytest.fixture(scope="module")
def threaded(lake):
    return logistic(lake, witnesses=WITNESSES)


def test_two_processes_give_the_threaded_answer_to_the_bit(client, lake, threaded):
    with get_task_stream(client) as stream:
        fit = logistic(lake, witnesses=WITNESSES, scheduler=client)
    assert fit.to_dict() == threaded.to_dict()
    np.testing.assert_array_equal(fit.draws, threaded.draws)
    assert len({task["worker"] for task in stream.data if "summarize" in str(task["key"])}) == 2


@pytest.mark.parametrize("options", [{"method": "chebyshev", "degree": 6}, {"method": "isgd"}], ids=str)
def test_the_other_methods_give_their_threaded_answers(client, lake, options):
    there, here = (logistic(lake, scheduler=scheduler, **options).to_dict() for scheduler in (client, None))
    assert there | {"passes": 0} == here | {"passes": 0}  # each worker reads the chains' rows for itself


def test_several_large_terms_give_the_threaded_answer(client):
    there, here = (logistic(SHOPS, "y ~ (1 + x || shop:g)", scheduler=each, draws=1) for each in (client, None))
    assert there.to_dict() == here.to_dict()
    assert here.error_sd is None


@pytest.mark.parametrize("threads", [1, 5])
def test_the_number_of_threads_changes_nothing(lake, threaded, threads):
    with dask.config.set(num_workers=threads):
        assert logistic(lake, witnesses=WITNESSES).to_dict() == threaded.to_dict()


def test_the_seed_matters(lake, threaded):
    assert not np.array_equal(logistic(lake, witnesses=WITNESSES, seed=1).draws, threaded.draws)


def test_an_active_client_is_used(cluster, case):
    expected = logistic(case.frame, witnesses=WITNESSES)
    with Client(cluster) as client, get_task_stream(client) as stream:
        assert logistic(case.frame, witnesses=WITNESSES).to_dict() == expected.to_dict()
    assert any("summarize" in str(task["key"]) for task in stream.data)


def test_an_address_on_the_command_line(cluster, lake, threaded, capsys):
    model = ["--formula", "y ~ a + b + g", "--family", "binomial", "--witnesses", str(WITNESSES)]
    assert main(["fit", str(lake), *model, "--scheduler", cluster.scheduler_address, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == threaded.to_dict()


def test_a_rewritten_file_is_read_afresh_and_its_errors_come_back(client, frame, tmp_path):
    path = write(frame, tmp_path / "data.parquet")
    assert logistic(path, scheduler=client).rows == len(frame)
    assert logistic(write(frame[:500], path), scheduler=client).rows == 500
    assert "The response 'y' is 2" in refusal(write(frame.assign(y=2), path), scheduler=client)


def test_a_dask_frame_is_computed_on_the_workers(client, frame):
    lazy = dd.from_pandas(frame, npartitions=4)
    assert_same_estimates(logistic(lazy[lazy["a"] > 0], scheduler=client), logistic(frame, where="a > 0"))
