"""One pass's sums. The layout has the fixed columns first, and then each term's levels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from scipy import sparse

from passglm_workers.chains.steps import implicit_moves
from passglm_workers.design.encoding import Encoder
from passglm_workers.design.layout import Design, Layout
from passglm_workers.design.rows import Rows
from passglm_workers.errors import InputError
from passglm_workers.pooled.smoothing import parabolas, predictor_sd
from passglm_workers.pooled.witnesses import Witnesses, together
from passglm_workers.reading.shards import Shard
from passglm_workers.runtime import Array, kernel, numerics
from passglm_workers.summaries.further import Further
from passglm_workers.summaries.terms import Terms

#: Pairs of levels that share a row. The sampler holds 24 bytes for each.
MAX_PAIRS = 100_000_000
# Within this distance of its response's own predictor, Newton's method serves a row well.
_NO_DETOUR = 0.3
# Past this sd, a row's predictor has no close bound.
_UNBOUNDED = 4.0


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
    #: It is near enough for witnesses to be drawn.
    is_settled: bool
    rows: int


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
    #: The last level of each term with which a level shares a row, and then minus the first. Both are terms by levels.
    partners: Array
    witnesses: list[Witnesses]
    #: Rows whose predictor has no close bound.
    unbounded: int = 0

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
            partners=np.full((2, terms, levels), -levels, np.int32),
            witnesses=[],
        )


@numerics()
def sum_pooled(shard: Shard, belief: Belief, seed: Sequence[int]) -> Sums:
    design, width, fixed = belief.design, belief.layout.width, belief.fixed
    family, encoder, levels = design.family, Encoder(design, belief.layout), width - fixed
    is_pooled = np.array([block.pooled for block in design.blocks[: design.coded_blocks]])
    count, valued = int(is_pooled.sum()), is_pooled[: design.valued_blocks]
    sums = Sums.zero(belief, count)
    rng, waiting = np.random.default_rng(seed), [sums.pairs]
    for rows in map(encoder.encode, encoder.usable_batches(shard)):
        terms = Terms(family, rows.response, rows.times(belief.mean) + rows.offset, family.baseline(rows.response))
        sums.loss += float(np.dot(rows.weight, terms.loss))
        sums.further = sums.further.plus(rows, terms, np.empty(0, np.intp))
        detours = _detours(rows, terms, belief.move)
        if belief.root.size:
            sd = predictor_sd(rows, family, terms.eta + detours, belief.root)
            score, curvature = parabolas(family, rows.response, rows.weight, terms.eta + detours, sd)
            sums.unbounded += int(np.count_nonzero(sd > _UNBOUNDED))
        else:
            score, curvature = (rows.weight * each for each in family.slopes(rows.response, terms.eta + detours))
        score += curvature * detours
        sums.score += rows.totals(score, width)
        own = replace(rows, codes=rows.codes[~is_pooled], values=rows.values[~valued])
        own.add_half_gram(curvature, sums.half)
        codes, values = rows.codes[is_pooled] - np.uint32(fixed), [*rows.values[valued], *[1.0] * count][:count]
        if belief.is_settled:
            found = Witnesses.among(rows, codes, terms, np.array([score, curvature]), sd, (belief.rows, width), rng)
            sums.witnesses = together(sums.witnesses, [found])
        for code, value in zip(codes, values, strict=True):
            own.add_totals_by(code, curvature * value, sums.cross)
            np.add.at(sums.diagonal, code, curvature * value * value)
        for term, other in itertools.permutations(range(count), 2):
            _note_partners(codes[term], codes[other], sums.partners[0, other], sums.partners[1, other])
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


@kernel
def _note_partners(levels: Array, others: Array, last: Array, first: Array) -> None:
    for i in range(len(levels)):
        level, other = levels[i], np.int32(others[i])
        last[level], first[level] = max(last[level], other), max(first[level], -other)


def _joined(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    if (both := left + right).nnz > MAX_PAIRS:
        raise InputError(
            f"The terms of group effects have more than {MAX_PAIRS:,} pairs of levels that share a row. Leave one "
            "out, or pool() its levels."
        )
    return both


def add_pooled(_: None, left: Sums, right: Sums) -> Sums:
    ways: dict[str, Any] = {"pairs": _joined, "partners": np.maximum, "witnesses": together}
    return Sums(**{name: ways.get(name, add)(own, getattr(right, name)) for name, own in vars(left).items()})
