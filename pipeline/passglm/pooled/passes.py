"""Reads the lake under a belief about the posterior, samples, and reads again until the two agree.

The early passes sample the surrogate alone. Once that has nearly settled, they draw witnesses and sample exactly.
"""

from contextlib import suppress

import numpy as np

from passglm.driver.census import Posed
from passglm.driver.job import Job, Randomness
from passglm.lake.plan import whole_group
from passglm.model.groups import refuse_giveaway
from passglm.model.priors import response_sd
from passglm.pooled.chain import Chain, Moments
from passglm.pooled.exact import ExactWalkers
from passglm.pooled.gibbs import Walkers
from passglm.pooled.remainder import CREW
from passglm.pooled.surrogate import Surrogate
from passglm.reducer.identifiability import collinear_names, flat_collinearity_error
from passglm.reducer.linear import NotPositive
from passglm.sampling.sampler import WALKERS
from passglm_workers.errors import ConvergenceError, InputError
from passglm_workers.pooled.sums import Belief, Sums, add_pooled, sum_pooled
from passglm_workers.runtime import Array

# Each has a thread. Their number does not depend on the machine, and so neither do the draws.
_CREWS = WALKERS // CREW
_MOST_PASSES = 40
# A Gaussian model is tuned anew until no scale's logarithm has moved this far.
_MOST_TUNINGS, _NEAR_SCALES = 4, 0.7
# It is read again around its coefficients if they leave less than this share of the first pass's loss.
_CANCELLED = 1e-9
# A pass's sweeps: as many as give so many values, within these bounds. And the draws that each walker keeps of them.
_VALUES, _SWEEPS, _KEPT_DRAWS = 500_000, (24, 96), 4
# In sd, the error that a move may leave in a parabola. And how many Monte Carlo errors a move may be longer for.
_SLACK, _NOISE = 0.05, 5.0
# In the last pass a scale may move by its sd, within these shares of itself. An sd may grow by the second.
_SPREAD_MOVES = 0.05, 0.3
# The terms' shared drift can hide a move that is long for a level's own rows.
_STRAIN = 3.0
# After a move that is so many times what the last pass may have, the next draws witnesses.
_NEARLY = 2.0
# A slope on an outlier can swing from pass to pass. So after this many, or once a move is longer than the last, the
# belief goes only part of the way.
_BOLD_PASSES, _CAUTION = 10, 0.5
# The share of the rows whose predictor may have no close bound.
_UNBOUNDED = 0.1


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
        self._is_settled = False
        self._step: Array | None = None
        self._sd, self._fastest, self._unbounded = np.ones(len(coding)), 0, 0.0
        start = [
            np.tile(each, (CREW, 1)) for each in (self._position[: coding.fixed], np.zeros(self._levels), self._scales)
        ]
        rngs = (np.random.default_rng((*job.seed(Randomness.DRAWS), k)) for k in range(_CREWS))
        self.crews = [Walkers(start[0], start[1], start[2], tally.rows, rng) for rng in rngs]

    def settled(self) -> Surrogate:
        last, rate = np.inf, 1.0
        for number in range(_MOST_PASSES):
            surrogate = self._read(number)
            if not number:
                self._refuse_collinearity(surrogate)
            found = self._sample(surrogate)
            if self._job.design.family.quadratic:
                return self._gaussian(surrogate, found)
            distance = self._distance(found, surrogate)
            if self._is_settled and distance < 1 and self._spreads_agree(found):
                self._refuse_unbounded()
                return surrogate
            rate = _CAUTION if number >= _BOLD_PASSES or last < distance else rate
            self._follow(found, rate)
            last = distance if number else np.inf
            for crew in self.crews:
                crew.leave()
            del surrogate
            if number and distance < _NEARLY and not self._is_settled:
                self._is_settled, self.crews, last = True, list(map(ExactWalkers, self.crews)), np.inf
        raise self._failure(f"had not settled, and {self._model.coding.names[self._fastest]!r} moved most,")

    def _gaussian(self, surrogate: Surrogate, found: Moments) -> Surrogate:
        """Its one pass was read under a guess at the scales. It needs a second only if rounding hides the noise."""
        coding, rows = self._model.coding, self._model.census.tally.rows
        found = self._tuned(surrogate, found)
        if rows * found.scales[-1] ** 2 < _CANCELLED * surrogate.loss:
            self._position[: coding.fixed], self._scales = found.mean[: coding.fixed], found.scales
            found = self._tuned(surrogate := self._read(1), found)
        self._refuse_giveaway(found)
        return surrogate

    def _tuned(self, surrogate: Surrogate, found: Moments) -> Moments:
        for _ in range(_MOST_TUNINGS):
            self._refuse_giveaway(found)
            surrogate.expect(expected := found.scales)
            found = self._sample(surrogate)
            if np.all(np.abs(np.log(found.scales / expected)) < _NEAR_SCALES):
                break
        return found

    def _read(self, number: int) -> Surrogate:
        job, (census, coding, prior) = self._job, self._model
        fixed, shards = census.layout.width - self._levels, whole_group(job.lake.row_groups)
        # Witnesses that an earlier pass had too would have shaped the belief, which biases them.
        mean, seed = coding.basis @ self._position, (*job.seed(Randomness.WITNESSES), number)
        belief = Belief(
            job.design,
            census.layout,
            fixed,
            mean,
            self._step,
            self._root,
            self._null_level,
            self._is_settled,
            census.tally.rows,
        )
        sums: Sums = job.reader.sum(shards, sum_pooled, lambda k: (belief, (*seed, k)), add_pooled, None, fan_in=2)
        job.progress.show("sampling", f"{job.reader.passes:.2f} passes")
        self._null_level, self._unbounded = sums.further.next_level, sums.unbounded / census.tally.rows
        return Surrogate(sums, belief, coding, prior, self._position[: coding.fixed], self._scales)

    def _sample(self, surrogate: Surrogate) -> Moments:
        with suppress(NotPositive):
            self._job.local.map(type(self.crews[0]).enter, [(crew, surrogate) for crew in self.crews])
            chain = Chain(self.crews, self._job.local, _KEPT_DRAWS)
            chain.draw(int(np.clip(_VALUES // len(self._position), *_SWEEPS)))
            if np.isfinite((found := chain.moments()).root).all():
                return found
        raise self._failure("ran off")

    def _distance(self, found: Moments, surrogate: Surrogate) -> float:
        """From the belief, over what the last pass may have. A parabola's error goes as the square of a move."""
        count = len(self._position)
        step, sd = found.mean[:count] - self._position, found.sd[:count]
        allowed = np.maximum(sd, np.sqrt(2 * _SLACK * sd / self._units)) + _NOISE * np.sqrt(found.doubt[:count])
        return max(np.abs(step / allowed).max(), surrogate.strain(step).max() / _STRAIN)

    def _spreads_agree(self, found: Moments) -> bool:
        """With the belief's, by which the witnesses were chosen."""
        fixed, (least, most) = self._model.coding.fixed, _SPREAD_MOVES
        allowed = np.clip(found.sd[len(self._position) :] / self._scales, least, most)
        has_grown = found.sd[:fixed] > (1 + most) * self._sd[:fixed]
        return bool(np.all(np.abs(found.scales / self._scales - 1) < allowed) and not has_grown.any())

    def _follow(self, found: Moments, rate: float) -> None:
        basis, count = self._model.coding.basis, len(self._position)
        step, sd, root = found.mean[:count] - self._position, found.sd[:count], found.root[:count]
        self._position, self._step, self._scales = self._position + rate * step, basis @ step, found.scales
        self._sd, self._fastest = sd * (self._sd / sd) ** (1 - rate), int(np.abs(step / sd).argmax())
        self._root = basis.astype(np.float32) @ (root * (self._sd / sd).astype(np.float32)[:, None])

    def _refuse_collinearity(self, surrogate: Surrogate) -> None:
        coding = self._model.coding
        precision = surrogate.head / self._scales[-1] ** 2 + surrogate.fixed_precision
        if collinear_names(precision, coding):
            raise flat_collinearity_error(precision, coding)

    def _refuse_giveaway(self, found: Moments) -> None:
        (_, coding, prior), noise = self._model, self.crews[0].scales[:, -1].min()
        for name, scale, size in zip(coding.groups, prior.scales, found.scales, strict=False):
            refuse_giveaway(self._job.design, name, size * self._units[scale.numbers[0]] / noise)

    def _refuse_unbounded(self) -> None:
        if self._unbounded > _UNBOUNDED:
            raise InputError(
                f"The terms give {self._job.design.response_text!r} away: in {self._unbounded:.0%} of the rows the "
                "linear predictor has no close bound. Remove a term within whose levels it hardly varies, or a "
                "predictor that separates it, or give them a narrower prior. So too if it has only a handful of events."
            )

    def _failure(self, what: str) -> ConvergenceError:
        self._refuse_unbounded()
        return ConvergenceError(
            f"The posterior {what} after {self._job.reader.passes:.0f} passes. Look for extreme values in a predictor, "
            "and take its log. Under a flat prior, use the default one."
        )
