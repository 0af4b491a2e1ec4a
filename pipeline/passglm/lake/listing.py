"""From a source to a lake."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from passglm.executor import Executor
from passglm.lake.files import DELTA, HUDI, ICEBERG, Finder, common_folder, unsupported_table
from passglm.lake.frames import frame_partitions, frame_to_table
from passglm.lake.lake import SLICE_ROWS, Lake, Member, in_runs
from passglm.lake.partitions import partition_labels, typed_partitions
from passglm.lake.tables.delta import list_delta
from passglm.lake.tables.iceberg import METADATA, list_iceberg
from passglm.lake.tables.table import Table
from passglm.model.options import Access
from passglm.request import CATALOG, source_paths
from passglm.storage import absolute
from passglm_workers.errors import InputError, listed
from passglm_workers.reading.columns import Column, Kind
from passglm_workers.reading.files import File, Footer, describe, read_footers
from passglm_workers.reading.shards import IN_MEMORY
from passglm_workers.reading.stores import is_remote

MAX_FILES = 2_000_000
_PARTITION_COLUMNS = {int: Column.of(pa.int64()), str: Column.of(pa.string()), type(None): Column.of(pa.null())}


def list_lake(source: Any, executor: Executor, access: Access, model_text: str | None = None) -> Lake:
    if paths := source_paths(source):
        try:
            return _file_lake(paths, executor, access)
        except OSError as error:
            raise InputError(f"Cannot list {error.filename}: {error.strerror}. Check it and its permissions.") from None
    if access.table_version is not None or access.require_success:
        raise InputError("table_version and require_success concern files, and this source has none. Remove them.")
    if isinstance(source, pd.DataFrame):
        return _table_lake(*frame_to_table(source))
    if type(source).__module__.startswith("polars."):
        source = source.lazy().collect().to_arrow()
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _table_lake(pa.table(source), {})
    if isinstance(source, getattr(sys.modules.get("dask.dataframe"), "DataFrame", ())):
        partitions, unreadable = frame_partitions(source, executor, model_text)
        return Lake(list(partitions), unreadable=unreadable, counting_passes=1)
    raise InputError(
        f"Cannot read this {type(source).__name__}. A source is a path, URI or glob, a list of those, "
        "a pandas, Polars or Dask frame, or an Arrow table."
    )


def _file_lake(paths: Sequence[str], executor: Executor, access: Access) -> Lake:
    finder, plain, tables, roots = Finder(access), dict[str, File](), dict[str, Table](), []
    for path in paths:
        for root in [path] if path.startswith(CATALOG) else finder.roots(path):
            if table := _table_at(root, finder, access):
                tables.setdefault(table.folder if is_remote(table.folder) else os.path.realpath(table.folder), table)
            else:
                for real, file in finder.files(root, named=root == absolute(path)).items():
                    plain.setdefault(real, file)
                roots.append(root)
    if access.table_version is not None and (len(tables) != 1 or plain):
        raise InputError("--table-version needs a single Delta or Iceberg table as the source. Remove it.")
    listed_files = [*sorted(plain.values(), key=lambda file: file.path), *(f for t in tables.values() for f in t.files)]
    if len(listed_files) > MAX_FILES:
        raise InputError(f"The source has {len(listed_files):,} files, and the limit is {MAX_FILES:,}. Compact them.")
    executor.require_visible([file.path for file in listed_files[:1]], access.endpoint)
    footers = [footer for run in executor.map(read_footers, in_runs(listed_files)) for footer in run]
    found = [
        (replace(f, version=footer.version), footer) for f, footer in zip(listed_files, footers, strict=True) if footer
    ]
    if not found and not tables:
        unfinished = " whose folders have a _SUCCESS file" * access.require_success
        raise InputError(f"There are no Parquet files in {listed(paths)}{unfinished}. Check the path.")

    members, partitions = _with_hive_columns([member for member in found if member[0].fields is None])
    for table in tables.values():
        columns = {field.name: field.column for file in table.files[:1] for field in file.fields or ()}
        own = {file.path for file in table.files}
        members += [
            (file, replace(footer, columns=columns, index_columns=())) for file, footer in found if file.path in own
        ]
    incidental = {name for _, footer in members for name in footer.index_columns}
    return Lake(
        [member for member in members if any(member[1].row_groups)],
        list(dict.fromkeys([*(absolute(path) for path in paths), *(table.folder for table in tables.values())])),
        frozenset(incidental | (partitions.keys() & partition_labels(common_folder(roots)))),
        partitions=partitions,
        tables=[table.record for table in tables.values()],
    )


def _table_at(root: str, finder: Finder, access: Access) -> Table | None:
    if root.startswith(CATALOG) or root.endswith(METADATA):
        return list_iceberg(root, access)
    name = finder.table_format(root)
    if name == HUDI:
        raise unsupported_table(root)
    return {DELTA: list_delta, ICEBERG: list_iceberg}[name](root, access) if name else None


def _with_hive_columns(found: Sequence[tuple[File, Footer]]) -> tuple[list[Member], dict[str, Kind]]:
    members: list[Member] = []
    partitions: dict[str, Kind] = {}
    typed = typed_partitions([partition_labels(os.path.dirname(file.path)) for file, _ in found])
    for (file, footer), partition in zip(found, typed, strict=True):
        # A column that the file stores itself wins over a folder's label.
        if labels := {key: value for key, value in partition if key not in footer.columns}:
            columns = footer.columns | {key: _PARTITION_COLUMNS[type(value)] for key, value in labels.items()}
            partitions |= {key: columns[key].kind for key, value in labels.items() if value is not None}
            file, footer = replace(file, partition=tuple(labels.items())), replace(footer, columns=columns)
        members.append((file, footer))
    return members, partitions


def _table_lake(table: pa.Table, unreadable: dict[str, str]) -> Lake:
    sizes = [min(SLICE_ROWS, table.num_rows - start) for start in range(0, table.num_rows, SLICE_ROWS)]
    footer = describe(table.schema, sizes, IN_MEMORY)
    return Lake([(table, footer)], incidental=frozenset(footer.index_columns), unreadable=unreadable)
