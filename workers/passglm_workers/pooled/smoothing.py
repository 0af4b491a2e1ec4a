"""Each row's log-likelihood, as a Hermite series under the posterior of its linear predictor."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial import hermite_e
from scipy import special

from passglm_workers.design.rows import Rows
from passglm_workers.elementary import exp
from passglm_workers.families import Family
from passglm_workers.runtime import Array, kernel

#: Of the terms beyond the parabola.
ORDERS = np.arange(3, 9)
# A row's sd picks its number of nodes. The last is for a slope on an outlier, or a large scale.
_LIMITS, _NODES = (0.22, 1.2), (3, 9, 41)
#: Past this sd a short series no longer follows the loss, so the row keeps out of its levels' series.
FOLLOWED = 4.0
_TILE_VALUES, _TELLING = 1 << 16, 2.0
# Smaller terms change no variance by a thousandth.
_NEGLIGIBLE = 0.01
# A series is trusted for a score, a curvature and a skewness up to these.
_MOST = np.array([[0.5], [0.5], [1]])
# By the number of nodes. Whole steps would swing.
_MATCHING_STEPS, _DAMPING = {9: 5, 41: 12}, 0.7


@dataclass(frozen=True)
class Series:
    variance: Array
    #: Blocks by rows: the correlation of the predictor with the coefficient of the row's cell.
    correlations: Array
    #: Their means over the posterior, times the row's weight.
    score: Array
    curvature: Array
    #: ORDERS by rows: the mean of that derivative, for a predictor in units of its sd.
    terms: Array
    #: What they add to the score and the curvature, in those units.
    added: Array

    @classmethod
    def of(cls, rows: Rows, family: Family, eta: Array, root: Array, sd: Array) -> "Series":
        """`root` is columns by draws, and times its transpose is the posterior's covariance."""
        variance, correlations = np.empty(len(rows)), np.empty(rows.codes.shape)
        _spreads(rows.dense, rows.codes, rows.values, rows.token_counts, rows.tokens, root, sd, variance, correlations)
        # Noise in the root must not leave a large count less certain than it is by itself.
        information = rows.weight * family.information(eta)
        variance = np.where(information > _TELLING, np.minimum(variance, 1 / information), variance)
        found, sd = np.zeros((4 + len(ORDERS), len(rows))), np.sqrt(variance)
        tiers = np.searchsorted(_LIMITS, sd)
        for tier, count in enumerate(_NODES):
            own = np.flatnonzero(tiers == tier)
            for part in np.array_split(own, 1 + len(own) * count // _TILE_VALUES):
                found[:, part] = _expanded(family, rows.response[part], rows.weight[part], eta[part], sd[part], count)
        found[2:, sd > FOLLOWED] = 0
        return cls(variance, correlations, found[0], np.maximum(found[1], 0), found[4:], found[2:4])

    def add_by_cell(self, codes: Array, out: Array) -> None:
        """Adds each row's terms, as functions of its cells' coefficients alone, and the share of `added` in those."""
        _add_by_cell(codes, self.correlations, self.terms, self.added, out)


def _expanded(family: Family, response: Array, weight: Array, eta: Array, sd: Array, count: int) -> Array:
    """The score and the curvature, what the terms would add to their means, and the terms."""
    (nodes, shares, hermite), found = _rule(count), np.zeros((4 + len(ORDERS), len(eta)))
    there = eta + np.outer(nodes, sd)
    score, curvature = family.slopes(response, there)
    if count == _NODES[0]:
        means = hermite[:count] * shares @ curvature * weight
        found[4:6] = -sd * sd * means[1:]
        found[2:4] = matched(found[4:])[:2]
        found[:2] = [shares @ score * weight, means[0]] + found[2:4] / (np.array([sd, sd * sd]) + 1e-300)
        return found
    # A curvature's peak can lie between the nodes, so the terms come from the score.
    found[4:] = hermite[2:-1] * shares @ score * (weight * sd)
    found[2:4] = matched(found[4:])[:2]
    below, above = score[[count // 2 - 1, count // 2 + 1]] * (weight * sd)
    start = np.array([(below + above) / 2, (below - above) / (2 * nodes[count // 2 + 1])])
    loss = family.loss(response, there)
    found[:2] = _matched(weight * (loss[count // 2] - loss), start, count)[:2] / [sd, sd * sd]
    return found


def matched(terms: Array) -> Array:
    """The score and the curvature that change a standard Gaussian's mean and variance as these Hermite terms do.

    Then the skewness that is left.
    """
    found, chosen = np.zeros((3, terms.shape[1])), np.flatnonzero(np.abs(terms[:2]).max(0) > _NEGLIGIBLE)
    series = _rule(_NODES[1])[2][ORDERS].T / special.factorial(ORDERS)
    found[:, chosen] = _matched(series @ terms[:, chosen], found[:2, chosen], _NODES[1])
    return np.clip(found, -_MOST, _MOST)


def _matched(likelihood: Array, start: Array, count: int) -> Array:
    """The parabola that acts on a standard Gaussian's moments as a log-likelihood does, given that at the nodes."""
    (nodes, shares, _), (pull, bend) = _rule(count), start
    x = nodes[:, None]
    for _ in range(_MATCHING_STEPS[count]):
        # A series, or a belief that is stale, could leave no Gaussian at all in the tails.
        logs = np.clip(likelihood - pull * x + bend * x * x / 2, -200, np.maximum(x * x, 2) / 2)
        total, first, second, third = shares * nodes ** np.arange(4)[:, None] @ exp(logs)
        mean, variance = first / total, np.clip(second / total - (first / total) ** 2, 0.5, 2)
        pull, bend = pull + _DAMPING * np.clip(mean / variance, -0.5, 0.5), bend + _DAMPING * (1 / variance - 1)
    return np.array([pull, bend, third / total - 3 * mean])


@functools.cache
def _rule(count: int) -> tuple[Array, Array, Array]:
    """Gauss-Hermite nodes, their shares, and the Hermite polynomials at them."""
    nodes, weights = hermite_e.hermegauss(count)
    return nodes, weights / weights.sum(), hermite_e.hermevander(nodes, ORDERS[-1]).T


@kernel
def _spreads(
    dense: Array,
    codes: Array,
    values: Array,
    token_counts: Array,
    tokens: Array,
    root: Array,
    sd: Array,
    variance: Array,
    correlations: Array,
) -> None:
    draws, token = np.zeros(root.shape[1], np.float32), 0
    for i in range(len(variance)):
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
        variance[i] = total
        for block in range(len(codes)):
            cell, shared = codes[block, i], np.float32(0)
            for k in range(len(draws)):
                shared += draws[k] * root[cell, k]
            correlations[block, i] = shared / (sd[cell] * math.sqrt(total) + 1e-300)


@kernel
def _add_multiple(draws: Array, root: Array, column: Any, factor: Any) -> None:
    for k in range(len(draws)):
        draws[k] += factor * root[column, k]


@kernel
def _add_by_cell(codes: Array, correlations: Array, terms: Array, added: Array, out: Array) -> None:
    for block in range(len(codes)):
        for i in range(codes.shape[1]):
            cell, correlation = codes[block, i], correlations[block, i]
            power = correlation * correlation
            for k in range(len(terms)):
                power *= correlation
                out[cell, k] += terms[k, i] * power
            out[cell, -2] += added[0, i] * correlation**7
            out[cell, -1] += added[1, i] * correlation**6
