"""Hands each row to its segment's predictor. A plain fit is one segment that takes every row."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from passglm_workers.design.encoding import FILTERED, Dropped, batch_rows
from passglm_workers.errors import InputError, suggestion
from passglm_workers.expressions import splitting
from passglm_workers.expressions.expression import Expression
from passglm_workers.reading.columns import Column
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
    #: The rows of any other segment are left out, as by a filter.
    ignores_others: bool = False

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
        files, filtered = splitting.files_of(parts), len(arrow)
        for label, rows, places in splitting.split(arrow, self.router.by, self.router.first.design.where):
            if label is not None and label in self.router.predictors:
                yield label, rows, [(f"the segment {label!r} of {files}", rows)], places
            elif self.router.ignores_others:
                continue
            else:
                self.dropped[self._cause(label, files)] += len(rows)
            filtered -= len(rows)
        self.dropped += Counter({FILTERED: filtered})

    def outputs(self, arrow: pa.RecordBatch, parts: Sequence[Part] = ()) -> Array:
        """OUTPUTS by rows, with NaN for a null."""
        outputs = np.full((len(OUTPUTS), len(arrow)), np.nan)
        for label, rows, sources, places in self.segments(arrow, parts):
            outputs[:, places] = self.router.predictors[label].outputs(rows, self.encoder(label), sources)
        return outputs

    def _cause(self, label: str | None, files: str) -> tuple[str, str]:
        """Of leaving out a row that has no predictor, where that is allowed."""
        by = self.router.by
        assert by
        if label is None:
            return "missing", by.text
        if self.router.first.unseen != "null":
            why = f"which has no segment. {suggestion(label, self.router.predictors)} Or pass"
            why = "whose segment could not be fitted. Pass" if label in self.router.failed else why
            raise InputError(f"{by.text!r} is {label!r} in {files}, {why} --unseen null, or filter with --where.")
        return UNPREDICTED
