"""A shard is a run of row groups. It carries paths and versions, and is read as a stream of Arrow batches."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from passglm_workers.reading.columns import Column, conformed
from passglm_workers.reading.files import REQUESTS, File, opened, read_metadata, requests, schema_of
from passglm_workers.reading.stores import Outage, Patience, is_remote
from passglm_workers.runtime import Array
from passglm_workers.stopping import checkpoint

# With a buffer and no pre-buffering, Arrow holds a page of each column and not the whole row group.
_READ_BUFFER = 1 << 16
# From a store, up to this many bytes are fetched at once, in coalesced ranges. More come a buffer at a time.
_FETCH_BYTES, _LEAST_REQUEST = 48 << 20, 1 << 18
# Of a store's files, those with no more values than this are read several at a time.
_VALUES_AHEAD = 2 << 20
# Arrow's dictionary reader raises on strings in these encodings.
_DELTA_ENCODINGS = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}

#: What a table in memory is called in messages.
IN_MEMORY = "the data"


@dataclass(frozen=True)
class Piece:
    """The first `rows` rows of some row groups of one file, or of a table in memory.

    In a plan, the source can also stand for a table that a task will compute.
    """

    source: File | pa.Table
    row_groups: tuple[int, ...]
    rows: int

    @property
    def name(self) -> str:
        return self.source.path if isinstance(self.source, File) else IN_MEMORY

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # A slice of a table would travel with the whole table's buffers.
        source = self.source if isinstance(self.source, File) else self.source.take(np.arange(self.rows))
        return Piece, (source, self.row_groups, self.rows)


Shard = tuple[Piece, ...]
#: A batch, and the name of its file.
Part = tuple[str, pa.RecordBatch]


def read_shard(
    shard: Shard, columns: Mapping[str, Column], batch_rows: int
) -> Iterator[tuple[pa.RecordBatch, Sequence[Part]]]:
    """Batches, each with the parts that it joins. Alone, a tiny file's rows would cost less than its overheads."""
    waiting: list[Part] = []
    rows = 0
    for name, batch in _parts(shard, columns, batch_rows):
        checkpoint()
        if waiting and (rows + len(batch) > batch_rows or batch.schema != waiting[0][1].schema):
            yield from _joined(waiting)
            waiting, rows = [], 0
        waiting.append((name, batch))
        rows += len(batch)
        if 2 * rows > batch_rows:
            yield from _joined(waiting)
            waiting, rows = [], 0
    yield from _joined(waiting)


def _joined(parts: list[Part]) -> list[tuple[pa.RecordBatch, Sequence[Part]]]:
    if len(parts) > 1:
        with suppress(pa.ArrowInvalid):  # the dictionaries together overflow their index type
            return [(pa.concat_batches([batch for _, batch in parts]), parts)]
    return [(part[1], [part]) for part in parts]


def _parts(shard: Shard, columns: Mapping[str, Column], batch_rows: int) -> Iterator[Part]:
    def batches(piece: Piece) -> Iterator[Part]:
        return ((piece.name, batch) for batch in read_batches(piece, columns, batch_rows) if len(batch))

    few = min(batch_rows, _VALUES_AHEAD // max(len(columns), 1))
    for ahead, pieces in itertools.groupby(shard, lambda piece: is_remote(piece.name) and piece.rows <= few):
        streams = map(batches, pieces)
        yield from itertools.chain.from_iterable(_read_ahead(streams) if ahead else streams)


def _read_ahead(streams: Iterable[Iterator[Part]]) -> Iterator[list[Part]]:
    with requests() as pool:
        pending: deque[Future[list[Part]]] = deque()
        for stream in streams:
            pending.append(pool.submit(list, stream))
            if len(pending) > REQUESTS:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)


def read_batches(piece: Piece, columns: Mapping[str, Column], batch_rows: int) -> Iterator[pa.RecordBatch]:
    """After an outage, the file is opened again and the batches that were given already are passed over."""
    if not isinstance(piece.source, File):
        table = piece.source.select(list(columns)).slice(0, piece.rows).combine_chunks()
        yield from (conformed(batch, columns) for batch in table.to_batches(batch_rows))
        return
    given, patience = 0, None
    while True:
        try:
            for batch in itertools.islice(_file_batches(piece, piece.source, columns, batch_rows), given, None):
                yield batch
                given, patience = given + 1, None
            return
        except Outage as outage:
            patience = patience or Patience()
            patience.wait(outage)


def _file_batches(piece: Piece, file: File, columns: Mapping[str, Column], batch_rows: int) -> Iterator[pa.RecordBatch]:
    with opened(file) as handle:
        metadata, left = read_metadata(handle), piece.rows
        leaves = leaf_numbers(file, metadata)
        wanted = {name: leaves[name] for name in columns if name in leaves}
        constants = {name: file.constants[name] for name in columns if name not in wanted}
        live = file.live_rows(metadata) if file.deleted else None
        # Even a model of Hive columns alone needs the batches' lengths.
        numbers = list(wanted.values()) or [0]
        factors = [number for name, number in wanted.items() if columns[name].categorical]
        reader = pq.ParquetReader()
        reader.open(
            handle,
            metadata=metadata,
            read_dictionary=[number for number in factors if _has_plain_text(metadata, piece.row_groups, number)],
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
            **_buffering(file, metadata, piece.row_groups, numbers),
        )
        batches = _decoded(reader, piece.row_groups, numbers, batch_rows if live else min(batch_rows, left))
        for batch in _kept(batches, np.concatenate([live[group] for group in piece.row_groups])) if live else batches:
            batch = conformed(batch.rename_columns(list(wanted)), columns) if wanted else batch.select([])
            for name, value in constants.items():
                batch = batch.append_column(name, constant(value, len(batch)))
            yield batch if len(batch) <= left else batch.slice(0, left)
            if (left := left - len(batch)) <= 0:
                break


def _decoded(
    reader: pq.ParquetReader, row_groups: Sequence[int], numbers: list[int], batch_rows: int
) -> Iterator[pa.RecordBatch]:
    """A long row group is cut evenly. A batch across two would come in parts, which would have to be joined."""
    sizes = [reader.metadata.row_group(group).num_rows for group in row_groups]
    if 2 * sum(sizes) <= batch_rows * len(sizes):
        yield from reader.iter_batches(batch_rows, row_groups, numbers, use_threads=False)
        return
    for group, size in zip(row_groups, sizes, strict=True):
        if size:
            yield from reader.iter_batches(
                math.ceil(size / math.ceil(size / batch_rows)), [group], numbers, use_threads=False
            )


def leaf_numbers(file: File, metadata: pq.FileMetaData) -> dict[str, int]:
    """Where each column's values lie in the file. Of the nested columns, that is meant for lists alone."""
    leaves = list(map(schema_of(metadata).column, range(metadata.num_columns)))
    if all(leaf.path == leaf.name for leaf in leaves):
        numbers = {leaf.name: number for number, leaf in enumerate(leaves)}
    else:  # a dot in a path may be part of a name
        schema = schema_of(metadata).to_arrow_schema()
        numbers = dict(zip(schema.names, itertools.accumulate(map(_leaves, schema.types), initial=0), strict=False))
    stored = file.stored_names(metadata)
    return numbers if stored is None else {name: numbers[own] for name, own in stored.items() if own in numbers}


def _leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(number).type) for number in range(kind.num_fields)) or 1


def _has_plain_text(metadata: pq.FileMetaData, row_groups: Sequence[int], number: int) -> bool:
    chunks = (metadata.row_group(group).column(number) for group in row_groups)
    return all(chunk.physical_type == "BYTE_ARRAY" and _DELTA_ENCODINGS.isdisjoint(chunk.encodings) for chunk in chunks)


def _buffering(file: File, metadata: pq.FileMetaData, row_groups: Sequence[int], numbers: list[int]) -> dict[str, Any]:
    if not is_remote(file.path):
        return {"pre_buffer": False, "buffer_size": _READ_BUFFER}
    size = sum(metadata.row_group(g).column(number).total_compressed_size for g in row_groups for number in numbers)
    if size <= _FETCH_BYTES:
        return {"pre_buffer": True}
    return {"pre_buffer": False, "buffer_size": max(_FETCH_BYTES // len(numbers), _LEAST_REQUEST)}


def _kept(batches: Iterable[pa.RecordBatch], live: Array) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch.filter(live[: len(batch)])
        live = live[len(batch) :]


def constant(value: Any, rows: int) -> pa.Array:
    if isinstance(value, str):
        return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [value])
    return pa.repeat(value, rows)
