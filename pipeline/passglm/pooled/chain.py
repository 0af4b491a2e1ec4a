"""The walkers' draws of the coefficients and scales. Of the levels, only moments and a few draws are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from passglm.executor import Executor
from passglm.pooled.gibbs import Walkers
from passglm_workers.runtime import Array, kernel, numerics


@dataclass(frozen=True)
class Moments:
    """Of the working coefficients, the levels, and then the scales."""

    mean: Array
    #: The second to the fourth.
    cumulants: Array
    #: The Monte Carlo variance of each mean, from the differences between walkers.
    doubt: Array
    #: Variables by some of the draws, in single precision, from any origin.
    kept: Array
    #: The root mean square of each scale.
    scales: Array

    @cached_property
    def sd(self) -> Array:
        return np.sqrt(self.cumulants[0])

    @cached_property
    def root(self) -> Array:
        """Of the covariance. It is made of the kept draws, and has the variances of all."""
        root = self.kept - self.kept.mean(1, keepdims=True)
        root *= (self.sd / (np.sqrt(np.einsum("ij,ij->i", root, root, dtype=float)) + 1e-300))[:, None]
        return root


class Chain:
    """The crews of walkers run side by side, and each walker keeps `kept` draws of the levels."""

    def __init__(self, crews: Sequence[Walkers], local: Executor, kept: int) -> None:
        self._crews, self._local, self._count, self._sweeps = crews, local, kept, 0
        self._origin = crews[0].stacked(crews[0].means).mean(0)  # or the powers could cancel
        walkers, width = len(crews[0].scales), len(self._origin)
        self._means, self._powers = np.zeros((len(crews), walkers, width)), np.zeros((len(crews), 4, width))
        self._kept = np.empty((width, len(crews), kept, walkers), np.float32)

    def draw(self, steps: int, thin: int = 1) -> Array:
        """Walkers by steps by the coefficients and the scales."""
        self._sweeps += steps * thin
        return np.vstack(self._local.map(self._record, [(number, steps, thin) for number in range(len(self._crews))]))

    @numerics()
    def _record(self, number: int, steps: int, thin: int) -> Array:
        crew, draws = self._crews[number], []
        for step in range(steps):
            for _ in range(thin):
                crew.sweep()
                drawn = crew.stacked(crew.levels)
                _add_moments(drawn, crew.stacked(crew.means), self._origin, self._means[number], self._powers[number])
            draws.append(np.hstack([crew.position, crew.scales]))
            if (place := step * self._count // steps) < (step + 1) * self._count // steps:
                self._kept[:, number, place] = (drawn - self._origin).T
        return np.stack(draws, axis=1)

    def moments(self) -> Moments:
        means = self._means.reshape(-1, len(self._origin)).T / self._sweeps
        first, second, third, fourth = self._powers.sum(0) / (self._sweeps * means.shape[1])
        variance = np.maximum(second - first**2, 1e-300)
        fourth += -4 * first * third + 6 * first**2 * second - 3 * first**4 - 3 * variance**2
        cumulants = np.array([variance, third - 3 * first * second + 2 * first**3, fourth])
        doubt, kept = means.var(1, ddof=1) / means.shape[1], self._kept.reshape(len(means), -1)
        mean = self._origin + means.mean(1)
        return Moments(mean, cumulants, doubt, kept, np.sqrt(mean**2 + variance)[-self._crews[0].scales.shape[1] :])


@kernel
def _add_moments(drawn: Array, expected: Array, origin: Array, means: Array, powers: Array) -> None:
    for walker in range(len(drawn)):
        for i in range(len(origin)):
            means[walker, i] += expected[walker, i] - origin[i]
        for i in range(len(origin)):
            x = drawn[walker, i] - origin[i]
            powers[0, i] += x
            powers[1, i] += x * x
            powers[2, i] += x * x * x
            powers[3, i] += x * x * x * x
