"""A Parquet file at one version: how it is opened, and what its footer says."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from passglm_workers.errors import InputError, TransientError, one_line
from passglm_workers.reading.columns import Column
from passglm_workers.reading.stores import is_remote, locate, patiently, requesting
from passglm_workers.runtime import Array
from passglm_workers.stopping import checkpoint, obey, obeyed

Result = TypeVar("Result")

#: Small requests that one task has under way at once.
REQUESTS = 8
_MAGIC = b"PAR1"


class Changed(TransientError):
    def __init__(self, path: str) -> None:
        super().__init__(path)

    def __str__(self) -> str:
        return f"{self.args[0]} changed while the job was running. Run it again once the writer has finished."


@dataclass(frozen=True)
class Field:
    """A column of a Delta or Iceberg table. A file holds it under its id, or else under one of its stored names."""

    name: str
    column: Column
    stored_names: tuple[str, ...]
    id: int | None = None
    #: Its value in a file that was written before it was added.
    default: Any = None


@dataclass(frozen=True)
class File:
    path: str
    endpoint: str | None = None
    #: Columns with the same value, or null, in every row.
    partition: tuple[tuple[str, Any], ...] = ()
    fields: tuple[Field, ...] | None = None
    #: A compressed bit for each row, set if the table has deleted it.
    deleted: bytes = b""
    #: Only its name says so. Another file counts if it starts as Parquet does.
    is_parquet: bool = True
    #: As it was when the footer was read. No other version is read from then on.
    version: str | None = None

    def deleting(self, positions: Array) -> "File":
        bits = np.zeros(int(positions.max(initial=-1)) + 1, bool)
        bits[positions] = True
        return replace(self, deleted=zlib.compress(np.packbits(bits).tobytes()) if len(bits) else b"")

    def live_rows(self, metadata: pq.FileMetaData) -> list[Array]:
        """For each row group, which rows are not deleted."""
        bits = np.unpackbits(np.frombuffer(zlib.decompress(self.deleted), np.uint8), count=metadata.num_rows)
        return np.split(bits == 0, np.cumsum(_sizes(metadata))[:-1])

    def stored_names(self, metadata: pq.FileMetaData) -> dict[str, str] | None:
        """What this file calls each column of its table that it has."""
        if self.fields is None:
            return None
        schema = schema_of(metadata).to_arrow_schema()
        ids = {int(number): each.name for each in schema if (number := (each.metadata or {}).get(b"PARQUET:field_id"))}
        if ids and all(field.id is not None for field in self.fields):
            return {field.name: ids[field.id] for field in self.fields if field.id in ids}
        names = set(schema.names)
        return {field.name: name for field in self.fields for name in field.stored_names if name in names}

    @property
    def constants(self) -> dict[str, Any]:
        """The value of each column that the file need not store."""
        return {field.name: field.default for field in self.fields or ()} | dict(self.partition)


@dataclass(frozen=True)
class Footer:
    columns: dict[str, Column]
    #: The rows of each, less the deleted ones.
    row_groups: tuple[int, ...]
    #: Columns that pandas wrote from an index.
    index_columns: tuple[str, ...] = ()
    version: str | None = None
    #: Of its bytes, which tells apart local files of the same size and time.
    checksum: int = 0


def describe(schema: pa.Schema, row_groups: Sequence[int], name: str) -> Footer:
    if len(set(schema.names)) < len(schema.names):
        twice = next(column for column in schema.names if schema.names.count(column) > 1)
        raise InputError(f"There are two columns named {twice!r} in {name}. Rename or remove one.")
    columns = {field.name: Column.of(field.type) for field in schema}
    pandas = schema.pandas_metadata or {}
    # Parquet keeps a dictionary of text alone, so only pandas' own notes show a factor of numbers.
    for noted in pandas.get("columns", ()):
        if noted.get("pandas_type") == "categorical" and (column := noted.get("field_name")) in columns:
            columns[column] = replace(columns[column], categorical=True)
    index = tuple(
        each for each in columns if each in pandas.get("index_columns", ()) or each.startswith("__index_level_")
    )
    return Footer(columns, tuple(row_groups), index)


def requests() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS, "passglm-request", obey, obeyed())


def for_each(files: Sequence[File], action: Callable[[File], Result]) -> list[Result]:
    checkpoint()
    if not any(is_remote(file.path) for file in files):
        return list(map(action, files))
    with requests() as pool:
        return list(pool.map(lambda file: patiently(file.path, partial(action, file)), files))


def read_footers(files: Sequence[File]) -> list[Footer | None]:
    """None stands for a file that is not Parquet."""
    last: tuple[pq.FileMetaData, Footer] | None = None

    def read(file: File) -> Footer | None:
        nonlocal last
        with opened(file) as handle:
            if not file.is_parquet and handle.read(len(_MAGIC)) != _MAGIC:
                return None
            metadata, like = read_metadata(handle), last
            if not (like and schema_of(like[0]).equals(schema_of(metadata)) and like[0].metadata == metadata.metadata):
                like = last = metadata, describe(schema_of(metadata).to_arrow_schema(), (), file.path)
            sizes = [int(live.sum()) for live in file.live_rows(metadata)] if file.deleted else _sizes(metadata)
            length = 0 if is_remote(file.path) else metadata.serialized_size + 8
            checksum = zlib.crc32(handle.read_at(length, handle.size() - length))
            return Footer(like[1].columns, tuple(sizes), like[1].index_columns, _version(file, handle), checksum)

    return for_each(files, read)


def read_metadata(handle: pa.NativeFile) -> pq.FileMetaData:
    """`pq.read_metadata` also builds a table of the columns' paths, which takes longer than the footer."""
    reader = pq.ParquetReader()
    reader.open(handle)
    return reader.metadata


def schema_of(metadata: pq.FileMetaData) -> pq.ParquetSchema:
    """`metadata.schema` makes a reference cycle, which keeps the whole footer until a collection."""
    return pq.ParquetSchema(metadata)


def _sizes(metadata: pq.FileMetaData) -> list[int]:
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


@contextmanager
def opened(file: File) -> Iterator[pa.NativeFile]:
    try:
        with requesting(file.path), _open(file) as handle:
            version = _version(file, handle)
            if file.version not in (None, version):
                raise Changed(file.path)
            try:
                yield handle
            except (pa.ArrowException, OSError):  # a rewrite explains a decoding error
                _require_version(file, handle, version)
                raise
            if file.version:  # and spoils a read that had none
                _require_version(file, handle, version)
    except FileNotFoundError:
        if file.fields is None or file.version:
            raise Changed(file.path) from None
        raise InputError(
            f"The table lists {file.path}, which does not exist. Choose a version that has not been vacuumed."
        ) from None
    except PermissionError as error:
        raise InputError(f"Cannot open {file.path}: {one_line(error)}. Check its permissions.") from None
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError):
            raise
        raise InputError(
            f"Cannot read {file.path} as Parquet: {one_line(error)}. Rewrite the file, or move it out of the lake."
        ) from None


def _open(file: File) -> pa.NativeFile:
    if not is_remote(file.path):
        return pa.OSFile(file.path)
    filesystem, key = locate(file.path, file.endpoint)
    return filesystem.open_input_file(key)


def _version(file: File, handle: pa.NativeFile) -> str:
    if not is_remote(file.path):
        status = os.fstat(handle.fileno())
        return f"{status.st_size}-{status.st_mtime_ns}"
    headers = handle.metadata()  # a store's times are to the second
    return f"{handle.size()}-{(headers.get('ETag') or headers.get('generation') or headers['etag']).decode()}"


def _require_version(file: File, handle: pa.NativeFile, version: str) -> None:
    """An open local file outlives its name. Each request to a store gets whatever has the name by then."""
    if _version(file, _open(file) if is_remote(file.path) else handle) != version:
        raise Changed(file.path)
