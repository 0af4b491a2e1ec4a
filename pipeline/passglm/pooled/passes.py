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
_VALUES, _SWEEPS, _KEPT = 500_000, (24, 96), 4
# In sd. After moves below the first, plus the second times their Monte Carlo error, one more pass is the last.
_SETTLED, _NOISE = 0.2, 5.0
# The terms' shared drift can hide a move that is long for a level's own rows.
_STRAIN = 5.0
# A typical row's move in the linear predictor.
_NEAR = 0.3
# A slope on an outlier can swing from pass to pass. So after this many, the belief goes only part of the way.
_BOLD_PASSES, _CAUTION = 10, 0.5
_UNFOLLOWED = 0.1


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
        design, coding, last = self._job.design, self._model.coding, None
        for number in range(_MOST_PASSES):
            surrogate = self._read()
            if last is None:
                self._refuse_collinearity(surrogate)
            if not (found := self._sample(surrogate)):
                break
            if design.family.quadratic:
                for name, scale, size in zip(coding.groups, self._model.prior.scales, found.scales, strict=False):
                    refuse_giveaway(
                        design, name, size * self._units[scale.numbers[0]] / self.crews[0].scales[:, -1].min()
                    )
                return surrogate
            has_settled = last and self._is_near and self._is_close(found, last, surrogate)
            del surrogate
            self._follow(found, 1 if number < _BOLD_PASSES else _CAUTION)
            if has_settled and self._unfollowed > _UNFOLLOWED:
                break
            if has_settled:
                return self._read()
            last = found
        if self._unfollowed > _UNFOLLOWED:
            raise InputError(
                f"The terms give {design.response_text!r} away: in {self._unfollowed:.0%} of the rows the linear "
                "predictor has no close bound. Remove a term within whose levels it hardly varies, or a predictor "
                "that separates it, or give them a narrower prior."
            )
        raise ConvergenceError(
            f"The posterior had not settled after {self._job.reader.passes:.0f} passes, and "
            f"{coding.names[self._fastest]!r} moved most. Under a flat prior that can mean separation: "
            "use the default prior. Or look for extreme values in a predictor, and take its log."
        )

    def _read(self) -> Surrogate:
        job, (census, coding, prior) = self._job, self._model
        fixed, shards = census.layout.width - self._levels, whole_group(job.lake.row_groups)
        belief = Belief(
            job.design, census.layout, fixed, coding.basis @ self._position, self._step, self._root, self._level
        )
        for crew in self.crews:
            vars(crew).pop("surrogate", None)  # its memory is needed
        sums: Sums = job.reader.sum(shards, sum_pooled, lambda _: (belief,), add_pooled, None, fan_in=2)
        job.progress.show("sampling", f"{job.reader.passes:.2f} passes")
        if not self._is_near:  # the gains of a belief that is far off would lead the scales astray
            sums.pulls[:] = sums.bends[:] = 0
        null, self._unfollowed = sums.further.null, sums.unfollowed / census.tally.rows
        self._level += float(np.clip(null.score[0] / null.curvature[0, 0], -1, 1))
        return Surrogate(sums, belief, coding, prior, self._position[: coding.fixed], self._scales)

    def _sample(self, surrogate: Surrogate) -> Moments | None:
        """None if the walkers have run off."""
        with suppress(NotPositive):
            chain = Chain(self.crews, surrogate, self._job.local, _KEPT)
            chain.draw(int(np.clip(_VALUES // len(self._position), *_SWEEPS)))
            found = chain.moments()
            return found if np.isfinite(found.root).all() else None
        return None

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
