"""A label is the same however a file stores it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from passglm_workers.errors import InputError
from passglm_workers.reading.columns import dictionary, is_whole, numbers, stored_type

_LARGEST_WHOLE = 2.0**62


def as_labels(array: pa.Array) -> pa.Array:
    """A time becomes text, to the second, and midnight is its date. A fraction becomes the float64 of its digits."""
    stored = stored_type(array)
    is_fraction = types.is_floating(stored) or (types.is_decimal(stored) and not is_whole(stored))
    if types.is_float64(stored) or not (is_fraction or types.is_temporal(stored)):
        return array
    encoded = dictionary(array.cast(pa.float32()) if types.is_float16(array.type) else array)
    entries = encoded.dictionary
    if is_fraction:  # 0.1 is then 0.1, and not 0.10000000149
        return pa.DictionaryArray.from_arrays(encoded.indices, entries.cast(pa.string()).cast(pa.float64()))
    times = entries.cast(pa.timestamp("s", stored.tz), safe=False) if types.is_timestamp(stored) else entries
    labels = [label and label.removesuffix(" 00:00:00") for label in times.cast(pa.string()).to_pylist()]
    return pa.DictionaryArray.from_arrays(encoded.indices, pa.array(labels, pa.string()))


def as_text(labels: pa.Array, subject: str = "A column of labels") -> pa.Array:
    """Of what `as_labels` gives. A whole number has no point, and NaN is null."""
    if types.is_floating(labels.type):
        values = numbers(labels)
        whole = (values == np.floor(values)) & (np.abs(values) < _LARGEST_WHOLE)
        digits = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.large_string())
        text = pc.if_else(whole, digits, labels.cast(pa.large_string()))
        return pc.if_else(labels.is_null(nan_is_null=True), None, text)
    try:
        return labels.cast(pa.large_string())
    except pa.ArrowInvalid:
        raise InputError(
            f"{subject} holds bytes that are not UTF-8 text. Rewrite it as text, or leave it out."
        ) from None


def text_labels(array: pa.Array) -> pa.DictionaryArray:
    encoded = dictionary(as_labels(array))
    return pa.DictionaryArray.from_arrays(encoded.indices, as_text(encoded.dictionary))
