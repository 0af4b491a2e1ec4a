"""One pass's sums. The layout has the fixed columns first, and then each term's levels."""

import itertools
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from scipy import sparse

from passglm_workers.caching import cached_property
from passglm_workers.chains.steps import implicit_moves
from passglm_workers.design.encoding import Encoder
from passglm_workers.design.layout import Design, Layout
from passglm_workers.design.rows import Rows
from passglm_workers.errors import InputError
from passglm_workers.pooled.smoothing import FOLLOWED, ORDERS, Series
from passglm_workers.reading.shards import Shard
from passglm_workers.runtime import Array, numerics
from passglm_workers.summaries.further import Further
from passglm_workers.summaries.terms import Terms

#: Pairs of levels that share a row. The sampler holds 24 bytes for each.
MAX_PAIRS = 100_000_000
# Within this distance of its response's own predictor, Newton's method serves a row well.
_NO_DETOUR = 0.3


@dataclass(frozen=True)
class Belief:
    """What the last pass says of the posterior, over the design's columns."""

    design: Design
    layout: Layout
    #: The number of columns that are no group effects.
    fixed: int
    mean: Array
    #: From the last mean, if there was one.
    move: Array | None
    #: Columns by draws, in single precision. Times its transpose it is the covariance.
    root: Array
    #: The intercept of the null model.
    null_level: float

    @cached_property
    def variances(self) -> Array:
        return np.einsum("ij,ij->i", self.root, self.root, dtype=float)


@dataclass
class Sums:
    #: At the belief's mean. All that follow are averaged over the belief.
    loss: float
    further: Further
    score: Array
    #: The curvature: half of that among the fixed columns, levels by fixed columns, and each level's own.
    half: Array
    cross: Array
    diagonal: Array
    #: And that between the levels of each term and those of the later terms.
    pairs: sparse.csr_array
    #: Terms by levels: a level of that term with which it shares a row.
    partners: Array
    #: By column: the log-likelihood's Hermite terms in its coefficient, and what single rows added for them already.
    shapes: Array
    #: As each term's prior precision falls: the change in the score, and the log-likelihood's own curvature.
    pulls: Array
    bends: Array
    #: Rows whose predictor is too uncertain for a series.
    unfollowed: int = 0

    @classmethod
    def zero(cls, belief: Belief, terms: int) -> "Sums":
        width, fixed, levels = belief.layout.width, belief.fixed, belief.layout.width - belief.fixed
        return cls(
            loss=0.0,
            further=Further.zero(belief.design.family, belief.null_level, 0),
            score=np.zeros(width),
            half=np.zeros((fixed, fixed)),
            cross=np.zeros((levels, fixed)),
            diagonal=np.zeros(levels),
            pairs=sparse.csr_array((levels, levels)),
            partners=np.zeros((terms, levels), np.uint32),
            shapes=np.zeros((width, len(ORDERS) + 2)),
            pulls=np.zeros((terms, width)),
            bends=np.zeros((terms, terms)),
        )


@numerics()
def sum_pooled(shard: Shard, belief: Belief) -> Sums:
    design, width, fixed = belief.design, belief.layout.width, belief.fixed
    family, encoder, levels = design.family, Encoder(design, belief.layout), width - fixed
    is_pooled = np.array([block.pooled for block in design.blocks[: design.coded_blocks]])
    count, valued = int(is_pooled.sum()), is_pooled[: design.valued_blocks]
    sums = Sums.zero(belief, count)
    sd, waiting = np.sqrt(belief.variances), [sums.pairs]
    for rows in map(encoder.encode, encoder.usable_batches(shard)):
        terms = Terms(family, rows.response, rows.times(belief.mean) + rows.offset, family.baseline(rows.response))
        sums.loss += float(np.dot(rows.weight, terms.loss))
        sums.further = sums.further.plus(rows, terms, np.empty(0, np.intp))
        detours = _detours(rows, terms, belief.move)
        if belief.root.size:
            series = Series.of(rows, family, terms.eta + detours, belief.root, sd)
            score, curvature = series.score, series.curvature
            _add_shapes(sums, rows, series, is_pooled, sd)
        else:
            score, curvature = (rows.weight * each for each in family.slopes(rows.response, terms.eta + detours))
        score += curvature * detours
        sums.score += rows.totals(score, width)
        own = replace(rows, codes=rows.codes[~is_pooled], values=rows.values[~valued])
        own.add_half_gram(curvature, sums.half)
        codes, values = rows.codes[is_pooled] - np.uint32(fixed), [*rows.values[valued], *[1.0] * count][:count]
        for code, value in zip(codes, values, strict=True):
            own.add_totals_by(code, curvature * value, sums.cross)
            np.add.at(sums.diagonal, code, curvature * value * value)
            for partners, other in zip(sums.partners, codes, strict=True):
                partners[code] = other
        for first, second in itertools.combinations(range(count), 2):
            entries = curvature * values[first] * values[second], (codes[first].view("i4"), codes[second].view("i4"))
            waiting.append(sparse.csr_array(entries, (levels, levels)))
            # Only those of like size are added, or each batch would cost as much as all before it.
            while len(waiting) > 1 and waiting[-2].nnz <= 2 * waiting[-1].nnz:
                waiting[-2:] = [_joined(*waiting[-2:])]
    sums.pairs = reduce(_joined, reversed(waiting))
    return sums


def _detours(rows: Rows, terms: Terms, move: Array | None) -> Array:
    """From each row's predictor to where it is expanded.

    Newton's method would overshoot an exponential and crawl back. So a row takes an implicit step towards its own
    response, which can be as long as the belief's last move.
    """
    detours = np.zeros(len(rows))
    if terms.family.link.is_natural and not terms.family.quadratic:
        reach = np.full(len(rows), np.inf) if move is None else np.abs(rows.times(move))
        steps = rows.weight * (1 if move is None else reach**2)
        far = np.flatnonzero(np.minimum(steps * np.abs(terms.score), reach) > _NO_DETOUR)
        moves = implicit_moves(terms.family, rows.response[far], terms.eta[far], steps[far])
        detours[far] = np.sign(moves) * np.maximum(np.minimum(np.abs(moves), reach[far]) - _NO_DETOUR, 0)
    return detours


def _add_shapes(sums: Sums, rows: Rows, series: Series, is_pooled: Array, sd: Array) -> None:
    series.add_by_cell(rows.codes, sums.shapes)
    sums.unfollowed += int(np.count_nonzero(series.variance > FOLLOWED**2))
    gains = (series.correlations[is_pooled] * sd[rows.codes[is_pooled]]) ** 2
    by_row = series.terms[0] / (2 * np.sqrt(series.variance) + 1e-300)
    sums.pulls += [rows.totals(by_row * gain, len(sums.score)) for gain in gains]
    sums.bends += np.dot(gains * series.terms[1], gains.T) / 4


def _joined(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    if (both := left + right).nnz > MAX_PAIRS:
        raise InputError(
            f"The terms of group effects have more than {MAX_PAIRS:,} pairs of levels that share a row. Leave one "
            "out, or pool() its levels."
        )
    return both


def add_pooled(_: None, left: Sums, right: Sums) -> Sums:
    ways: dict[str, Any] = {"pairs": _joined, "partners": np.maximum}
    return Sums(**{name: ways.get(name, add)(own, getattr(right, name)) for name, own in vars(left).items()})
