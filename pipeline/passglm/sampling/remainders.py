"""Rows' exact losses less their parabolas, for all walkers at once. Most of the sampler's time is spent here."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from passglm_workers.design.rows import Rows
from passglm_workers.families import Family
from passglm_workers.runtime import CORES, Array, kernel, mapped

# Rows times walkers at a time, so that the arrays stay in cache.
_TILE_VALUES = 1 << 15
# A coded entry costs as much as so many columns of a dense product in single precision.
_CODED_COST = 24
# Products that are worth starting a thread for, with a row's loss counted as so many.
_WORTH_A_THREAD, _LOSS_COST = 100_000_000, 300


class _Tile(NamedTuple):
    dense: Array
    #: None where `dense` holds the rows' products with the mapping.
    coded: sparse.csr_array | None
    response: Array
    #: By row: the predictor, the unit of its moves and their reach, its weight, and its loss, score and curvature.
    table: Array


class Remainders:
    """Over z, where a row's predictor is `eta` + x' mapping z. Beyond `reach` of `eta` its remainder is straight."""

    def __init__(self, family: Family, rows: Rows, eta: Array, curvature: Array, reach: Array, mapping: Array) -> None:
        used, columns, unit = np.unique(rows.cells), len(rows.dense), np.ones(len(rows))
        dense, coded = rows.dense.T, rows.coded(len(mapping))[:, used]
        self._family, self._mapping = family, np.vstack([mapping[:columns], mapping[used]])
        cost = columns + (_CODED_COST * coded.nnz + self._mapping.size) / len(rows)
        self._is_mapped, self._work = mapping.shape[1] <= cost, len(rows) * (min(mapping.shape[1], cost) + _LOSS_COST)
        if self._is_mapped:
            dense = dense @ self._mapping[:columns] + coded @ self._mapping[columns:]
            unit = np.linalg.norm(dense, axis=1)  # which keeps single precision in range
            dense = (dense / unit[:, None]).astype(np.float32)
        score, loss = family.slopes(rows.response, eta)[0], family.loss(rows.response, eta)
        table = np.column_stack([eta, unit, reach, rows.weight, loss, score, curvature])
        self._whole = _Tile(dense, None if self._is_mapped else coded, rows.response[:, None], table)
        self._tilings: dict[int, list[_Tile]] = {}

    def __call__(self, z: Array, factor: Array, ratio: Array, value: Array | None) -> Array:
        """The gradient of their sum for each walker. Also takes that sum from `value`, if given.

        `factor` is the walker's precision over the estimate, and `ratio` its curvature over that at the estimate.
        """
        shaped, columns = self._family.is_shaped, self._whole.dense.shape[1]
        family = self._family.at(self._family.precision * factor) if shaped else self._family
        theta = z.T.astype(np.float32) if self._is_mapped else self._mapping @ z.T
        bend = np.ones(len(z)) * (ratio if shaped else 1)

        def sums(tile: _Tile) -> tuple[Array, Array]:
            dense, coded, response, table = tile
            moves = dense @ theta if coded is None else dense @ theta[:columns] + coded @ theta[columns:]
            _advance(moves, table, eta := np.empty(moves.shape))
            score, total = family.slopes(response, eta)[0], np.zeros(len(z))
            loss = eta[:0] if value is None else family.loss(response, eta)
            if shaped:  # each walker's parabola has its own value and slope
                centre, _, _, _, usual_loss, usual_score, _ = table.T[:, :, None]
                score -= (more := family.slopes(response, centre)[0] - usual_score)
                if value is not None:
                    loss += (eta - centre) * more - family.loss(response, centre) + usual_loss
            _subtract_parabolas(moves, table, bend, score, loss, total)
            return total, dense.T @ moves if coded is None else np.vstack([dense.T @ moves, coded.T @ moves])

        tiles, total, gradient = self._tiles(len(z)), np.zeros(len(z)), np.zeros(theta.shape)
        shares = [tiles[::2], tiles[1::2]] if self._work * len(z) > _WORTH_A_THREAD else [tiles]
        for share in mapped(lambda share: list(map(sums, share)), shares, min(CORES, len(shares))):
            for own_total, own_gradient in share:
                total += own_total
                gradient += own_gradient
        scale = np.ones(1) if shaped else ratio
        if value is not None:
            value -= scale * total
        return scale[:, None] * (gradient.T if self._is_mapped else gradient.T @ self._mapping)

    def _tiles(self, walkers: int) -> list[_Tile]:
        if walkers not in self._tilings:
            rows = len(self._whole.table)
            ends = np.linspace(0, rows, 2 + rows * walkers // _TILE_VALUES).astype(int)
            self._tilings[walkers] = [
                _Tile._make(None if each is None else each[span] for each in self._whole)
                for span in map(slice, ends, ends[1:])
            ]
        return self._tilings[walkers]


@kernel
def _advance(moves: Array, table: Array, eta: Array) -> None:
    for i in range(len(moves)):
        centre, unit, reach = table[i, 0], table[i, 1], table[i, 2]
        for walker in range(moves.shape[1]):
            eta[i, walker] = centre + min(max(unit * moves[i, walker], -reach), reach)


@kernel
def _subtract_parabolas(moves: Array, table: Array, bend: Array, score: Array, loss: Array, total: Array) -> None:
    """Turns the moves into the remainders' slopes in them. Where there are losses, adds the remainders to `total`."""
    for i in range(len(moves)):
        unit, reach, weight = table[i, 1], table[i, 2], table[i, 3]
        own_loss, own_score, curvature = table[i, 4], table[i, 5], table[i, 6]
        if len(loss):
            for walker in range(moves.shape[1]):
                near = min(max(unit * moves[i, walker], -reach), reach)
                fall = curvature * bend[walker] * near
                straight = (own_score - fall - score[i, walker]) * (unit * moves[i, walker] - near)
                total[walker] += weight * (loss[i, walker] - own_loss + near * (own_score - 0.5 * fall) + straight)
        for walker in range(moves.shape[1]):
            near = min(max(unit * moves[i, walker], -reach), reach)
            moves[i, walker] = weight * unit * (own_score - curvature * bend[walker] * near - score[i, walker])
