"""The parabola that stands in for each row's loss, under the posterior of its linear predictor."""

import functools
from typing import Any

import numpy as np
from numpy.polynomial import hermite_e

from passglm_workers.design.rows import Rows
from passglm_workers.elementary import exp
from passglm_workers.families import Family
from passglm_workers.runtime import Array, kernel

# A row's sd picks its number of nodes. The last is for a slope on an outlier, or a large scale.
_LIMITS, _NODES = (0.22, 1.2), (3, 9, 41)
_TILE_VALUES, _TELLING = 1 << 16, 2.0
# By the number of nodes. Whole steps would swing.
_MATCHING_STEPS, _DAMPING = {9: 5, 41: 12}, 0.7


def predictor_sd(rows: Rows, family: Family, eta: Array, root: Array) -> Array:
    """`root` is columns by draws, and times its transpose is the posterior's covariance."""
    variance = np.empty(len(rows))
    _variances(rows.dense, rows.codes, rows.values, rows.token_counts, rows.tokens, root, variance)
    # Noise in the root must not leave a large count less certain than it is by itself.
    information = rows.weight * family.information(eta)
    return np.sqrt(np.where(information > _TELLING, np.minimum(variance, 1 / information), variance))


def parabolas(family: Family, response: Array, weight: Array, eta: Array, sd: Array) -> tuple[Array, Array]:
    """The score and the curvature at `eta`, times the weight."""
    found, tiers = np.empty((2, len(eta))), np.searchsorted(_LIMITS, sd)
    for tier, count in enumerate(_NODES):
        own = np.flatnonzero(tiers == tier)
        for part in np.array_split(own, 1 + len(own) * count // _TILE_VALUES):
            fitted = _matched if tier else _averaged
            found[:, part] = fitted(family, response[part], weight[part], eta[part], sd[part], count)
    return found[0], np.maximum(found[1], 0)


def _averaged(family: Family, response: Array, weight: Array, eta: Array, sd: Array, count: int) -> Array:
    nodes, shares = _rule(count)
    return np.array([shares @ each * weight for each in family.slopes(response, eta + np.outer(nodes, sd))])


def _matched(family: Family, response: Array, weight: Array, eta: Array, sd: Array, count: int) -> Array:
    """The parabola that acts on the predictor's mean and variance as the row does. It is worked out in units of sd."""
    (nodes, shares), middle = _rule(count), count // 2
    loss, x = family.loss(response, eta + np.outer(nodes, sd)), nodes[:, None]
    likelihood, step = weight * (loss[middle] - loss), nodes[middle + 1]
    below, above = likelihood[[middle - 1, middle + 1]]
    pull, bend = (above - below) / (2 * step), -(above + below) / step**2
    for _ in range(_MATCHING_STEPS[count]):
        # A belief that is stale could leave no Gaussian at all in the tails.
        logs = np.clip(likelihood - pull * x + bend * x * x / 2, -200, np.maximum(x * x, 2) / 2)
        total, first, second = shares * nodes ** np.arange(3)[:, None] @ exp(logs)
        mean, variance = first / total, np.clip(second / total - (first / total) ** 2, 0.5, 2)
        pull, bend = pull + _DAMPING * np.clip(mean / variance, -0.5, 0.5), bend + _DAMPING * (1 / variance - 1)
    return np.array([pull / sd, bend / sd**2])


@functools.cache
def _rule(count: int) -> tuple[Array, Array]:
    """Gauss-Hermite nodes, and their shares."""
    nodes, weights = hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


@kernel
def _variances(
    dense: Array, codes: Array, values: Array, token_counts: Array, tokens: Array, root: Array, out: Array
) -> None:
    draws, token = np.zeros(root.shape[1], np.float32), 0
    for i in range(len(out)):
        draws[:] = 0
        for j in range(len(dense)):
            _add_multiple(draws, root, np.uint32(j), np.float32(dense[j, i]))
        for block in range(len(codes)):
            _add_multiple(draws, root, codes[block, i], np.float32(values[block, i] if block < len(values) else 1))
        for _ in range(token_counts[i] if len(tokens) else 0):
            _add_multiple(draws, root, tokens[token], np.float32(1))
            token += 1
        total = np.float32(0)
        for k in range(len(draws)):
            total += draws[k] * draws[k]
        out[i] = total


@kernel
def _add_multiple(draws: Array, root: Array, column: Any, factor: Any) -> None:
    for k in range(len(draws)):
        draws[k] += factor * root[column, k]
