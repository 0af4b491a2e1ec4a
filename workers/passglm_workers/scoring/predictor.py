"""Gives each row of a batch its prediction, or a null."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from passglm_workers.design.encoding import Encoder
from passglm_workers.design.layout import Cell, Design, Label, Layout
from passglm_workers.design.numbering import places_of
from passglm_workers.design.tokens import IGNORED
from passglm_workers.errors import InputError, suggestion
from passglm_workers.expressions.values import OTHER
from passglm_workers.reading.columns import Batch
from passglm_workers.reading.shards import Part
from passglm_workers.runtime import Array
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

    def outputs(self, arrow: pa.RecordBatch, encoder: "KnownLevels", parts: Sequence[Part]) -> Array:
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
        self.predictor = predictor

    def positions(self, cells: Sequence[Cell]) -> list[int]:
        known = self.layout.positions
        return [known[cell] if cell in known else self._unseen(cell) for cell in cells]

    def places(self, keys: pa.Array) -> Array:
        assert self.predictor.posterior.levels
        return places_of(keys, self.predictor.posterior.levels.keys)

    def _unseen(self, cell: Cell) -> int:
        (block, labels), choice = cell, self.predictor.unseen
        if self.design.blocks[block].pooled:
            return self.layout.positions[block, ()]
        if self.design.blocks[block].is_listed:
            return IGNORED
        if choice == "null":
            return self.layout.width
        triples = list(zip(self.design.blocks[block].factors, labels, self.predictor.levels[block], strict=True))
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
