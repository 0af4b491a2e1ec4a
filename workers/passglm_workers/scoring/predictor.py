"""Gives each row of a batch its prediction, or a null."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from passglm_workers.design.encoding import Encoder, batch_rows
from passglm_workers.design.layout import Cell, Design, Label, Layout
from passglm_workers.design.numbering import places_of
from passglm_workers.design.tokens import IGNORED
from passglm_workers.errors import InputError, one_line, suggestion
from passglm_workers.expressions.values import OTHER
from passglm_workers.reading.columns import Batch, Column
from passglm_workers.reading.shards import Part, Shard, read_shard
from passglm_workers.reading.stores import is_remote, locate, patiently
from passglm_workers.runtime import Array, numerics
from passglm_workers.scoring.posterior import Posterior, Prediction

OUTPUTS = ("mean", "lower", "upper")
#: The column that numbers a batch's rows, which no file's column can be named.
ROW = "\0row"


@dataclass(frozen=True)
class Predictor:
    design: Design
    #: It has every combination of the known levels, and then one column for all others, whose coefficient is NaN.
    layout: Layout
    #: By block and factor, the reference first.
    levels: tuple[tuple[tuple[Label, ...], ...], ...]
    posterior: Posterior
    unseen: str = "error"
    level: float = 0.9
    #: What the outputs are of: the mean, the link or an observation.
    of: str = "mean"

    def outputs(self, arrow: pa.RecordBatch, encoder: "KnownLevels", parts: Sequence[Part] = ()) -> Array:
        """OUTPUTS by rows, with NaN for a null."""
        usable = encoder.usable(numbered(arrow), parts)
        found = self._outputs(usable, encoder) if len(usable) else np.empty((len(OUTPUTS), 0))
        if len(usable) == len(arrow):
            return found
        outputs = np.full((len(OUTPUTS), len(arrow)), np.nan)
        outputs[:, usable.numbers(ROW)] = found
        return outputs

    def _outputs(self, usable: Batch, encoder: "KnownLevels") -> Array:
        rows = encoder.encode(usable)
        prediction = Prediction(self.posterior, rows, self.level)
        if self.of == "link":
            return np.vstack([prediction.link_mean, prediction.link_bounds])
        if self.of == "mean":
            return np.vstack([prediction.mean, prediction.bounds])
        return np.vstack([prediction.mean, prediction.observation_bounds]) * (rows.weight if self.design.trials else 1)


def numbered(arrow: pa.RecordBatch) -> pa.RecordBatch:
    return arrow.append_column(ROW, pa.array(np.arange(len(arrow), dtype=np.int32)))


class KnownLevels(Encoder):
    is_bounded = False

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor.design, predictor.layout)
        self._predictor = predictor

    def positions(self, cells: Sequence[Cell]) -> list[int]:
        known = self.layout.positions
        return [known[cell] if cell in known else self._unseen(cell) for cell in cells]

    def places(self, keys: pa.Array) -> Array:
        assert self._predictor.posterior.levels
        return places_of(keys, self._predictor.posterior.levels.keys)

    def _unseen(self, cell: Cell) -> int:
        (block, labels), choice = cell, self._predictor.unseen
        if self.design.blocks[block].pooled:
            return self.layout.positions[block, ()]
        if self.design.blocks[block].is_listed:
            return IGNORED
        if choice == "null":
            return self.layout.width
        triples = list(zip(self.design.blocks[block].factors, labels, self._predictor.levels[block], strict=True))
        if choice == "reference":
            return self.layout.positions[block, tuple(label if label in own else own[0] for _, label, own in triples)]
        factor, label, own = next(triple for triple in triples if triple[1] not in triple[2])
        if label == OTHER:
            raise InputError(
                f"{factor.text!r} has a level in {self.source} that the fit has not seen, and the fit pooled no level "
                "for it to join. Raise pool()'s least rows, or pass --unseen null or --unseen reference."
            )
        raise InputError(
            f"{factor.text!r} has the level {label!r} in {self.source}, which the fit has not seen. "
            f"{suggestion(str(label), map(str, own))} Or pass --unseen null or --unseen reference, or fit with pool()."
        )


def as_arrays(outputs: Array) -> dict[str, pa.Array]:
    return {name: pa.array(values, from_pandas=True) for name, values in zip(OUTPUTS, outputs, strict=True)}


@dataclass(frozen=True)
class Output:
    folder: str
    endpoint: str | None
    #: The columns to keep, each with the type that it needs if files differ in it.
    kept: Mapping[str, tuple[Column, pa.DataType | None]]


@numerics()
def write_predictions(shard: Shard, predictor: Predictor, output: Output) -> tuple[str, int]:
    """The name of a new file, so that no two attempts write to one, and the number of null rows in it."""

    def attempt() -> tuple[str, int]:
        name, nulls, writer = f"{uuid.uuid4().hex}.parquet", 0, None
        with ExitStack() as stack:
            for batch in _scored(shard, predictor, output):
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


def _scored(shard: Shard, predictor: Predictor, output: Output) -> Iterator[pa.RecordBatch]:
    encoder = KnownLevels(predictor)
    columns = {name: replace(column, categorical=False) for name, (column, _) in output.kept.items()}
    for arrow, parts in read_shard(shard, columns | predictor.design.columns, batch_rows(predictor.design)):
        kept = {name: _plain(name, arrow[name], kind) for name, (_, kind) in output.kept.items()}
        yield pa.record_batch(kept | as_arrays(predictor.outputs(arrow, encoder, parts)))


def _plain(name: str, array: pa.Array, kind: pa.DataType | None) -> pa.Array:
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    try:
        return array if kind is None else array.cast(kind)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"The files differ in the type of {name!r}, and no type holds all: {one_line(error)}."
        ) from None


def _created(path: str, endpoint: str | None) -> pa.NativeFile:
    if not is_remote(path):
        return pa.OSFile(path, "wb")
    filesystem, key = locate(path, endpoint)
    return filesystem.open_output_stream(key)
