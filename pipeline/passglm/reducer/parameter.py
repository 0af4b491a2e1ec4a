"""The mode together with the family's own parameter. The two are nearly independent, so they are found in turn."""

from dataclasses import replace

import numpy as np

from passglm.reducer.linear import Curvature
from passglm.reducer.mode import Mode, find_mode
from passglm_workers.design.layout import Design
from passglm_workers.errors import ConvergenceError, InputError
from passglm_workers.summaries.summary import Tally

# Residuals below 1e-13 of the response are rounding errors.
_ROUNDING = 1e-26
#: A sum of squares that cancels to this share of its size has lost half of its digits.
CANCELLED = 1e-8
_SETTLED, _MAX_STEPS = 1e-7, 200


def solve(start: Mode, tally: Tally, accuracy: float) -> Mode:
    family = start.point.objective.family
    if family.quadratic:
        return _least_squares(start, tally)
    mode, update = start, _next_precision if family.is_shaped else _next_dispersion
    for _ in range(_MAX_STEPS):
        mode = find_mode(mode, accuracy)
        if family.parameter is None or mode.separation is not None or mode.out_of_range:
            return mode
        mode, settled = update(mode, tally, accuracy)
        if settled:
            return mode
    raise ConvergenceError(
        f"The {family.name} family's own parameter did not settle. Check that the predictors do not give the "
        "response away, and that the response is not nearly constant."
    )


def pearson_dispersion(mode: Mode, tally: Tally) -> float:
    return max(mode.point.pearson / max(tally.rows - len(mode.point.position), 1), 1e-200)


def _next_dispersion(mode: Mode, tally: Tally, accuracy: float) -> tuple[Mode, bool]:
    """Pearson's, as in R. It moves the mode only by the weight that it gives the prior."""
    # Part of a lake can give a correction that overshoots.
    dispersion = max(pearson_dispersion(mode, tally), 1e-3 * mode.dispersion)
    settled = abs(np.log(dispersion / mode.dispersion)) < 0.1 * accuracy**0.25
    return replace(mode, dispersion=dispersion), settled


def _next_precision(mode: Mode, tally: Tally, accuracy: float) -> tuple[Mode, bool]:
    """A Newton step in its logarithm, towards R's maximum of the likelihood times any prior that the user gave."""
    family, (slope, bend) = mode.point.objective.family, mode.point.by_precision
    assert family.parameter
    precision, power, prior = family.precision, family.parameter.power, mode.prior.parameter
    slope, bend = precision * slope, precision * (slope + precision * bend)
    if family.of_residual:  # each coefficient uses up a row, or a few rows could be fitted exactly with no scale left
        slope += min(len(mode.point.position), tally.rows - 1)
    if prior and mode.prior.parameter_given:
        value = np.array(precision**power)
        prior_slope, _, prior_bend = prior.slopes(value)
        slope, bend = slope - float(power * value * prior_slope), bend + float((power * value) ** 2 * prior_bend)
    step = -slope / max(bend, abs(slope), 1e-300)
    if -slope * step < np.sqrt(accuracy):
        return mode, True
    return replace(mode, point=mode.point.at_precision(precision * np.exp(step))), False


def least_dispersion(tally: Tally) -> float:
    return max(_ROUNDING * (tally.response_mean**2 + tally.response_scatter / tally.rows), 1e-200)


def _least_squares(mode: Mode, tally: Tally) -> Mode:
    """Alternates between the coefficients and Pearson's dispersion, RSS / (rows - effective coefficients)."""
    information, prior, count = mode.point.information, mode.prior, len(mode.point.position)
    variance, floor = tally.response_scatter / tally.rows, least_dispersion(tally)
    # With no residual degrees of freedom, one imaginary residual of the response's own size keeps it defined.
    imaginary = float(tally.rows <= count)
    mode = replace(mode, dispersion=max(min(variance, 2 * mode.point.loss / tally.rows), 1e-6 * variance, floor))
    for number in range(_MAX_STEPS):
        curvature, gradient = Curvature(mode.precision(information, convex=True)), mode.gradient
        step = curvature.bounded_step(gradient, mode.point.position, prior.positive)
        mode, previous = mode.moved(step), mode.dispersion
        shrinkage = prior.curvature(mode.point.position, convex=True)
        effective = count - np.vdot(curvature.inverse, shrinkage) if shrinkage.any() else count
        freedom = max(tally.rows - effective + imaginary, 1)
        mode = replace(mode, dispersion=max((2 * mode.point.loss + imaginary * variance) / freedom, floor))
        if (
            number
            and abs(mode.dispersion / previous - 1) < _SETTLED
            and not (prior.curved and gradient @ step > _SETTLED)
        ):
            break
    return mode


def refuse_constant_response(tally: Tally, design: Design) -> None:
    family = design.family
    if tally.response_scatter == 0 and (family.has_dispersion or family.of_residual):
        raise _no_noise(design)


def refuse_perfect_fit(mode: Mode, tally: Tally, design: Design) -> None:
    """Sound only when the polynomials' own losses are small too, since their difference can be all rounding."""
    if design.family.quadratic:
        at_centres = sum(summary.polynomial.loss for summary in mode.point.objective.evidence.summaries)
        floor = least_dispersion(tally)
        if mode.dispersion <= floor and at_centres <= 1e6 * floor * tally.rows:
            raise _no_noise(design)


def _no_noise(design: Design) -> InputError:
    return InputError(
        f"The response {design.response_text!r} is constant or an exact function of the predictors, so the noise is 0 "
        "and there is no posterior. Remove the predictor that gives it away."
    )
