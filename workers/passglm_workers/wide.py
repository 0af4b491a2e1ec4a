"""The tasks of a wide model. Its curvature is too large to keep in groups, so each pass is exact and at one point."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from passglm_workers.design.encoding import Encoder
from passglm_workers.design.layout import Design, Layout
from passglm_workers.design.rows import Rows, symmetric
from passglm_workers.reading.shards import Shard
from passglm_workers.runtime import Array, numerics
from passglm_workers.summaries.further import Further
from passglm_workers.summaries.terms import Terms

# A row with less curvature than this says nothing of any standard error.
_NEGLIGIBLE = 1e-9
#: A level with more variance than this has a curve: its rows' score once their predictors move by each of the nodes.
CURVED_VARIANCE, NODES = 1 / 100, 0.3 * np.sinh(np.linspace(-4.4, 4.4, 45))


@dataclass(frozen=True)
class Probe:
    design: Design
    layout: Layout
    theta: Array
    #: The intercept of the null model.
    level: float
    #: Where the curvature was last taken. Without that, this pass takes it.
    earlier: Array | None
    #: With it, the pass also averages the score over the posterior.
    spread: "Spread | None" = None


@dataclass(frozen=True)
class Spread:
    """How the columns' coefficients vary, each given the others."""

    #: Of those that are as good as Gaussian.
    variances: Array
    #: Cases by columns: the others' distances from their means, each case as likely as any.
    cases: Array
    #: 1 for the others, which get curves.
    is_curved: Array


@dataclass(frozen=True)
class Sums:
    loss: float
    score: Array
    further: Further
    #: The largest relative change in a row's information since the earlier point.
    drift: float
    #: The lower triangle of the expected information, row by row, or nothing.
    triangle: Array
    #: For each column, its mean score and then its curve; or nothing.
    averaged: Array


@numerics()
def exact_sums(shard: Shard, probe: Probe) -> Sums:
    family, width, encoder = probe.design.family, probe.layout.width, Encoder(probe.design, probe.layout)
    loss, score, further, drift = 0.0, np.zeros(width), Further.zero(family, probe.level, 0), 0.0
    half, averaged = (
        np.zeros((width * (probe.earlier is None),) * 2),
        np.zeros(((1 + len(NODES)) * bool(probe.spread), width)),
    )
    for rows in map(encoder.encode, encoder.usable_batches(shard)):
        terms = Terms(family, rows.response, rows.times(probe.theta) + rows.offset, family.baseline(rows.response))
        loss, further = loss + float(rows.weight @ terms.loss), further.plus(rows, terms, np.empty(0, np.intp))
        score += rows.totals(rows.weight * terms.score, width)
        if probe.earlier is None:
            rows.add_half_gram(rows.weight * terms.information, half)
        else:
            then = family.information(rows.times(probe.earlier) + rows.offset) + _NEGLIGIBLE
            drift = max(drift, float(np.abs((terms.information + _NEGLIGIBLE) / then - 1).max()))
        if probe.spread:
            averaged += _averaged(rows, terms, probe.spread)
    square = symmetric(half)
    triangle = np.concatenate([np.empty(0), *(row[: number + 1] for number, row in enumerate(square))])
    return Sums(loss, score, further, drift, triangle, averaged)


def _averaged(rows: Rows, terms: Terms, given: Spread) -> Array:
    family, width = terms.family, len(given.variances)
    sd = np.sqrt(rows.times_and_norms(given.variances, given.variances)[1])
    score = family.slopes(rows.response, terms.eta + np.outer([-1, 1], sd))[0].mean(0)
    chosen = np.flatnonzero(rows.times(given.is_curved))
    own, eta = rows.take(chosen), terms.eta[chosen]
    moves = (own.times(case) + (-1) ** number * sd[chosen] for number, case in enumerate(given.cases))
    score[chosen] = sum(family.slopes(own.response, eta + move)[0] for move in moves) / len(given.cases)
    curves = (own.totals(own.weight * family.slopes(own.response, eta + node)[0], width) for node in NODES)
    return np.array([rows.totals(rows.weight * score, width), *curves])


def add_sums(_: None, *parts: Sums) -> Sums:
    names = ("loss", "score", "further", "triangle", "averaged")
    totals = {name: reduce(add, (getattr(part, name) for part in parts)) for name in names}
    return Sums(**totals, drift=max(part.drift for part in parts))


def unfolded(triangle: Array, width: int) -> Array:
    half, start = np.zeros((width, width)), 0
    for number, row in enumerate(half):
        row[: number + 1], start = triangle[start : start + number + 1], start + number + 1
        row[number] /= 2
    return symmetric(half)
