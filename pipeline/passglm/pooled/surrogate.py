"""A Gaussian likelihood that stands in for the rows, from one pass's sums.

The sums average each row's loss over the last posterior. That leaves out two things. A level's own skew is put back by
matching the moments that it gives the level. And the averages would change with the scales, so each term has one more
coordinate, its gain: how much a typical level's variance exceeds that in the pass, over that variance squared.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from passglm.model.coding import Coding
from passglm.model.priors import Prior
from passglm.pooled.forest import Forest, forests_of
from passglm_workers.design.rows import symmetric
from passglm_workers.pooled.smoothing import matched
from passglm_workers.pooled.sums import Belief, Sums
from passglm_workers.runtime import Array

# The gains act as a series would, so they are followed only until a variance has grown by this multiple.
_MOST_GAIN = 1.5
_ROUNDING = 1e-13
# In sd. The series of a level that is further from its mean says nothing of its shape.
_FAR_OFF = 6.0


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

    x holds the working coefficients less `origin` and then the gains, which make up its head, and then the levels.
    """

    def __init__(self, sums: Sums, belief: Belief, coding: Coding, prior: Prior, origin: Array, scales: Array) -> None:
        """`scales` are the belief's, and end with the noise's."""
        scales, dispersion = scales[:-1], scales[-1] ** 2
        fixed, count = belief.fixed, coding.fixed
        self.origin, self.prior, self.loss, self.further = origin, prior, sums.loss, sums.further
        self.spans = [slice(each.numbers.start - count, each.numbers.stop - count) for each in prior.scales]
        basis, centre = coding.basis[:fixed, :count], belief.mean[fixed:]
        variances, square = belief.variances, symmetric(sums.half)
        pairs = sums.pairs + sums.pairs.T
        # A level's skew acts on its rows, and so on its whole row and column of the curvature.
        is_near = sums.score**2 * variances < _FAR_OFF**2
        information = np.r_[square.diagonal(), sums.diagonal] * variances + 1e-300
        found = matched(sums.shapes.T[:-2])
        pull, bend = np.clip((found[:2] - sums.shapes.T[-2:]) / information, -0.5, 1) * is_near
        #: Of each level. The draws lack it.
        self.skewness = (found[2] * is_near)[fixed:]
        (moves, level_moves), roots = np.split(pull * np.sqrt(variances), [fixed]), np.sqrt(1 + bend)
        scaled, scaling = sparse.diags_array(roots[:fixed]) @ basis, sparse.diags_array(roots[fixed:])
        by_gain = -sums.pulls[:, :fixed] @ basis
        self.head = np.block([[scaled.T @ square @ scaled, by_gain.T], [by_gain, -sums.bends]])
        self.cross = np.vstack([(scaling @ sums.cross @ scaled).T, -sums.pulls[:, fixed:]])
        self.diagonal = sums.diagonal * roots[fixed:] ** 2
        self.pairs = (scaling @ pairs @ scaling).tocsr()
        own = basis.T @ (sums.score[:fixed] + square @ moves + level_moves @ sums.cross)
        self.head_score = np.r_[own, np.zeros(len(scales))] + self.cross @ centre
        self.score = sums.score[fixed:] + sums.cross @ moves + sums.diagonal * level_moves + pairs @ level_moves
        self.score += self.diagonal * centre + self.pairs @ centre

        root = prior.root[:, :count]
        self.fixed_precision = (root.T @ root).toarray()
        self.fixed_pull = prior.pull[:count] - self.fixed_precision @ origin
        typical = [variances[fixed:][span] for span in self.spans]
        self._precisions = scales**-2
        self._variances = np.minimum([own**2 @ own / (own @ own + 1e-300) for own in typical], scales**2)
        forests = forests_of(self.spans, self.diagonal, self.pairs, sums.partners)
        self.parts = [self._part(each, dispersion / scales[each.terms] ** 2) for each in forests]

    def gains(self, scales: Array) -> Array:
        """From walkers by terms."""
        falls = self._precisions - scales**-2
        return np.minimum(falls / (1 - self._variances * falls), _MOST_GAIN / (self._variances + 1e-300))

    @property
    def information(self) -> Array:
        """Of the fixed coefficients, given the levels."""
        return self.head[: len(self.origin), : len(self.origin)]

    def strain(self, step: Array) -> Array:
        """How far a step in the coefficients and levels moves each level's rows, in the sd that those rows give it."""
        shift, levels = np.split(step, [len(self.origin)])
        pull = shift @ self.cross[: len(shift)] + self.diagonal * levels + self.pairs @ levels
        return np.abs(pull) / np.sqrt(self.diagonal + 1e-300)

    def loss_at(self, position: Array, levels: Array) -> Array:
        """For each walker, under a Gaussian. That has no gains, and its one pass is with the levels at 0."""
        count, shift = len(self.origin), position - self.origin
        pulls = (self.diagonal * levels + (self.pairs @ levels.T).T) / 2 + shift @ self.cross[:count]
        loss = self.loss + np.einsum("ij,ij->i", levels, pulls - self.score)
        loss += np.sum(shift * (shift @ self.information / 2 - self.head_score[:count]), axis=1)
        return np.maximum(loss, _ROUNDING * self.loss)

    def _part(self, forest: Forest, precisions: Array) -> Part:
        count, is_outside = len(self.origin), np.ones(len(self.score))
        for span in forest.spans:
            is_outside[span] = 0
        cross = [self.cross[:count, span] for span in forest.spans]
        follows = forest.factored(precisions[:, None]).solve(cross)
        return Part(
            forest,
            [self.pairs[span] @ sparse.diags_array(is_outside) for span in forest.spans],
            follows,
            np.array([each @ each.T for each in follows]),
            precisions,
            self.information - sum(a @ b.T for a, b in zip(cross, follows, strict=True)),
        )
