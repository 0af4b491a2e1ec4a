"""The task that reads a shard once and expands its loss around a centre."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from passglm_workers.design.encoding import Encoder
from passglm_workers.design.layout import Design, Layout, padded
from passglm_workers.design.rows import Rows, symmetric
from passglm_workers.families import Family
from passglm_workers.levels.sums import LevelGuide
from passglm_workers.reading.shards import Shard
from passglm_workers.runtime import Array, numerics
from passglm_workers.summaries.further import Further
from passglm_workers.summaries.polynomial import Polynomial
from passglm_workers.summaries.selection import Quota, choose
from passglm_workers.summaries.summary import Summary, Tally, Witnesses
from passglm_workers.summaries.terms import Terms, uses_observed_information

# A row this near the end of its link's range, as a share of the typical distance, is held. What a polynomial misses
# grows as the inverse cube of that distance, and so does the chance of becoming a witness.
_NEAR_THE_END = 0.25


@dataclass(frozen=True)
class Guide:
    """What the reducer knows so far, sent with each task of a wave."""

    layout: Layout
    centre: Array
    #: At the centre's precision.
    family: Family
    #: The centre of the model with an intercept alone.
    level: float
    #: Each column's sum of squares over the whole lake, projected from the rows read.
    squares: Array
    #: Leverage along these directions, which no single column shows, counts too.
    focus: tuple[Array, ...]
    quota: Quota
    #: Of the dense columns and their products. Their sums are always in float64.
    precision: type = np.float64
    levels: LevelGuide | None = None


@numerics()
def summarize(shard: Shard, design: Design, guide: Guide, seed: Sequence[int]) -> Summary:
    return Expansion(design, guide, seed).read(shard, Encoder(design, guide.layout, precision=guide.precision))


def expand(batches: Iterable[Rows], design: Design, guide: Guide, seed: Sequence[int]) -> Summary:
    """The summary of rows that are already encoded in the guide's layout.

    No witness will correct it, so it takes the expected curvature, which cannot fall away without bound.
    """
    expansion = Expansion(design, guide, seed)
    for rows in batches:
        expansion.add(rows, guide.layout, len(rows))
    summary = expansion.summary()
    expected = summary.further.information
    return summary if expected is None else replace(summary, polynomial=replace(summary.polynomial, curvature=expected))


class Expansion:
    holds_rows = True

    def __init__(self, design: Design, guide: Guide, seed: Sequence[int]) -> None:
        self._guide, self._layout, self._rng = guide, guide.layout, np.random.default_rng(seed)
        width = guide.layout.width
        self._tally, self._further = Tally.empty(width), Further.zero(guide.family, guide.level, width)
        self._loss, self._score, self._half_curvature = 0.0, np.zeros(width), np.zeros((width, width))
        self._witnesses = [Witnesses.none(design)]

    def read(self, shard: Shard, encoder: Encoder) -> Summary:
        for batch in encoder.usable_batches(shard):
            self.add(encoder.encode(batch), encoder.layout, encoder.last_read)
        summary = self.summary()
        return replace(summary, tally=replace(summary.tally, dropped=encoder.dropped))

    def add(self, rows: Rows, layout: Layout, read: int) -> None:
        """`read` counts the rows that were dropped as well, whose share of the witnesses goes to the others."""
        width, family = layout.width, self._guide.family
        if width > self._layout.width:
            self._score = padded(self._score, width)
            self._half_curvature = np.pad(self._half_curvature, (0, width - self._layout.width))
            self._further = self._further.renumbered(np.arange(self._layout.width), width)
        self._layout = layout
        self._tally += Tally.of(rows, width)

        eta, leverage = self._predictor_and_leverage(rows)
        outside = np.empty(0, np.intp)
        if family.link.is_restricted:
            outside, unit = np.flatnonzero(np.isnan(family.link.natural(eta))), family.unit(eta)
            leverage += np.nan_to_num(self._guide.quota.held_leverage * (_NEAR_THE_END * unit.mean() / unit) ** 2)
            leverage[outside], eta[outside] = 1e300, family.predictor(0.5)
        terms = self._visit(rows, eta, leverage)
        score, curvature = terms.score * rows.weight, terms.curvature * rows.weight
        quota = self._guide.quota.times(read / len(rows))
        held = self._keep_witnesses(rows, terms, (leverage, score, curvature), outside, quota)

        skipped, weight = np.union1d(held, outside) if len(outside) else held, rows.weight
        if len(skipped):
            weight = weight.copy()
            weight[skipped] = score[skipped] = curvature[skipped] = 0
        self._loss += float(np.dot(terms.loss, weight))
        rows.add_products(score, curvature, self._score, self._half_curvature)
        further = self._further.plus(replace(rows, weight=weight), terms, skipped)
        self._further = replace(further, outside=further.outside + len(skipped) - len(held))
        if further.information is not None:
            rows.add_half_gram(terms.information * weight, further.information)

    def _visit(self, rows: Rows, eta: Array, leverage: Array) -> Terms:
        """The rows' terms. A subclass may add sums of its own here, and change both vectors in place."""
        return Terms(self._guide.family, rows.response, eta, self._guide.family.baseline(rows.response))

    def _keep_witnesses(
        self, rows: Rows, terms: Terms, claims: tuple[Array, ...], outside: Array, quota: Quota
    ) -> Array:
        """From each row's leverage, score and curvature. Returns the held rows."""
        family, unit = terms.family, 1.0 if terms.family.quadratic else terms.family.unit(terms.eta)
        leverage, score, curvature = claims
        if np.ndim(unit) or unit != 1:
            score, curvature = score * unit, curvature * unit * unit
        if not uses_observed_information(family) or family.is_shaped:  # the loss may not be convex
            curvature = np.abs(curvature)
        certainty = rows.weight if family.can_separate else np.zeros(len(rows))
        held, drawn, probability = choose(leverage, score, curvature, certainty, quota, self._rng)
        kept = np.concatenate([held, drawn])
        chances = np.concatenate([np.ones(len(held)), probability])
        centres = np.where(np.isin(kept, outside), np.nan, terms.eta[kept]) if len(outside) else terms.eta[kept]
        held = held[: len(held) * self.holds_rows]
        taken = rows.take(kept)
        taken = replace(taken, dense=taken.dense.astype(float, copy=False))
        self._witnesses.append(Witnesses(taken, chances, centres, np.arange(len(kept)) < len(held)))
        return held

    def _predictor_and_leverage(self, rows: Rows) -> tuple[Array, Array]:
        guide, width = self._guide, self._layout.width
        squares = np.maximum(padded(guide.squares, width), self._tally.squares)
        inverse = np.divide(1, squares, out=np.zeros(width), where=squares > 0)
        eta, leverage = rows.times_and_norms(padded(guide.centre, width), inverse)
        for direction in guide.focus:
            leverage += rows.times(padded(direction, width)) ** 2
        eta += rows.offset
        return eta, leverage

    def summary(self) -> Summary:
        centre = padded(self._guide.centre, self._layout.width)
        polynomial = Polynomial(centre, self._loss, self._score, symmetric(self._half_curvature))
        further, half = self._further, self._further.information
        further = further if half is None else replace(further, information=symmetric(half))
        return Summary(self._layout, self._tally, polynomial, further, Witnesses.joined(self._witnesses))
