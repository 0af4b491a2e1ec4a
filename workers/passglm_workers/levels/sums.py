"""Where each level of the integrated term is expanded, and what its rows add up to there.

A level's likelihood in its own effect can be far from a parabola. So besides its score and curvature it has a curve:
its score at Chebyshev nodes around its centre.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from passglm_workers.design.factors import NO_LEVELS, with_levels
from passglm_workers.design.kernels import add_rows
from passglm_workers.design.layout import Design
from passglm_workers.families import Family
from passglm_workers.runtime import Array

#: The numbers of nodes that a curve can have.
TIERS = np.array([3, 5, 9, 15, 27, 45, 81, 135])
# The nodes reach this many sd, and at least this far in the linear predictor.
_SPAN, _LEAST_REACH = 4.5, 0.25
# Before anything is known of the levels, a curve has fewer nodes. It is precise enough for `ROUGH_ROWS` rows.
_FIRST_REACH, ROUGH_ROWS = 2.7, 20_000
# Minus the logarithm of a curve's error, for each row.
_DIGITS = 12.0


class Spots(NamedTuple):
    """For each level. A row's slopes are averaged over three points, which have the moments of its level's effect."""

    centre: Array
    below: Array
    above: Array
    share_below: Array
    share_above: Array
    reach: Array
    tier: Array

    @classmethod
    def of(cls, family: Family, centre: Array, sd: Array, skewness: Array, reach: Array) -> "Spots":
        """`reach` is added to the usual."""
        skewness = np.clip(skewness, -1.5, 1.5)
        below, above = skewness / 2 + np.outer([-1, 1], np.sqrt(3 + 0.75 * skewness**2))
        reach = reach + np.maximum(_SPAN * sd, _LEAST_REACH)
        # The score's nearest pole sets how fast the error falls. It is at pi i for a logit, and else half as far.
        pole = np.pi / (reach * (1 if family.link.is_natural else 2))
        tier = np.searchsorted(TIERS, _DIGITS / np.arcsinh(pole)).clip(1, len(TIERS) - 1) * (not family.quadratic)
        shares = 1 / (below * (below - above)), 1 / (above * (above - below))
        return cls(centre, sd * below, sd * above, *shares, reach, tier)

    def take(self, levels: Array) -> "Spots":
        """The last stands for any that follow it."""
        if len(self.centre) == 1:
            return Spots(*(np.broadcast_to(each, len(levels)) for each in self))
        return Spots(*(each.take(levels, mode="clip") for each in self))


@dataclass(frozen=True)
class LevelGuide:
    keys: pa.Array
    #: With one more, for any level that is new.
    spots: Spots
    #: Counts the guides of a job.
    serial: int = 0

    @classmethod
    def first(cls, family: Family) -> "LevelGuide":
        zero = np.zeros(1)
        spots = Spots.of(family, zero, zero, zero, np.array([_FIRST_REACH - _LEAST_REACH]))
        return cls(NO_LEVELS, spots._replace(tier=np.maximum(spots.tier - 1, 0)))


@dataclass(frozen=True)
class LevelSums:
    """They add only under one guide. Every array has a row for each level."""

    keys: pa.Array
    #: Its rows, its score and its curvature.
    totals: Array
    curves: Array
    #: The curvature between its effect and each column.
    cross: Array
    #: That of the guide.
    serial: int = 0

    @classmethod
    def zero(cls, keys: pa.Array, room: int, nodes: int, width: int) -> "LevelSums":
        return cls(keys, np.zeros((room, 3)), np.zeros((room, nodes)), np.zeros((room, width)))

    @property
    def tables(self) -> tuple[Array, Array, Array]:
        return self.totals, self.curves, self.cross

    def take(self, levels: Array) -> "LevelSums":
        return LevelSums(
            self.keys.take(levels), self.totals[levels], self.curves[levels], self.cross[levels], self.serial
        )

    def renumbered(self, positions: Array, width: int) -> "LevelSums":
        cross = np.zeros((len(self.cross), width))
        cross[:, positions] = self.cross
        return replace(self, cross=cross)


def add_levels(design: Design, parts: Sequence[LevelSums]) -> tuple[LevelSums, list[Array]]:
    """Their sum, and where each part's levels lie in it."""
    keys, places = parts[0].keys, [np.arange(len(parts[0].keys))]
    for part in parts[1:]:
        keys, own = with_levels(keys, part.keys, design)
        places.append(own)
    total = LevelSums.zero(keys, len(keys), parts[0].curves.shape[1], parts[0].cross.shape[1])
    for part, own in zip(parts, places, strict=True):
        for source, target in zip(part.tables, total.tables, strict=True):
            add_rows(source, np.arange(len(own)), own.astype(np.intp), target)
    return replace(total, serial=parts[0].serial), [own.astype(np.uint32) for own in places]


@functools.cache
def nodes_of(count: int) -> Array:
    return np.polynomial.chebyshev.chebpts1(count)


def needs_curves(family: Family) -> bool:
    """The totals give the whole curve of a Gaussian or a Poisson."""
    return not (family.quadratic or family.name == "poisson")


def curves_of(sums: LevelSums, spots: Spots, family: Family, levels: Array, count: int) -> Array:
    """Of some levels that all have so many nodes."""
    if sums.curves.shape[1]:
        return sums.curves[levels, :count]
    spots, (_, score, information) = spots.take(levels), sums.totals[levels].T
    moves = np.outer(nodes_of(count), spots.reach)
    if not family.quadratic:
        smoothing = 1 + spots.share_below * np.expm1(spots.below) + spots.share_above * np.expm1(spots.above)
        moves = np.exp(moves) / smoothing - 1
    return (score - information * moves).T
