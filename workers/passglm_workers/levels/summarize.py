"""The task that summarizes a shard for a model with an integrated term."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from passglm_workers.caching import cached_property
from passglm_workers.design.encoding import Encoder
from passglm_workers.design.factors import MAX_LEVELS
from passglm_workers.design.layout import Design
from passglm_workers.design.rows import Rows
from passglm_workers.levels.sums import TIERS, LevelSums, Spots, needs_curves, nodes_of
from passglm_workers.reading.shards import Shard
from passglm_workers.runtime import Array, numerics
from passglm_workers.summaries.summarize import Expansion, Guide
from passglm_workers.summaries.summary import Summary
from passglm_workers.summaries.terms import Terms

# Rows times nodes, at a time.
_TILE_VALUES = 1 << 16
# Room that is never written to takes no memory.
_GROWTH = 8


@dataclass(frozen=True)
class Smoothed(Terms):
    """Its slopes are means over what is known of each row's level."""

    spots: Spots

    @cached_property
    def _slopes(self) -> tuple[Array, Array]:
        spots, middle = self.spots, self.family.slopes(self.response, self.eta)
        if self.family.quadratic or not spots.above.any():
            return middle
        score, curvature = middle
        for move, share in ((spots.below, spots.share_below), (spots.above, spots.share_above)):
            there = self.family.slopes(self.response, self.eta + move)
            score, curvature = score + share * (there[0] - middle[0]), curvature + share * (there[1] - middle[1])
        return score, curvature


@numerics()
def summarize_levels(shard: Shard, design: Design, guide: Guide, seed: Sequence[int]) -> Summary:
    assert guide.levels
    encoder = Encoder(design, guide.layout, guide.levels.keys)
    return LevelExpansion(design, guide, seed, encoder).read(shard, encoder)


class LevelExpansion(Expansion):
    # A level's curve needs all of its rows, so a row that would be held becomes a witness with a chance of 1.
    holds_rows = False

    def __init__(self, design: Design, guide: Guide, seed: Sequence[int], encoder: Encoder) -> None:
        super().__init__(design, guide, seed)
        assert guide.levels
        self._encoder, self._spots = encoder, guide.levels.spots
        nodes, room = TIERS[self._spots.tier.max()] * needs_curves(design.family), len(encoder.levels)
        self._sums = LevelSums.zero(encoder.levels, room, nodes, guide.layout.width)

    def _visit(self, rows: Rows, eta: Array, leverage: Array) -> Terms:
        family, spots, weight = self._guide.family, self._spots.take(rows.level), rows.weight
        eta += spots.centre
        terms = Smoothed(family, rows.response, eta, family.baseline(rows.response), spots)
        if not family.quadratic:  # three points miss most where a level is least certain
            variance = np.minimum(-spots.below * spots.above / 3, 1)
            leverage += self._guide.quota.held_leverage / 2 * variance * variance
        sums, totals = self._with_room(), np.array([np.ones(len(rows)), weight * terms.score, weight * terms.curvature])
        Rows.of_dense(totals).add_totals_by(rows.level, totals[0], sums.totals)
        rows.add_totals_by(rows.level, totals[2], sums.cross)
        for tier in np.flatnonzero(np.bincount(spots.tier)) if sums.curves.shape[1] else ():
            own, nodes = np.flatnonzero(spots.tier == tier), nodes_of(TIERS[tier])
            for chosen in np.array_split(own, 1 + len(own) * len(nodes) // _TILE_VALUES):
                there = np.multiply.outer(nodes, spots.reach[chosen])
                there += eta[chosen]
                scores = family.slopes(rows.response[chosen], there)[0]
                Rows.of_dense(scores).add_totals_by(rows.level[chosen], weight[chosen], sums.curves)
        return terms

    def _with_room(self) -> LevelSums:
        old, keys = self._sums, self._encoder.levels
        if len(keys) > len(old.cross) or self._layout.width > old.cross.shape[1]:
            room = len(old.cross) if len(keys) <= len(old.cross) else min(_GROWTH * len(keys), MAX_LEVELS)
            self._sums = LevelSums.zero(keys, room, old.curves.shape[1], self._layout.width)
            for source, target in zip(old.tables, self._sums.tables, strict=True):
                target[: len(old.keys), : source.shape[1]] = source[: len(old.keys)]
        self._sums = replace(self._sums, keys=keys)
        return self._sums

    def summary(self) -> Summary:
        sums, guide = self._with_room(), self._guide.levels
        assert guide
        totals, curves, cross = (each[: len(sums.keys)] for each in sums.tables)
        return replace(super().summary(), levels=LevelSums(sums.keys, totals, curves, cross, guide.serial))
