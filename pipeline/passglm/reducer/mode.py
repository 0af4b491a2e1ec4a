"""Finds the mode of the compressed posterior at one value of the family's parameter, by Newton's method."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from passglm.model.priors import Prior
from passglm.reducer.identifiability import separates
from passglm.reducer.linear import Curvature
from passglm.reducer.objective import Objective, Point
from passglm_workers.errors import ConvergenceError
from passglm_workers.runtime import Array

# Bounds on the squared length of a Newton step in posterior sd, the "decrement".
EXACT, ROUGH = 1e-8, 1.0
_CLOSE_SHARE = 0.05
_FLAT, _ROUNDING_ONLY, _FAR = 1e-6, 1e-16, 1e3
# From here on, moves of a linear predictor are in its family's unit.
# A step that is negligible in sd, yet moves a linear predictor this far, is following a ridge to infinity.
_RUNNING_OFF, _SHORT = 0.1, 0.01
# A polynomial means nothing once its rows' predictors have moved this far, typically or at worst.
_TYPICAL_SHIFT, _WORST_SHIFT = 1.0, 5.0
_STRAIGHT = 1e-9
# The first step moves no predictor further than this. The bound grows for as long as it binds.
_FIRST_REACH = 4.0
# A row whose distance from the end of its link's range has fallen to this share of the typical one is at that end.
_AT_THE_END = 1e-7
# A factorization is reused for as long as each step cuts the decrement by this much.
_GOOD_PROGRESS = 0.1
_MAX_STEPS, _MAX_HALVINGS = 300, 60


@dataclass(frozen=True)
class Mode:
    point: Point
    prior: Prior
    #: The variance that scales the loss: 1, or Pearson's estimate for a family with a dispersion.
    dispersion: float = 1.0
    #: A direction along which the witnesses' likelihood rises for ever. The point is then far along it.
    separation: Array | None = None
    #: The likelihood rises up to the end of the link's range.
    out_of_range: bool = False

    def moved(self, step: Array) -> "Mode":
        return replace(self, point=Point(self.point.objective, self.point.position + step))

    @property
    def gradient(self) -> Array:
        return self.point.score / self.dispersion + self.prior.slope(self.point.position)

    def precision(self, information: Array | None = None, *, convex: bool = False) -> Array:
        """With the loss's own curvature, or with another over the design's columns."""
        data = self.point.objective.coding.project(self.point.information if information is None else information)
        data /= self.dispersion
        data += self.prior.curvature(self.point.position, convex=convex)
        return data

    def gain_over(self, other: "Mode") -> float:
        """How much higher the log-posterior is here."""
        prior = self.prior.gain(other.point.position, self.point.position)
        return (other.point.loss - self.point.loss) / self.dispersion + prior


class _Strayed(Exception):
    def __init__(self, groups: Array, mode: Mode) -> None:
        self.groups, self.mode = groups, mode


def find_mode(mode: Mode, accuracy: float) -> Mode:
    """Climbs from a start, and stops trusting each polynomial that is left too far behind."""
    while True:
        try:
            return _climb(mode, accuracy)
        except _Strayed as strayed:
            point, old = strayed.mode.point, mode.point.objective
            objective = Objective(old.evidence, old.trusted & ~strayed.groups, point.theta, old.coding, old.family)
            mode = replace(mode, point=Point(objective, point.position))


def shifts_by_group(point: Point) -> tuple[Array, Array]:
    """The root mean square, and the largest, of each group's witnesses' distances from their centres."""
    objective, evidence, sizes = point.objective, point.objective.evidence, np.abs(point.shift) / point.unit
    if objective.family.highest == 1:  # far into a tail the loss is a straight line, and any shift along it is exact
        bend = np.abs(point.terms.score - objective.centre_score) + np.abs(objective.centre_curvature * point.shift)
        sizes *= bend > _STRAIGHT
    if objective.family.is_shaped:
        then = objective.family.at(objective.family.precision - objective.change)
        sizes += objective.expanded * np.abs(
            np.log(objective.family.information(point.eta) / then.information(point.eta))
        )
    typical, worst = np.zeros((2, len(evidence.spans)))
    for group, span in enumerate(evidence.spans):
        if span.stop > span.start:
            typical[group] = np.sqrt(sizes[span] ** 2 @ evidence.weight[span] / evidence.weight[span].sum())
            worst[group] = sizes[span].max()
    return typical, worst


def _climb(mode: Mode, accuracy: float) -> Mode:
    objective, prior = mode.point.objective, mode.prior
    _require_trust(mode)
    curvature, reach, last = _first_factor(mode), _FIRST_REACH, np.inf
    # A centre is itself uncertain by a decrement of 1 for each coefficient, and its prior lets nothing run off.
    enough, short = (_CLOSE_SHARE * len(prior.pull) + ROUGH, _RUNNING_OFF) if accuracy >= ROUGH else (accuracy, _SHORT)
    if prior.positive.shape[0]:
        mode = mode.moved(curvature.bounded_step(0 * prior.pull, mode.point.position, prior.positive))
    for _ in range(_MAX_STEPS):
        point, gradient = mode.point, mode.gradient
        step = curvature.bounded_step(gradient, point.position, prior.positive)
        if gradient @ step > _GOOD_PROGRESS * last:
            curvature = _factor(mode)
            step = curvature.bounded_step(gradient, point.position, prior.positive)
        decrement = last = float(gradient @ step)
        moves = objective.evidence.rows.times(objective.coding.basis @ step) / point.unit
        move = float(np.abs(moves).max(initial=0))
        if move > _RUNNING_OFF and decrement < _FLAT and separates(step, moves, objective.evidence, prior):
            return replace(mode, separation=step)
        if objective.family.link.is_restricted and len(moves) and point.unit.min() < _AT_THE_END * point.unit.mean():
            return replace(mode, out_of_range=True)
        if (decrement < enough and move < short) or decrement < _ROUNDING_ONLY:
            if accuracy < ROUGH and objective.evidence.witnesses.held.all():  # an exact fit ends on a true Newton step
                step = _factor(mode).bounded_step(gradient, point.position, prior.positive)
            return mode.moved(step) if move < _RUNNING_OFF else mode
        if objective.family.link.is_restricted:  # a loss that is not convex can have a pit at the end of the range
            halfway = 2 * float(np.max(-moves * point.unit / point.eta, initial=0.5))
            step, decrement, move = step / halfway, decrement / halfway, move / halfway
        if move > reach:
            step, decrement, reach = step * reach / move, decrement * reach / move, 4 * reach
        mode = _line_search(mode, step, decrement)
        _require_trust(mode)
    raise ConvergenceError(
        "The search for the posterior's mode did not settle. Look for extreme values in the predictors, the "
        "response or the offset, which must be on the link's scale, or give the coefficients a narrower prior."
    )


def _line_search(start: Mode, step: Array, slope: float) -> Mode:
    mode = start.moved(step)
    # So small a gain would be lost in the rounding of the loss, and so short a step is safe.
    if slope < 1e-3 and not start.point.objective.family.link.is_restricted:
        return mode
    slack = 1e-11 * abs(start.point.loss) / start.dispersion
    for _ in range(_MAX_HALVINGS):
        if mode.gain_over(start) >= 1e-4 * slope - slack:
            break
        step, slope = step / 2, slope / 2
        mode = start.moved(step)
    # Down the side of an exponential Newton moves one unit at a time, and gains more than a parabola's half.
    if slope > _FAR and mode.gain_over(start) > 0.6 * slope and not start.prior.positive.shape[0]:
        for _ in range(8):
            further = start.moved(2 * (mode.point.position - start.point.position))
            if not further.gain_over(mode) > ROUGH:
                break
            mode = further
    return mode


def _require_trust(mode: Mode) -> None:
    typical, worst = shifts_by_group(mode.point)
    strayed = (typical > _TYPICAL_SHIFT) | (worst > _WORST_SHIFT)
    if strayed.any():
        raise _Strayed(strayed, mode)


def _first_factor(mode: Mode) -> Curvature:
    """Near their centres the polynomials' own curvature guides steps as well, and spares a sum over the witnesses."""
    point, objective = mode.point, mode.point.objective
    if np.count_nonzero(objective.expanded) > len(objective.expanded) / 2 and objective.family.link.is_natural:
        others = np.flatnonzero(~objective.expanded)
        information = objective.evidence.rows.take(others).gram(point.missed("curvature")[others], len(point.theta))
        information += objective.polynomial.curvature
        with suppress(np.linalg.LinAlgError):
            return Curvature(mode.precision(information))
    return _factor(mode)


def _factor(mode: Mode) -> Curvature:
    with suppress(np.linalg.LinAlgError):
        return Curvature(mode.precision())
    with suppress(np.linalg.LinAlgError):
        return Curvature(mode.precision(convex=True), 1e-10)
    point, evidence = mode.point, mode.point.objective.evidence
    _, worst = shifts_by_group(point)
    # The loss is not convex, or so flat that its curvature is all rounding, so take a step of Fisher scoring.
    if np.any(point.terms.curvature < 0) or not worst.max() > 0:
        weight = evidence.weight * np.maximum(point.terms.curvature, point.objective.family.information(point.eta))
        with suppress(np.linalg.LinAlgError):
            return Curvature(mode.precision(evidence.rows.gram(weight, len(point.theta)), convex=True), 1e-10)
    # The loss is convex, so a correction has overshot: the stalest polynomials are to blame.
    if worst.max() > 0:
        raise _Strayed(worst >= worst.max() / 2, mode)
    raise ConvergenceError("The posterior's curvature is not finite. Look for extreme values in the data.")
