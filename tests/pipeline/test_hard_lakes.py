"""Small copies of the hard lakes, with few enough witnesses that the polynomials do the work."""

import numpy as np
import pandas as pd
import pytest

import passglm
from exact import exact_fit
from hard_lakes import CASES
from support import assert_agrees, logistic

ROWS, WITNESSES = 100_000, 4_000


@pytest.mark.parametrize("seed", [11, 12])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_an_exact_fit(name, seed, tmp_path):
    case = CASES[name](ROWS, np.random.default_rng(seed))
    lake = case.write(tmp_path)
    fit = passglm.fit(case.formula, lake, family=case.family, prior="flat", witnesses=WITNESSES, seed=seed)
    assert_agrees(fit, exact_fit(case.formula, case.frame, case.family))


def test_an_ordinary_lake_takes_about_one_read(rng, tmp_path):
    fit = logistic(CASES["ordinary"](1_000_000, rng).write(tmp_path))
    assert 1 <= fit.passes <= 1.3
    assert 0 < fit.error_sd < 0.05
    assert fit.chains["decorrelated"]


def test_a_tighter_tolerance_is_met(rng, tmp_path):
    case = CASES["sorted_by_feature"](ROWS, rng)
    fit = logistic(case.write(tmp_path), prior="flat", witnesses=WITNESSES, tolerance=1e-5)
    assert exact_fit(case.formula, case.frame, case.family).errors(fit.coefficients)[0] <= 1e-5


def test_error_sd_is_of_the_size_of_the_true_error(rng, tmp_path):
    case = CASES["sorted_by_feature"](ROWS, rng)
    lake, exact = case.write(tmp_path), exact_fit(case.formula, case.frame, case.family)
    fits = [logistic(lake, prior="flat", witnesses=1_000, tolerance=5, seed=seed) for seed in range(15)]
    ratios = np.array([fit.error_sd / exact.errors(fit.coefficients)[0] for fit in fits])
    assert 1 / 3 < np.median(ratios) < 3
    assert np.count_nonzero(ratios < 1 / 3) <= 1


def test_an_error_that_stays_above_the_tolerance_fails_the_job(rng, tmp_path, monkeypatch):
    monkeypatch.setattr("passglm.driver.job.MAX_CHECKS", 1)
    with pytest.raises(passglm.ConvergenceError, match="above the tolerance"):
        logistic(CASES["sorted_by_feature"](ROWS, rng).write(tmp_path), witnesses=WITNESSES, tolerance=1e-9)


@pytest.mark.parametrize("apart", [1.0, 1e-4])
def test_many_dense_columns_lose_nothing_to_single_precision(apart, rng):
    frame = pd.DataFrame(rng.normal(size=(60_000, 30))).add_prefix("x")
    frame["x1"] = frame["x0"] + apart * frame["x1"]
    frame["y"] = 1 * (rng.logistic(size=len(frame)) < frame["x0"] - frame["x2"])
    fit = passglm.fit("y ~ .", frame, family="binomial", prior="flat", witnesses=10_000)
    assert_agrees(fit, exact_fit("y ~ " + " + ".join(frame.columns[:-1]), frame, "binomial"))
