"""The task that splits a shard by a column, and gives each segment's rows to that segment's own task."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from passglm_workers.design.layout import Design
from passglm_workers.errors import InputError
from passglm_workers.expressions import splitting
from passglm_workers.reading.shards import IN_MEMORY, Piece, Shard, read_shard
from passglm_workers.runtime import numerics
from passglm_workers.sample import Sample
from passglm_workers.summaries.summary import Summary, merge

#: By segment, its results so far or the reason why it has none.
Found = dict[str, list[Any] | InputError]


@dataclass(frozen=True)
class Split:
    design: Design
    #: `draw_sample` or `summarize`, and its third argument for each segment that is wanted.
    task: Callable[..., Sample | Summary]
    arguments: Mapping[str, Any]


@numerics()
def by_segment(shard: Shard, split: Split, seed: Sequence[int]) -> Found:
    found: list[Found] = []
    design, size = split.design, splitting.BATCH_VALUES // len(split.design.columns)
    assert design.by
    for number, (arrow, parts) in enumerate(read_shard(shard, design.columns, size)):
        own: Found = {}
        for label, rows, places in splitting.split(arrow, design.by, design.where):
            if label is not None and label in split.arguments:
                piece, own_seed = Piece(pa.table(rows), (0,), len(rows)), (*seed, number, int(places[0]))
                try:
                    own[label] = [split.task((piece,), design, split.arguments[label], own_seed)]
                except InputError as error:
                    own[label] = InputError(str(error).replace(f"in {IN_MEMORY}", f"in {splitting.files_of(parts)}"))
        found = [add_segments(design, *found, own)]
    return found[0] if found else {}


def add_segments(design: Design, *parts: Found) -> Found:
    gathered: dict[str, list[Any]] = defaultdict(list)
    for part in parts:
        for label, own in part.items():
            gathered[label] += [own] if isinstance(own, InputError) else own
    return {label: _joined(design, own) for label, own in gathered.items()}


def _joined(design: Design, results: list[Any]) -> list[Any] | InputError:
    for error in (each for each in results if isinstance(each, InputError)):
        return error
    try:
        return [merge(design, *results)] if isinstance(results[0], Summary) and len(results) > 1 else results
    except InputError as error:
        return error
