"""What leaves a worker: sums over rows, and a bounded sample of them. Summaries add."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add

import numpy as np

from passglm_workers.design.encoding import Dropped
from passglm_workers.design.layout import Design, Layout, padded
from passglm_workers.design.rows import Rows
from passglm_workers.families import Family
from passglm_workers.levels.sums import LevelSums, add_levels
from passglm_workers.runtime import Array, numerics
from passglm_workers.summaries.further import Further
from passglm_workers.summaries.polynomial import Polynomial, spread

# Bins of log(weight). Weights beyond them share the outer ones.
_BIN_WIDTH, _BINS = 0.25, 320


@dataclass(frozen=True)
class Weights:
    """The rows' weights, well enough to sum any smooth function of them."""

    #: The count in each bin, and the sums of the first two powers of log(weight).
    moments: Array

    @classmethod
    def of(cls, weight: Array) -> "Weights":
        equal = len(weight) and weight.min() == weight.max()
        logs = np.log(weight[:1] if equal else weight)
        bins = np.clip(logs / _BIN_WIDTH + _BINS / 2, 0, _BINS - 1).astype(np.intp)
        moments = np.array([np.bincount(bins, each, _BINS) for each in (None, logs, logs * logs)], float)
        return cls(moments * (len(weight) if equal else 1))

    @cached_property
    def quadrature(self) -> tuple[Array, Array]:
        """Two weights for each bin, and the number of rows that each stands for."""
        counts, sums, squares = self.moments[:, self.moments[0] > 0]
        mean = sums / counts
        sd = np.sqrt(np.maximum(squares / counts - mean**2, 0))
        return np.exp(np.concatenate([mean - sd, mean + sd])), np.tile(counts / 2, 2)


@dataclass(frozen=True)
class Tally:
    """Unweighted moments of the rows used, which do not depend on a centre."""

    rows: int
    sums: Array
    squares: Array
    response_mean: float
    #: The sum of squared distances from the mean.
    response_scatter: float
    offset_sum: float
    weights: Weights
    dropped: Dropped

    @classmethod
    def empty(cls, width: int) -> "Tally":
        return cls(0, np.zeros(width), np.zeros(width), 0.0, 0.0, 0.0, Weights.of(np.empty(0)), Counter())

    @classmethod
    def of(cls, rows: Rows, width: int) -> "Tally":
        sums, squares = np.zeros(width), np.zeros(width)
        rows.add_moments(sums, squares)
        mean = float(rows.response.mean())
        centred = rows.response - mean
        scatter, offsets = float(np.dot(centred, centred)), float(rows.offset.sum())
        return cls(len(rows), sums, squares, mean, scatter, offsets, Weights.of(rows.weight), Counter())

    def __add__(self, other: "Tally") -> "Tally":
        rows, width = self.rows + other.rows, max(len(self.sums), len(other.sums))
        share, gap = other.rows / max(rows, 1), other.response_mean - self.response_mean
        return Tally(
            rows,
            padded(self.sums, width) + padded(other.sums, width),
            padded(self.squares, width) + padded(other.squares, width),
            self.response_mean + share * gap,
            self.response_scatter + other.response_scatter + self.rows * share * gap**2,
            self.offset_sum + other.offset_sum,
            Weights(self.weights.moments + other.weights.moments),
            self.dropped + other.dropped,
        )

    def null_level(self, family: Family) -> float:
        """Roughly the intercept of a model that has only that and the offset."""
        return family.predictor(self.response_mean) - self.offset_sum / self.rows

    def renumbered(self, positions: Array, width: int) -> "Tally":
        return replace(self, sums=spread(self.sums, positions, width), squares=spread(self.squares, positions, width))


@dataclass(frozen=True)
class Witnesses:
    """Rows kept whole. A held row is left out of the polynomial; the others are a weighted sample of those in it."""

    rows: Rows
    #: The chance that the row had of being kept.
    probability: Array
    #: The linear predictor at which the polynomial expands the row. It is NaN where that was out of range.
    centre: Array
    held: Array

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def holding(cls, rows: Rows) -> "Witnesses":
        return cls(rows, np.ones(len(rows)), np.zeros(len(rows)), np.ones(len(rows), bool))

    @classmethod
    def none(cls, design: Design) -> "Witnesses":
        dense, values = np.empty((1 + len(design.numerics), 0)), np.empty((design.valued_blocks, 0))
        return cls.holding(Rows(dense, np.empty((design.coded_blocks, 0), np.uint32), values, *np.empty((3, 0))))

    @classmethod
    def joined(cls, parts: Sequence["Witnesses"]) -> "Witnesses":
        vectors = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("probability", "centre", "held")
        )
        return cls(Rows.joined([part.rows for part in parts]), *vectors)

    def with_levels(self, places: Array) -> "Witnesses":
        return replace(self, rows=replace(self.rows, level=places[self.rows.level]))

    def thinned(self, share: float, rng: np.random.Generator) -> "Witnesses":
        """Every held row, and `share` of the others, which then stand for more."""
        chance = np.where(self.held, 1, share)
        kept = np.flatnonzero(rng.random(len(self)) < chance)
        return Witnesses(self.rows.take(kept), (self.probability * chance)[kept], self.centre[kept], self.held[kept])


@dataclass(frozen=True)
class Summary:
    layout: Layout
    tally: Tally
    polynomial: Polynomial
    further: Further
    witnesses: Witnesses
    levels: LevelSums | None = None

    @classmethod
    def holding(cls, rows: Rows, layout: Layout, family: Family, dropped: Dropped) -> "Summary":
        """The summary that approximates nothing."""
        tally = replace(Tally.of(rows, layout.width) if len(rows) else Tally.empty(layout.width), dropped=dropped)
        nothing = Polynomial.zero(np.zeros(layout.width)), Further.zero(family, 0.0, layout.width)
        return cls(layout, tally, *nothing, Witnesses.holding(rows))

    def within(self, wider: Layout) -> "Summary":
        if self.layout.cells == wider.cells:
            return replace(self, layout=wider)
        positions = self.layout.within(wider)
        tally, further = self.tally.renumbered(positions, wider.width), self.further.renumbered(positions, wider.width)
        witnesses = replace(self.witnesses, rows=self.witnesses.rows.renumbered(positions))
        levels = self.levels and self.levels.renumbered(positions, wider.width)
        return Summary(wider, tally, self.polynomial.renumbered(positions, wider.width), further, witnesses, levels)

    @property
    def used_columns(self) -> Array:
        """A mask of the dense columns, and of the cells that have rows."""
        used = (self.tally.squares > 0) | (self.layout.block_of < 0)
        used[self.witnesses.rows.cells] = True
        return used

    def only(self, used: Array) -> "Summary":
        """Without some cells that have no rows."""
        if used.all():
            return self
        square, old, further = np.ix_(used, used), self.polynomial, self.further
        information = None if further.information is None else further.information[square]
        return Summary(
            self.layout.only(used),
            replace(self.tally, sums=self.tally.sums[used], squares=self.tally.squares[used]),
            Polynomial(old.centre[used], old.loss, old.score[used], old.curvature[square]),
            replace(further, cross=further.cross[used], information=information),
            replace(self.witnesses, rows=self.witnesses.rows.renumbered(used.cumsum(dtype=np.uint32) - 1)),
            self.levels and replace(self.levels, cross=self.levels.cross.compress(used, axis=1)),
        )

    def without_empty_levels(self) -> "Summary":
        """Of the integrated term."""
        if self.levels is None or (used := self.levels.totals[:, 0] > 0).all():
            return self
        witnesses = self.witnesses.with_levels(used.cumsum(dtype=np.uint32) - 1)
        return replace(self, witnesses=witnesses, levels=self.levels.take(np.flatnonzero(used)))


@numerics()
def merge(design: Design, *summaries: Summary) -> Summary:
    """The summary of all their rows. Columns are matched by label."""
    layout = summaries[0].layout.including((cell for summary in summaries for cell in summary.layout.cells), design)
    aligned = [summary.within(layout) for summary in summaries]
    witnesses, levels = [summary.witnesses for summary in aligned], None
    if parts := [summary.levels for summary in aligned if summary.levels]:
        levels, places = add_levels(design, parts)
        witnesses = [each.with_levels(own) for each, own in zip(witnesses, places, strict=True)]
    return Summary(
        layout,
        reduce(add, (summary.tally for summary in aligned)),
        reduce(add, (summary.polynomial for summary in aligned)),
        reduce(add, (summary.further for summary in aligned)),
        Witnesses.joined(witnesses),
        levels,
    )
