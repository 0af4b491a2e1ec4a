"""Gives each row the number of its label. Python sees a label only the first time that it is met."""

import functools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from passglm_workers.reading.columns import dictionary, numbers
from passglm_workers.runtime import Array, kernel

_UNKNOWN = 2**32 - 1
# Past this many labels it starts afresh. Only an integrated term, or rows to predict for, can have so many.
_MOST_REMEMBERED, _FEW = 1_100_000, 1_000
# Arrow can neither filter these nor look them up.
_VIEWS = pa.string_view(), pa.binary_view()
_OTHER_TEXT = pa.large_string(), pa.large_binary()
_SHORT_INTEGERS = pa.int8(), pa.int16(), pa.int32(), pa.uint8(), pa.uint16(), pa.uint32()
_NONE = pa.nulls(0), np.empty(0, np.uint32)

# Their range may have so many values for each row.
_LONG_INTEGERS, _MOST_SPARSE = (pa.int32(), pa.int64()), 8

#: Gives the numbers of some distinct labels.
Naming = Callable[[pa.Array], Array | list[int]]


class Numbering:
    """One that does not remember asks for the numbers of each new dictionary's labels, as far as rows use them."""

    def __init__(self, known: tuple[pa.Array, Array] = _NONE, *, remembers: bool = True) -> None:
        """It starts with some `known` labels and their numbers."""
        self._most = _MOST_REMEMBERED * remembers
        (self._seen, self._numbers), (self._entries, self._table) = known, _NONE

    def __call__(self, array: pa.Array, naming: Naming, out: Array | None = None) -> Array:
        encoded, out = _encoded(array), np.empty(len(array), np.uint32) if out is None else out
        indices, entries = numbers(encoded.indices), encoded.dictionary
        entries = entries.cast(pa.large_binary()) if entries.type in _VIEWS else entries
        entries = entries.cast(pa.int64()) if entries.type in _SHORT_INTEGERS else entries
        if not entries.equals(self._entries):  # the batches of a row group share theirs
            if self._seen.type == pa.string() and entries.type in _OTHER_TEXT:
                self._seen = self._seen.cast(entries.type)
            if entries.type != self._seen.type or len(self._seen) >= self._most:
                self._seen, self._numbers = entries[:0], np.empty(0, np.uint32)
            self._entries, self._table = entries, np.full(len(entries), _UNKNOWN, np.uint32)
            if len(self._seen):
                self._table = np.append(self._numbers, np.uint32(_UNKNOWN))[places_of(entries, self._seen)]
        if _look_up(indices, self._table, out) == _UNKNOWN:
            new = np.zeros(len(entries), bool)
            _mark(indices, new)
            new &= self._table == _UNKNOWN
            labels = entries.filter(new)
            self._table[new] = naming(labels)
            self._seen = pa.concat_arrays([self._seen, labels])
            self._numbers = np.concatenate([self._numbers, self._table[new]])
            _look_up(indices, self._table, out)
        return out


def _encoded(array: pa.Array) -> pa.DictionaryArray:
    """Integers that lie close together need no hashing: they index a round range, which the next batch shares."""
    if array.type in _LONG_INTEGERS and len(array) and not array.null_count:
        low, high = int((values := numbers(array)).min()), int(values.max())
        step = 1 << (high - low).bit_length()
        if step <= _MOST_SPARSE * len(array):
            low, high = low & -step, high | (step - 1)
            entries = _range(low, high)
            return pa.DictionaryArray.from_arrays((values - low).astype(np.int32), entries, safe=False)
    return dictionary(array)


@functools.lru_cache(8)
def _range(low: int, high: int) -> pa.Array:
    return pa.array(low + np.arange(high - low + 1))


def places_of(keys: pa.Array, known: pa.Array) -> Array:
    """That of an unknown key is after the last."""
    if len(known) < 2 * len(keys) + _FEW:
        places = pc.index_in(keys, known)
        return numbers(places.fill_null(len(known)) if places.null_count else places)
    # Arrow hashes its second argument anew at each call, and to look a label up costs a fifth of that.
    distinct, places = keys.dictionary_encode(null_encoding="encode"), np.full(len(keys) + 1, len(known), np.int32)
    places[numbers(pc.index_in(known, distinct.dictionary).fill_null(len(keys)))] = np.arange(len(known))
    return places[numbers(distinct.indices)]


@kernel
def _mark(indices: Array, used: Array) -> None:
    for i in range(len(indices)):
        used[np.uint64(indices[i])] = True


@kernel
def _look_up(indices: Array, table: Array, out: Array) -> int:
    """Returns the largest number."""
    largest = np.uint32(0)
    for i in range(len(out)):
        out[i] = table[np.uint64(indices[i])]
    for i in range(len(out)):
        largest = max(largest, out[i])
    return int(largest)
