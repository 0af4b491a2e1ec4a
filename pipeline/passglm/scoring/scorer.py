"""One fit, or one for each segment, made ready for the columns of other data."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from passglm.scoring.restored import Restored, matched
from passglm.scoring.wanted import Wanted
from passglm_workers.expressions.expression import Expression
from passglm_workers.expressions.tree import Node, Operation, walk
from passglm_workers.reading.columns import Column
from passglm_workers.scoring.routing import WHOLE, Router


@dataclass(frozen=True)
class Scorer:
    fits: Mapping[str, Restored]
    #: They are segments, and each row goes to its own.
    splits: bool = False
    failed: Collection[str] = ()
    #: The rows of any other segment are left out, as by a filter.
    ignores_others: bool = False

    @classmethod
    def of_one(cls, fit: Restored) -> "Scorer":
        return cls({WHOLE: fit})

    @classmethod
    def of_own_rows(cls, fit: Restored) -> "Scorer":
        """A segment's fit takes only that segment."""
        label = fit.record.get("segment")
        return cls.of_one(fit) if label is None else cls({label: fit}, splits=True, ignores_others=True)

    @property
    def first(self) -> Restored:
        """It speaks for all in their formula, their family and their sources."""
        return next(iter(self.fits.values()))

    @property
    def by(self) -> Expression | None:
        return self.first.model.design.by if self.splits else None

    @property
    def definition(self) -> str | None:
        """Equal for those that put every row in the same segment."""
        if not self.splits:
            return None
        (written,), learned = self.first.model.written.by, self.first.model.learned
        return str([_spelled(node, learned) for node in walk(written.tree)])

    def router(
        self, column: Callable[[str], Column], wanted: Wanted, where: Expression | None, *, response: bool = False
    ) -> Router:
        """`column` gives the data's own type."""
        weights, by, predictors = response or self.first.uses_weights(wanted), self.by, {}
        columns = {name: column(name) for name in where.columns} if where else {}
        for label, fit in self.fits.items():
            design = fit.design_for(column, response=response, weights=weights)
            columns |= design.columns
            predictors[label] = fit.predictor(replace(design, where=where, columns=dict(columns)), wanted)
        columns |= {name: matched(name, self.first.columns[name], column(name)) for name in by.columns} if by else {}
        return Router(predictors, columns, by, self.failed, self.ignores_others)


def _spelled(node: Node, learned: Mapping[str, Any]) -> Any:
    return (node.symbol, node.arguments, learned.get(node.text)) if isinstance(node, Operation) else node
