"""Hands each row to its segment's predictor. A plain fit is one segment that takes every row."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from passglm_workers.design.encoding import FILTERED, Dropped, batch_rows, selected
from passglm_workers.errors import InputError, suggestion
from passglm_workers.expressions import splitting
from passglm_workers.expressions.expression import Expression
from passglm_workers.reading.columns import Batch, Column
from passglm_workers.reading.shards import Part
from passglm_workers.runtime import Array
from passglm_workers.scoring.predictor import OUTPUTS, KnownLevels, Predictor

#: The label of a plain fit's one segment.
WHOLE = ""
UNPREDICTED = ("unpredicted", "")


@dataclass(frozen=True)
class Router:
    predictors: Mapping[str, Predictor]
    #: All that they and `by` need.
    columns: Mapping[str, Column]
    by: Expression | None = None
    #: Segments that could not be fitted.
    failed: Collection[str] = ()

    @property
    def first(self) -> Predictor:
        """It speaks for all where they are alike: in their formula, their filter and their options."""
        return next(iter(self.predictors.values()))

    @property
    def batch_rows(self) -> int:
        return splitting.BATCH_VALUES // len(self.columns) if self.by else batch_rows(self.first.design)


class Routing:
    """One task's use of a router. `dropped` counts the rows that reached no segment."""

    def __init__(self, router: Router) -> None:
        self.router, self.encoders = router, dict[str, KnownLevels]()
        self.dropped: Dropped = Counter()

    def encoder(self, label: str) -> KnownLevels:
        label = label if self.router.by else WHOLE
        if label not in self.encoders:
            self.encoders[label] = KnownLevels(self.router.predictors[label])
        return self.encoders[label]

    def segments(
        self, arrow: pa.RecordBatch, parts: Sequence[Part]
    ) -> Iterator[tuple[str, pa.RecordBatch, Sequence[Part], Array | slice]]:
        """The label, the rows, where they are from, and their places."""
        if self.router.by is None:
            yield WHOLE, arrow, parts, slice(None)
            return
        files = splitting.files_of(parts)
        for label, rows, places in splitting.split(arrow, self.router.by):
            if label is not None and label in self.router.predictors:
                yield label, rows, [(f"the segment {label!r} of {files}", rows)], places
            else:
                self._leave_out(label, rows, files)

    def outputs(self, arrow: pa.RecordBatch, parts: Sequence[Part] = ()) -> Array:
        """OUTPUTS by rows, with NaN for a null."""
        outputs = np.full((len(OUTPUTS), len(arrow)), np.nan)
        for label, rows, sources, places in self.segments(arrow, parts):
            outputs[:, places] = self.router.predictors[label].outputs(rows, self.encoder(label), sources)
        return outputs

    def _leave_out(self, label: str | None, rows: pa.RecordBatch, files: str) -> None:
        by, first = self.router.by, self.router.first
        assert by
        wanted = len(selected(Batch(rows), first.design.where))
        if wanted and label is not None and first.unseen != "null":
            why = f"which has no segment. {suggestion(label, self.router.predictors)} Or pass"
            why = "whose segment could not be fitted. Pass" if label in self.router.failed else why
            raise InputError(f"{by.text!r} is {label!r} in {files}, {why} --unseen null, or filter with --where.")
        cause = ("missing", by.text) if label is None else UNPREDICTED
        self.dropped += Counter({FILTERED: len(rows) - wanted, cause: wanted})
