"""Each row's log-likelihood, as a Hermite series under the posterior of its linear predictor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial import hermite_e

from passglm_workers.design.rows import Rows
from passglm_workers.elementary import exp
from passglm_workers.families import Family
from passglm_workers.runtime import Array, kernel

#: Of the terms beyond the parabola.
ORDERS = np.arange(3, 7)
# Up to this variance the first number of nodes will do.
_NARROW, _NODES = 0.05, (3, 9)
_TILE = 8_192
_POINTS, _SHARES = hermite_e.hermegauss(_NODES[1])
_HERMITE = hermite_e.hermevander(_POINTS, ORDERS[-1])[:, ORDERS] / [math.factorial(order) for order in ORDERS]
# Smaller terms change no variance by a thousandth.
_NEGLIGIBLE, _MATCHING_STEPS = 0.01, 3
# A series can run away at the outer points, where a log-likelihood would not. It may undo this much of the Gaussian.
_MOST_UNDONE = 0.8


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
        means = np.zeros((2 + len(ORDERS), len(rows)))
        for count, own in zip(_NODES, map(np.flatnonzero, (variance <= _NARROW, variance > _NARROW)), strict=True):
            nodes, shares = hermite_e.hermegauss(count)
            projection = hermite_e.hermevander(nodes, min(count - 1, len(ORDERS))).T * shares / shares.sum()
            for part in (own[start : start + _TILE] for start in range(0, len(own), _TILE)):
                there = eta[part] + np.outer(nodes, np.sqrt(variance[part]))
                score, curvature = family.slopes(rows.response[part], there)
                means[0, part], means[1 : 1 + len(projection), part] = projection[0] @ score, projection @ curvature
        means *= rows.weight
        terms = -variance * means[2:]
        added, inverse = matched(terms), 1 / (variance + 1e-300)
        added[1] = np.maximum(added[1], -variance * means[1])
        score, curvature = means[0] + added[0] * np.sqrt(inverse), means[1] + added[1] * inverse
        return cls(variance, correlations, score, np.maximum(curvature, 0), terms, added)

    def add_by_cell(self, codes: Array, out: Array) -> None:
        """Adds each row's terms, as functions of its cells' coefficients alone, and the share of `added` in those."""
        _add_by_cell(codes, self.correlations, self.terms, self.added, out)


def matched(terms: Array) -> Array:
    """The score and the curvature that change a standard Gaussian's mean and variance as these Hermite terms do."""
    found, chosen = np.zeros((2, terms.shape[1])), np.flatnonzero(np.abs(terms[:2]).max(0) > _NEGLIGIBLE)
    points = _POINTS[:, None]
    remainder = np.minimum(_HERMITE @ terms[:, chosen], _MOST_UNDONE * np.maximum(points**2, 1) / 2)
    pull, bend = np.zeros((2, len(chosen)))
    for _ in range(_MATCHING_STEPS):
        shares = exp(np.maximum(remainder - pull * points + bend * points**2 / 2, -50))
        total, first, second = _SHARES * _POINTS ** np.arange(3)[:, None] @ shares
        mean, variance = first / total, np.maximum(second / total - (first / total) ** 2, 0.5)
        pull, bend = np.clip(pull + mean / variance, -1, 1), np.clip(bend + 1 / variance - 1, -0.5, 0.5)
    found[:, chosen] = pull, bend
    return found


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
