"""One fit, or one for each segment, made ready for the columns of other data."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from passglm.model.transforms import Transforms
from passglm.scoring.restored import Restored, Wanted, learns_nothing, matched, restored_columns, restored_expression
from passglm_workers.expressions.expression import Expression
from passglm_workers.reading.columns import Column
from passglm_workers.scoring.routing import WHOLE, Router


@dataclass(frozen=True)
class Scorer:
    fits: Mapping[str, Restored]
    #: What the segments are split by, as stored.
    split: dict[str, Any] | None = None
    failed: Collection[str] = ()

    @classmethod
    def of_one(cls, fit: Restored) -> "Scorer":
        return cls({WHOLE: fit})

    @property
    def first(self) -> Restored:
        """It speaks for all in their formula, their family and their sources."""
        return next(iter(self.fits.values()))

    @cached_property
    def columns(self) -> dict[str, Column]:
        return self.first.columns | (restored_columns(self.split) if self.split else {})

    @property
    def definition(self) -> str | None:
        """Equal for those that put every row in the same segment."""
        return str([self.split["by"], self.split["transforms"]]) if self.split else None

    def router(
        self, column: Callable[[str], Column], wanted: Wanted, where: Expression | None, *, response: bool = False
    ) -> Router:
        """`column` gives the data's own type."""
        weights, by, predictors = response or self.first.uses_weights(wanted), self._by(), {}
        columns = {name: column(name) for name in where.columns} if where else {}
        for label, fit in self.fits.items():
            design = fit.design_for(column, response=response, weights=weights)
            columns |= design.columns
            predictors[label] = fit.predictor(replace(design, where=where, columns=dict(columns)), wanted)
        columns |= {name: matched(name, self.columns[name], column(name)) for name in by.columns} if by else {}
        return Router(predictors, columns, by, self.failed)

    def _by(self) -> Expression | None:
        if self.split is None:
            return None
        written = restored_expression(self.split["by"])
        return Transforms([written], None, learns_nothing, self.split["transforms"]).single(written)
