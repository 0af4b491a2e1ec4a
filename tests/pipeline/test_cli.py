import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest

import passglm
from hard_lakes import CASES
from passglm.cli import main
from support import logistic, write

PASSGLM = [sys.executable, "-m", "passglm"]
MODEL = ["--formula", "y ~ a + b + g", "--family", "binomial"]


@pytest.fixture
def file(frame, tmp_path):
    return str(write(frame, tmp_path / "data.parquet"))


def test_json_is_the_python_answer_and_all_that_is_printed(file, tmp_path):
    arguments = ["fit", file, *MODEL, "--prior", "flat", "--seed", "3", "--json", "--out", tmp_path / "fit"]
    fresh = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "compiled")}
    first, done = (
        subprocess.run([*PASSGLM, *arguments], capture_output=True, text=True, check=True, env=fresh) for _ in range(2)
    )
    printed = json.loads(done.stdout)
    assert first.stderr.count("compiling") == 1
    assert done.stderr == ""
    assert printed == logistic(file, prior="flat", seed=3).to_dict() == passglm.load(tmp_path / "fit").to_dict()
    designed = {"rows", "dropped", "passes", "error_sd", "parameters", "deviance", "dispersion", "chains", "warnings"}
    assert designed <= printed.keys()
    assert list(printed["coefficients"]["a"]) == ["mode", "se", "mean", "sd", "q05", "q95", "ess", "rhat"]


def test_the_demo_prints_a_table(capsys):
    assert main(["demo"]) == 0
    table = capsys.readouterr().out
    for expected in ("327,346 used, 9,430 dropped", "carrier[T.AA]", "normal(0, 2.5)", "error_sd", "passes", "Chains"):
        assert expected in table


def test_bad_input_is_one_paragraph_and_exit_code_2(tmp_path):
    done = subprocess.run([*PASSGLM, "fit", tmp_path / "nowhere", *MODEL], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("passglm: error: The source")
    assert done.stderr.count("\n") == 1


def test_labels_cannot_send_control_codes_to_the_terminal(frame, tmp_path, capsys):
    frame["g"] = frame["g"].replace("f", "f\x1b[2J\n")
    assert main(["fit", str(write(frame, tmp_path / "data.parquet")), *MODEL]) == 0
    assert "g[T.f\\x1b[2J\\n]" in capsys.readouterr().out


def test_draws_is_a_minimum(file):
    assert np.prod(logistic(file, draws=9_001).draws.shape[:2]) >= 9_001
    assert logistic(file, draws=1).coefficients["ess"].min() >= 1_000


def test_a_terminal_gets_progress_and_ctrl_c_stops_the_job(rng, tmp_path):
    lake = CASES["ordinary"](300_000, rng).write(tmp_path / "lake")
    terminal, side = pty.openpty()
    command = [*PASSGLM, "fit", lake, *MODEL, "--draws", "1000000", "--out", tmp_path / "fit"]
    with subprocess.Popen(command, stderr=side, stdout=subprocess.PIPE) as process:
        os.close(side)
        shown = b""
        while b"summarizing" not in shown:
            shown += os.read(terminal, 4096)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[0] == b""
    shown += os.read(terminal, 65536)
    os.close(terminal)
    assert process.returncode == 130
    assert b"Traceback" not in shown
    assert not (tmp_path / "fit").exists()


def test_a_local_fit_opens_no_socket(file):
    script = (
        "import sys; sys.addaudithook(lambda event, _: event in ('socket.bind', 'socket.connect') and print(event));"
        "import passglm; passglm.fit('y ~ a', sys.argv[1], family='binomial', witnesses=1000); print('done')"
    )
    assert subprocess.check_output([sys.executable, "-c", script, file], text=True) == "done\n"


def test_the_worker_package_needs_no_driver():
    script = (
        "import importlib, pkgutil, sys, passglm_workers as package;"
        "[importlib.import_module(m.name) for m in pkgutil.walk_packages(package.__path__, 'passglm_workers.')];"
        "print(sorted({'dask', 'emcee', 'passglm'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize("option", ["--where", "--by", "--offset", "--formula"])
def test_an_option_of_one_value_is_not_given_two(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "lake", option, "a > 0", option, "b > 0"])
    assert f"{option}: takes one value" in capsys.readouterr().err
