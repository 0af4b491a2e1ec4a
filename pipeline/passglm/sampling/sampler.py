"""Tunes the move, and samples on until the draws meet the contract."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import emcee
import numpy as np

from passglm.executor import Executor
from passglm.sampling.diagnostics import STATISTICS, describe
from passglm.sampling.move import Density, ExactMove, Leap, RotationMove
from passglm_workers.design.layout import padded
from passglm_workers.errors import ConvergenceError, InputError
from passglm_workers.runtime import Array
from passglm_workers.stopping import checkpoint

WALKERS = 16
#: The least effective sample size and the most R-hat, in general and with group effects.
MIXED, LOOSELY_MIXED = (1_000, 1.01), (400, 1.03)
#: Draws times coefficients: 2 GB.
MAX_VALUES = 250_000_000
# Fewer steps than this seldom reach the bound on R-hat, and cannot estimate it well.
_LEAST_STEPS = 126
# The run may double this many times. Past four times the draws asked for, it is thinned as it grows.
MAX_DOUBLINGS, _KEPT_MULTIPLE, _SPARE = 8, 4, 1.25
# A chain is stuck if so many doublings have not raised its effective sample size by this factor.
_PATIENCE, _LEAST_GAIN = 3, 1.25
_TUNING_STEPS, _MAX_TUNING_ROUNDS, _GOOD_ACCEPTANCE, _MAX_MOVE_STEPS = 24, 16, 0.75, 16
# A coordinate's mean or log scale is adapted only when it is this far off, which a round's noise seldom is.
_MISFIT = 0.35
_VALUES_PER_TASK, _LEAST_DRAWS_PER_TASK = 500_000, 500
# Coordinates in one step of all copies. Exact draws bear more copies than those that remember the last.
_STEP_VALUES, _MOST_COPIES = 16_384, {False: 8, True: 50}
# No coordinate's autocorrelation over one step is more than this, so copies part within a few.
_MIXES_AT_ONCE, _PARTING_STEPS = 0.7, 4


class Unmixed(ConvergenceError):
    """Another sampler may do better."""


class Target(Density, Protocol):
    """A posterior in coordinates where it is near a standard Gaussian."""

    dimension: int
    start: Array
    #: Exactly a standard Gaussian around `start`.
    is_gaussian: bool

    def values(self, z: Array) -> Array:
        """What the coordinates stand for, as many as they."""


@dataclass(frozen=True)
class Draws:
    #: Walkers by steps by coefficients, then parameters.
    values: Array
    #: STATISTICS by coefficients, then parameters.
    statistics: Array
    report: dict[str, Any]

    def shifted(self, by: Array) -> "Draws":
        """With the coefficients' draws moved."""
        by = padded(by, self.values.shape[2])
        moved = np.isin(STATISTICS, ("mean", "q05", "q95"))
        return Draws(self.values + by, self.statistics + np.outer(moved, by), self.report)


def sample(
    target: Target,
    least: int,
    rng: np.random.Generator,
    local: Executor,
    names: Sequence[str],
    bounds: tuple[float, float] = MIXED,
    most_doublings: int = MAX_DOUBLINGS,
    leap: Leap | None = None,
) -> Draws:
    require_room_for_draws(least, target.dimension)
    walkers = _Walkers(target, rng, leap)
    # Copies would hide a walker that stays in one peak.
    if walkers.tune() < _MIXES_AT_ONCE and not leap:
        walkers.multiply()
    draws = until_mixed(
        partial(walkers.draw, local=local), partial(described, local=local), least, names, bounds, most_doublings
    )
    return replace(draws, report=draws.report | {"acceptance": walkers.acceptance})


def require_room_for_draws(least: int, dimension: int) -> None:
    if least * dimension > MAX_VALUES:
        raise InputError(
            f"{least:,} draws of {dimension:,} coefficients would not fit in memory. "
            f"Ask for {MAX_VALUES // dimension:,} or fewer."
        )


def until_mixed(
    draw: Callable[[int, int], Array],
    statistics_of: Callable[[Array], Array],
    least: int,
    names: Sequence[str],
    bounds: tuple[float, float],
    most_doublings: int = MAX_DOUBLINGS,
) -> Draws:
    """`draw` takes so many more steps, each of so many moves."""
    steps, thin = max(2 * math.ceil(least / WALKERS / 2), _LEAST_STEPS), 1
    values, worst_sizes = draw(steps, thin), []
    for doublings in range(most_doublings + 1):
        statistics = statistics_of(values)
        ess, rhat = statistics[STATISTICS.index("ess")], statistics[STATISTICS.index("rhat")]
        if ess.min() >= bounds[0] and rhat.max() <= bounds[1]:
            return Draws(values, statistics, {"walkers": WALKERS, "draws": values.shape[1] * WALKERS, "thin": thin})
        # Both shortfalls go as one over the length, so a near miss needs less than a doubling.
        # Walkers that never move have no R-hat.
        shortfall = max(bounds[0] / ess.min(), (np.nan_to_num(rhat.max(), nan=1e9) - 1) / (bounds[1] - 1))
        worst_sizes.append(ess.min())
        is_stuck = doublings >= _PATIENCE and ess.min() < min(_LEAST_GAIN * worst_sizes[-1 - _PATIENCE], bounds[0])
        if is_stuck or doublings == most_doublings or shortfall > _SPARE * 2 ** (most_doublings - doublings):
            break
        if values.shape[1] >= _KEPT_MULTIPLE * steps or 2 * values.size > MAX_VALUES:
            values, thin = values[:, 1::2], 2 * thin
        is_near = 1 < _SPARE * shortfall < 2 and thin == 1 and not doublings
        more = 2 * math.ceil((_SPARE * shortfall - 1) * values.shape[1] / 2) if is_near else values.shape[1]
        values = np.concatenate([values, draw(more, thin)], axis=1)
    worst = int(rhat.argmax())
    raise Unmixed(
        f"The sampler did not mix: {names[worst]!r} has an effective sample size of {ess[worst]:.0f} and an R-hat of "
        f"{rhat[worst]:.3f}. The posterior is far from Gaussian, as under separation with a very wide prior, or for "
        "a level of a few rows. Give it a narrower prior, pool() rare levels, or use the family's usual link."
    )


def sample_thinned(target: Target, least: int, rng: np.random.Generator, local: Executor) -> Draws:
    """Of a target whose draws are independent, with running moments of all of them and the rest from those it keeps."""
    walkers, thin = _Walkers(target, rng), math.ceil(least / WALKERS / _LEAST_STEPS)
    kept, sums = np.empty((WALKERS, _LEAST_STEPS, target.dimension)), np.zeros((2, target.dimension))
    for number in range(thin):
        values = walkers.draw(_LEAST_STEPS, 1, local)
        kept[:, number::thin] = values[:, number::thin]
        values -= kept[0, 0]  # or the squares could cancel
        sums += values.sum((0, 1)), np.einsum("ijk,ijk->k", values, values)
    count, statistics = thin * WALKERS * _LEAST_STEPS, described(kept, local)
    statistics[:2] = kept[0, 0] + sums[0] / count, np.sqrt((sums[1] - sums[0] ** 2 / count) / (count - 1))
    return Draws(kept, statistics, {"walkers": WALKERS, "draws": count, "thin": thin, "acceptance": 1.0})


def described(values: Array, local: Executor) -> Array:
    by_variable = values.transpose(2, 0, 1)
    count = max(_VALUES_PER_TASK // by_variable[0].size, 1)
    parts = [(by_variable[at : at + count],) for at in range(0, len(by_variable), count)]
    return np.hstack(local.map(describe, parts)) if len(parts) > 1 else describe(by_variable)


class _Walkers:
    def __init__(self, target: Target, rng: np.random.Generator, leap: Leap | None = None) -> None:
        self._target, self._move = target, RotationMove(target, target.dimension, rng)
        self._move.mean, self._move.leap = target.start, leap
        self._moves = ExactMove(target.start, rng) if target.is_gaussian else self._move
        # The mode is the one place known not to lie behind a steep wall.
        self._place(np.tile(target.start, (WALKERS, 1)))
        self.acceptance = 1.0

    def _place(self, coords: Array) -> None:
        self._sampler = emcee.EnsembleSampler(
            *coords.shape, lambda z: self._target(z)[0], moves=self._moves, vectorize=True
        )
        self._state = emcee.State(coords)

    def run(self, steps: int, thin: int = 1) -> Array:
        """Walkers by steps by coordinates. The copies of a walker follow one another."""
        walkers, dimension = self._state.coords.shape
        own = math.ceil(steps * WALKERS / walkers)
        chain, self._move.accepted = np.empty((walkers, own, dimension)), 0
        states = self._sampler.sample(self._state, iterations=own * thin, store=False, skip_initial_state_check=True)
        for number, self._state in enumerate(states):
            checkpoint()
            chain[:, number // thin] = self._state.coords
        self.acceptance = 1.0 if self._target.is_gaussian else self._move.accepted / (walkers * own * thin)
        return chain.reshape(WALKERS, -1, dimension)[:, :steps]

    def draw(self, steps: int, thin: int, local: Executor) -> Array:
        z = self.run(steps, thin).reshape(WALKERS * steps, -1)

        def convert(part: Array) -> None:
            part[:] = self._target.values(part)

        parts = np.array_split(z, max(min(z.size // _VALUES_PER_TASK, len(z) // _LEAST_DRAWS_PER_TASK), 1))
        local.map(convert, zip(parts)) if len(parts) > 1 else convert(z)
        return z.reshape(WALKERS, steps, -1)

    def multiply(self) -> None:
        """A step of emcee costs more than a small target does, so walkers that mix at once go on in copies."""
        copies = min(_STEP_VALUES // (WALKERS * self._target.dimension), _MOST_COPIES[self._target.is_gaussian])
        if copies > 1:
            self._place(self._state.coords.repeat(copies, axis=0))
            self.run(_PARTING_STEPS * copies)

    def tune(self) -> float:
        """Returns the largest autocorrelation over one step."""
        if self._target.is_gaussian:
            return 0.0
        self.run(_TUNING_STEPS // 4)
        before_doubling, move = -1.0, self._move
        for number in range(_MAX_TUNING_ROUNDS):
            chain = self.run(_TUNING_STEPS)
            is_moving = self.acceptance > _GOOD_ACCEPTANCE / 2
            # Under slow mixing a round's noise passes for a misfit, which must not use up every round.
            if is_moving and number % 3 < 2 and self._refit(chain):
                continue
            if self.acceptance > _GOOD_ACCEPTANCE:
                break
            if move.steps < _MAX_MOVE_STEPS and not 0.2 < self.acceptance < before_doubling + 0.03:
                move.steps, before_doubling = 2 * move.steps, self.acceptance
            elif is_moving:
                break
            else:  # shorter steps do not help against a wall
                move.angle /= 2
        return 1 - np.min(np.square(np.diff(chain, axis=1) / chain.std((0, 1))).mean((0, 1))) / 2

    def _refit(self, chain: Array) -> bool:
        """Fits the move's Gaussian to the draws, and says whether it was off."""
        move, mean, scale = self._move, chain.mean((0, 1)), chain.std((0, 1))
        if move.leap:  # a few draws far out in a tail would make every turn too long for the rest
            low, high = np.quantile(chain, [0.1, 0.9], axis=(0, 1))
            mean, scale = np.clip(mean, low, high), np.minimum(scale, (high - low) / 2)
        misfit = (np.abs(mean - move.mean) > _MISFIT * move.scale) | (np.abs(np.log(scale / move.scale)) > _MISFIT)
        move.mean, move.scale = np.where(misfit, mean, move.mean), np.where(misfit, scale, move.scale)
        return bool(misfit.any())
