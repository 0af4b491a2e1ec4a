"""Reads the lake under a belief about the posterior, samples, and reads again until the two agree."""

import numpy as np

from passglm.driver.census import Posed
from passglm.driver.job import Job, Randomness
from passglm.lake.plan import whole_group
from passglm.model.groups import refuse_giveaway
from passglm.model.priors import response_sd
from passglm.pooled.chain import Chain, Moments
from passglm.pooled.gibbs import Walkers
from passglm.pooled.surrogate import Surrogate
from passglm.reducer.identifiability import collinear_names, flat_collinearity_error
from passglm.reducer.linear import NotPositive
from passglm.sampling.sampler import WALKERS
from passglm_workers.errors import ConvergenceError
from passglm_workers.pooled.sums import Belief, Sums, add_pooled, sum_pooled

# Each has a thread. Their number does not depend on the machine, and so neither do the draws.
_CREWS = 2
_MOST_PASSES = 30
# A pass's sweeps: as many as give so many values, within these bounds. And the draws that each walker keeps of them.
_VALUES, _SWEEPS, _KEPT = 500_000, (24, 96), 4
# In sd. After moves below the first, plus the second times their Monte Carlo error, one more pass is the last.
_SETTLED, _NOISE = 0.3, 6.0
# A typical row's move in the linear predictor.
_NEAR = 0.3


class Passes:
    def __init__(self, job: Job, model: Posed) -> None:
        (census, coding, prior), family = model, job.design.family
        self._job, self._model, self._levels = job, model, len(coding) - coding.fixed
        tally = census.tally
        self._level = family.predictor(tally.response_mean) - tally.offset_sum / tally.rows
        self._position = self._level * np.isin(np.arange(len(coding)), coding.constant or ())
        self._root = np.empty((census.layout.width, 0), np.float32)
        self._scales = np.array([*(each.value for each in prior.scales), response_sd(tally) if family.quadratic else 1])
        # What a unit of each coefficient adds to a typical row of its term.
        terms, squares = np.unique(coding.terms, return_inverse=True)[1], coding.basis.T @ tally.squares / tally.rows
        self._units = np.sqrt(np.bincount(terms, squares))[terms] + 1e-150
        self._shares, self._is_near = squares / self._units**2, False
        start = WALKERS // _CREWS, self._position[: coding.fixed], self._levels, self._scales, tally.rows
        self.crews = [Walkers(*start, np.random.default_rng((*job.seed(Randomness.DRAWS), k))) for k in range(_CREWS)]

    def settled(self) -> Surrogate:
        coding, last = self._model.coding, None
        steps, worst = int(np.clip(_VALUES // len(coding), *_SWEEPS)), 0
        for _ in range(_MOST_PASSES):
            surrogate = self._read()
            if last is None:
                self._refuse_collinearity(surrogate)
            try:
                chain = Chain(self.crews, surrogate, self._job.local, _KEPT)
                chain.draw(steps)
            except NotPositive:
                break
            if not np.isfinite((found := chain.moments()).mean).all():
                break
            self._follow(found)
            if self._job.design.family.quadratic:
                return surrogate
            del surrogate, chain
            if last:
                allowed = _SETTLED * found.sd + _NOISE * np.sqrt(np.maximum(found.doubt, last.doubt))
                allowed[coding.fixed : len(coding)] += found.sd[coding.fixed : len(coding)]
                excess = np.abs(found.mean - last.mean) / allowed
                if excess.max() < 1:
                    return self._read()
                worst = int(excess[: len(coding)].argmax())
            last = found
        raise ConvergenceError(
            f"The posterior had not settled after {self._job.reader.passes:.0f} passes, and {coding.names[worst]!r} "
            "moved most. Under a flat prior that means separation: use the default prior. Or look for extreme values "
            "in the predictors, and take the log of one with a heavy tail."
        )

    def _read(self) -> Surrogate:
        job, (census, coding, prior) = self._job, self._model
        fixed, shards = census.layout.width - self._levels, whole_group(job.lake.row_groups)
        belief = Belief(job.design, census.layout, fixed, coding.basis @ self._position, self._root, self._level)
        for crew in self.crews:
            vars(crew).pop("surrogate", None)  # its memory is needed
        sums: Sums = job.reader.sum(shards, sum_pooled, lambda _: (belief,), add_pooled, None, fan_in=2)
        job.progress.show("sampling", f"{job.reader.passes:.2f} passes")
        if not self._is_near:  # the gains of a belief that is far off would lead the scales astray
            sums.pulls[:] = sums.bends[:] = 0
        null = sums.further.null
        self._level += float(np.clip(null.score[0] / null.curvature[0, 0], -1, 1))
        return Surrogate(sums, belief, coding, prior, self._position[: coding.fixed], self._scales)

    def _follow(self, found: Moments) -> None:
        design, (_, coding, prior) = self._job.design, self._model
        step, root = (found.mean[: len(coding)] - self._position) * self._units, found.root[: len(coding)]
        self._scales = np.hypot(found.mean, found.sd)[len(coding) :]
        self._is_near = self._shares @ step**2 < _NEAR**2
        if design.family.quadratic or self._is_near:
            for name, scale, size in zip(coding.groups, prior.scales, self._scales, strict=False):
                refuse_giveaway(design, name, size * self._units[scale.numbers[0]] / self._scales[-1])
        # Up an exponential Newton's step is far too long, and a level's first slope grows with its intercept.
        short = np.where(np.abs(step) > 1, np.sign(step) * (1 + np.log(np.abs(step))), step)
        if design.family.name == "poisson":
            short = np.where(step > 0, np.log1p(step), short)
            for block in design.blocks:
                if block.pooled and block.values and not self._root.size:
                    short[coding.groups[block.name][0]] = root[coding.groups[block.name][0]] = 0
        self._position = self._position + short / self._units
        self._root = coding.basis.astype(np.float32) @ root

    def _refuse_collinearity(self, surrogate: Surrogate) -> None:
        coding = self._model.coding
        precision = surrogate.information / self._scales[-1] ** 2 + surrogate.fixed_precision
        if collinear_names(precision, coding):
            raise flat_collinearity_error(precision, coding)
