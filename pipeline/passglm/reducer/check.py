"""Step 5: how far the corrected mode and its standard errors can be from the exact ones, and what to read again."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from passglm.executor import Executor
from passglm.model.options import TOLERANCE, Options
from passglm.reducer.linear import Curvature
from passglm.reducer.mode import Mode, shifts_by_group
from passglm.reducer.objective import Evidence, Point
from passglm.reducer.parameter import CANCELLED
from passglm_workers.runtime import Array

#: The bound on a standard error's relative error. It widens with a wider tolerance.
SE_TOLERANCE = 0.02
# The chance that some coefficient lies beyond a bound: for `error_sd`, and for passing. For a single
# coefficient these are 1 and 3.3 standard errors.
LIKELY, UNLIKELY = 0.3, 0.001
# The witnesses' curvatures are all positive and skewed, so their noise has longer tails than a normal's.
_SE_TAILS = 1.5
# Groups are read again until a coefficient's noise is this far inside its bound.
_MARGIN = 4.0
# Groups with one centre count as equally noisy, unless they differ by this factor. Keeping those whose witnesses look
# quiet would keep those that missed the large terms, and their errors would add up.
_STANDS_OUT = 5.0
# Coefficients whose noise is traced to groups in one check, and that get a direction of their own.
_TRACED = 16
# A level's rows may move this far on average, and one witness twice as far, before their group is read again.
_MAX_SHIFT = 1.0
# Witnesses that miss this share of a coefficient's information cannot vouch for it. Its centres must then be
# within `_UNSEEN_DRIFT` sd of the mode, where the polynomials need no correction.
_UNSEEN, _UNSEEN_DRIFT = 0.75, 0.1
# Witnesses are drawn by their leverage on single columns, which can miss the few rows that tell nearly collinear
# ones apart. Past this variance inflation, they must measure the coefficient's information to `_COVERAGE`.
_INFLATED, _COVERAGE = 30.0, 0.05


@dataclass(frozen=True)
class Laplace:
    """The Gaussian that matches the posterior at its mode."""

    mode: Mode
    curvature: Curvature

    @cached_property
    def _cross(self) -> Array:
        """Covariances of the user's coefficients with the working ones."""
        return self.mode.point.objective.coding.to_user @ self.curvature.inverse

    @cached_property
    def covariance(self) -> Array:
        return self.mode.point.objective.coding.to_user @ self._cross.T

    @cached_property
    def se(self) -> Array:
        return np.sqrt(self.covariance.diagonal())

    @cached_property
    def influence(self) -> Array:
        """Design columns by coefficients: how far a unit of score moves each coefficient, in its sd."""
        return self.mode.point.objective.coding.basis @ self._cross.T / (self.se * self.mode.dispersion)

    @cached_property
    def row_variance(self) -> Array:
        """The variance of each witness's linear predictor."""
        objective = self.mode.point.objective
        basis = objective.coding.basis
        return objective.evidence.rows.forms(basis @ (basis @ self.curvature.inverse).T, alone=True)


@dataclass(frozen=True)
class Verdict:
    error_sd: float
    #: Groups to summarize again. The contract holds when there are none.
    stale: list[int]
    #: Directions over the design's columns that the next witnesses must cover.
    focus: list[Array]


def check(laplace: Laplace, options: Options, local: Executor) -> Verdict:
    point, evidence = laplace.mode.point, laplace.mode.point.objective.evidence
    if evidence.family.quadratic:
        losses = np.array([summary.polynomial.loss for summary in evidence.summaries])
        return Verdict(0.0, np.flatnonzero(CANCELLED * losses > max(point.loss, 0)).tolist(), [])
    rows = sum(summary.tally.rows for summary in evidence.summaries)
    if rows == evidence.witnesses.held.sum():
        return Verdict(0.0, [], [])

    # Each witness's share of the variance of the two corrections. x'Vx bounds the square of its influence.
    chance_left = point.objective.expanded * (1 - evidence.witnesses.probability)
    mode_noise = chance_left * point.missed_score**2
    influence, dispersion = laplace.influence, laplace.mode.dispersion

    def through(by_row: Array, less: Array | float = 0.0) -> Array:
        gram = evidence.rows.gram(by_row, len(influence)) - less
        return np.einsum("ij,ij->j", gram @ influence, influence)

    def se_errors() -> tuple[Array, Array]:
        noise = (
            chance_left
            * np.maximum(point.missed("curvature") ** 2, point.missed("information") ** 2)
            * laplace.row_variance
            / 4
        )
        return noise, through(noise)

    seen = evidence.weight * point.objective.centre_curvature
    tasks = [se_errors, lambda: through(mode_noise), lambda: through(seen, point.objective.polynomial.curvature)]
    (se_noise, se_variance), mode_variance, surplus = local.map(operator.call, [(task,) for task in tasks])

    pulls = np.array([s.polynomial.curvature @ (point.theta - s.polynomial.centre) for s in evidence.summaries])
    stale = _shifted(laplace, pulls)
    tolerance, uses_pearson = options.summary_tolerance, evidence.family.has_dispersion or options.errors == "quasi"
    se_tolerance = SE_TOLERANCE / _SE_TAILS * max(1.0, tolerance / TOLERANCE)
    if options.errors not in ("model", "quasi"):  # a sandwich has the curvature twice
        se_tolerance /= 2
    for noise, variance, bound in ((mode_noise, mode_variance, tolerance), (se_noise, se_variance, se_tolerance)):
        if worst_error(variance, UNLIKELY) > bound:
            worst = np.argsort(-variance)[:_TRACED]
            by_row = (noise * evidence.rows.times(influence[:, number]) ** 2 for number in worst)
            stale = _noisiest(evidence, by_row, bound, stale)
    for missed, bound in _other_errors(point, uses_pearson, tolerance, se_tolerance):
        if worst_error(np.array([chance_left @ missed**2]), UNLIKELY) > bound:
            stale = _noisiest(evidence, [chance_left * missed**2], bound, stale)

    blind = _blind(laplace, -surplus * dispersion, chance_left * seen**2)
    drift = np.abs(pulls @ influence[:, blind])
    drifting = drift.sum(0) > _UNSEEN_DRIFT
    stale |= (drift[:, drifting] > _UNSEEN_DRIFT / (2 * len(pulls))).any(1)
    # Scaled so that the squares of x.direction add up to about 1 over the lake, as a column's leverages do.
    typical_curvature = np.sqrt(dispersion * point.information[0, 0] / rows)
    focus = influence[:, blind[drifting][:_TRACED]] * typical_curvature
    return Verdict(worst_error(mode_variance, LIKELY), np.flatnonzero(stale).tolist(), list(focus.T))


def bound_to_fail(mode: Mode, growth: float, options: Options) -> Array:
    """Groups that the check will reject once the rows have grown by this factor, to be read with the rest.

    It goes by each level's own rows, as if no two columns were correlated. The constant stands for the dense columns.
    """
    point, evidence = mode.point, mode.point.objective.evidence
    stale = np.zeros(len(evidence.summaries), bool)
    if evidence.family.quadratic or not growth:
        return stale
    width, layout = len(point.theta), evidence.layout
    information = growth * mode.dispersion * point.objective.polynomial.curvature.diagonal()
    noise = point.objective.expanded * (1 - evidence.witnesses.probability) * point.missed_score**2
    variances = evidence.rows.totals(noise, width) / (information + 1)
    variances[layout.block_of < len(evidence.rows.values)] = variances[0]
    if not worst_error(variances, UNLIKELY) > options.summary_tolerance:
        return stale
    worst = np.argsort(-variances, kind="stable")[:_TRACED]
    columns = (number * (variances[number] != variances[0]) for number in worst)
    by_row = (noise * evidence.rows.times(1.0 * (np.arange(width) == k)) / (information[k] + 1) for k in columns)
    return _noisiest(evidence, by_row, options.summary_tolerance, stale)


def _other_errors(point: Point, uses_pearson: bool, tolerance: float, se_tolerance: float) -> list[tuple[Array, float]]:
    """Each witness's pull on the parameter, in its sd, and on all standard errors at once; each with its bound."""
    errors = [(point.missed("pearson") / (2 * abs(point.pearson)), se_tolerance / 2)] if uses_pearson else []
    if point.objective.family.is_shaped:
        errors.append((point.missed_by_precision[0] / np.sqrt(abs(point.by_precision[1])), tolerance))
    return errors


def worst_error(variances: Array, chance: float) -> float:
    """The distance that any of these normal errors exceeds with at most this chance."""
    scales = np.sqrt(2 * np.maximum(variances, 1e-300))
    low, high = 0.0, 5 * float(scales.max())
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if special.erfc(middle / scales).sum() > chance else (low, middle)
    return high


def _blind(laplace: Laplace, unseen: Array, noise: Array) -> Array:
    """The coefficients whose rows the witnesses do not cover."""
    point, evidence = laplace.mode.point, laplace.mode.point.objective.evidence
    influence = evidence.centred(laplace.influence, point.information[0]) * np.sqrt(laplace.mode.dispersion)
    blind = unseen > _UNSEEN
    for number in np.flatnonzero(
        np.einsum("i,ij,ij->j", point.information.diagonal(), influence, influence) > _INFLATED
    ):
        error = np.sqrt(noise @ np.square(evidence.rows.times(influence[:, number]) ** 2))
        blind[number] |= error > 2 * _COVERAGE or unseen[number] > _COVERAGE + 3 * error
    return np.flatnonzero(blind)


def _shifted(laplace: Laplace, pulls: Array) -> Array:
    """Groups whose centre is too far for the witnesses' estimate of their own error to be believed.

    A level's mean shift comes from the polynomial itself, so it shows even where no witness was drawn.
    """
    point, evidence = laplace.mode.point, laplace.mode.point.objective.evidence
    sums = np.array([summary.polynomial.curvature[0] for summary in evidence.summaries])
    counts = np.array([summary.tally.sums == summary.tally.squares for summary in evidence.summaries])
    level_shifts = np.divide(np.abs(pulls), sums, out=np.zeros_like(sums), where=counts & (sums > 0))
    return (level_shifts.max(1) > _MAX_SHIFT * np.median(point.unit)) | (shifts_by_group(point)[1] > 2 * _MAX_SHIFT)


def _noisiest(evidence: Evidence, by_row: Iterable[Array], bound: float, stale: Array) -> Array:
    """Adds the groups that remove the most noise for each row read, until each of these variances would pass."""
    shares = np.array([np.bincount(evidence.group, each, len(stale)) for each in by_row]).T
    rows = np.array([max(summary.tally.rows, 1) for summary in evidence.summaries])
    waves: dict[bytes, int] = {}
    dense = (summary.polynomial.centre[: evidence.layout.dense] for summary in evidence.summaries)
    wave, stale = np.array([waves.setdefault(centre.tobytes(), len(waves)) for centre in dense]), stale.copy()
    while (failing := shares[~stale].sum(0) > (bound / _MARGIN) ** 2).any() or not stale.any():
        noise = shares[:, failing if failing.any() else slice(None)].sum(1)
        usual = (np.bincount(wave, noise) / np.bincount(wave, rows))[wave]
        relief = np.where(
            (noise / rows > _STANDS_OUT * usual) | (_STANDS_OUT * noise / rows < usual), noise / rows, usual
        )
        stale[np.where(stale, -1, relief).argmax()] = True
    return stale
