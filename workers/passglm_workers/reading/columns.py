"""The kinds of column that a model can use, and their values as numpy sees them."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pyarrow as pa
from pyarrow import types

from passglm_workers.runtime import Array


class Kind(StrEnum):
    EMPTY = "empty"
    BOOLEAN = "boolean"
    INTEGER = "integer"
    REAL = "real"
    TEXT = "text"
    TIME = "time"
    #: Of text or of numbers.
    LIST = "list"
    OTHER = "other"


#: From narrow to wide: a column that differs between files takes the widest.
NUMERIC = (Kind.BOOLEAN, Kind.INTEGER, Kind.REAL)

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
_PLAIN_TYPES = {
    pa.string_view().id: pa.large_string(),
    pa.binary_view().id: pa.large_binary(),
    pa.bool_().id: pa.int8(),
}
_DTYPES = {pa.from_numpy_dtype(np.dtype(code)).id: np.dtype(code) for code in "bhiqBHIQfd"}


@dataclass(frozen=True)
class Column:
    kind: Kind
    #: Text, or a dictionary of any values: the column is a factor even without C().
    categorical: bool
    type_name: str
    #: A dictionary whose labels have an order of their own.
    ordered: bool = False

    @classmethod
    def of(cls, arrow_type: pa.DataType) -> "Column":
        dictionary = types.is_dictionary(arrow_type)
        kind = _kind(arrow_type.value_type if dictionary else arrow_type)
        return cls(
            kind, dictionary or kind in (Kind.TEXT, Kind.LIST), str(arrow_type), dictionary and arrow_type.ordered
        )

    @property
    def zone(self) -> str | None:
        found = re.search(r"tz=([^\]]+)", self.type_name)
        return found[1] if found else None

    def has_zone_of(self, other: "Column") -> bool:
        return self.zone == other.zone or {self.zone, other.zone} <= {None, "UTC", "+00:00", "Etc/UTC"}


def is_whole(arrow_type: pa.DataType) -> bool:
    """Warehouses export their integers as decimals."""
    return types.is_integer(arrow_type) or (types.is_decimal(arrow_type) and arrow_type.scale == 0)


def conformed(batch: pa.RecordBatch, columns: Mapping[str, Column]) -> pa.RecordBatch:
    """Without views, which Arrow can neither filter nor look up, or booleans where other files have numbers."""
    for number, field in enumerate(batch.schema):
        if field.type.id in _PLAIN_TYPES and field.name in columns and columns[field.name].kind is not Kind.BOOLEAN:
            batch = batch.set_column(number, field.name, batch.column(number).cast(_PLAIN_TYPES[field.type.id]))
    return batch


def _kind(arrow_type: pa.DataType) -> Kind:
    if types.is_null(arrow_type):
        return Kind.EMPTY
    if types.is_boolean(arrow_type):
        return Kind.BOOLEAN
    if is_whole(arrow_type):
        return Kind.INTEGER
    if types.is_floating(arrow_type) or types.is_decimal(arrow_type):
        return Kind.REAL
    if types.is_timestamp(arrow_type) or types.is_date(arrow_type):
        return Kind.TIME
    if types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type):
        return (
            Kind.LIST
            if Column.of(arrow_type.value_type).kind in (Kind.TEXT, Kind.INTEGER, Kind.REAL, Kind.EMPTY)
            else Kind.OTHER
        )
    return Kind.TEXT if arrow_type in _TEXT_TYPES else Kind.OTHER


class Batch:
    """An Arrow batch that converts each column once."""

    def __init__(self, arrow: pa.RecordBatch) -> None:
        self.arrow = arrow
        self._arrays = dict(zip(arrow.schema.names, arrow.columns, strict=True))
        self._remembered: dict[Hashable, Array] = {}

    def __len__(self) -> int:
        return self.arrow.num_rows

    def __getitem__(self, name: str) -> pa.Array:
        return self._arrays[name]

    def numbers(self, name: str) -> Array:
        return self.remembered(name, lambda: numbers(self._arrays[name]))

    def remembered(self, key: Hashable, compute: Callable[[], Array]) -> Array:
        if key not in self._remembered:
            self._remembered[key] = compute()
        return self._remembered[key]

    def take(self, rows: Array) -> "Batch":
        return Batch(self.arrow.take(rows))


def numbers(array: pa.Array) -> Array:
    """The values, without a copy where Arrow's layout allows. The slot of a null holds anything."""
    dtype = _DTYPES.get(array.type.id)
    if dtype is None:
        return numbers(array.dictionary_decode() if types.is_dictionary(array.type) else array.cast(pa.float64()))
    return read_only(np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize))


def read_only(values: Array) -> Array:
    """To numba a writable array is another type, and Arrow gives both."""
    values.setflags(write=False)
    return values


def stored_type(array: pa.Array) -> pa.DataType:
    return array.type.value_type if types.is_dictionary(array.type) else array.type


def decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if types.is_dictionary(array.type) else array


def dictionary(array: pa.Array) -> pa.DictionaryArray:
    return array if types.is_dictionary(array.type) else array.dictionary_encode()
