"""Terms whose levels nest form a forest, and its curvature factors level by level with no fill."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from passglm.pooled.scales import Rivals
from passglm_workers.elementary import log
from passglm_workers.runtime import Array

# The mean squared correlation of two terms' columns, past which their scales also move together.
_RIVALRY = 0.7


class Forest:
    """Its terms run from fine to coarse. Two of one grouping column, such as an intercept and a slope, nest either way.

    Arrays over its levels have a row for each walker.
    """

    def __init__(self, term: int, span: slice, diagonal: Array) -> None:
        self.terms, self.spans, self.rivals = [term], [span], list[Rivals]()
        #: For each term: the curvature of its levels with themselves, and with their ancestors in each later term.
        self._links = [[diagonal[span]]]
        #: For each term and each later one: the ancestors, and the matrix that sums over their descendants.
        self._ancestry: list[list[tuple[Array, sparse.csr_array] | None]] = [[]]

    def adopt(self, term: int, span: slice, diagonal: Array, pairs: sparse.csr_array, partners: Array) -> bool:
        """Takes a coarser term, if each of its own levels has rows in only one level of that.

        A row counts even where a slope's value is 0, since a level's move is judged by its own rows alone.
        """
        last, first = partners[:, self.spans[-1]]
        if np.any(last != -first):
            return False
        parents, found = last.astype(np.intp) - span.start, []
        for own, ancestry in zip(self.spans, self._ancestry, strict=True):
            ancestors = parents[ancestry[-1][0]] if ancestry and ancestry[-1] else parents
            found.append((ancestors, pairs[own, span].sum(1)))
        for finer, links, ancestry, (ancestors, link) in zip(
            self.terms, self._links, self._ancestry, found, strict=True
        ):
            if np.mean(link**2 / (links[0] * diagonal[span][ancestors] + 1e-300)) > _RIVALRY:
                self.rivals.append(Rivals(finer, term, np.sqrt(diagonal[span].sum() / links[0].sum())))
            levels, count = np.arange(len(link)), span.stop - span.start
            summing = sparse.csr_array((np.ones(len(link)), (ancestors, levels)), (count, len(link)))
            links.append(link)
            ancestry.append(None if np.array_equal(ancestors, levels) else (ancestors, summing))
        self.terms, self.spans = [*self.terms, term], [*self.spans, span]
        self._links, self._ancestry = [*self._links, [diagonal[span]]], [*self._ancestry, []]
        return True

    def factored(self, precisions: Array) -> "Factored":
        """With the prior's precisions, as terms by walkers."""
        rows, pivots, shares, precisions = [list(links) for links in self._links], [], [], precisions[:, :, None]
        for term, (row, precision) in enumerate(zip(rows, precisions, strict=True)):
            pivots.append(np.maximum(row[0], 0) + precision)
            shares.append([link / pivots[-1] for link in row[1:]])
            for step, share in enumerate(shares[-1]):
                above = rows[term + 1 + step]
                for place, link in enumerate(row[1 + step :]):
                    above[place] = above[place] - self.up(term, step, share * link)
        return Factored(self, precisions, pivots, shares)

    def up(self, term: int, step: int, values: Array) -> Array:
        return (own[1] @ values.T).T.copy() if (own := self._ancestry[term][step]) else values

    def down(self, term: int, step: int, values: Array) -> Array:
        return values.take(own[0], axis=1) if (own := self._ancestry[term][step]) else values


@dataclass(frozen=True)
class Factored:
    """The precision is L D L', with the pivots in D and the shares in L."""

    forest: Forest
    precisions: Array
    pivots: list[Array]
    shares: list[list[Array]]

    def forward(self, scores: Sequence[Array]) -> list[Array]:
        scores = list(scores)
        for term, shares in enumerate(self.shares):
            for step, share in enumerate(shares):
                scores[term + 1 + step] = scores[term + 1 + step] - self.forest.up(term, step, share * scores[term])
        return scores

    def backward(self, values: Sequence[Array]) -> list[Array]:
        values = list(values)
        for term in reversed(range(len(values))):
            for step, share in enumerate(self.shares[term]):
                values[term] = values[term] - share * self.forest.down(term, step, values[term + 1 + step])
        return values

    def solve(self, scores: Sequence[Array]) -> list[Array]:
        return self.backward([own / pivot for own, pivot in zip(self.forward(scores), self.pivots, strict=True)])

    def spread(self, standard: Sequence[Array]) -> list[Array]:
        """From standard Gaussians to the levels' distances from their means."""
        return self.backward([own / np.sqrt(pivot) for own, pivot in zip(standard, self.pivots, strict=True)])

    def standardized(self, distances: Sequence[Array]) -> list[Array]:
        """The inverse of `spread`."""
        found = list(distances)
        for term, shares in enumerate(self.shares):
            for step, share in enumerate(shares):
                found[term] = found[term] + share * self.forest.down(term, step, distances[term + 1 + step])
        return [own * np.sqrt(pivot) for own, pivot in zip(found, self.pivots, strict=True)]

    def log_evidence(self, scores: Sequence[Array], dispersion: Array) -> Array:
        """With the levels integrated out, for each walker."""
        total = np.zeros(len(dispersion))
        for own, pivot, precision in zip(self.forward(scores), self.pivots, self.precisions, strict=True):
            total += np.einsum("ij,ij->i", own, own / pivot) / dispersion - log(pivot / precision).sum(1)
        return total / 2


def forests_of(spans: Sequence[slice], diagonal: Array, pairs: sparse.csr_array, partners: Array) -> list[Forest]:
    """Each term joins the first forest that nests in it. `pairs` is symmetric."""
    forests: list[Forest] = []
    for term, span in sorted(enumerate(spans), key=lambda each: each[1].start - each[1].stop):
        if not any(forest.adopt(term, span, diagonal, pairs, partners[:, term]) for forest in forests):
            forests.append(Forest(term, span, diagonal))
    return forests
