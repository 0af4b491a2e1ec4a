"""Turns the summaries read so far into a centre for the next wave, or into the posterior's mode."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import TYPE_CHECKING

import numpy as np

from passglm.executor import Executor
from passglm.model.checks import require_fitting
from passglm.model.coding import Coding, build_coding
from passglm.model.formula import INTERCEPT, Model
from passglm.model.options import Options
from passglm.model.priors import Prior, build_prior, parse_priors, predictor_scale
from passglm.reducer.check import Laplace, bound_to_fail, check
from passglm.reducer.identifiability import (
    checked_curvature,
    is_proven,
    range_error,
    refuse_collinear_flat_columns,
    refuse_flat_parameter,
    separates,
    separation_error,
    spanning_gram,
)
from passglm.reducer.linear import Curvature
from passglm.reducer.mode import EXACT, ROUGH, Mode
from passglm.reducer.null import NullModel
from passglm.reducer.objective import Evidence, Objective, Point
from passglm.reducer.parameter import pearson_dispersion, refuse_constant_response, refuse_perfect_fit, solve
from passglm.reducer.scales import with_best_scales
from passglm_workers.design.layout import Layout, padded
from passglm_workers.errors import InputError
from passglm_workers.families import Family
from passglm_workers.levels.sums import LevelGuide
from passglm_workers.runtime import Array
from passglm_workers.summaries.summary import Summary, Tally

if TYPE_CHECKING:
    from passglm.levels.integrated import Integrated

# Part of a lake can be separated or lack events where the whole is not. These sd keep a centre moderate:
# of a level around its term's mean, and of a standardized slope.
_LEVEL_SD, _SLOPE_SD = 1.0, 5.0
# A start with more loss than this has overflowed on some outlier.
_OVERFLOWED = 1e30
# A few heavy witnesses can pull a fit to the edge of its link's range, so it takes this many reads to believe them.
_OUT_OF_RANGE_READS, _STEP_BACK = 4, 0.25
# Of one row's weight. Under a flat prior, a level with a single event has far more curvature.
_VANISHED, _MOST_TRIED = 1e-3, 8
_ROWS_PER_COLUMN, _LEAST_ROWS = 16, 20_000
# With more dense columns than this, single precision saves more than the test for it costs. Its errors of 1e-7 are
# harmless while no column has a smaller 1 - R^2 on the others.
_FEW_DENSE, _CONDITIONED = 24, 1e-3
# The shares of a start that are tried in turn, with the rest from the null model, until every row's loss is finite.
_KEPT_SHARES = (1, *(1 - 0.5**k for k in range(10, 1, -1)), *(0.5**k for k in range(1, 60)))


@dataclass(frozen=True)
class Centre:
    """The best point so far, over the design's columns and as working coefficients if it has those."""

    theta: Array
    #: At the best precision so far.
    family: Family
    #: The intercept of the null model.
    level: float
    position: Array | None = None
    #: Products in single precision would do no harm.
    is_well_conditioned: bool = False
    levels: LevelGuide | None = None


@dataclass(frozen=True)
class Answer:
    """A mode that meets the contract."""

    laplace: Laplace
    coding: Coding
    prior: Prior
    tally: Tally
    error_sd: float
    null_deviance: float
    centre: Centre
    integrated: "Integrated | None" = None


@dataclass(frozen=True)
class ReadAgain:
    stale: list[int]
    centre: Centre
    focus: Sequence[Array] = ()
    #: What the witnesses suggest is wrong with the model, which the next read may prove.
    suspicion: InputError | None = None


class Reducer:
    def __init__(self, model: Model, options: Options, local: Executor) -> None:
        self._model, self.options, self._local = model, options, local
        self._requests, self._family = parse_priors(options.priors), model.design.family
        self._parameter = self._family.parameter.name if self._family.parameter else None
        self._coded: tuple[Layout, Coding] | None = None
        self._scales: list[float] = []
        self._identified, self._times_out_of_range = False, 0

    def steer(
        self, summaries: Sequence[Summary], anchor: Summary | None, centre: Centre, rows: int = 0
    ) -> tuple[Centre, Array]:
        """A centre from part of the lake. `anchor` is the chains' sample, which spans the rest.

        Also says which summaries are too noisy already for a lake of so many `rows`.
        """
        evidence = Evidence(summaries, self._family, anchor)
        tally = total_tally([*summaries, anchor] if anchor else summaries)
        if tally.response_scatter == 0 and self._family.parameter and not self._family.quadratic:
            return centre, np.zeros(len(summaries), bool)  # these rows say nothing of the noise
        coding = self.coding(evidence.layout)
        prior = build_prior(self._requests, coding, tally, self._family, self._parameter)
        ridge = _ridge(evidence.layout, tally, self._model.design.valued_blocks)
        ridge = coding.project(ridge) / predictor_scale(self._family, tally)[1] ** 2
        prior = replace(prior, ridge=ridge, proper=coding.to_user)
        mode = self._solve(centre, evidence, coding, prior, tally, ROUGH)
        centre = replace(_centre_at(mode, tally, centre), is_well_conditioned=_is_well_conditioned(mode))
        return centre, bound_to_fail(mode, rows / tally.rows, self.options)

    def conclude(self, summaries: Sequence[Summary], centre: Centre) -> Answer | ReadAgain:
        """The mode from summaries of the whole lake, if its error is within the contract."""
        evidence, tally, design = Evidence(summaries, self._family), total_tally(summaries), self._model.design
        coding, prior = self._posed(evidence, tally)
        mode = self._solve(centre, evidence, coding, prior, tally, EXACT)
        refuse_perfect_fit(mode, tally, design)
        centre = _centre_at(mode, tally, centre)
        sound = mode.point.objective.trusted & [not summary.further.outside for summary in summaries]
        if (separation := _separation(mode, tally)) is not None:
            error = separation_error(separation, evidence, coding, tally, design)
            if is_proven(separation, evidence, coding):
                raise error
            return ReadAgain(list(range(len(summaries))), centre, suspicion=error)
        if mode.out_of_range:
            self._times_out_of_range += 1
            if evidence.witnesses.held.sum() == tally.rows or self._times_out_of_range == _OUT_OF_RANGE_READS:
                raise range_error(design)
            return ReadAgain(list(range(len(summaries))), centre, suspicion=range_error(design))
        if not sound.all():
            return ReadAgain(np.flatnonzero(~sound).tolist(), centre)

        laplace = Laplace(mode, checked_curvature(mode.precision, coding))
        verdict = check(laplace, self.options, self._local)
        if verdict.stale:
            return ReadAgain(
                verdict.stale, replace(centre, is_well_conditioned=_is_well_conditioned(mode)), verdict.focus
            )
        null_deviance = NullModel(mode.point).deviance(centre.level)
        return Answer(laplace, coding, mode.prior, tally, verdict.error_sd, null_deviance, centre)

    def _posed(self, evidence: Evidence, tally: Tally) -> tuple[Coding, Prior]:
        """The first time, it refuses a model that has no posterior."""
        coding = self.coding(evidence.layout)
        prior = build_prior(self._requests, coding, tally, self._family, self._parameter)
        if not self._identified:
            require_fitting(self.options, self._model, coding, tally, self._parameter)
            refuse_constant_response(tally, self._model.design)
            if not prior.is_proper:
                refuse_collinear_flat_columns(spanning_gram(evidence), coding, prior)
            refuse_flat_parameter(prior, tally, self._family)
            self._identified = True
        return coding, prior

    def coding(self, layout: Layout) -> Coding:
        if self._coded is None or self._coded[0].cells != layout.cells:
            self._coded = layout, build_coding(self._model, layout)
        return self._coded[1]

    def _solve(
        self, centre: Centre, evidence: Evidence, coding: Coding, prior: Prior, tally: Tally, accuracy: float
    ) -> Mode:
        """A climb that ends at the edge of the link's range is tried again from the null model, and then steps back."""
        prior = prior.at_scales(self._scales) if self._scales else prior
        mode = solve(self._start(centre, evidence, coding, prior, tally), tally, accuracy)
        if not mode.out_of_range:
            mode = with_best_scales(mode, lambda start: solve(start, tally, accuracy))
            self._scales = [scale.value for scale in mode.prior.scales]
            return mode
        null = Centre(np.array([self._family.predictor(tally.response_mean)]), centre.family, centre.level)
        start = self._start(null, evidence, coding, prior, tally)
        mode = solve(start, tally, accuracy)
        return mode.moved(_STEP_BACK * (start.point.position - mode.point.position)) if mode.out_of_range else mode

    def _start(self, centre: Centre, evidence: Evidence, coding: Coding, prior: Prior, tally: Tally) -> Mode:
        """The centre's linear predictors, drawn towards the null model's if they overflow or leave the link's range."""
        rows, family, width = evidence.rows, centre.family, evidence.layout.width
        position = centre.position
        if position is None or len(centre.theta) != width:  # a new level can change the reference
            position = _projected(centre.theta, evidence, coding)

        def is_usable(eta: Array) -> bool:
            return family.quadratic or family.loss(rows.response, eta + rows.offset).max(initial=0) < _OVERFLOWED

        if not is_usable(eta := rows.times(coding.basis @ position)):
            level = family.predictor(tally.response_mean) - rows.offset.min() * family.link.is_restricted
            null = _projected(np.array([level]), evidence, coding)
            null_eta = rows.times(coding.basis @ null)
            share = next((share for share in _KEPT_SHARES if is_usable(null_eta + share * (eta - null_eta))), None)
            if share is None and family.link.is_restricted:
                raise range_error(self._model.design)
            position = null + (share or 0) * (position - null)
        trusted = np.ones(len(evidence.summaries), bool)
        mode = Mode(Point(Objective(evidence, trusted, coding.basis @ position, coding, family), position), prior)
        if family.has_dispersion and not family.quadratic:
            sampled = evidence.weight @ mode.point.terms.pearson / tally.rows
            mode = replace(mode, dispersion=max(pearson_dispersion(mode, tally), 1e-3 * float(sampled)))
        return mode


def _projected(theta: Array, evidence: Evidence, coding: Coding) -> Array:
    """The working coefficients whose linear predictors are nearest."""
    rows, width = evidence.rows, evidence.layout.width
    if evidence.witnesses.held.all():  # no polynomial's centre has to be met again, so a rough start will do
        rows = rows.take(np.arange(0, len(rows), 1 + len(rows) // (_ROWS_PER_COLUMN * width + _LEAST_ROWS)))
    gram = rows.gram(np.ones(len(rows)), width) if len(rows) else evidence.summaries[0].polynomial.curvature
    return Curvature(coding.project(gram), 1e-9).solve(coding.basis.T @ (gram @ padded(theta, width)))


def _separation(mode: Mode, tally: Tally) -> Array | None:
    """The climb's own finding. Or, since the witnesses' noise can halt a climb, a level with next to no curvature."""
    objective, evidence = mode.point.objective, mode.point.objective.evidence
    if mode.separation is not None or mode.prior.is_proper or not objective.family.can_separate:
        return mode.separation
    is_level = (evidence.layout.block_of >= len(evidence.rows.values)) & (tally.squares > 0)
    is_flat = mode.point.information.diagonal() < _VANISHED * evidence.rows.weight.min(initial=np.inf)
    for cell in np.flatnonzero(is_level & is_flat)[:_MOST_TRIED]:
        step = _projected(1.0 * (np.arange(len(is_level)) == cell), evidence, objective.coding)
        moves = evidence.rows.times(objective.coding.basis @ step)
        for sign in (-1, 1):
            if np.abs(moves).max(initial=0) > 0.5 and separates(sign * step, sign * moves, evidence, mode.prior):
                return sign * step
    return None


def _is_well_conditioned(mode: Mode) -> bool:
    """A Gaussian loss has no witnesses to put right what is lost."""
    objective = mode.point.objective
    if len(objective.evidence.rows.dense) > _FEW_DENSE and not objective.family.quadratic:
        with suppress(np.linalg.LinAlgError):
            return Curvature(mode.precision()).least_pivot > _CONDITIONED
    return False


def _centre_at(mode: Mode, tally: Tally, last: Centre) -> Centre:
    """With centred blocks, so that a level met later starts at the average one."""
    point, objective = mode.point, mode.point.objective
    level = NullModel(point).best_level(last.level) if INTERCEPT in objective.coding.names else 0.0
    return Centre(objective.evidence.centred(point.theta, tally.sums), objective.family, level, point.position)


def total_tally(summaries: Sequence[Summary]) -> Tally:
    return reduce(add, (summary.tally for summary in summaries))


def _ridge(layout: Layout, tally: Tally, valued_blocks: int) -> Array:
    ridge = np.diag(tally.squares / tally.rows / _SLOPE_SD**2)
    ridge[0, 0] = 0  # the constant carries the response's level, however far from 0 that is
    for block in range(valued_blocks, layout.block_of.max() + 1):
        cells = np.flatnonzero(layout.block_of == block)
        ridge[np.ix_(cells, cells)] = (np.eye(len(cells)) - 1 / len(cells)) / _LEVEL_SD**2
    return ridge
