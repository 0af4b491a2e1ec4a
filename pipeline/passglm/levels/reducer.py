"""Finds the mode of a model with an integrated term, and checks it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from passglm.levels.integrated import LONGEST_STEP, Integrated
from passglm.levels.marginal import Given, Marginal
from passglm.model.groups import refuse_giveaway, refuse_lone_rows
from passglm.model.priors import Prior
from passglm.reducer.check import LIKELY, UNLIKELY, Laplace
from passglm.reducer.identifiability import checked_curvature, separation_error
from passglm.reducer.linear import NotPositive
from passglm.reducer.mode import EXACT
from passglm.reducer.null import NullModel
from passglm.reducer.objective import Evidence, Objective, Point
from passglm.reducer.reducer import Answer, Centre, ReadAgain, Reducer
from passglm_workers.errors import ConvergenceError
from passglm_workers.summaries.summary import Summary, merge

# In sd: steps below this are the last. The second holds where it is plain already that the lake must be read again.
_SETTLED, _ROUGHLY = 0.1, 2.0
# So does this, of the scale's logarithm and of a typical row's predictor.
_NEAR = 0.03
_MAX_STEPS = 60


class LevelReducer(Reducer):
    """The levels' sums add only under one guide, so the centre stays where it is until the whole lake is read again."""

    #: The last scale and dispersion.
    _noise: tuple[float, float] | None = None

    def conclude(self, summaries: Sequence[Summary], centre: Centre) -> Answer | ReadAgain:
        design, guide = self._model.design, centre.levels
        assert guide and design.integrated
        if others := [k for k, each in enumerate(summaries) if each.levels and each.levels.serial != guide.serial]:
            return ReadAgain(others, centre)  # a run was stopped between two guides
        summary = (merge(design, *summaries) if len(summaries) > 1 else summaries[0]).without_empty_levels()
        marginal = Marginal(summary, centre.theta, guide, np.random.default_rng(self.options.seed))
        evidence, tally = Evidence([summary], self._family), summary.tally
        refuse_lone_rows(design, design.integrated, len(marginal.means), tally.rows)
        coding, prior = self._posed(evidence, tally)
        given, found = self._settle(marginal, replace(centre, position=None), prior)
        objective = Objective(evidence, np.ones(1, bool), given.theta, coding, centre.family)
        null = NullModel(Point(objective, found.laplace.mode.point.position if found else np.zeros(len(coding))))
        if found and found.errors(UNLIKELY) <= self.options.summary_tolerance:
            figures = found.errors(LIKELY), null.deviance(centre.level)
            return Answer(found.laplace, coding, found.laplace.mode.prior, tally, *figures, centre, found)
        theta, level = evidence.centred(given.theta, tally.sums), null.best_level(centre.level)
        moved = Centre(theta, centre.family, level, levels=given.next_guide(found.widest if found else given))
        return ReadAgain(list(range(len(summaries))), moved)

    def _settle(self, marginal: Marginal, centre: Centre, prior: Prior) -> tuple[Given, Integrated | None]:
        """In turn, the coefficients at a fixed scale and a Newton step in the scale.

        Gives the last sound point, and the term there unless the search broke off.
        """
        assert prior.integrated
        tally, coding, design = marginal.summary.tally, self.coding(marginal.summary.layout), self._model.design
        variance = tally.response_scatter / tally.rows if self._family.has_dispersion else 1.0
        given = sound = Given(marginal, marginal.within.centre, *(self._noise or (prior.integrated.value, variance)))
        for _ in range(_MAX_STEPS):
            refuse_giveaway(design, coding.pooled[-1], given.typical_effect)
            evidence = Evidence([given.as_summary()], self._family)
            try:
                mode = self._solve(centre, evidence, coding, prior, tally, EXACT)
            except (NotPositive, ConvergenceError):
                if not given.beyond.any():
                    raise
                break
            if mode.separation is not None:
                raise separation_error(
                    mode.separation, Evidence([marginal.summary], self._family), coding, tally, design
                )
            there = Given(
                marginal, mode.point.theta, given.scale * math.sqrt(mode.dispersion / given.dispersion), mode.dispersion
            )
            if there.is_astray:
                moves = (replace(given, theta=given.theta + 0.5**k * (there.theta - given.theta)) for k in range(1, 20))
                return next((each for each in moves if not each.is_astray), sound), None
            sound, self._noise = there, (there.scale, there.dispersion)
            refuse_giveaway(design, coding.pooled[-1], there.typical_effect)
            if not mode.point.objective.trusted.all():
                break
            found = Integrated(there, Laplace(mode, checked_curvature(mode.precision, coding)), prior.integrated)
            (step, sd, follows), move = found.newton, there.theta - given.theta
            moved = np.sqrt(abs(move @ given.curvature @ move) / mode.dispersion)
            size = max(moved / 10, abs(step) / sd)  # the coefficients' own step has been taken, and leaves far less
            if size < _SETTLED:
                return there, found
            is_near = (
                max(size / _ROUGHLY, abs(step) / LONGEST_STEP) < 1
                or max(abs(step), moved / np.sqrt(marginal.information.sum())) < _NEAR
            )
            if not np.isfinite(size):
                break
            if is_near and found.errors(LIKELY) > _ROUGHLY * self.options.summary_tolerance:
                return there, found
            position = mode.point.position + step * follows
            centre = replace(centre, theta=coding.basis @ position, position=position)
            given = Given(marginal, centre.theta, there.scale * math.exp(step), mode.dispersion)
            if given.is_astray:
                break
        return sound, None
