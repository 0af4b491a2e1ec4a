"""Reads the lake under a belief about the posterior, samples, and reads again until the two agree."""

from contextlib import suppress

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
from passglm_workers.errors import ConvergenceError, InputError
from passglm_workers.pooled.sums import Belief, Sums, add_pooled, sum_pooled
from passglm_workers.runtime import Array

# Each has a thread. Their number does not depend on the machine, and so neither do the draws.
_CREWS = 2
_MOST_PASSES = 40
# A pass's sweeps: as many as give so many values, within these bounds. And the draws that each walker keeps of them.
_VALUES, _SWEEPS, _KEPT_DRAWS = 500_000, (24, 96), 4
# In sd. After moves below the first, plus the second times their Monte Carlo error, one more pass is the last.
_SETTLED, _NOISE = 0.2, 5.0
# The terms' shared drift can hide a move that is long for a level's own rows.
_STRAIN = 5.0
# A typical row's move in the linear predictor.
_NEAR = 0.3
# A slope on an outlier can swing from pass to pass. So after this many, the belief goes only part of the way.
_BOLD_PASSES, _CAUTION = 10, 0.5
# The share of the rows whose predictor may be too uncertain for a series.
_UNFOLLOWED = 0.1


class Passes:
    def __init__(self, job: Job, model: Posed) -> None:
        (census, coding, prior), family = model, job.design.family
        self._job, self._model, self._levels = job, model, len(coding) - coding.fixed
        tally = census.tally
        self._null_level = tally.null_level(family)
        self._position = self._null_level * np.isin(np.arange(len(coding)), coding.constant or ())
        self._root = np.empty((census.layout.width, 0), np.float32)
        self._scales = np.array([*(each.value for each in prior.scales), response_sd(tally) if family.quadratic else 1])
        # What a unit of each coefficient adds to a typical row of its term.
        terms, squares = (
            np.cumsum([0, *map(str.__ne__, coding.terms, coding.terms[1:])]),
            coding.basis.T @ tally.squares / tally.rows,
        )
        self._units = np.sqrt(np.bincount(terms, squares))[terms] + 1e-150
        self._shares, self._is_near = squares / self._units**2, False
        self._step: Array | None = None
        self._sd, self._fastest, self._unfollowed = np.ones(len(coding)), 0, 0.0
        start = WALKERS // _CREWS, self._position[: coding.fixed], self._levels, self._scales, tally.rows
        self.crews = [Walkers(*start, np.random.default_rng((*job.seed(Randomness.DRAWS), k))) for k in range(_CREWS)]

    def settled(self) -> Surrogate:
        surrogate, last = self._read(), None
        self._refuse_collinearity(surrogate)
        if self._job.design.family.quadratic:
            self._refuse_giveaway(self._sample(surrogate))
            return surrogate
        for number in range(_MOST_PASSES):
            found = self._sample(surrogate)
            has_settled = last and self._is_near and self._is_close(found, last, surrogate)
            self._follow(found, 1 if number < _BOLD_PASSES else _CAUTION)
            for crew in self.crews:
                crew.leave()
            del surrogate
            surrogate, last = self._read(), found
            if has_settled:
                self._refuse_unbounded()
                return surrogate
        raise self._failure(f"had not settled, and {self._model.coding.names[self._fastest]!r} moved most,")

    def _read(self) -> Surrogate:
        job, (census, coding, prior) = self._job, self._model
        fixed, shards = census.layout.width - self._levels, whole_group(job.lake.row_groups)
        belief = Belief(
            job.design, census.layout, fixed, coding.basis @ self._position, self._step, self._root, self._null_level
        )
        sums: Sums = job.reader.sum(shards, sum_pooled, lambda _: (belief,), add_pooled, None, fan_in=2)
        job.progress.show("sampling", f"{job.reader.passes:.2f} passes")
        if not self._is_near:  # the gains of a belief that is far off would lead the scales astray
            sums.pulls[:] = sums.bends[:] = 0
        self._null_level, self._unfollowed = sums.further.next_level, sums.unfollowed / census.tally.rows
        return Surrogate(sums, belief, coding, prior, self._position[: coding.fixed], self._scales)

    def _sample(self, surrogate: Surrogate) -> Moments:
        with suppress(NotPositive):
            chain = Chain(self.crews, surrogate, self._job.local, _KEPT_DRAWS)
            chain.draw(int(np.clip(_VALUES // len(self._position), *_SWEEPS)))
            if np.isfinite((found := chain.moments()).root).all():
                return found
        raise self._failure("ran off")

    def _is_close(self, found: Moments, last: Moments, surrogate: Surrogate) -> bool:
        """To the belief. A level may be one more sd away, and the scales, which settle last, half as far."""
        count, noise = len(self._position), np.sqrt(np.maximum(found.doubt, last.doubt))
        allowed, step = _SETTLED * found.sd + _NOISE * noise, found.mean - np.r_[self._position, last.mean[count:]]
        allowed[count - self._levels : count] += found.sd[count - self._levels : count]
        allowed[count:] /= 2
        return bool(np.all(np.abs(step) < allowed) and surrogate.strain(step[:count]).max() < _STRAIN)

    def _follow(self, found: Moments, rate: float) -> None:
        basis, count = self._model.coding.basis, len(self._position)
        step, sd, root = found.mean[:count] - self._position, found.sd[:count], found.root[:count]
        self._is_near |= bool(self._shares @ (step * self._units) ** 2 < _NEAR**2)
        self._position, self._step, self._scales = self._position + rate * step, basis @ step, found.scales
        self._sd, self._fastest = sd * (self._sd / sd) ** (1 - rate), int(np.abs(step / sd).argmax())
        self._root = basis.astype(np.float32) @ (root * (self._sd / sd).astype(np.float32)[:, None])

    def _refuse_collinearity(self, surrogate: Surrogate) -> None:
        coding = self._model.coding
        precision = surrogate.information / self._scales[-1] ** 2 + surrogate.fixed_precision
        if collinear_names(precision, coding):
            raise flat_collinearity_error(precision, coding)

    def _refuse_giveaway(self, found: Moments) -> None:
        (_, coding, prior), noise = self._model, self.crews[0].scales[:, -1].min()
        for name, scale, size in zip(coding.groups, prior.scales, found.scales, strict=False):
            refuse_giveaway(self._job.design, name, size * self._units[scale.numbers[0]] / noise)

    def _refuse_unbounded(self) -> None:
        if self._unfollowed > _UNFOLLOWED:
            raise InputError(
                f"The terms give {self._job.design.response_text!r} away: in {self._unfollowed:.0%} of the rows the "
                "linear predictor has no close bound. Remove a term within whose levels it hardly varies, or a "
                "predictor that separates it, or give them a narrower prior."
            )

    def _failure(self, what: str) -> ConvergenceError:
        self._refuse_unbounded()
        return ConvergenceError(
            f"The posterior {what} after {self._job.reader.passes:.0f} passes. Look for extreme values in a predictor, "
            "and take its log. Under a flat prior, use the default one."
        )
