"""The lake as listed once at the start of a job: its files, their versions, row groups and columns."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from passglm.executor import Executor
from passglm.lake.frames import Partition
from passglm.model.options import require_text
from passglm_workers.errors import InputError, listed, suggestion
from passglm_workers.expressions.expression import Expression
from passglm_workers.expressions.pruning import Selection, selections
from passglm_workers.expressions.tree import LEARNING, Operation, walk
from passglm_workers.reading.columns import NUMERIC, Column, Kind
from passglm_workers.reading.files import File, Footer
from passglm_workers.reading.shards import IN_MEMORY, Piece

_FOOTERS_PER_TASK = 64
#: A table in memory has no row groups, so it is cut into slices of this many rows.
SLICE_ROWS = 65_536

#: A file or table that has rows, with its footer. A name stands for rows that were read before.
Member = tuple[File | pa.Table | Partition | str, Footer]


class AllNull(InputError):
    def __init__(self, column: str) -> None:
        super().__init__(f"The column {column!r} is null in every row, so no row is left to fit. Leave it out.")
        self.column = column


@dataclass(frozen=True)
class Lake:
    members: list[Member]
    #: The absolute paths and globs that a saved fit must stay clear of.
    sources: list[str] = field(default_factory=list)
    #: Columns that `.` leaves out: a pandas index, and key=value folders above the lake.
    incidental: frozenset[str] = frozenset()
    #: Why a frame's column could not become an Arrow column.
    unreadable: dict[str, str] = field(default_factory=dict)
    #: The Hive columns, each an integer or text.
    partitions: dict[str, Kind] = field(default_factory=dict)
    #: The filter on its rows, and the rows that were left out of `members` because it cannot hold in them.
    where: Expression | None = None
    skipped_rows: int = 0
    #: What the filter's dates do in each file's row groups, and the run's date if they are relative to it.
    selections: dict[str, list[Selection | None]] = field(default_factory=dict)
    date: str | None = None
    #: What it took to learn the number of rows.
    counting_passes: int = 0
    #: Each Delta or Iceberg table, with its version.
    tables: list[dict[str, Any]] = field(default_factory=list)

    @cached_property
    def _by_schema(self) -> list[Member]:
        """Without the members whose columns are those of the one before."""
        pairs = zip(self.members, [None, *self.members], strict=False)
        return [member for member, last in pairs if last is None or member[1].columns != last[1].columns]

    @cached_property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys(name for _, footer in self._by_schema for name in footer.columns))

    @property
    def dot_columns(self) -> list[str]:
        return [name for name in self.column_names if name not in self.incidental]

    @cached_property
    def row_groups(self) -> list[Piece]:
        pieces = []
        for source, footer in self.members:
            for number, rows in enumerate(footer.row_groups):
                part = source.slice(number * SLICE_ROWS, rows) if isinstance(source, pa.Table) else source
                pieces += [Piece(part, (number,), rows)] if rows else []
        return pieces

    @cached_property
    def rows(self) -> int:
        return sum(sum(footer.row_groups) for _, footer in self.members)

    def with_rows(self) -> "Lake":
        if not self.rows:
            raise InputError(f"There are no rows in {listed(self.sources) or IN_MEMORY}. Check the source.")
        return self

    def filtered(self, text: str | None, today: datetime.date, executor: Executor) -> "Lake":
        """Without the files and row groups whose statistics or Hive labels rule the filter out."""
        if text is None:
            return self
        where = self.condition(text, today)
        files, members, found = [source for source, _ in self.members if isinstance(source, File)], self.members, {}
        if files:
            labels_only = all(set(where.columns) <= dict(file.partition).keys() for file in files)
            runs, members = executor.map(selections, in_runs(files, where.tree, labels_only)), []
            for file, (_, footer), own in zip(files, self.members, (each for run in runs for each in run), strict=True):
                found[file.path] = own * len(footer.row_groups) if labels_only else own
                sizes = (
                    rows * (each is not None) for rows, each in zip(footer.row_groups, found[file.path], strict=True)
                )
                members.append((file, replace(footer, row_groups=tuple(sizes))))
        kept = replace(
            self, members=[each for each in members if any(each[1].row_groups)], where=where, selections=found
        )
        if not kept.rows:
            raise InputError(f"No row is left to fit: the filter {text!r} holds in none. Check its values.")
        return replace(kept, skipped_rows=self.rows - kept.rows, date=str(today) if where.is_relative else None)

    def condition(self, text: str, today: datetime.date) -> Expression:
        where = self.expression(text, today)
        for node in walk(where.tree):
            if isinstance(node, Operation) and node.symbol in LEARNING:
                raise InputError(
                    f"In the filter {text!r}, {node.symbol}() would learn from the rows that the filter keeps. Compare "
                    "the column itself with a value."
                )
        if where.kind({name: self.column(name) for name in where.columns}) is not Kind.BOOLEAN or not where.columns:
            raise InputError(f"The filter {text!r} is not a condition on columns. Write it as in 'exposure > 0'.")
        return where

    def expression(self, text: str, today: datetime.date | None = None) -> Expression:
        """An option's text is a column's name if there is one such, however unusual."""
        require_text("An expression", text)
        found = Expression.of_column(text) if text in self.column_names else Expression.parse(text, today)
        if found.is_tokens:
            raise InputError(f"{text!r} can only be a term of the formula.")
        return found

    def require_column(self, name: str) -> None:
        if name not in self.column_names:
            raise InputError(f"There is no column {name!r} in the data. {suggestion(name, self.column_names)}")

    def column(self, name: str) -> Column:
        """The one type that holds the column's values in every file."""
        self.require_column(name)
        if name in self.unreadable:
            raise InputError(f"Cannot use the column {name!r}: {self.unreadable[name]}. Give it a single type.")
        first_seen: dict[Column, str] = {}
        for source, footer in self._by_schema:
            where = source.path if isinstance(source, File) else source if isinstance(source, str) else IN_MEMORY
            if name not in footer.columns:
                raise InputError(
                    f"The column {name!r} is missing from {where}, though the rest of the rows have it. "
                    "Leave those rows out of the source, or the column out of the model."
                )
            first_seen.setdefault(footer.columns[name], where)
        return _common_type(name, {column: where for column, where in first_seen.items() if column.kind != Kind.EMPTY})


def _common_type(name: str, found: dict[Column, str]) -> Column:
    if not found:
        raise AllNull(name)
    first = next(iter(found))
    for column, where in found.items():
        if column.kind is Kind.OTHER:
            raise InputError(
                f"The column {name!r} in {where} has the type {column.type_name}, and a model can use numbers, "
                "booleans, text, times, and lists of text or numbers. Convert it, or leave it out (after a '.', "
                f"write '- `{name}`')."
            )
        is_alike = column.kind is first.kind or {column.kind, first.kind} <= set(NUMERIC)
        if not (is_alike and column.has_zone_of(first)):
            raise InputError(
                f"The column {name!r} is {first.type_name} in {found[first]} but {column.type_name} in {where}. "
                "Rewrite one of them so that it is of one kind, and in one time zone, in both."
            )
    widest = first if first.kind not in NUMERIC else max(found, key=lambda column: NUMERIC.index(column.kind))
    return replace(widest, categorical=any(column.categorical for column in found))


def in_runs(files: Sequence[File], *arguments: Any) -> list[tuple[Any, ...]]:
    """The arguments of tasks that each take some of the files."""
    return [(files[start : start + _FOOTERS_PER_TASK], *arguments) for start in range(0, len(files), _FOOTERS_PER_TASK)]
