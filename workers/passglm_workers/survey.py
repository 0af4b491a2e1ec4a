"""The task that learns what transforms need: how a number is distributed, or how often each label occurs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from passglm_workers.design.encoding import selected
from passglm_workers.errors import InputError
from passglm_workers.expressions.expression import Expression
from passglm_workers.reading.columns import Batch, Column, numbers
from passglm_workers.reading.labels import text_labels
from passglm_workers.reading.shards import Shard, read_shard
from passglm_workers.runtime import Array, numerics

#: Up to this many distinct values are counted exactly. Beyond it a quantile's rank is right to 1 in 40,000.
POINTS = 65_536
MAX_LABELS = 5_000_000
_BATCH_ROWS = 1 << 19


@dataclass(frozen=True)
class Sketch:
    """Sorted points, each the mean of neighbouring values. They are finest in the tails, and the ends are exact."""

    points: Array
    counts: Array
    #: How many distinct values each point stands for.
    distinct: Array

    @classmethod
    def of(cls, values: Array) -> "Sketch":
        points, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        return cls(points.astype(np.float64), counts.astype(np.float64), np.ones(len(points)))._bounded()

    def __add__(self, other: "Sketch") -> "Sketch":
        points, place = np.unique(np.concatenate([self.points, other.points]), return_inverse=True)
        distinct = np.zeros(len(points))
        np.maximum.at(distinct, place, np.concatenate([self.distinct, other.distinct]))
        return Sketch(points, np.bincount(place, np.concatenate([self.counts, other.counts])), distinct)._bounded()

    def _bounded(self) -> "Sketch":
        if len(self.points) <= POINTS:
            return self
        ends = self.counts.cumsum()
        marks = ends[-1] * np.sin(np.linspace(0, np.pi / 2, POINTS // 2)) ** 2
        crossing = np.searchsorted(ends, marks).clip(0, len(ends) - 2)
        # A value that crosses a mark stays a point of its own, as a common one must.
        starts = np.unique(np.concatenate([crossing, crossing + 1]))
        counts, first = np.add.reduceat(self.counts, starts), self.points[starts]
        beyond = np.add.reduceat(
            (self.points - np.repeat(first, np.diff(starts, append=len(ends)))) * self.counts, starts
        )
        return Sketch(first + beyond / counts, counts, np.add.reduceat(self.distinct, starts))

    def quantiles(self, levels: Array, weights: Array) -> Array:
        """As numpy's, were each point repeated by its weight."""
        ends = weights.cumsum()
        below, share = np.divmod(levels * (ends[-1] - 1), 1)
        low, high = (self.points[np.searchsorted(ends, below + k, "right").clip(max=len(ends) - 1)] for k in (0, 1))
        return low + share * (high - low)


#: What a dry run finds.
UNSEEN = Sketch(np.empty(0), np.empty(0), np.empty(0))


@dataclass(frozen=True)
class Labels:
    name: str
    #: Each `label`, its `rows`, and a `file` that has it.
    table: pa.Table

    @classmethod
    def of(cls, name: str, array: pa.Array, file: str) -> "Labels":
        encoded = text_labels(array.filter(np.logical_not(array.is_null(nan_is_null=True))))
        rows = np.bincount(numbers(encoded.indices), minlength=len(encoded.dictionary))
        files = pa.DictionaryArray.from_arrays(np.zeros(len(rows), np.int32), [file])
        return cls(
            name, pa.table({"label": encoded.dictionary, "rows": rows, "file": files}).filter(rows > 0).drop_null()
        )

    def __add__(self, other: "Labels") -> "Labels":
        both = pa.concat_tables([self.table, other.table]).combine_chunks()
        encoded = both["label"].combine_chunks().dictionary_encode()
        if len(encoded.dictionary) > MAX_LABELS:
            raise InputError(f"{self.name!r} has more than {MAX_LABELS:,} labels, which is too many. Leave it out.")
        place = numbers(encoded.indices)
        rows, last = (
            np.bincount(place, both["rows"].to_numpy()).astype(np.int64),
            np.zeros(len(encoded.dictionary), int),
        )
        last[place] = np.arange(len(place))
        return Labels(self.name, both.take(last).set_column(1, "rows", pa.array(rows)))


@dataclass(frozen=True)
class Survey:
    #: Each expression, and whether its labels are wanted.
    subjects: tuple[tuple[Expression, bool], ...]
    where: Expression | None
    columns: Mapping[str, Column]


Findings = list[Sketch | Labels]


@numerics()
def survey(shard: Shard, plan: Survey) -> Findings:
    """Over every row that the filter keeps and that has the value, as R and formulaic do."""
    found: list[Findings] = []
    labelled = any(labelled for _, labelled in plan.subjects)
    for joined, parts in read_shard(shard, plan.columns, _BATCH_ROWS):
        for name, arrow in parts if labelled else [("", joined)]:
            batch = selected(Batch(arrow), plan.where)
            found.append([
                Labels.of(each.text, each.labels(batch), name) if wanted else Sketch.of(each.evaluate(batch))
                for each, wanted in plan.subjects
            ])  # fmt: skip
            # Like the digits of a counter, so that no finding is added to more than a few times.
            while len(found) > 1 and _size(found[-2]) <= 2 * _size(found[-1]):
                found[-2:] = [add_findings(plan, *found[-2:])]
    return add_findings(plan, *found)


def _size(findings: Findings) -> int:
    return sum(len(each.points if isinstance(each, Sketch) else each.table) for each in findings)


def add_findings(_: Survey, *parts: Sequence[Sketch | Labels]) -> Findings:
    return [sum(others, first) for first, *others in zip(*parts, strict=True)]
