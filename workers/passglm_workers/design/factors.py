"""Codes a batch's factors, lists of tokens and integrated term, and learns their levels as they appear."""

import functools
import itertools
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from passglm_workers.design import tokens
from passglm_workers.design.layout import Cell, Design, Label, Layout
from passglm_workers.design.numbering import Naming, Numbering, places_of
from passglm_workers.errors import InputError
from passglm_workers.expressions.expression import Expression
from passglm_workers.expressions.tree import Operation
from passglm_workers.reading.columns import Batch, Kind, dictionary, numbers
from passglm_workers.reading.labels import as_labels, as_text
from passglm_workers.reading.shards import IN_MEMORY, Part
from passglm_workers.runtime import Array

#: Of the integrated term.
MAX_LEVELS = 2_000_000
MAX_LABEL_BYTES = 10_000
#: The integrated term's levels are known by a text, their key.
NO_LEVELS = pa.array([], pa.large_string())

_LABEL_TYPES: dict[Kind, Callable[..., Label]] = {
    Kind.BOOLEAN: bool,
    Kind.INTEGER: int,
    Kind.REAL: float,
    Kind.TEXT: str,
}
_CRC_TABLE = np.array([zlib.crc32(bytes([byte]), 2**32 - 1) ^ (2**32 - 1) for byte in range(256)])

Combination = tuple[Label, ...]
#: Gives what each of some distinct values stands for.
Named = Callable[[pa.Array], list[Combination]]


class NotFinite(Exception):
    """Its argument is a factor with such a label."""


class Factors:
    #: Whether new levels are refused once they are too many.
    is_bounded = True

    def __init__(self, design: Design, layout: Layout, levels: pa.Array) -> None:
        self.design, self.layout, self.levels = design, layout, levels
        self._parts: Sequence[Part] = ()
        self._numberings: dict[Hashable, Numbering] = defaultdict(Numbering)
        self._numberings.update({block: Numbering(known) for block, known in layout.labels.items()})
        self._by_level = Numbering(remembers=False)
        #: What the numbers stand for that an interaction's codes are built from.
        self._met: list[Combination] = []

    @property
    def source(self) -> str:
        return self._parts[0][0] if self._parts else IN_MEMORY

    def positions(self, cells: Sequence[Cell]) -> list[int]:
        self.layout = self.layout.including(cells, self.design)
        return [self.layout.positions[cell] for cell in cells]

    def places(self, keys: pa.Array) -> Array:
        """Of some distinct levels of the integrated term."""
        self.levels, places = with_levels(self.levels, keys, self.design)
        return places

    def codes(self, batch: Batch) -> Array:
        codes = np.empty((self.design.coded_blocks, len(batch)), np.uint32)
        for block, out in enumerate(codes):
            factors = self.design.blocks[block].factors
            array = self._labels(factors[0], batch)
            named: Named = functools.partial(self._named, factors[0])
            for place, factor in enumerate(factors[1:]):
                left = self._numberings[block, place, 0](array, self._noting(named))
                own = self._noting(functools.partial(self._named, factor))
                right = self._numberings[block, place, 1](self._labels(factor, batch), own)
                array, named = pa.array(left.astype(np.int64) << 32 | right), self._paired
            self._numberings[block](array, self._placing(block, named), out)
        return codes

    def tokens(self, batch: Batch) -> dict[str, Array]:
        parts = [self._tokens(block, batch) for block in range(self.design.coded_blocks, len(self.design.blocks))]
        if not parts:
            return {}
        owners, columns = map(np.concatenate, zip(*parts, strict=True))
        columns = columns[np.argsort(owners, kind="stable")] if len(parts) > 1 else columns
        counts = np.bincount(owners, minlength=len(batch)).astype(np.int32)
        return {"token_counts": counts, "tokens": columns[: tokens.keep_distinct(counts, columns, self.layout.width)]}

    def level_numbers(self, batch: Batch) -> Array:
        assert self.design.integrated
        first, *others = self.design.integrated.factors
        if not others:
            # Integers are quicker to look up as such than by their keys.
            numbering = self._numberings[None] if first.kind(self.design.columns) is Kind.INTEGER else self._by_level
            return numbering(self._labels(first, batch), lambda seen: self.places(self._text(first, seen)))
        indices, keys = self._keyed(first, batch)
        for factor in others:
            more, more_keys = self._keyed(factor, batch)
            pairs = pa.array(indices.astype(np.int64) * len(more_keys) + more).dictionary_encode()
            left, right = np.divmod(numbers(pairs.dictionary), len(more_keys))
            keys = _joined(keys.take(left), more_keys.take(right))
            indices = numbers(pairs.indices)
        return self._by_level(pa.DictionaryArray.from_arrays(indices, keys), self.places)

    def _keyed(self, factor: Expression, batch: Batch) -> tuple[Array, pa.Array]:
        encoded = dictionary(self._labels(factor, batch))
        used = encoded.indices.dictionary_encode()  # a dictionary can keep the labels of rows that were dropped
        return numbers(used.indices), _escaped(self._text(factor, encoded.dictionary.take(used.dictionary)))

    def _tokens(self, block: int, batch: Batch) -> tuple[Array, Array]:
        """The row and the column of each."""
        (factor,) = self.design.blocks[block].factors
        lists = batch[factor.columns[0]]
        owners, flat = np.arange(len(lists)).repeat(numbers(pc.list_value_length(lists))), lists.flatten()
        if flat.null_count or pa.types.is_floating(flat.type):
            known = ~flat.is_null(nan_is_null=True).to_numpy(False)
            owners, flat = owners[known], flat.filter(known)
        flat = as_labels(flat)
        if not len(flat):
            return owners, np.empty(0, np.uint32)
        if not factor.buckets:
            named = self._placing(block, lambda seen: [(each,) for each in self._text(factor, seen).to_pylist()])
            return owners, self._numberings[block](flat, named)

        def hashed(seen: pa.Array) -> Array:
            buckets = pa.array(_checksums(self._text(factor, seen)) % factor.buckets)
            return self._numberings[block](buckets, self._placing(block, lambda new: [(k,) for k in new.to_pylist()]))

        return owners, Numbering(remembers=False)(flat, hashed)

    def _placing(self, block: int, named: Named) -> Naming:
        def placed(seen: pa.Array) -> list[int]:
            if self.is_bounded and len(seen) > self.design.most_columns:
                raise self.design.too_many_levels(self.design.blocks[block], len(seen), self.layout.width)
            return self.positions([(block, labels) for labels in named(seen)])

        return placed

    def _noting(self, named: Named) -> Naming:
        def noted(seen: pa.Array) -> Array:
            self._met += named(seen)
            return np.arange(len(self._met) - len(seen), len(self._met))

        return noted

    def _paired(self, seen: pa.Array) -> list[Combination]:
        return [self._met[pair >> 32] + self._met[pair & 0xFFFFFFFF] for pair in seen.to_pylist()]

    def _labels(self, factor: Expression, batch: Batch) -> pa.Array:
        is_filled = isinstance(factor.tree, Operation) and factor.tree.symbol == "fill"
        as_stored = factor.column is not None or is_filled or factor.kind(self.design.columns) is Kind.TEXT
        values = factor.labels(batch) if as_stored else factor.evaluate(batch)
        if not (as_stored or np.isfinite(values).all()):
            raise NotFinite(factor)
        return values if as_stored else pa.array(values)

    def _named(self, factor: Expression, seen: pa.Array) -> list[Combination]:
        kind = factor.kind(self.design.columns)
        if kind in (Kind.TEXT, Kind.REAL):
            seen = self._text(factor, seen)
        return [(as_label(value, kind),) for value in seen.to_pylist()]

    def _text(self, factor: Expression, seen: pa.Array) -> pa.Array:
        kind = factor.kind(self.design.columns)
        if kind is Kind.REAL and not np.isfinite(numbers(seen)).all():
            raise NotFinite(factor)
        subject = f"The column {factor.columns[0]!r} in {self.source}"
        text = as_text(seen.cast(pa.int8()) if pa.types.is_boolean(seen.type) else seen, subject)
        if not factor.buckets:
            require_short(text, subject)
        return text


def require_short(labels: pa.Array, subject: str) -> None:
    if (longest := np.diff(_offsets(labels)).max(initial=0)) > MAX_LABEL_BYTES:
        raise InputError(
            f"{subject} has a label of {longest:,} bytes, and the limit is {MAX_LABEL_BYTES:,}. Free text is no "
            "factor: leave it out, or store its words as a list for tokens()."
        )


def as_label(value: Label, kind: Kind) -> Label:
    return _LABEL_TYPES[kind](value)


def with_levels(known: pa.Array, keys: pa.Array, design: Design) -> tuple[pa.Array, Array]:
    """The known levels and then any new ones, and where each of the keys lies among them."""
    places = places_of(keys, known).copy()
    if len(new := np.flatnonzero(places == len(known))):
        fresh = keys.take(new).dictionary_encode()
        places[new], known = len(known) + numbers(fresh.indices), pa.concat_arrays([known, fresh.dictionary])
    if design.integrated and len(known) > MAX_LEVELS:
        raise InputError(
            f"The term {design.integrated.name!r} has more than {MAX_LEVELS:,} levels. Leave it out, or pool() them."
        )
    return known, places


def labels_of(keys: pa.Array, kinds: Sequence[Kind]) -> list[Combination]:
    """What the integrated term's keys stand for."""
    texts = [keys.to_pylist()]
    if len(kinds) > 1:
        parts = (
            [re.sub("%(.)", lambda found: found[1].replace(";", ":"), own) for own in key.split(":")]
            for key in texts[0]
        )
        texts = list(map(list, zip(*parts, strict=True)))
    readers = ("1".__eq__ if kind is Kind.BOOLEAN else _LABEL_TYPES[kind] for kind in kinds)
    return list(zip(*itertools.starmap(map, zip(readers, texts, strict=True)), strict=True))


def keys_of(labels: Sequence[Sequence[Label]], kinds: Sequence[Kind]) -> pa.Array:
    """The other way round."""
    columns = (
        [str(int(each)) for each in own] if kind in (Kind.BOOLEAN, Kind.INTEGER) else own
        for own, kind in zip(zip(*labels, strict=True), kinds, strict=True)
    )
    texts = [as_text(pa.array(own)) for own in columns]
    return _joined(*map(_escaped, texts)) if len(texts) > 1 else texts[0]


def _escaped(text: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.replace_substring(text, "%", "%%"), ":", "%;")


def _joined(*texts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*texts, pa.scalar(":", pa.large_string()))


def _offsets(texts: pa.Array) -> Array:
    return np.frombuffer(texts.buffers()[1] or b"", np.int64)[texts.offset :][: len(texts) + 1]


def _checksums(texts: pa.Array) -> Array:
    out = np.empty(len(texts), np.int64)
    tokens.checksums(_offsets(texts), np.frombuffer(texts.buffers()[2] or b"", np.uint8), _CRC_TABLE, out)
    return out
