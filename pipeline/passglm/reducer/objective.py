"""The compressed loss: polynomials, plus what the witnesses say they left out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from passglm.model.coding import Coding
from passglm_workers.caching import cached_property
from passglm_workers.families import Family
from passglm_workers.runtime import Array
from passglm_workers.summaries.polynomial import Polynomial
from passglm_workers.summaries.summary import Summary, Witnesses
from passglm_workers.summaries.terms import Terms


class Evidence:
    """The groups' summaries, with their witnesses joined. `anchor` is one more summary, which has none."""

    def __init__(self, summaries: Sequence[Summary], family: Family, anchor: Summary | None = None) -> None:
        self.summaries, self.family, self.anchor = summaries, family, anchor
        self.layout = summaries[0].layout
        self.witnesses = Witnesses.joined([summary.witnesses for summary in summaries])
        self.rows = self.witnesses.rows
        sizes = [len(summary.witnesses) for summary in summaries]
        self.group = np.repeat(np.arange(len(summaries)), sizes)
        ends = np.cumsum(sizes).tolist()
        self.spans = [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
        #: The weight of all the rows that each witness stands for.
        self.weight = self.rows.weight / self.witnesses.probability
        self.baseline = np.broadcast_to(family.baseline(self.rows.response), len(self.rows))
        self.in_polynomial = ~self.witnesses.held & ~np.isnan(self.witnesses.centre)
        self._at_centres: dict[str, Array] = {}

    def at_centres(self, name: str) -> Array:
        """One of the witnesses' `Terms`, as their workers summed it. It is 0 for a row outside the polynomials."""
        if name not in self._at_centres:
            self._at_centres[name] = self.by_group(lambda _, span: self.witnesses.centre[span], name)
        return self._at_centres[name]

    def by_group(self, predictor: Callable[[Summary, slice], Array], name: str) -> Array:
        """The same at other predictors."""
        parts = []
        for summary, span in zip(self.summaries, self.spans, strict=True):
            terms = Terms(
                summary.further.family, self.rows.response[span], predictor(summary, span), self.baseline[span]
            )
            parts.append(np.where(self.in_polynomial[span], getattr(terms, name), 0))
        return np.concatenate(parts, axis=-1)

    def chosen(self, groups: Array) -> list[Summary]:
        parts = [summary for summary, chosen in zip(self.summaries, groups, strict=True) if chosen]
        return [*parts, self.anchor] if self.anchor else parts

    def centred(self, theta: Array, weights: Array) -> Array:
        """The same linear predictors, with the weighted mean of each block of indicators moved into the constant."""
        theta = theta.copy()
        for block in range(len(self.rows.values), len(self.rows.codes)):
            cells = self.layout.block_of == block
            mean = weights[cells] @ theta[cells] / weights[0]
            theta[cells] -= mean
            theta[0] += mean
        return theta


class Objective:
    """The loss at one precision, which `family` holds.

    A group that is not `trusted` has a centre too far away, and is stood in for by its witnesses alone.
    """

    def __init__(self, evidence: Evidence, trusted: Array, theta: Array, coding: Coding, family: Family) -> None:
        self.evidence, self.trusted, self.coding, self.family = evidence, trusted, coding, family
        self.parts = evidence.chosen(trusted)
        self.polynomial = self._summed(theta)
        #: Witnesses whose expansion is part of `polynomial`.
        self.expanded = trusted[evidence.group] & evidence.in_polynomial
        self.centre_loss, self.centre_score, self.centre_curvature = map(
            self.at_centres, ("loss", "score", "curvature")
        )
        #: How far the precision is from each witness's centre.
        self.change = (
            family.precision - np.array([s.further.family.precision for s in evidence.summaries])[evidence.group]
        )
        if family.is_shaped:
            slope, bend, cross = self.at_centres("by_precision")
            self.centre_loss += self.change * (slope + 0.5 * bend * self.change)
            self.centre_score += self.change * cross

    def at_centres(self, name: str) -> Array:
        return np.where(self.expanded, self.evidence.at_centres(name), 0)

    def _summed(self, theta: Array) -> Polynomial:
        loss, score, curvature = 0.0, np.zeros(len(theta)), np.zeros((len(theta), len(theta)))
        for part in self.parts:
            further, moved = part.further, part.polynomial.at(theta)
            change, (slope, bend) = self.family.precision - further.family.precision, further.by_precision
            along = further.cross @ (theta - part.polynomial.centre)
            loss += moved.loss + change * (slope + 0.5 * bend * change - along)
            score += moved.score + change * further.cross
            curvature += moved.curvature
        return Polynomial(theta, float(loss), score, curvature)


@dataclass(frozen=True)
class Point:
    """The objective at one value of the working coefficients, computed as far as it is asked for."""

    objective: Objective
    position: Array

    def at_precision(self, precision: float) -> "Point":
        objective = self.objective
        family = objective.family.at(precision)
        return Point(
            Objective(objective.evidence, objective.trusted, self.theta, objective.coding, family), self.position
        )

    @cached_property
    def theta(self) -> Array:
        return self.objective.coding.basis @ self.position

    @cached_property
    def eta(self) -> Array:
        rows = self.objective.evidence.rows
        return rows.times(self.theta) + rows.offset

    @cached_property
    def unit(self) -> Any:
        return self.objective.family.unit(self.eta)

    @cached_property
    def shift(self) -> Array:
        """How far each expanded witness is from its centre."""
        return np.where(self.objective.expanded, self.eta - self.objective.evidence.witnesses.centre, 0)

    @cached_property
    def terms(self) -> Terms:
        evidence = self.objective.evidence
        return Terms(self.objective.family, evidence.rows.response, self.eta, evidence.baseline)

    @cached_property
    def missed_score(self) -> Array:
        """Each witness's exact score less its polynomial's, times the weight that it stands for."""
        objective = self.objective
        expansion = objective.centre_score - objective.centre_curvature * self.shift
        return objective.evidence.weight * (self.terms.score - expansion)

    def missed(self, name: str) -> Array:
        """The same for one of the `Terms` that the workers summed at the centre alone."""
        return self.objective.evidence.weight * (getattr(self.terms, name) - self.objective.at_centres(name))

    def total(self, name: str) -> float:
        """That sum, corrected."""
        return sum(getattr(part.further, name) for part in self.objective.parts) + float(self.missed(name).sum())

    @cached_property
    def _polynomial(self) -> Polynomial:
        return self.objective.polynomial.at(self.theta)

    @cached_property
    def loss(self) -> float:
        """Over the family's baseline."""
        objective = self.objective
        slope = 0.5 * objective.centre_curvature * self.shift - objective.centre_score
        missed = self.terms.loss - objective.centre_loss - slope * self.shift
        return self._polynomial.loss + float(objective.evidence.weight @ missed)

    @property
    def deviance(self) -> float:
        return 2 * (self.loss - self.total("least_loss"))

    @cached_property
    def pearson(self) -> float:
        return 2 * self.loss if self.objective.family.quadratic else self.total("pearson")

    @cached_property
    def score(self) -> Array:
        """The log-likelihood's gradient in the working coefficients."""
        missed = self.objective.evidence.rows.totals(self.missed_score, len(self.theta))
        return self.objective.coding.basis.T @ (self._polynomial.score + missed)

    @cached_property
    def information(self) -> Array:
        """The loss's curvature over the design's columns."""
        gram = self.objective.evidence.rows.gram(self.missed("curvature"), len(self.theta))
        gram += self.objective.polynomial.curvature
        return gram

    @cached_property
    def missed_by_precision(self) -> tuple[Array, Array]:
        """What each witness adds to the loss's slope and curvature in the precision."""
        objective = self.objective
        slope, bend, cross = objective.at_centres("by_precision")
        expansion = slope + bend * objective.change - cross * self.shift
        exact, weight = self.terms.by_precision, objective.evidence.weight
        return weight * (exact[0] - expansion), weight * (exact[1] - bend)

    @cached_property
    def by_precision(self) -> tuple[float, float]:
        """The loss's slope and curvature in the precision."""
        slope, bend = (float(each.sum()) for each in self.missed_by_precision)
        for part in self.objective.parts:
            further = part.further
            change = self.objective.family.precision - further.family.precision
            slope += further.by_precision @ [1, change] - further.cross @ (self.theta - part.polynomial.centre)
            bend += further.by_precision[1]
        return slope, bend
