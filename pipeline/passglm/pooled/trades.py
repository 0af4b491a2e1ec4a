"""Moves along the directions of slow clusters.

Levels and steps have a column for each walker here, as sparse products want them.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from passglm.pooled.clusters import Clusters, independent_sets
from passglm.pooled.remainder import Cut
from passglm.pooled.scales import Rivals, ScaleMoves
from passglm_workers.runtime import Array

if TYPE_CHECKING:
    from passglm.pooled.surrogate import Surrogate


class Trade:
    """Along directions that share no level."""

    def __init__(self, model: "Surrogate", terms: Rivals, directions: sparse.csr_array, cut: Cut | None) -> None:
        self.terms, self._directions, self._cut = terms, directions, cut
        self._priors = [model.prior.scales[term].distribution for term in terms.both]
        self._spans = [model.spans[term] for term in terms.both]
        self._sides = [directions[:, span] for span in self._spans]
        self._sizes = np.column_stack([side.power(2).sum(1) for side in self._sides])
        self._curved = directions @ model.pairs + directions @ sparse.diags_array(model.diagonal)
        own = directions.indices  # or the product would copy the cross terms of every level
        self._score, self._cross = directions @ model.score, directions[:, own] @ model.cross[:, own].T
        self._curvature = self._curved @ directions.T

    def move_levels(self, shift: Array, levels: Array, scales: Array, rng: np.random.Generator) -> None:
        """The directions must share no row either. Each is drawn under the surrogate, and judged by its own rows."""
        dispersion = scales[:, -1] ** 2
        precision, push = self._prior(self._sums(levels), scales)
        precision += self._curvature.diagonal()[:, None] / dispersion
        steps = (self._pull(shift, levels) / dispersion - push) / precision
        steps += rng.standard_normal(steps.shape) / np.sqrt(precision)
        remainder = self._remainder(shift, levels)
        self._add(np.where(rng.standard_exponential(steps.shape) > remainder(steps), steps, 0), levels)

    def move_scales(self, shift: Array, levels: Array, scales: Array, moves: ScaleMoves) -> Array:
        """Meanwhile each cluster keeps its place in the Gaussian that the priors give it."""
        sums, pull, remainder = self._sums(levels), self._pull(shift, levels), self._remainder(shift, levels)
        precision, push = self._prior(sums, scales)
        places, squares = push / np.sqrt(precision), [np.square(levels[span]).sum(0) for span in self._spans]

        def steps_at(precision: Array, push: Array) -> Array:
            return places / np.sqrt(precision) - push / precision

        def log_density(scales: Array) -> Array:
            precision, push = self._prior(sums, scales)
            steps = steps_at(precision, push)
            fit = steps * (pull - self._curvature @ steps / 2) / scales[:, -1] ** 2 - remainder(steps)
            # The steps raise the log prior by (push^2 / precision - places^2) / 2, and the logarithm is the Jacobian's.
            total = np.sum(fit + (push**2 / precision - np.log(precision)) / 2, axis=0)
            for term, prior, span, square in zip(self.terms.both, self._priors, self._spans, squares, strict=True):
                scale = scales[:, term]
                total += prior.log_density(scale) - (span.stop - span.start) * np.log(scale) - square / scale**2 / 2
            return total

        scales = moves(scales, log_density, self.terms.both, [self.terms])
        self._add(steps_at(*self._prior(sums, scales)), levels)
        return scales

    def _sums(self, levels: Array) -> Array:
        return np.array([side @ levels[span] for side, span in zip(self._sides, self._spans, strict=True)])

    def _prior(self, sums: Array, scales: Array) -> tuple[Array, Array]:
        """The curvature and the slope of the levels' log prior along each direction, both negated."""
        precisions = scales[:, self.terms.both].T ** -2.0
        return self._sizes @ precisions, np.einsum("ijk,ik->jk", sums, precisions)

    def _pull(self, shift: Array, levels: Array) -> Array:
        return self._score[:, None] - self._cross @ shift.T - self._curved @ levels

    def _remainder(self, shift: Array, levels: Array) -> Callable[[Array], Array]:
        return self._cut.growth(shift, levels) if self._cut else np.zeros_like

    def _add(self, steps: Array, levels: Array) -> None:
        own = self._directions
        levels[own.indices] += own.data[:, None] * steps.repeat(np.diff(own.indptr), axis=0)


def level_trades(model: "Surrogate", clusters: Clusters) -> Iterator[Trade]:
    directions = clusters.directions[clusters.slow]
    cut = model.remainder.cut_by(directions) if model.remainder else None
    links = abs(directions @ model.pairs @ directions.T)
    # A row can be in two clusters although its curvature is 0, or is cancelled by another's.
    for chosen in independent_sets(links + cut.links() if cut else links):
        yield Trade(model, clusters.terms, directions[chosen], cut.of(chosen) if cut else None)


def scale_trade(model: "Surrogate", clusters: Clusters) -> Trade:
    cut = model.remainder.cut_by(clusters.directions) if model.remainder else None
    return Trade(model, clusters.terms, clusters.directions, cut)
