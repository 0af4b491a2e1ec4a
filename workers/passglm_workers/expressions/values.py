"""A tree's value in each row of a batch: as floats, or as an Arrow array where the stored type matters.

Among floats NaN is unknown, and a truth value is 0 or 1.
"""

import functools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from passglm_workers.errors import InputError
from passglm_workers.expressions import tree
from passglm_workers.expressions.tree import Day, Literal, Name, Node, Operation
from passglm_workers.reading.columns import Batch, decoded, is_whole, numbers, stored_type
from passglm_workers.reading.labels import as_labels, text_labels
from passglm_workers.runtime import Array, kernel

#: The level of the rows that pool() gathers.
OTHER = "(other)"
_LARGEST_WHOLE, _LONG = 2.0**53, pa.decimal256(76, 0)


def literals_of(node: Operation) -> tuple[Literal, ...]:
    """What the node tests its first operand against, if that is all it does."""
    if node.symbol == "in":
        return node.arguments[0][1]
    return (node.operands[1],) if node.symbol in tree.COMPARISONS and isinstance(node.operands[1], Literal) else ()


def numbers_of(node: Node, batch: Batch) -> Any:
    if isinstance(node, Name):
        return _floats(batch[node.column])
    if not isinstance(node, Operation):
        return np.float64(node)
    symbol = node.symbol
    if symbol == "fill":
        return np.nan_to_num(
            numbers_of(node.operands[0], batch), nan=node.arguments[0][1], posinf=np.inf, neginf=-np.inf
        )
    if symbol in ("isnull", *tree.TIME_PARTS) or literals_of(node):
        return _floats(array_of(node, batch))
    if symbol == "success":  # of a text response's two labels. A third is undefined.
        labels = array_of(node.operands[0], batch)
        failure, success = (_floats(compare(labels, "==", (label,))) for _, label in node.arguments)
        return np.where(failure + success == 1, success, np.nan)
    if symbol == "basis":
        basis, number = (value for _, value in node.arguments)
        return batch.remembered(basis, lambda: _basis_values(basis, _column(node.operands[0], batch)))[number]
    operands = [numbers_of(operand, batch) for operand in node.operands]
    if symbol in ("%", "//") and np.any(np.abs(operands[0]) > _LARGEST_WHOLE):
        raise InputError(f"{symbol} needs numbers below 2**53, and {tree.columns_of(node)} give larger ones.")
    if symbol in tree.NUMERIC:
        return tree.NUMERIC[symbol](*operands)
    if symbol == "~":
        return 1 - operands[0]
    if symbol in tree.COMPARISONS:
        holds = getattr(np, tree.COMPARISONS[symbol])(*operands)
        return np.where(np.isnan(operands[0]) | np.isnan(operands[1]), np.nan, holds)
    # As in SQL, one false operand settles an & and one true operand an |, whatever else is unknown.
    settling = float(symbol == "|")
    settled = functools.reduce(np.logical_or, (operand == settling for operand in operands))
    return np.where(settled, settling, 1 - settling + 0 * sum(operands))


def array_of(node: Node, batch: Batch) -> pa.Array:
    if isinstance(node, Name):
        return batch[node.column]
    if isinstance(node, Operation):
        if node.symbol == "cut":
            return _cut(_column(node.operands[0], batch), node)
        if literals := literals_of(node):
            return compare(array_of(node.operands[0], batch), node.symbol, literals)
        if node.symbol in tree.TIME_PARTS:
            return _time_part(array_of(node.operands[0], batch), node)
        functions: dict[str, Any] = {"fill": _fill, "pool": _pool, "isnull": _is_null}
        if function := functions.get(node.symbol):
            return function(array_of(node.operands[0], batch), *(value for _, value in node.arguments))
    return pa.array(_column(node, batch))


def compare(array: pa.Array, symbol: str, literals: tuple[Literal, ...]) -> pa.Array:
    """In the column's own type, so that 0.1 is a float32's 0.1 and a long integer keeps its digits."""
    if types.is_dictionary(array.type):
        return compare(array.dictionary, symbol, literals).take(array.indices)
    if types.is_null(array.type):
        return pa.nulls(len(array), pa.bool_())
    array, others = _in_one_type(array, literals)
    holds = pc.is_in(array, others) if symbol == "in" else getattr(pc, tree.COMPARISONS[symbol])(array, others[0])
    return pc.if_else(_is_null(array), None, holds)


def _in_one_type(array: pa.Array, literals: tuple[Literal, ...]) -> tuple[pa.Array, pa.Array]:
    if types.is_temporal(array.type):
        import pandas as pd

        zone = getattr(array.type, "tz", None)
        try:
            times = [pd.Timestamp(_year_first(literal)) for literal in literals]
            times = [time.tz_localize(zone) if time.tz is None else time.tz_convert(zone) for time in times]
        except ValueError:
            raise InputError(
                f"Cannot read {list(literals)} as times. Write them as '2024-01-31' or '2024-01-31 14:00'."
            ) from None
        common = pa.timestamp("us", zone)
        return array.cast(common, safe=False), pa.array(times, common)
    if any(isinstance(literal, Day) for literal in literals):
        literals = _days_as_in(array, literals)
    if any(isinstance(literal, str) for literal in literals):
        return array.cast(pa.large_binary()), pa.array([str(each).encode() for each in literals], pa.large_binary())
    if types.is_integer(array.type):
        limits = np.iinfo(array.type.to_pandas_dtype())
        if all(isinstance(each, int) and limits.min <= each <= limits.max for each in literals):
            return array, pa.array(list(map(int, literals)), array.type)
    if is_whole(array.type) and all(isinstance(each, int) for each in literals):
        return array.cast(_LONG), pa.array(list(map(int, literals)), _LONG)
    if types.is_decimal(array.type):  # by way of its digits, or 0.3 could become 0.30000000000000004
        array = array.cast(pa.string())
    common = pa.float32() if types.is_float32(array.type) else pa.float64()
    return array.cast(common, safe=False), pa.array(list(map(float, literals)), common)


def _year_first(literal: Literal) -> Literal:
    """pandas would guess which of 01/02 is the month, and take 2024-02 for its first day."""
    if not re.match(r"\s*\d{4}([-/.]\d\d?[-/.]\d|\d{4})", str(literal)):
        raise ValueError(literal)
    return literal


def _days_as_in(array: pa.Array, literals: tuple[Literal, ...]) -> tuple[Literal, ...]:
    """Dates in any other spelling would not sort as dates do."""
    numeric = types.is_integer(array.type) or types.is_floating(array.type)
    values = array.filter(pc.invert(_is_null(array)))
    if numeric:
        spelled = pc.and_(pc.greater_equal(values, 1900_01_01), pc.less(values, 2200_01_01))
    else:
        spelled = pc.match_substring_regex(values.cast(pa.large_string()), tree.DATE)
    if spelled.false_count:
        raise InputError(
            f"The filter compares a date with {values.filter(pc.invert(spelled))[0].as_py()!r}. Choose a column that "
            "holds times, or dates written as 2024-01-31 or as the number 20240131."
        )
    return tuple(int(each.replace("-", "")) if numeric and isinstance(each, Day) else each for each in literals)


def _floats(array: pa.Array) -> Array:
    array = decoded(array)
    values = numbers(array).astype(np.float64, copy=False)
    return np.where(array.is_null().to_numpy(False), np.nan, values) if array.null_count else values


def _column(node: Node, batch: Batch) -> Array:
    return np.broadcast_to(numbers_of(node, batch), len(batch))


def _is_null(array: pa.Array) -> pa.Array:
    return decoded(array).is_null(nan_is_null=True)


def _fill(array: pa.Array, value: Literal) -> pa.Array:
    if isinstance(value, int) and is_whole(stored_type(array)):  # a long integer keeps its digits
        is_short = types.is_signed_integer(stored_type(array)) and abs(value) < 2**63
        return decoded(array).cast(pa.int64() if is_short else _LONG).fill_null(int(value))
    if not isinstance(value, str):
        floats = _floats(as_labels(array))
        return pa.array(np.where(np.isnan(floats), value, floats))
    encoded = text_labels(array.cast(pa.string()) if types.is_null(array.type) else array)
    labels = pa.concat_arrays([encoded.dictionary.fill_null(value), pa.array([value], pa.large_string())])
    return pa.DictionaryArray.from_arrays(encoded.indices.cast(pa.int32()).fill_null(len(labels) - 1), labels)


def _pool(array: pa.Array, kept: tuple[str, ...]) -> pa.Array:
    encoded, labels = text_labels(array), pa.array([*kept, OTHER], pa.large_string())
    return pa.DictionaryArray.from_arrays(
        pc.index_in(encoded.dictionary, labels).fill_null(len(kept)).take(encoded.indices), labels
    )


def _time_part(array: pa.Array, node: Operation) -> pa.Array:
    if node.symbol == "hour" and types.is_date(stored_type(array)):
        raise InputError(f"{node.text!r} needs a timestamp, and the column holds dates. Leave the term out.")
    return array if types.is_null(array.type) else getattr(pc, tree.TIME_PARTS[node.symbol])(decoded(array))


def _cut(values: Array, node: Operation) -> pa.Array:
    edges, right, labels = (value for _, value in node.arguments)
    bins = np.searchsorted(edges, values, "left" if right else "right") - 1
    for row in np.flatnonzero((bins < 0) | (bins >= len(labels)))[:1]:
        raise InputError(
            f"{node.text!r} meets the value {values[row]:g}, which is in no bin. Widen the edges, or set right=False."
        )
    return pa.DictionaryArray.from_arrays(bins.astype(np.int32), labels)


def _basis_values(basis: tree.Basis, x: Array) -> Array:
    out = np.empty((basis.coefficients.shape[1], len(x)))
    _horner(np.array(x), basis.breaks, basis.origins, basis.widths, basis.coefficients, out)
    return out


@kernel
def _horner(x: Array, breaks: Array, origins: Array, widths: Array, coefficients: Array, out: Array) -> None:
    for i in range(len(x)):
        piece = 0
        for edge in breaks:
            piece += x[i] >= edge
        local = (x[i] - origins[piece]) / widths[piece]
        for function in range(len(out)):
            value = 0 * local
            for power in range(coefficients.shape[2] - 1, -1, -1):
                value = value * local + coefficients[piece, function, power]
            out[function, i] = value
