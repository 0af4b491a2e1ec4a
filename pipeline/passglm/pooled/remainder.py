"""The loss that the surrogate leaves out, by the witnesses, for a crew of walkers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from passglm_workers.families import Family
from passglm_workers.pooled.sums import Belief
from passglm_workers.pooled.witnesses import Witnesses
from passglm_workers.runtime import Array, kernel

#: The walkers of a crew. The kernels take them side by side.
CREW = 8
_TILE = 4_096


class Remainder:
    """Its arguments have a row for each walker: the working coefficients less the belief's, and the levels."""

    def __init__(self, parts: Sequence[Witnesses], belief: Belief, basis: sparse.csr_array, largest: int) -> None:
        """`basis` takes the working coefficients to the fixed columns. The `largest` term's levels are met in order."""
        rows = Witnesses.joined(parts)
        self._rows = rows.take(np.argsort(rows.levels[largest], kind="stable"))
        self._family, self._basis, self._centre = belief.design.family, basis, belief.mean[belief.fixed :]
        self._matrix = self._rows.matrix.indptr, self._rows.matrix.indices, self._rows.matrix.data

    def by_level(self, shift: Array, levels: Array, term: int) -> Array:
        """Over all levels, of which only those of this term get any."""
        out = np.zeros(levels.shape[::-1])
        for start, response, eta in self._tiles(shift, levels):
            self._add_losses(start, self._family.loss(response, eta), eta, term, out)
        return out.T

    def with_scores(self, shift: Array, levels: Array, term: int) -> tuple[Array, Array, Array]:
        """The same, and about minus its gradient in the working coefficients and in the levels."""
        out, scores = np.zeros(levels.shape[::-1]), np.zeros((self._rows.matrix.shape[1], CREW))
        for start, response, eta in self._tiles(shift, levels):
            self._add_losses(start, self._family.loss(response, eta), eta, term, out)
            score = self._family.slopes(response, eta)[0]
            _add_scores(*self._matrix, start, score, eta, self._rows.eta, self._rows.parabolas, scores)
        fixed, by_level = np.vsplit(scores, [self._basis.shape[0]])
        return out.T, fixed.T @ self._basis, by_level.T

    def cut_by(self, directions: sparse.csr_array) -> "Cut":
        """The directions are over the levels."""
        fixed, spread = self._basis.shape[0], directions.T.tocsr()
        slopes = self._rows.matrix @ sparse.vstack([sparse.csr_array((fixed, spread.shape[1])), spread], format="csr")
        rows = self._rows.take(moved := np.flatnonzero(np.diff(slopes.indptr)))
        head, tail = rows.matrix[:, :fixed] @ self._basis, rows.matrix[:, fixed:].astype(float)
        return Cut(self._family, rows, head, tail, rows.eta - tail @ self._centre, slopes[moved])

    def _tiles(self, shift: Array, levels: Array) -> Iterator[tuple[int, Array, Array]]:
        moves = np.empty((self._rows.matrix.shape[1], CREW))
        moves[: self._basis.shape[0]] = self._basis @ shift.T
        _turn(levels, self._centre, moves[self._basis.shape[0] :])
        for start in range(0, len(self._rows.eta), _TILE):
            response = self._rows.response[start : start + _TILE]
            _predict(*self._matrix, start, moves, self._rows.eta, eta := np.empty((CREW, len(response))))
            yield start, response, eta

    def _add_losses(self, start: int, loss: Array, eta: Array, term: int, out: Array) -> None:
        rows = self._rows
        _add_losses(rows.levels[term], start, loss, eta, rows.eta, rows.chance, rows.parabolas, out)


@dataclass(frozen=True)
class Cut:
    """The witnesses that some directions move."""

    family: Family
    rows: Witnesses
    #: Their predictors' slopes in the working coefficients and in the levels, and their values where both are 0.
    head: sparse.csr_array
    tail: sparse.csr_array
    base: Array
    #: Rows by directions.
    slopes: sparse.csr_array

    def links(self) -> sparse.csr_array:
        """Between directions that share a row."""
        return abs(self.slopes.T) @ abs(self.slopes)

    def of(self, directions: Array) -> "Cut":
        moved = np.flatnonzero(np.diff((slopes := self.slopes[:, directions]).indptr))
        head, tail, base = self.head[moved], self.tail[moved], self.base[moved]
        return replace(self, rows=self.rows.take(moved), head=head, tail=tail, base=base, slopes=slopes[moved])

    def growth(self, shift: Array, levels: Array) -> Callable[[Array], Array]:
        """Of the remainder under steps from here, by direction. Levels and steps have a column for each walker."""
        rows, slots = self.rows, self.slopes.indices[self.slopes.indptr[:-1]].astype(np.uint32)

        def by_direction(eta: Array) -> Array:
            out, eta = np.zeros((self.slopes.shape[1], CREW)), eta.T.copy()
            _add_losses(slots, 0, self.family.loss(rows.response, eta), eta, rows.eta, rows.chance, rows.parabolas, out)
            return out

        here = by_direction(eta := self.base[:, None] + self.head @ shift.T + self.tail @ levels)
        return lambda steps: by_direction(eta + self.slopes @ steps) - here


@kernel
def _turn(levels: Array, centre: Array, out: Array) -> None:
    for level in range(len(out)):
        for walker in range(CREW):
            out[level, walker] = levels[walker, level] - centre[level]


@kernel
def _predict(ends: Array, columns: Array, values: Array, start: int, moves: Array, centre: Array, eta: Array) -> None:
    total = np.empty(CREW)
    for i in range(eta.shape[1]):
        row = np.uint64(start + i)
        for walker in range(CREW):
            total[walker] = centre[row]
        for entry in range(np.uint64(ends[row]), np.uint64(ends[row + np.uint64(1)])):
            column, value = np.uint32(columns[entry]), np.float64(values[entry])
            for walker in range(CREW):
                total[walker] += value * moves[column, walker]
        for walker in range(CREW):
            eta[walker, i] = total[walker]


@kernel
def _add_losses(
    slots: Array, start: int, loss: Array, eta: Array, centre: Array, chance: Array, parabolas: Array, out: Array
) -> None:
    """Noise in a loss raises the likelihood on average, and over many levels that would inflate their scale.

    So half of the noise's variance is added. Far below 0 that cancels all but the row's own part, or a few rows could
    outweigh the curvature of all that they stand for.
    """
    for i in range(eta.shape[1]):
        row = np.uint64(start + i)
        weight, base, score, curvature = parabolas[0, row], parabolas[1, row], parabolas[2, row], parabolas[3, row]
        slot, at, others = slots[row], centre[row], 1 - chance[row]
        for walker in range(CREW):
            move = eta[walker, i] - at
            left = weight * loss[walker, i] - base + move * (score - 0.5 * curvature * move)
            out[slot, walker] += left + others * left * left / (2 - min(left, 1.0))


@kernel
def _add_scores(
    ends: Array,
    columns: Array,
    values: Array,
    start: int,
    score: Array,
    eta: Array,
    centre: Array,
    parabolas: Array,
    out: Array,
) -> None:
    left = np.empty(CREW)
    for i in range(eta.shape[1]):
        row = np.uint64(start + i)
        weight, own, curvature, at = parabolas[0, row], parabolas[2, row], parabolas[3, row], centre[row]
        for walker in range(CREW):
            left[walker] = weight * score[walker, i] - own + curvature * (eta[walker, i] - at)
        for entry in range(np.uint64(ends[row]), np.uint64(ends[row + np.uint64(1)])):
            column, value = np.uint32(columns[entry]), np.float64(values[entry])
            for walker in range(CREW):
                out[column, walker] += value * left[walker]
