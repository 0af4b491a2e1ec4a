"""A weighted sample of rows, whose exact losses less their parabolas estimate what all the parabolas leave out.

A row's chance is in proportion to what its own leaves out. Those amounts have a bounded sum over the rows of a level,
so the sample grows with the levels and not with the lake.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from passglm_workers.design.rows import Rows
from passglm_workers.errors import InputError
from passglm_workers.runtime import Array
from passglm_workers.summaries.terms import Terms

MAX_BYTES = 4 << 30
# A row is sure to be kept if its parabola is this far from its log-likelihood, so many sd from the belief's mean.
# At 0.03, chance gives one level in a thousand a false tail.
_SURE, _REACH = 0.006, 2.0
# So many rows cost little, and with few events the posterior strays far from any belief.
_LEAST_ROWS = 10_000
_MOST_PARTS = 64


@dataclass(frozen=True)
class Witnesses:
    #: Their rows of the design, in single precision.
    matrix: sparse.csr_array
    #: Terms by rows: each one's level, counted over all terms.
    levels: Array
    response: Array
    #: At the belief's mean.
    eta: Array
    chance: Array
    #: Over the row's chance: its weight, and its parabola's loss, score and curvature there.
    parabolas: Array

    @classmethod
    def among(
        cls,
        rows: Rows,
        levels: Array,
        terms: Terms,
        slopes: Array,
        sd: Array,
        shape: tuple[int, int],
        rng: np.random.Generator,
    ) -> "Witnesses":
        """`slopes` holds the score and the curvature of each row's parabola, and `shape` is the whole design's."""
        family, (score, curvature), moves = terms.family, slopes, np.outer([-_REACH, _REACH], sd)
        loss = rows.weight * family.loss(rows.response, terms.eta)
        exact = rows.weight * family.loss(rows.response, terms.eta + moves)
        left = exact - loss + moves * (score - curvature * moves / 2)
        chances = np.clip(np.abs(left).max(0) / _SURE, _LEAST_ROWS / shape[0], 1)
        chosen = np.flatnonzero(rng.random(len(rows)) < chances)
        own = rows.take(chosen)
        dense = sparse.csr_array(own.dense.T)
        dense.resize(len(own), shape[1])
        matrix = (dense + own.coded(shape[1])).astype(np.float32)
        matrix.indices, matrix.indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
        parabolas = np.array([own.weight, loss[chosen], score[chosen], curvature[chosen]]) / chances[chosen]
        return cls(matrix, levels[:, chosen], own.response, terms.eta[chosen], chances[chosen], parabolas)

    @classmethod
    def joined(cls, parts: Sequence["Witnesses"]) -> "Witnesses":
        arrays = (np.concatenate(each, axis=-1) for each in zip(*(part._by_row for part in parts), strict=True))
        return cls(sparse.vstack([part.matrix for part in parts], format="csr"), *arrays)

    def take(self, index: Array) -> "Witnesses":
        return Witnesses(self.matrix[index], *(each.take(index, axis=-1) for each in self._by_row))

    @property
    def size(self) -> int:
        return 2 * self.matrix.data.nbytes + sum(each.nbytes for each in self._by_row)

    @property
    def _by_row(self) -> tuple[Array, ...]:
        return self.levels, self.response, self.eta, self.chance, self.parabolas


def together(left: list[Witnesses], right: list[Witnesses]) -> list[Witnesses]:
    if sum(each.size for each in left + right) > MAX_BYTES:
        raise InputError(
            f"The rows of this model's small levels must be held, and take more than {MAX_BYTES >> 30} GiB. Leave out "
            "some predictors or a term of group effects, or pool() its levels."
        )
    return left + right if len(left + right) < _MOST_PARTS else [Witnesses.joined(left + right)]
