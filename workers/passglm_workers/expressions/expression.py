"""An expression with its text, and the kind of value that it gives."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from passglm_workers.errors import InputError
from passglm_workers.expressions import syntax, tree, values
from passglm_workers.expressions.tree import Day, Literal, Name, Node, Operation
from passglm_workers.reading.columns import NUMERIC, Batch, Column, Kind, read_only
from passglm_workers.reading.labels import as_labels
from passglm_workers.runtime import Array

_LITERAL_KINDS = {bool: Kind.BOOLEAN, int: Kind.INTEGER, float: Kind.REAL, str: Kind.TEXT, Day: Kind.TEXT}


@dataclass(frozen=True)
class Expression:
    text: str
    tree: Node
    #: Written as C(...).
    as_factor: bool = False
    #: Levels that come before the sorted rest. The first is the reference.
    leading: tuple[Literal, ...] = ()

    @classmethod
    def of_column(cls, column: str) -> "Expression":
        return cls(column, Name(column))

    @classmethod
    def parse(cls, text: str, today: datetime.date | None = None) -> "Expression":
        node, leading = syntax.parse(text, today)
        return cls(text, node, leading is not None, leading or ())

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(tree.columns_of(self.tree)))

    @property
    def is_relative(self) -> bool:
        """It names a date by the run's."""
        operations = (node for node in tree.walk(self.tree) if isinstance(node, Operation))
        return any(isinstance(literal, Day) for node in operations for literal in values.literals_of(node))

    @property
    def column(self) -> str | None:
        """The column's name, if the expression is that column and nothing more."""
        return self.tree.column if isinstance(self.tree, Name) else None

    @property
    def is_tokens(self) -> bool:
        return isinstance(self.tree, Operation) and self.tree.symbol == "tokens"

    @property
    def buckets(self) -> Any:
        """How many a list's tokens are hashed into, if they are."""
        return dict(self.tree.arguments).get("buckets") if isinstance(self.tree, Operation) else None

    def kind(self, columns: Mapping[str, Column]) -> Kind:
        """The kind of its values. Refuses arithmetic on text and times. As a factor, a time is text."""
        if self.is_tokens:
            return _tokens_kind(self, columns)
        kind = _kind(self.tree, columns, self.text)
        return Kind.TEXT if kind is Kind.TIME and self.as_factor else kind

    def is_categorical(self, columns: Mapping[str, Column]) -> bool:
        node = self.tree.operands[0] if isinstance(self.tree, Operation) and self.tree.symbol == "fill" else self.tree
        stored_so = isinstance(node, Name) and columns[node.column].categorical
        return self.as_factor or stored_so or self.kind(columns) in (Kind.TEXT, Kind.LIST)

    def evaluate(self, batch: Batch) -> Array:
        """One number for each row. NaN marks a row where any step was undefined."""
        if self.column is not None and not batch[self.column].null_count:
            return batch.numbers(self.column)
        numbers = values.numbers_of(self.tree, batch)
        return read_only(numbers if np.ndim(numbers) else np.full(len(batch), numbers))

    def holds(self, batch: Batch) -> Array:
        """Whether a condition is true in each row, and not false or unknown."""
        return self.evaluate(batch) == 1

    def labels(self, batch: Batch) -> pa.Array:
        """One value for each row, in a type of its own."""
        return as_labels(values.array_of(self.tree, batch))


def _tokens_kind(term: Expression, columns: Mapping[str, Column]) -> Kind:
    assert isinstance(term.tree, Operation)
    operand = term.tree.operands[0]
    if term.as_factor or not isinstance(operand, Name) or columns[operand.column].kind is not Kind.LIST:
        raise InputError(
            f"In {term.text!r}, tokens() needs the name of a column of lists, with nothing around it. Split text "
            "into a list of words when the lake is written."
        )
    if term.buckets is not None and not (type(term.buckets) is int and term.buckets > 0):
        raise InputError(f"In {term.text!r}, buckets must be a whole number of 1 or more.")
    return Kind.LIST


def _kind(node: Node, columns: Mapping[str, Column], text: str) -> Kind:
    if isinstance(node, Name):
        if columns[node.column].kind is Kind.LIST:
            raise InputError(
                f"The column {node.column!r} holds lists, so it can only be a term of its own: tokens({node.column}). "
                f"Or leave it out (after a '.', write '- `{node.column}`')."
            )
        return columns[node.column].kind
    if not isinstance(node, Operation):
        return _LITERAL_KINDS[type(node)]
    if node.symbol == "tokens":
        raise InputError(f"In {text!r}, tokens() must be a term of its own.")
    symbol, kinds = node.symbol, [_kind(operand, columns, text) for operand in node.operands]
    if symbol in tree.ACCEPT_NULLS and not isinstance(node.operands[0], Name):
        raise InputError(f"In {text!r}, {symbol}() takes a column itself, as in log(fill(x, 1)).")
    if isinstance(node.operands[0], str):
        raise InputError(f"{text!r} has a label where a column belongs. Write a column's name without quotes.")
    if symbol == "offset":
        raise InputError(f"In {text!r}, offset() must be a term of its own.")
    if symbol in ("pool", "isnull", "success"):
        return Kind.TEXT if symbol == "pool" else Kind.BOOLEAN
    if symbol == "fill":
        return _filled_kind(kinds[0], dict(node.arguments).get("value"), text)
    if symbol in tree.TIME_PARTS:
        if kinds != [Kind.TIME]:
            raise InputError(f"In {text!r}, {symbol}() needs a timestamp or a date. Store the column as one.")
        return Kind.INTEGER
    if literals := values.literals_of(node):
        if symbol[0] in "<>" and kinds[0] is Kind.TEXT and any(columns[name].ordered for name in tree.columns_of(node)):
            raise InputError(
                f"{text!r} would compare ordered labels by their spelling. List them, as in g in ['mid', 'high']."
            )
        if any(isinstance(literal, str) == (kinds[0] in NUMERIC) for literal in literals if type(literal) is not Day):
            raise InputError(
                f"{text!r} compares a number with text. Put labels and dates in quotes, as in region == 'west' or "
                "day >= '2024-01-31', and numbers without."
            )
        return Kind.BOOLEAN
    if not set(kinds) <= set(NUMERIC):
        raise InputError(
            f"{text!r} treats {'text' if Kind.TEXT in kinds else 'a time'} as a number. Such a column can be a factor, "
            "or be compared with a label in quotes, as in I(region == 'west'). A time has month() and the like, and "
            "an earlier date is days_ago(90)."
        )
    if symbol in tree.LOGIC and set(kinds) != {Kind.BOOLEAN}:
        raise InputError(
            f"{text!r} takes a number for a condition. Write each comparison in full, as in k == 1 or k == 2, and "
            "bracket it beside & or |, as in (a > 0) & (b > 0)."
        )
    if symbol in tree.COMPARISONS or symbol in tree.LOGIC:
        return Kind.BOOLEAN
    if symbol == "cut":
        return Kind.TEXT
    return Kind.INTEGER if symbol in tree.WHOLE and Kind.REAL not in kinds else Kind.REAL


def _filled_kind(kind: Kind, value: object, text: str) -> Kind:
    if isinstance(value, str) and kind is Kind.TEXT:
        return kind
    if isinstance(value, int | float) and kind in NUMERIC:
        return max(kind, _LITERAL_KINDS[type(value)], key=NUMERIC.index)
    raise InputError(f"In {text!r}, fill a numeric column with a number, or a text column with a label in quotes.")
