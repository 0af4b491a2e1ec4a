"""Rows of a design matrix X, held as dense columns and integer codes, and the products that fitting needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial

import numpy as np
from scipy import sparse

from passglm_workers.design import kernels, tokens
from passglm_workers.runtime import CORES, Array, in_threads, mapped

# Values of a weighted tile of dense columns: it stays in cache while BLAS multiplies it.
_TILE_VALUES = 1 << 16
_LEAST_TILE_ROWS = 1_024
# Up to this many dense columns the compiled product is faster than BLAS.
_NARROW = 128
_NARROW_TILE_BYTES = 33 * 64  # not a power of two, whose columns would compete for the same cache sets
_WORTH_THREADS = 500_000


@dataclass(frozen=True)
class Rows:
    """The rows lie along each array's last axis. `kernels` explains the first three, and `tokens` its two.

    The last three are empty where the model has no such term.
    """

    dense: Array
    codes: Array
    values: Array
    response: Array
    weight: Array
    offset: Array
    token_counts: Array = field(default_factory=partial(np.empty, 0, np.int32))
    tokens: Array = field(default_factory=partial(np.empty, 0, np.uint32))
    #: Each row's level of the integrated term, which is no column of X.
    level: Array = field(default_factory=partial(np.empty, 0, np.uint32))

    def __len__(self) -> int:
        return len(self.response)

    @property
    def arrays(self) -> dict[str, Array]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @classmethod
    def of_dense(cls, dense: Array, roles: Array | None = None) -> "Rows":
        """`roles` holds the response, the weight and the offset."""
        count = dense.shape[1]
        return cls(
            dense,
            np.empty((0, count), np.uint32),
            np.empty((0, count)),
            *(np.empty((3, count)) if roles is None else roles),
        )

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate([getattr(part, each.name) for part in parts], axis=-1) for each in fields(cls)))

    def take(self, index: Array) -> "Rows":
        taken = {
            name: own.take(index, axis=-1) for name, own in self.arrays.items() if own.shape[-1] and name != "tokens"
        }
        if len(self.tokens):
            counts = taken["token_counts"]
            moves = self.token_counts.cumsum()[index] - counts.cumsum()
            taken["tokens"] = self.tokens[np.arange(counts.sum()) + np.repeat(moves, counts)]
        return replace(self, **taken)

    def renumbered(self, positions: Array) -> "Rows":
        return replace(self, codes=positions.take(self.codes), tokens=positions.take(self.tokens))

    @property
    def cells(self) -> Array:
        """The column of every entry that is not in a dense one."""
        return np.concatenate([self.codes.ravel(), self.tokens])

    def coded(self, width: int) -> sparse.csr_array:
        """X with its dense columns left at 0."""
        blocks, count = self.codes.shape
        values = np.vstack([self.values, np.ones((blocks - len(self.values), count))])
        matrix = sparse.csr_array(
            (values.T.ravel(), self.codes.T.ravel(), np.arange(count + 1) * blocks), (count, width)
        )
        if not len(self.tokens):
            return matrix
        starts = np.concatenate([[0], self.token_counts.cumsum()])
        return matrix + sparse.csr_array((np.ones(len(self.tokens)), self.tokens, starts), (count, width))

    def distinct(self, chosen: Array, width: int, more: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """One of each set of chosen rows that are equal in X and in `more`, and the set of each."""
        keys = self.times(rng.normal(size=width)) + more  # a random projection tells them apart
        _, first, copy_of = np.unique(keys[chosen], return_index=True, return_inverse=True)
        return chosen[first], copy_of

    def add_moments(self, sums: Array, squares: Array) -> None:
        kernels.add_moments(self.dense, self.codes, self.values, sums, squares)
        if len(self.tokens):
            counts = np.bincount(self.tokens, minlength=len(sums))
            sums += counts
            squares += counts

    def times_and_norms(self, theta: Array, inverse: Array) -> tuple[Array, Array]:
        """X theta, and each row's sum of x_j^2 inverse_j."""
        product, norms = np.zeros(len(self)), np.zeros(len(self))
        kernels.times_and_norms(self.dense, self.codes, self.values, theta, inverse, product, norms)
        self._with_tokens(tokens.add_times, theta, product)
        self._with_tokens(tokens.add_times, inverse, norms)
        return product, norms

    def times(self, theta: Array) -> Array:
        theta = np.ascontiguousarray(theta)
        eta = np.dot(theta[: len(self.dense)], self.dense)  # with a vector, @ would keep the GIL
        if len(self.codes):
            kernels.add_coded_times(self.codes, self.values, theta, eta)
        self._with_tokens(tokens.add_times, theta, eta)
        return eta

    def totals(self, by_row: Array, width: int) -> Array:
        """X' by_row."""
        out = np.zeros(width)
        out[: len(self.dense)] = np.dot(self.dense, by_row)
        if len(self.codes):
            kernels.add_coded_totals(self.codes, self.values, by_row, out)
        self._with_tokens(tokens.add_totals, by_row, out)
        return out

    def add_totals_by(self, slots: Array, by_row: Array, out: Array) -> None:
        """Adds each row of X, times its `by_row`, to its slot's row of `out`."""
        kernels.add_totals_by(slots, self.dense, self.codes, self.values, by_row, out)
        if len(self.tokens):
            np.add.at(out, (slots.repeat(self.token_counts), self.tokens), by_row.repeat(self.token_counts))

    def times_by(self, slots: Array, table: Array) -> Array:
        """Each row of X times its slot's row of `table`."""
        out = np.empty(len(self))
        kernels.times_by(slots, self.dense, self.codes, self.values, table, out)
        if len(self.tokens):
            owners = np.arange(len(self)).repeat(self.token_counts)
            out += np.bincount(owners, table[slots[owners], self.tokens], len(self))
        return out

    def add_products(self, by_row: Array, weight: Array, totals: Array, half: Array, threads: int = 1) -> None:
        """In one walk, adds X' by_row, and a matrix A with A + A' = X' diag(weight) X.

        A's products of dense columns are taken in those columns' own precision.
        """
        columns = len(self.dense)
        if columns <= _NARROW and weight.min(initial=0) >= 0:
            tile = _aligned_tile(columns + 3, self.dense.dtype.type)
            kernels.add_narrow_products(self.dense, by_row, weight, tile, totals, half)
        else:
            tiles = [(self.dense[:, span], by_row[span], weight[span]) for span in self._tiles()]
            for total, product in mapped(lambda tile: _dense_products(*tile), tiles, self._for_dense(threads)):
                totals[:columns] += total
                half[:columns, :columns] += product
        if len(self.codes):
            add = partial(kernels.add_coded_products, self.dense, self.codes, self.values, by_row, weight, totals, half)
            in_threads(lambda share: add(share, threads), threads)
        self._with_tokens(tokens.add_totals, by_row, totals)
        self._with_tokens(tokens.add_products, self.dense, self.codes, self.values, weight, half)

    def add_half_gram(self, weight: Array, half: Array, threads: int = 1) -> None:
        self.add_products(weight, weight, np.zeros(len(half)), half, threads)

    def gram(self, weight: Array, width: int) -> Array:
        """X' diag(weight) X. The reducer has the cores to itself, and the sums do not depend on the threads."""
        half = np.zeros((width, width))
        self.add_half_gram(weight, half, self._threads)
        return symmetric(half)

    def forms(self, matrix: Array, *, alone: bool = False) -> Array:
        """x' M x for each row, for a symmetric M. A caller that is `alone` may take every core."""
        columns, matrix, threads = len(self.dense), np.ascontiguousarray(matrix), self._threads if alone else 1
        corner, out = matrix[:columns, :columns].copy(), np.empty(len(self))

        def fill(share: int) -> None:
            for span in self._tiles()[share::threads]:
                out[span] = np.einsum("ji,ji->i", corner @ self.dense[:, span], self.dense[:, span])

        in_threads(fill, threads)
        if len(self.codes):
            add = partial(kernels.add_coded_forms, self.dense, self.codes, self.values, matrix, out)
            in_threads(lambda share: add(len(self) * np.array([share, share + 1]) // threads), threads)
        self._with_tokens(tokens.add_forms, self.dense, self.codes, self.values, matrix, out)
        return out

    @property
    def _threads(self) -> int:
        return CORES if self.codes.size + self.dense.size > _WORTH_THREADS else 1

    def _for_dense(self, threads: int) -> int:
        """A narrow tile's products take less time than starting a thread."""
        return threads if len(self.dense) > _NARROW else 1

    def _with_tokens(self, loop: Callable[..., None], *arguments: Array) -> None:
        if len(self.tokens):
            loop(self.token_counts, self.tokens, *arguments)

    def _tiles(self) -> list[slice]:
        step = max(_TILE_VALUES // len(self.dense), _LEAST_TILE_ROWS)
        return [slice(start, start + step) for start in range(0, len(self), step)]


def symmetric(half: Array) -> Array:
    """Makes `half` into half + half'."""
    kernels.add_transpose(half)
    return half


def _dense_products(dense: Array, by_row: Array, weight: Array) -> tuple[Array, Array]:
    """A matrix times its own transpose is half the work, so each sign of the weights has such a product."""
    scaled, is_negative = dense * np.sqrt(np.abs(weight) / 2).astype(dense.dtype, copy=False), weight < 0
    total = np.dot(dense, by_row.astype(dense.dtype, copy=False))
    if not is_negative.any():
        return total, scaled @ scaled.T
    above, below = scaled.compress(~is_negative, axis=1), scaled.compress(is_negative, axis=1)
    return total, above @ above.T - below @ below.T


def _aligned_tile(height: int, dtype: type) -> Array:
    memory = np.zeros(height * _NARROW_TILE_BYTES + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][: height * _NARROW_TILE_BYTES].view(dtype).reshape(height, -1)
