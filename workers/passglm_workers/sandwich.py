"""The tasks that sum the scores' outer products at the mode: by row, or by cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from passglm_workers.design.encoding import Encoder
from passglm_workers.design.kernels import add_rows
from passglm_workers.design.layout import Design, Layout
from passglm_workers.design.rows import Rows, symmetric
from passglm_workers.families import Family
from passglm_workers.reading.columns import Batch, Kind, dictionary, numbers
from passglm_workers.reading.labels import as_labels
from passglm_workers.reading.shards import Shard
from passglm_workers.runtime import Array, kernel, numerics

# Slots times columns, and the bounds on the slots. With the least, a standard error's noise is 0.55%.
_TABLE_VALUES, _SLOTS = 8_000_000, (16_384, 1 << 20)
_MOST_LOAD = 0.8


@dataclass(frozen=True)
class Scorer:
    design: Design
    layout: Layout
    theta: Array
    family: Family

    def scores(self, shard: Shard) -> Iterator[tuple[Batch, Rows, Array]]:
        encoder = Encoder(self.design, self.layout)
        for batch in encoder.usable_batches(shard):
            rows = encoder.encode(batch)
            yield batch, rows, rows.weight * self.family.slopes(rows.response, rows.times(self.theta) + rows.offset)[0]


@numerics()
def row_products(shard: Shard, scorer: Scorer) -> Array:
    half = np.zeros((scorer.layout.width,) * 2)
    for _, rows, score in scorer.scores(shard):
        rows.add_half_gram(score**2, half)
    return symmetric(half)


def add_products(_: Scorer, *parts: Array) -> Array:
    return np.sum(parts, axis=0)


class ClusterScores:
    """Each cluster's summed score, in a hash table of fixed size.

    Once there are too many clusters for it, those with the same home slot share it. Each has a random sign, so their
    cross products cancel on average (a count sketch), and a standard error's relative noise is 1 / sqrt(2 slots).
    """

    def __init__(self, width: int) -> None:
        slots = int(np.clip(_TABLE_VALUES // width, *_SLOTS))
        self.keys, self.sums = np.zeros(slots, np.uint64), np.zeros((slots, width))
        self.is_exact = True

    def slots_for(self, keys: Array) -> Array:
        slots = np.empty(len(keys), np.intp)
        if self.is_exact and _claim(self.keys, keys, int(_MOST_LOAD * len(self.keys)), slots):
            return slots
        self._share_slots()
        return self._homes(keys)

    def _homes(self, keys: Array) -> Array:
        return (keys % np.uint64(len(self.keys))).astype(np.intp)

    def _share_slots(self) -> None:
        if self.is_exact:
            away = np.flatnonzero((self.keys > 0) & (self._homes(self.keys) != np.arange(len(self.keys))))
            moved, self.sums[away] = self.sums[away], 0
            np.add.at(self.sums, self._homes(self.keys[away]), moved)
            self.is_exact = False

    def absorb(self, other: "ClusterScores") -> None:
        if other.is_exact:
            used = np.flatnonzero(other.keys)
            add_rows(other.sums, used, self.slots_for(other.keys[used]), self.sums)
        else:
            self._share_slots()
            self.sums += other.sums

    @property
    def count(self) -> int | None:
        """The number of clusters, while it is known."""
        return int(np.count_nonzero(self.keys)) if self.is_exact else None

    def products(self) -> Array:
        sums = self.sums[self.keys > 0] if self.is_exact else self.sums
        return sums.T @ sums


@numerics()
def cluster_scores(shard: Shard, scorer: Scorer) -> ClusterScores:
    table, column = ClusterScores(scorer.layout.width), scorer.design.cluster or ""
    for batch, rows, score in scorer.scores(shard):
        keys = _hashes(batch[column], scorer.design.columns[column].kind) | np.uint64(1 << 62)
        signed = np.where(keys >> np.uint64(63), score, -score)
        rows.add_totals_by(table.slots_for(keys), signed, table.sums)
    return table


def add_clusters(scorer: Scorer, *parts: ClusterScores) -> ClusterScores:
    table = ClusterScores(scorer.layout.width)
    for part in parts:
        table.absorb(part)
    return table


def _hashes(array: pa.Array, kind: Kind) -> Array:
    """The same for a label however a file stores it."""
    if kind is Kind.TEXT:
        encoded = dictionary(array)
        labels: Sequence[object] = encoded.dictionary.cast(pa.large_binary()).fill_null(b"").to_numpy(False)
        return pd.util.hash_array(labels, categorize=False)[numbers(encoded.indices)]
    if kind is Kind.TIME:
        array = array.cast(pa.timestamp("us", getattr(array.type, "tz", None)), safe=False).cast(pa.int64())
    if kind is Kind.REAL:
        return pd.util.hash_array(numbers(as_labels(array)).astype(np.float64) + 0.0)
    return pd.util.hash_array(numbers(array.cast(pa.int64(), safe=False)))


@kernel
def _claim(table: Array, keys: Array, most: int, slots: Array) -> bool:
    """Finds or takes each key's slot, by linear probing. False if more than `most` slots would be in use."""
    used, size = np.count_nonzero(table), np.uint64(len(table))
    for i, key in enumerate(keys):
        slot = key % size
        while table[slot] != key and table[slot] != 0:
            slot = (slot + np.uint64(1)) % size
        if table[slot] == 0:
            if used == most:
                return False
            table[slot], used = key, used + 1
        slots[i] = slot
    return True
