"""The tasks of a wide model. Its curvature is too large to keep in groups, so each pass is exact and at one point."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from passglm_workers.design.encoding import Encoder
from passglm_workers.design.layout import Design, Layout, padded
from passglm_workers.design.rows import Rows, symmetric
from passglm_workers.reading.shards import Shard
from passglm_workers.runtime import Array, numerics
from passglm_workers.summaries.further import Further
from passglm_workers.summaries.polynomial import spread
from passglm_workers.summaries.summary import Tally
from passglm_workers.summaries.terms import Terms

# A row with less curvature than this says nothing of any standard error.
_NEGLIGIBLE = 1e-9
# Of a row's predictor. Past it, a tilt would overshoot.
_MOST_VARIANCE = 2.0
_DIFFERENCE = 0.05
#: A level with more variance than this has a curve: its rows' score once their predictors move by each of the nodes.
CURVED_VARIANCE, NODES = 1 / 100, 0.3 * np.sinh(np.arange(-4.2, 4.3, 0.4))


@dataclass(frozen=True)
class Census:
    layout: Layout
    tally: Tally
    #: Each column's total of the responses.
    responses: Array


@numerics()
def take_census(shard: Shard, design: Design, layout: Layout) -> Census:
    encoder, tally, responses = Encoder(design, layout), Tally.empty(layout.width), np.zeros(layout.width)
    for rows in map(encoder.encode, encoder.usable_batches(shard)):
        width = encoder.layout.width
        tally, responses = tally + Tally.of(rows, width), padded(responses, width) + rows.totals(rows.response, width)
    return Census(encoder.layout, replace(tally, dropped=encoder.dropped), responses)


def add_censuses(design: Design, *parts: Census) -> Census:
    layout = parts[0].layout.including((cell for part in parts for cell in part.layout.cells), design)
    places = [(part, part.layout.within(layout)) for part in parts]
    tally = reduce(add, (part.tally.renumbered(own, layout.width) for part, own in places))
    return Census(layout, tally, reduce(add, (spread(part.responses, own, layout.width) for part, own in places)))


@dataclass(frozen=True)
class Probe:
    design: Design
    layout: Layout
    theta: Array
    #: The intercept of the null model.
    level: float
    #: Where the curvature was last taken. Without that, this pass takes it.
    earlier: Array | None
    #: Roughly each column's posterior variance. With it, the pass measures the skewness.
    variances: Array | None = None


@dataclass(frozen=True)
class Sums:
    loss: float
    score: Array
    further: Further
    #: The largest relative change in a row's information since the earlier point.
    drift: float
    #: The lower triangle of the expected information, row by row, or nothing.
    triangle: Array
    #: For each column: the tilt that all rows give it, the part of that from its own variance, and its curve.
    skewness: Array


@numerics()
def exact_sums(shard: Shard, probe: Probe) -> Sums:
    family, width, encoder = probe.design.family, probe.layout.width, Encoder(probe.design, probe.layout)
    loss, score, further, drift = 0.0, np.zeros(width), Further.zero(family, probe.level, 0), 0.0
    half, skewness = (
        np.zeros((width * (probe.earlier is None),) * 2),
        np.zeros(((2 + len(NODES)) * (probe.variances is not None), width)),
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
        if probe.variances is not None:
            skewness += _skewness(rows, terms, probe.variances)
    square = symmetric(half)
    triangle = np.concatenate([np.empty(0), *(row[: number + 1] for number, row in enumerate(square))])
    return Sums(loss, score, further, drift, triangle, skewness)


def _skewness(rows: Rows, terms: Terms, variances: Array) -> Array:
    below, above = (terms.family.slopes(rows.response, terms.eta + side * _DIFFERENCE)[1] for side in (-1, 1))
    variance, width = rows.times_and_norms(variances, variances)[1], len(variances)
    tilt = rows.weight * (below - above) / (4 * _DIFFERENCE) * np.minimum(1, _MOST_VARIANCE / variance)
    is_curved = (variances > CURVED_VARIANCE) * (np.arange(width) >= len(rows.dense)) * 1.0
    chosen = np.flatnonzero(rows.times(is_curved))
    own, eta = rows.take(chosen), terms.eta[chosen]
    changes = (own.weight * (terms.family.slopes(own.response, eta + node)[0] - terms.score[chosen]) for node in NODES)
    tilts = rows.totals(tilt * variance, width), rows.totals(tilt, width) * variances
    return np.array([*tilts, *(own.totals(each, width) for each in changes)])


def add_sums(_: None, *parts: Sums) -> Sums:
    names = ("loss", "score", "further", "triangle", "skewness")
    totals = {name: reduce(add, (getattr(part, name) for part in parts)) for name in names}
    return Sums(**totals, drift=max(part.drift for part in parts))


def unfolded(triangle: Array, width: int) -> Array:
    half, start = np.zeros((width, width)), 0
    for number, row in enumerate(half):
        row[: number + 1], start = triangle[start : start + number + 1], start + number + 1
        row[number] /= 2
    return symmetric(half)
