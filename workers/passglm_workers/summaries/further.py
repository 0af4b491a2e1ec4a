"""The sums besides the main polynomial: for the family's parameter, the standard errors and the tables."""

from dataclasses import dataclass, replace

import numpy as np

from passglm_workers.design.rows import Rows
from passglm_workers.families import Family
from passglm_workers.runtime import Array
from passglm_workers.summaries.polynomial import Polynomial, spread, spread_square
from passglm_workers.summaries.terms import Terms, uses_observed_information


@dataclass(frozen=True)
class Further:
    """Over the rows of the polynomial, at its centre. Sums add only under one guide, as those of a group are."""

    #: At the centre's precision.
    family: Family
    #: In the intercept of the model with no other term.
    null: Polynomial
    pearson: float
    least_loss: float
    log_constant: float
    #: The loss's slope and curvature in the precision, and the score's slope in it.
    by_precision: Array
    cross: Array
    #: The expected information, where R's standard errors need one that is not the polynomial's curvature.
    information: Array | None
    #: Rows that the centre put outside the link's range, and that were not held.
    outside: int

    @classmethod
    def zero(cls, family: Family, level: float, width: int) -> "Further":
        information = None if uses_observed_information(family) else np.zeros((width, width))
        null = Polynomial.zero(np.array([level]))
        return cls(family, null, 0.0, 0.0, 0.0, np.zeros(2), np.zeros(width), information, 0)

    def __add__(self, other: "Further") -> "Further":
        names = [name for name, value in vars(self).items() if name != "family" and value is not None]
        return replace(self, **{name: getattr(self, name) + getattr(other, name) for name in names})

    @property
    def next_level(self) -> float:
        """The null model's intercept after a bounded Newton step."""
        (level,), unit = self.null.centre, self.family.unit(self.null.centre[0])
        return float(level + np.clip(self.null.score[0] / self.null.curvature[0, 0], -unit, unit))

    def renumbered(self, positions: Array, width: int) -> "Further":
        information = None if self.information is None else spread_square(self.information, positions, width)
        return replace(self, cross=spread(self.cross, positions, width), information=information)

    def plus(self, rows: Rows, terms: Terms, skipped: Array) -> "Further":
        """With these rows but the skipped ones, whose weight is 0. The expected information is summed elsewhere."""
        family, weight, level = self.family, rows.weight, self.null.centre

        def total(values: Array | float) -> float:
            return float(np.dot(weight, values) if np.ndim(values) else values and weight.sum() * values)

        null = Terms(family, rows.response, level[0] + (rows.offset if rows.offset.any() else 0), terms.baseline)
        constants = family.log_constant(rows.response, weight)
        parts = total(null.loss), np.array([total(null.score)]), np.array([[total(null.curvature)]])
        more = replace(
            self,
            null=self.null + Polynomial(level, *parts),
            pearson=self.pearson + total(terms.pearson),
            least_loss=self.least_loss + total(terms.least_loss),
            log_constant=self.log_constant + _sum_but(constants, len(rows), skipped),
        )
        if not family.is_shaped:
            return more
        cross = self.cross + rows.totals(weight * terms.by_precision[2], len(self.cross))
        return replace(more, by_precision=self.by_precision + terms.by_precision[:2] @ weight, cross=cross)


def _sum_but(values: Array | float, count: int, skipped: Array) -> float:
    if isinstance(values, np.ndarray) and values.ndim:
        return float(values.sum() - values[skipped].sum())
    return float(values * (count - len(skipped)))
