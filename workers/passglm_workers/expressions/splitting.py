"""Splits a batch by the value of an expression."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from passglm_workers.expressions.expression import Expression
from passglm_workers.reading.columns import Batch, numbers
from passglm_workers.reading.labels import text_labels
from passglm_workers.reading.shards import IN_MEMORY, Part
from passglm_workers.runtime import Array

#: Each segment of a batch costs a millisecond or two, so such batches are large.
BATCH_VALUES = 12 << 20


def split(
    arrow: pa.RecordBatch, by: Expression, where: Expression | None
) -> Iterator[tuple[str | None, pa.RecordBatch, Array]]:
    """Each label that has rows within the filter, with those rows and their places."""
    kept = np.flatnonzero(where.holds(Batch(arrow))) if where else None
    labels = text_labels(by.labels(Batch(arrow if kept is None else arrow.select(by.columns).take(kept))))
    distinct = labels.dictionary.dictionary_encode(null_encoding="encode")  # fill() can repeat a label
    count = len(distinct.dictionary)
    codes = numbers(distinct.indices.take(labels.indices).fill_null(count)).astype(np.min_scalar_type(count))
    order, ends = np.argsort(codes, kind="stable"), np.bincount(codes, minlength=count + 1).cumsum().tolist()
    order = order if kept is None else kept[order]
    ordered = arrow.take(order)
    for label, start, end in zip([*distinct.dictionary.to_pylist(), None], [0, *ends], ends, strict=False):
        if end > start:
            yield label, ordered.slice(start, end - start), order[start:end]


def files_of(parts: Sequence[Part]) -> str:
    return parts[0][0] + " or the files after it" * (len(parts) > 1) if parts else IN_MEMORY
