"""Each case runs on rows held whole, and again through the polynomials."""

import numpy as np
import pytest

import passglm
from hard_lakes import CASES
from support import assert_mixed, logistic, refusal

ROWS = 60_000


@pytest.fixture(params=[None, 3_000], ids=["held", "compressed"])
def witnesses(request):
    return request.param


@pytest.fixture
def frame(rng):
    return CASES["ordinary"](ROWS, rng).frame


def test_collinear_columns_are_named_under_a_flat_prior(frame, witnesses):
    frame["c"] = 2 * frame["a"] - frame["b"] + 1
    frame["noise"] = np.sin(np.arange(ROWS))
    message = refusal(frame, "y ~ a + b + c + noise + g", prior="flat", witnesses=witnesses)
    assert "collinear: 'a', 'b', 'c'." in message


def test_nested_factors_are_collinear(frame, witnesses):
    frame["h"] = frame["g"].isin(["e", "f"]).map({True: "late", False: "early"})
    assert "'g[T.e]', 'g[T.f]', 'h[T.late]'." in refusal(frame, "y ~ a + g + h", prior="flat", witnesses=witnesses)


def test_a_constant_column_is_named(frame, witnesses):
    assert "'k'" in refusal(frame.assign(k=0.1), "y ~ a + k", prior="flat", witnesses=witnesses)


def test_a_cell_with_no_rows_is_named(frame, witnesses):
    frame["h"] = np.where((frame["a"] > 0) & (frame["g"] != "f"), "v", "u")
    assert "'g[T.f]:h[T.v]'" in refusal(frame, "y ~ g * h", prior="flat", witnesses=witnesses)


@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_a_proper_prior_shares_an_effect_between_copies(frame, witnesses, family):
    alone = passglm.fit("y ~ a", frame, family=family).coefficients.loc["a"]
    fit = passglm.fit("y ~ a + c", frame.assign(c=frame["a"]), family=family, witnesses=witnesses)
    np.testing.assert_allclose(fit.coefficients.loc[["a", "c"], "mode"], alone["mode"] / 2, atol=0.05 * alone["se"])
    assert_mixed(fit)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("level", ["b", "f"])
def test_a_level_with_no_events_is_separated(frame, witnesses, family, level):
    frame.loc[frame["g"] == level, "y"] = 0
    message = refusal(frame, family=family, prior="flat", witnesses=witnesses)
    assert "Separation" in message
    assert f"'g = {level}'" in message
    assert_mixed(passglm.fit("y ~ a + b + g", frame, family=family, witnesses=witnesses))


@pytest.mark.parametrize("seed", range(1, 8))
def test_the_witnesses_noise_does_not_hide_a_separated_reference(frame, seed):
    frame.loc[frame["g"] == "b", "y"] = 0
    assert "Separation" in refusal(frame, family="poisson", prior="flat", witnesses=3_000, seed=seed)


def test_complete_separation(frame, witnesses):
    frame["y"] = frame["a"] > 0.3
    message = refusal(frame, "y ~ a + b", prior="flat", witnesses=witnesses)
    assert "Separation" in message
    assert "'a'" in message
    assert_mixed(logistic(frame, "y ~ a + b", witnesses=witnesses))


def test_one_event_is_enough_to_end_separation(frame, witnesses):
    rare = np.flatnonzero(frame["g"] == "f")
    frame.loc[rare, "y"] = (rare == rare[-1]).astype(np.int8)
    fit = logistic(frame, "y ~ 0 + g", prior="flat", witnesses=witnesses).coefficients.loc["g[f]"]
    assert fit["mode"] == pytest.approx(-np.log(len(rare) - 1), abs=0.05 * fit["se"])


def test_a_response_with_no_events(frame, witnesses):
    assert "Separation" in refusal(frame.assign(y=0), prior="flat", witnesses=witnesses)
    assert "The response is 0 in every row used." in logistic(frame.assign(y=0), witnesses=witnesses).warnings


def test_a_perfect_linear_fit_is_refused(frame, witnesses):
    assert "the noise is 0" in refusal(frame.assign(y=3 * frame["a"] - 1), family="gaussian", witnesses=witnesses)
    assert "the noise is 0" in refusal(frame.assign(y=2.5), family="gaussian", witnesses=witnesses)


def test_fewer_rows_than_coefficients(frame):
    few = frame.head(3).assign(y=[0.3, 1.2, -0.4])
    formula = "y ~ a + b + I(a*b) + I(a**2)"
    assert "collinear" in refusal(few, formula, "gaussian", prior="flat")
    fit = passglm.fit(formula, few, family="gaussian")
    assert_mixed(fit)
    assert "no more rows than coefficients" in fit.warnings[0]


def test_sigma_needs_a_proper_prior_when_no_residual_is_left(frame):
    few = frame.head(3).assign(y=[0.3, 1.2, -0.4])
    assert "sigma has no posterior" in refusal(few, "y ~ a", "gaussian", prior=["flat", "sigma=flat"])
