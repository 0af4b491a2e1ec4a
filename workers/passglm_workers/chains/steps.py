"""ISGD^{1/2} (Chee and Toulis, 2018): implicit stochastic gradient steps whose size halves on Pflug's test."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from passglm_workers.chains.records import HEAD, Geometry
from passglm_workers.families import Family
from passglm_workers.runtime import Array, cached, kernel
from passglm_workers.stopping import checkpoint

#: Pflug's test waits this many steps, over the step size. Without a wait it fires early and the chain stalls.
BURN_IN = 100.0
#: A sum that is still positive after this wait starts again. It would remember a far start almost for ever.
PATIENCE = 2 * BURN_IN
_ROOT_TOLERANCE = 1e-10
_ROOT_ITERATIONS = 200

Slopes = Callable[..., tuple[float, float]]


@dataclass(frozen=True)
class Chain:
    position: Array
    step: float
    #: The sum of inner products of successive gradients over the last `waited` steps.
    pflug: float = 0.0
    waited: int = 0
    steps: int = 0
    #: The step count at each halving.
    halvings: tuple[int, ...] = ()


def advance(
    chain: Chain, records: Array, family: Family, geometry: Geometry, waits: tuple[float, float] = (BURN_IN, PATIENCE)
) -> tuple[Chain, Array]:
    """The chain after one step for each record, and its mean position on the way. The link is the natural one."""
    checkpoint()
    position, mean, halved = chain.position.copy(), np.zeros_like(chain.position), np.zeros(len(records), bool)
    shape = (HEAD, len(geometry.whitening), geometry.valued_blocks, geometry.blocks)
    state = (float(chain.step), chain.pflug, chain.waited)
    loss = _compiled_slopes(type(family)), (float(family.precision), float(family.constant))
    state = _run(*loss, records, shape, geometry.metric, waits, state, position, mean, halved)
    halvings = (*chain.halvings, *(chain.steps + 1 + np.flatnonzero(halved)).tolist())
    return Chain(position, *state, chain.steps + len(records), halvings), mean


def resample(
    chain: Chain, records: Array, family: Family, geometry: Geometry, steps: int, seed: Sequence[int]
) -> tuple[Chain, Array]:
    """`advance`, on records drawn at random."""
    order = np.random.default_rng((*seed, chain.steps)).integers(len(records), size=steps)
    return advance(chain, records.take(order, axis=0), family, geometry)


def implicit_moves(family: Family, response: Array, eta: Array, gains: Array) -> Array:
    """`implicit_move` for each row. The link is the natural one."""
    moves = np.empty(len(eta))
    _implicit_moves(_compiled_slopes(type(family)), (1.0, 0.0), response, eta, gains, moves)
    return moves


@functools.cache
def _compiled_slopes(family: type[Family]) -> Any:
    signature = numba.types.UniTuple(numba.float64, 2)(*[numba.float64] * 4)
    return cached(functools.partial(numba.cfunc, signature), family.natural_slopes)


@kernel
def implicit_move(slopes: Slopes, settings: tuple[float, float], y: float, eta: float, gain: float) -> float:
    """The root of move = gain * score(eta + move), by Newton's method inside a bracket.

    The score falls as eta rises, so the root lies between 0 and the explicit move, at any gain. Where a loss
    is not convex and there is no such root, the move is the explicit one.
    """
    score, curvature = slopes(y, eta, *settings)
    low, high = min(0.0, gain * score), max(0.0, gain * score)
    move, last_change = 0.0, math.inf
    for _ in range(_ROOT_ITERATIONS):
        excess, curvature = move - gain * score, max(curvature, 0.0)
        low, high = (low, move) if excess > 0 else (move, high)
        change = excess / (1 + gain * curvature)
        # A short Newton step leaves an error of its square at most, times the curvature's share of the slope.
        if abs(change) < 0.1 and change * change * min(gain * curvature, 1.0) <= _ROOT_TOLERANCE:
            return move - change
        if high - low <= 1e-12 * abs(move):
            break
        move -= change
        if not low <= move <= high or abs(change) > 0.5 * last_change:  # Newton's steps can cycle, or crawl
            move = math.sinh(0.5 * (math.asinh(low) + math.asinh(high)))  # the bracket can span many powers of ten
        last_change = abs(change)
        score, curvature = slopes(y, eta + move, *settings)
    return move


@kernel
def _implicit_moves(
    slopes: Slopes, settings: tuple[float, float], response: Array, eta: Array, gains: Array, moves: Array
) -> None:
    for i in range(len(moves)):
        moves[i] = implicit_move(slopes, settings, response[i], eta[i], gains[i])


@kernel
def _run(
    slopes: Slopes,
    settings: tuple[float, float],
    records: Array,
    shape: tuple[int, int, int, int],
    metric: Array,
    waits: tuple[float, float],
    state: tuple[float, float, int],
    position: Array,
    mean: Array,
    halved: Array,
) -> tuple[float, float, int]:
    (burn_in, patience), (step, pflug, waited), steps, last_score = waits, state, len(records), 0.0
    # Unsigned indices spare the checks for negative ones, which would keep the loops from vectorizing.
    head, dense, valued, blocks = np.uint64(shape[0]), np.uint64(shape[1]), np.uint64(shape[2]), np.uint64(shape[3])
    outcomes, words, values, codes = (
        records.view(np.float64),
        records.view(np.uint32),
        head + dense,
        head + dense + valued,
    )
    for i in range(steps):
        before = max(i - 1, 0)
        eta, norm, overlap = outcomes[i, 2], 0.0, 0.0
        for j in range(dense):
            value = np.float64(records[i, head + j])
            eta += value * position[j]
            norm += value * value
            overlap += value * records[before, head + j]
        for block in range(blocks):
            code, value = words[i, codes + block], np.float64(records[i, values + block] if block < valued else 1)
            eta += value * position[code]
            norm += value * value * metric[code]
            last_value = np.float64(records[before, values + block] if block < valued else 1)
            overlap += (code == words[before, codes + block]) * value * last_value * metric[code]
        amount = implicit_move(slopes, settings, outcomes[i, 0], eta, step * outcomes[i, 1] * norm) * (
            1 / max(norm, 1e-300)
        )
        # A move is absent from the i positions before it, so the mean needs no sum over all columns at each step.
        lag = amount * (i / steps)
        for j in range(dense):
            position[j] += amount * records[i, head + j]
            mean[j] -= lag * records[i, head + j]
        for block in range(blocks):
            code, value = words[i, codes + block], np.float64(records[i, values + block] if block < valued else 1)
            position[code] += amount * value * metric[code]
            mean[code] -= lag * value * metric[code]
        score = amount / step
        pflug += score * last_score * overlap
        last_score, waited = score, waited + 1
        if pflug < 0 and waited * step > burn_in:
            step, pflug, waited, halved[i] = step / 2, 0.0, 0, True
        elif waited * step > patience:
            pflug, waited = 0.0, 0
    for j in range(len(mean)):
        mean[j] += position[j]
    return step, pflug, waited
