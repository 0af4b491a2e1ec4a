"""Metropolis moves of the walkers' scales."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from passglm_workers.runtime import Array

# A proposal jumps by its step either way, give or take this share. Short jumps would be wasted.
_JITTER, _ACCEPTANCE = 0.3, 0.3
_FIRST_STEP, _LONGEST_TURN, _LONGEST_FACTOR = 0.3, 0.6, 1.5
# Of the Student's t that proposes a scale afresh.
_FREEDOM = 4
# Steps this much wider than a scale's spread are still being tuned.
_WIDEST_STEP = 6
# The first guess can be a million times too large. So while halving a scale gains this much log-density, it is halved,
# and its step is held to so many times itself.
_CLEAR_GAIN, _LONGEST_STEP = 3.0, 3.0


class Rivals(NamedTuple):
    """Two terms that explain much the same, so that the data tell little more than the sum of their variances."""

    first: int
    second: int
    #: What a unit of the second's effect is in units of the first's.
    ratio: float

    @property
    def both(self) -> tuple[int, int]:
        return self.first, self.second


class ScaleMoves:
    def __init__(self, scales: Array, rng: np.random.Generator) -> None:
        self._rng, self._steps = rng, _FIRST_STEP * scales
        self._turns: dict[tuple[int, int], float] = defaultdict(lambda: _FIRST_STEP)
        #: The mean and sd of each scale. Until they are known the steps are tuned.
        self._usual: Array | None = None
        self._may_be_far = False

    def retune(self, may_be_far: bool) -> None:
        self._usual, self._may_be_far = None, may_be_far

    def suit(self, sd: Array) -> bool:
        return bool(np.all(self._steps[: len(sd)] < _WIDEST_STEP * sd))

    def settle(self, mean: Array, sd: Array) -> None:
        self._may_be_far = False
        self._usual = np.array([mean, np.maximum(sd, self._steps[: len(sd)] / 2)])

    def __call__(
        self,
        scales: Array,
        log_density: Callable[[Array], Array],
        numbers: Sequence[int],
        rivals: Sequence[Rivals] = (),
    ) -> Array:
        """From walkers by scales. Each of these is moved once, and then each pair of rivals."""
        here, moves = log_density(scales), list[int | Rivals]([*numbers, *rivals])
        for number in numbers if self._may_be_far else ():
            scales, here = self._halved(scales, here, log_density, number)
        for move in moves:
            proposed, odds = self._turned(scales, move) if isinstance(move, Rivals) else self._jumped(scales, move)
            there = log_density(proposed)
            accepted = (odds + self._rng.exponential(size=len(here)) > here - there) & (proposed > 0).all(1)
            scales, here = np.where(accepted[:, None], proposed, scales), np.where(accepted, there, here)
            factor = np.exp(accepted.mean() - _ACCEPTANCE) if self._usual is None else 1
            if isinstance(move, Rivals):
                self._turns[move.both] = min(factor * self._turns[move.both], _LONGEST_TURN)
            else:
                self._steps[move] *= factor
        return scales

    def _halved(
        self, scales: Array, here: Array, log_density: Callable[[Array], Array], number: int
    ) -> tuple[Array, Array]:
        while True:
            proposed = scales.copy()
            proposed[:, number] /= 2
            if not (gains := (there := log_density(proposed)) > here + _CLEAR_GAIN).any():
                self._steps[number] = min(self._steps[number], _LONGEST_STEP * np.median(scales[:, number]))
                return scales, here
            scales, here = np.where(gains[:, None], proposed, scales), np.where(gains, there, here)

    def _jumped(self, scales: Array, number: int) -> tuple[Array, Array | float]:
        """And the log of the proposal's own odds. Once tuned, a third multiply the scale and a third are afresh."""
        old, proposed, jump = scales[:, number], scales.copy(), self._jumps(len(scales))
        proposed[:, number] = np.abs(old + self._steps[number] * jump)
        if self._usual is None:
            return proposed, 0.0
        (centre, sd), fresh = self._usual[:, number], self._rng.standard_t(_FREEDOM, len(old))
        growth, kinds = jump * min(self._steps[number] / centre, _LONGEST_FACTOR), self._rng.integers(3, size=len(old))
        ratio = np.log((_FREEDOM + fresh**2) / (_FREEDOM + ((old - centre) / sd) ** 2)) * (_FREEDOM + 1) / 2
        proposed[:, number] = np.choose(kinds, [proposed[:, number], old * np.exp(growth), centre + sd * fresh])
        return proposed, np.choose(kinds, [0.0, growth, ratio])

    def _turned(self, scales: Array, pair: Rivals) -> tuple[Array, float]:
        """A rotation keeps the sum of the two variances."""
        proposed, turn = scales.copy(), np.exp(1j * self._turns[pair.both] * self._jumps(len(scales)))
        both = (scales[:, pair.first] + 1j * pair.ratio * scales[:, pair.second]) * turn
        proposed[:, pair.first], proposed[:, pair.second] = np.abs(both.real), np.abs(both.imag) / pair.ratio
        return proposed, 0.0

    def _jumps(self, count: int) -> Array:
        return self._rng.normal(2 * self._rng.integers(2, size=count) - 1, _JITTER)
