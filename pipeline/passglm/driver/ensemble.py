"""Parallel ISGD^{1/2} chains, run in rounds, and the test that they have decorrelated."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from passglm_workers.chains.records import Geometry
from passglm_workers.chains.steps import BURN_IN, Chain
from passglm_workers.design.layout import Design
from passglm_workers.runtime import Array

CHAINS = 4
#: Chains on their way to the optimum move together, at a mean cosine near 1. Around it their moves are unrelated.
DECORRELATED = 0.2
#: Chains that decorrelate further apart than this, in units of one row's noise, have stalled and not met.
MAX_SPREAD = 0.5
# A round is a third of a burn-in, and long enough for its mean to be steadier than a single iterate.
_LEAST_STEPS, _ROUNDS_PER_BURN_IN = 2_048, 3
# Of the radius that the iterates fill: the noise in a shortest round's move. Long rounds have far less, and would
# take any trace of a common bias for a correlation.
_LEAST_MOVE = 1 / 3
# Of each diagonal entry. It keeps collinear columns finite.
_RIDGE = 1e-10

#: Takes the chains at least so many steps on. Gives each, with its mean position on the way.
Run = Callable[[Sequence[Chain], int], Sequence[tuple[Chain, Array]]]


class Ensemble:
    """`spread` measures how far apart some points over the design's columns are.

    A chain's move runs to its mean in this round, from its mean in the last round whose steps were `step_ratio`
    times as large. At one step size chains can rest on a common bias, which only a move across a halving shows.
    """

    def __init__(
        self, first: Chain, geometry: Geometry, run: Run, spread: Callable[[Array], float], step_ratio: float
    ) -> None:
        self.geometry, self._run, self._spread, self._step_ratio = geometry, run, spread, step_ratio
        self.chains = [first] * CHAINS
        #: The chains' typical step at the start of each round, and their means over it.
        self._history = [(math.inf, np.tile(first.position, (CHAINS, 1)))]
        self.correlations: list[float] = []
        self.spreads: list[float] = []
        self._pflug: list[list[float]] = []
        self._ends: list[int] = []
        self._decorrelated_at: int | None = None

    @property
    def steps(self) -> int:
        return max(chain.steps for chain in self.chains)

    @property
    def aggregate(self) -> Array:
        """The mean of the chains' iterates in the last round, over the design's columns."""
        return self.geometry.theta(np.nan_to_num(self._history[-1][1].mean(0), posinf=0, neginf=0))

    @property
    def decorrelated(self) -> bool:
        return self._decorrelated_at is not None

    def decorrelate(self, most_steps: int) -> bool:
        while self.steps < most_steps and not self.decorrelated:
            self.test_round(most_steps)
        return self.decorrelated

    def test_round(self, most_steps: int) -> None:
        steps = round_steps(max(chain.step for chain in self.chains))
        self.run_round(min(steps, max(most_steps - self.steps, _LEAST_STEPS)))
        halved = any(chain.halvings for chain in self.chains)
        if halved and self.correlations[-1] < DECORRELATED and self.spreads[-1] < MAX_SPREAD:
            self._decorrelated_at = self.steps

    def run_round(self, steps: int) -> None:
        step, results = float(np.median([chain.step for chain in self.chains])), self._run(self.chains, steps)
        self.chains, means = [chain for chain, _ in results], np.array([mean for _, mean in results])
        earlier = next(then for size, then in reversed(self._history) if size >= self._step_ratio * step)
        self._history.append((step, means))
        unit = np.sqrt(self.geometry.metric)
        radius = np.sqrt(np.var([chain.position / unit for chain in self.chains], axis=0, ddof=1).sum())
        self.correlations.append(mean_cosine((means - earlier) / unit, _LEAST_MOVE * radius))
        self.spreads.append(float(np.nan_to_num(self._spread(np.array(list(map(self.geometry.theta, means)))))))
        self._pflug.append([chain.pflug for chain in self.chains])
        self._ends.append(self.steps)

    def report(self) -> dict[str, Any]:
        return {
            "count": CHAINS,
            "rounds": len(self._ends),
            "steps": self.steps,
            "round_ends": self._ends,
            "decorrelated": self.decorrelated,
            "decorrelated_at": self._decorrelated_at,
            "correlation": self.correlations,
            "spread": self.spreads,
            "halvings": [list(chain.halvings) for chain in self.chains],
            "step_sizes": [chain.step for chain in self.chains],
            "pflug": np.nan_to_num(self._pflug).T.tolist(),
        }


def round_steps(step: float) -> int:
    return max(math.ceil(BURN_IN / step / _ROUNDS_PER_BURN_IN), _LEAST_STEPS)


def mean_cosine(moves: Array, least: float) -> float:
    """Over all pairs of chains. A move shorter than `least` counts for less. It needs no knowledge of the optimum."""
    directions = moves / np.maximum(np.linalg.norm(moves, axis=1, keepdims=True), least + 1e-300)
    return float(np.nan_to_num(np.mean([left @ right for left, right in itertools.combinations(directions, 2)]), nan=1))


def build_geometry(design: Design, dense: Array, coded: Array, span: Array) -> Geometry:
    """From the mean curvature of the dense columns and of each coded one. Dense coefficients stay within `span`."""
    curvature = span.T @ dense @ span
    np.fill_diagonal(curvature, np.where(curvature.diagonal() > 0, curvature.diagonal() * (1 + _RIDGE), 1))
    whitening = np.zeros_like(dense)
    whitening[len(dense) - len(curvature) :] = np.linalg.solve(np.linalg.cholesky(curvature), span.T)
    metric = np.concatenate([np.ones(len(dense)), 1 / np.where(coded > 0, coded, 1)])
    return Geometry(whitening, metric, design.valued_blocks, design.coded_blocks)


def null_chain(geometry: Geometry, level: float, step: float | None = None) -> Chain:
    """A chain that starts from the model with a constant alone."""
    position, unit = np.zeros(len(geometry.metric)), geometry.whitening[0, 0]
    position[0] = level / unit if unit else 0
    return Chain(position, step or 1 / len(position))
