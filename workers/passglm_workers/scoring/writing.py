"""The task that writes a shard's predictions."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq

from passglm_workers.errors import InputError, one_line
from passglm_workers.reading.columns import Column, decoded
from passglm_workers.reading.shards import Shard, read_shard
from passglm_workers.reading.stores import is_remote, locate, patiently
from passglm_workers.runtime import numerics
from passglm_workers.scoring.predictor import as_arrays
from passglm_workers.scoring.routing import Router, Routing


@dataclass(frozen=True)
class Output:
    folder: str
    endpoint: str | None
    #: The columns to keep, each with the type that it needs if files differ in it.
    kept: Mapping[str, tuple[Column, pa.DataType | None]]


@numerics()
def write_predictions(shard: Shard, router: Router, output: Output) -> tuple[str, int]:
    """The name of a new file, so that no two attempts write to one, and the number of null rows in it."""

    def attempt() -> tuple[str, int]:
        name, nulls, writer = f"{uuid.uuid4().hex}.parquet", 0, None
        with ExitStack() as stack:
            for batch in _scored(shard, router, output):
                if writer is None:
                    sink = stack.enter_context(_created(f"{output.folder}/{name}", output.endpoint))
                    # Neither a dictionary nor compression does anything for the predictions.
                    kept = {"use_dictionary": [*output.kept], "compression": dict.fromkeys(output.kept, "snappy")}
                    writer = stack.enter_context(pq.ParquetWriter(sink, batch.schema, **kept))
                writer.write_batch(batch)
                nulls += batch["mean"].null_count
        return name, nulls

    try:
        return patiently(output.folder, attempt)
    except OSError as error:
        raise InputError(f"Cannot write to {output.folder}: {error}. Every worker needs it, with room.") from None


def _scored(shard: Shard, router: Router, output: Output) -> Iterator[pa.RecordBatch]:
    routing = Routing(router)
    columns = {name: replace(column, categorical=False) for name, (column, _) in output.kept.items()}
    for arrow, parts in read_shard(shard, {**columns, **router.columns}, router.batch_rows):
        kept = {name: _plain(name, arrow[name], kind) for name, (_, kind) in output.kept.items()}
        yield pa.record_batch(kept | as_arrays(routing.outputs(arrow, parts)))


def _plain(name: str, array: pa.Array, kind: pa.DataType | None) -> pa.Array:
    try:
        return decoded(array) if kind is None else decoded(array).cast(kind)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"The files differ in the type of {name!r}, and no type holds all: {one_line(error)}."
        ) from None


def _created(path: str, endpoint: str | None) -> pa.NativeFile:
    if not is_remote(path):
        return pa.OSFile(path, "wb")
    filesystem, key = locate(path, endpoint)
    return filesystem.open_output_stream(key)
