"""A Gaussian likelihood that stands in for the rows, from one pass's sums."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from passglm.model.coding import Coding
from passglm.model.priors import Prior
from passglm.pooled.clusters import slow_clusters
from passglm.pooled.forest import Forest, forests_of
from passglm.pooled.remainder import Remainder
from passglm.pooled.trades import level_trades, scale_trade
from passglm_workers.design.rows import symmetric
from passglm_workers.pooled.sums import Belief, Sums
from passglm_workers.runtime import Array

_ROUNDING = 1e-13


@dataclass(frozen=True)
class Part:
    """A forest, and how it meets all else. Its lists have an entry for each term."""

    forest: Forest
    #: Its levels by those of the other forests.
    crossed: list[sparse.csr_array]
    #: How its levels follow the fixed coefficients under the prior `precisions`, and the squares of that.
    follows: list[Array]
    squares: Array
    precisions: Array
    #: The fixed coefficients' curvature once they do.
    left: Array


class Surrogate:
    """Its log is score.x - x'Hx / 2 - loss, over the dispersion.

    x holds the working coefficients less `origin`, which make up its head, and then the levels.
    """

    def __init__(self, sums: Sums, belief: Belief, coding: Coding, prior: Prior, origin: Array, scales: Array) -> None:
        """`scales` are the belief's, and end with the noise's."""
        fixed, count = belief.fixed, coding.fixed
        self.origin, self.prior, self.loss, self.further = origin, prior, sums.loss, sums.further
        self.spans = [slice(each.numbers.start - count, each.numbers.stop - count) for each in prior.scales]
        basis, centre = coding.basis[:fixed, :count], belief.mean[fixed:]
        self.head, self.cross = basis.T @ symmetric(sums.half) @ basis, np.ascontiguousarray((sums.cross @ basis).T)
        self.diagonal, self.pairs = sums.diagonal, (sums.pairs + sums.pairs.T).tocsr()
        self.head_score = basis.T @ sums.score[:fixed] + self.cross @ centre
        self.score = sums.score[fixed:] + self.diagonal * centre + self.pairs @ centre

        root = prior.root[:, :count]
        self.fixed_precision = (root.T @ root).toarray()
        self.fixed_pull = prior.pull[:count] - self.fixed_precision @ origin
        self._forests = forests = forests_of(self.spans, self.diagonal, self.pairs, sums.partners)
        self.expect(scales)
        self.remainder = Remainder(sums.witnesses, belief, basis, forests[0].terms[0]) if belief.is_settled else None
        clusters = list(slow_clusters(forests, self.diagonal, self.pairs))
        self.level_trades = [trade for each in clusters for trade in level_trades(self, each)]
        self.scale_trades = [scale_trade(self, each) for each in clusters if each.holds_scales]

    def expect(self, scales: Array) -> None:
        """Any scales give the same posterior, but the coefficients mix only near these."""
        self.parts: list[Part] = []  # frees the last ones first
        self.parts += (self._part(each, (scales[-1] / scales[each.terms]) ** 2) for each in self._forests)

    def strain(self, step: Array) -> Array:
        """How far a step in the coefficients and levels moves each level's rows, in the sd that those rows give it."""
        shift, levels = np.split(step, [len(self.origin)])
        pull = shift @ self.cross + self.diagonal * levels + self.pairs @ levels
        return np.abs(pull) / np.sqrt(self.diagonal + 1e-300)

    def loss_at(self, position: Array, levels: Array) -> Array:
        """For each walker, under a Gaussian. Its passes are with the levels at 0."""
        shift = position - self.origin
        pulls = (self.diagonal * levels + (self.pairs @ levels.T).T) / 2 + shift @ self.cross
        loss = self.loss + np.einsum("ij,ij->i", levels, pulls - self.score)
        loss += np.sum(shift * (shift @ self.head / 2 - self.head_score), axis=1)
        return np.maximum(loss, _ROUNDING * self.loss)

    def _part(self, forest: Forest, precisions: Array) -> Part:
        is_outside = np.ones(len(self.score))
        for span in forest.spans:
            is_outside[span] = 0
        cross = [self.cross[:, span] for span in forest.spans]
        follows = forest.factored(precisions[:, None]).solve(cross)
        return Part(
            forest,
            [self.pairs[span] @ sparse.diags_array(is_outside) for span in forest.spans],
            follows,
            np.array([each @ each.T for each in follows]),
            precisions,
            self.head - sum(a @ b.T for a, b in zip(cross, follows, strict=True)),
        )
