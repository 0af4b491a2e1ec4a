"""Finds the mode of a model with an integrated term, and checks it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from passglm.levels.marginal import Given, Marginal
from passglm.model.priors import Prior, Scale
from passglm.reducer.check import LIKELY, UNLIKELY, Laplace, worst_error
from passglm.reducer.identifiability import checked_curvature, separation_error
from passglm.reducer.mode import EXACT
from passglm.reducer.null import NullModel
from passglm.reducer.objective import Evidence, Objective, Point
from passglm.reducer.parameter import CANCELLED, refuse_perfect_fit
from passglm.reducer.reducer import Answer, Centre, ReadAgain, Reducer, centre_at
from passglm_workers.levels.sums import LevelGuide, Spots
from passglm_workers.runtime import Array
from passglm_workers.summaries.summary import Summary, merge

# In sd: steps below this are the last. The second holds where it is plain already that the lake must be read again.
_SETTLED, _ROUGHLY = 0.1, 2.0
# So does this, of the scale's logarithm and of a typical row's predictor.
_NEAR = 0.03
_MAX_STEPS, _DIFFERENCE, _LONGEST_STEP = 60, 0.02, 0.7
# A curve must span this many sd of its level's effect, either way.
_COVERED = 2.5


@dataclass(frozen=True)
class Integrated:
    """The term at the mode, as the sampler and the table of levels need it."""

    given: Given
    laplace: Laplace
    prior: Scale

    @cached_property
    def _shift_variances(self) -> Array:
        return self.given.marginal.variances(
            self.laplace.mode.point.objective.coding.basis @ self.laplace.curvature.whitening
        )

    def slice(self, log_ratio: float) -> Array:
        """With the scale so much larger: the loss that a dispersion divides, the rest of it, and the score.

        The rest includes what the change in the coefficients' curvature would add, which the sampler holds fixed.
        """
        there = replace(self.given, scale=self.given.scale * math.exp(log_ratio)) if log_ratio else self.given
        rest = there.log_spread + 0.5 * self._shift_variances @ there.between
        score = there.score @ self.laplace.mode.point.objective.coding.basis
        return np.r_[there.loss / there.dispersion, rest, score / there.dispersion]

    @cached_property
    def newton(self) -> tuple[float, float, Array]:
        """A step in the scale's logarithm, that logarithm's sd, and how the working coefficients follow it."""
        moves = _DIFFERENCE * np.arange(-1, 2)
        slices = np.array(list(map(self.slice, moves)))
        prior = self.prior.distribution.log_density(self.given.scale * np.exp(moves)) + moves
        below, here, above = slices[:, :2].sum(1) - prior
        cross = (slices[2, 2:] - slices[0, 2:]) / (2 * _DIFFERENCE)
        follows = self.laplace.curvature.solve(cross)
        bend = (below + above - 2 * here) / _DIFFERENCE**2
        bend = max(bend - cross @ follows, bend / 20, 0.25)
        return (
            float(np.clip((below - above) / (2 * _DIFFERENCE * bend), -_LONGEST_STEP, _LONGEST_STEP)),
            bend**-0.5,
            follows,
        )

    def errors(self, chance: float) -> float:
        """The distance in sd that any coefficient, level or the scale exceeds with at most this chance."""
        given, marginal, levels = self.given, self.given.marginal, self.given.levels
        if marginal.family.quadratic:
            return 0.0 if CANCELLED * marginal.summary.polynomial.loss < given.loss else np.inf
        if marginal.is_rough or self.beyond.any():
            return np.inf
        sampled = 1 - marginal.witnesses.probability
        noise = (sampled * given.missed**2)[marginal.full] / marginal.full_chance
        variances = np.square(self.laplace.influence.T @ marginal.full_parts[0]) @ noise
        # Shifts within the levels bend their curves: by their mean square, and by the rows that are certain witnesses.
        curvature = marginal.weight * marginal.summed.curvature * (sampled > 0)
        square = float(curvature @ given.row_shift**2 / max(curvature.sum(), 1e-300))
        pulls = marginal.information * square / 2 + np.abs(marginal.by_level(given.missed_by_curve * (sampled == 0)))
        sd = np.sqrt(levels.variance + levels.shrinkage**2 * self._shift_variances)
        return max(worst_error(variances, chance), float(np.max(pulls * levels.variance / sd)), square / self.newton[1])

    @cached_property
    def beyond(self) -> Array:
        """How far each level's posterior reaches past its curve."""
        given = self.given
        reach = np.abs(given.drift) + _COVERED * np.sqrt(given.levels.variance)
        return np.maximum(reach - given.marginal.curves.spots.reach, 0) * (not given.marginal.family.quadratic)

    def next_guide(self, has_slope: bool) -> LevelGuide:
        marginal, levels = self.given.marginal, self.given.levels
        rows, squares = (np.append(each, each.sum()) for each in marginal.sums.totals.T[:2])
        sd = np.sqrt(levels.variance)
        known = zip((levels.mean, sd, levels.third / sd**3, self.beyond), (0, levels.scale, 0, 0), strict=True)
        spots = Spots.of(
            marginal.family, np.sqrt(squares / rows) if has_slope else None, *(np.append(*each) for each in known)
        )
        return LevelGuide(marginal.sums.keys, spots)


class LevelReducer(Reducer):
    """The levels' sums add only under one guide, so the centre stays where it is until the whole lake is read again."""

    #: The last scale and dispersion.
    _noise: tuple[float, float] | None = None

    def conclude(self, summaries: Sequence[Summary], centre: Centre) -> Answer | ReadAgain:
        design, dense = self._model.design, summaries[0].layout.dense
        assert centre.levels and design.integrated
        if others := [
            k for k, each in enumerate(summaries) if np.any(each.polynomial.centre[:dense] != centre.theta[:dense])
        ]:
            return ReadAgain(others, centre)  # a run was stopped between two guides
        summary = (merge(design, *summaries) if len(summaries) > 1 else summaries[0]).without_empty_levels()
        marginal = Marginal(summary, centre.theta, centre.levels, np.random.default_rng(self.options.seed))
        evidence, tally = Evidence([summary], self._family), summary.tally
        coding, prior = self._posed(evidence, tally, marginal.sums.totals[:, 1].sum() / tally.rows)
        found, is_settled = self._settle(marginal, replace(centre, position=None), prior)
        mode = found.laplace.mode
        conditional = Point(
            Objective(evidence, np.ones(1, bool), mode.point.theta, coding, centre.family), mode.point.position
        )
        refuse_perfect_fit(mode, tally, design)
        if not is_settled or found.errors(UNLIKELY) > self.options.summary_tolerance:
            moved = centre_at(replace(mode, point=conditional), tally, centre)
            guide = found.next_guide(bool(design.integrated.values))
            return ReadAgain(list(range(len(summaries))), replace(moved, levels=guide))
        null_deviance = NullModel(conditional).deviance(centre.level)
        return Answer(found.laplace, coding, mode.prior, tally, found.errors(LIKELY), null_deviance, centre, found)

    def _settle(self, marginal: Marginal, centre: Centre, prior: Prior) -> tuple[Integrated, bool]:
        """In turn, the coefficients at a fixed scale and a Newton step in the scale."""
        assert prior.integrated
        tally, coding = marginal.summary.tally, self._coding(marginal.summary.layout)
        variance = tally.response_scatter / tally.rows if self._family.has_dispersion else 1.0
        scale, dispersion = self._noise or (prior.integrated.value, variance)
        given = Given(marginal, marginal.within.centre, scale, dispersion)
        for _ in range(_MAX_STEPS):
            evidence = Evidence([given.as_summary()], self._family)
            mode = self._solve(centre, evidence, coding, prior, tally, EXACT)
            if mode.separation is not None:
                raise separation_error(
                    mode.separation, Evidence([marginal.summary], self._family), coding, tally, self._model.design
                )
            laplace, move = Laplace(mode, checked_curvature(mode.precision, coding)), mode.point.theta - given.theta
            scale = given.scale * math.sqrt(mode.dispersion / given.dispersion)
            found = Integrated(Given(marginal, mode.point.theta, scale, mode.dispersion), laplace, prior.integrated)
            if not mode.point.objective.trusted.all():
                return found, False
            self._noise, (step, sd, follows) = (scale, mode.dispersion), found.newton
            moved = np.sqrt(abs(move @ evidence.summaries[0].polynomial.curvature @ move) / mode.dispersion)
            size = max(moved / 10, abs(step) / sd)  # the coefficients' own step has been taken, and leaves far less
            if size < _SETTLED:
                return found, True
            is_near = size < _ROUGHLY or max(abs(step), moved / np.sqrt(marginal.information.sum())) < _NEAR
            if is_near and found.errors(LIKELY) > _ROUGHLY * self.options.summary_tolerance:
                break
            position = mode.point.position + step * follows
            centre = replace(centre, theta=coding.basis @ position, position=position)
            given = Given(marginal, centre.theta, scale * math.exp(step), mode.dispersion)
        return found, False
