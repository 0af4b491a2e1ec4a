"""Curvature matrices, behind solve, invert and whiten."""

from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from passglm_workers.runtime import Array

#: Of each diagonal entry: the size of its rounding error, so that an exact null direction still factors.
ROUNDING = 1e-14


class NotPositive(np.linalg.LinAlgError):
    """Its argument is the coordinate at which a factorization failed."""


class Curvature:
    """A factored positive definite matrix. Raises NotPositive for any other."""

    def __init__(self, matrix: Array, ridge: float = ROUNDING, *, overwrite: bool = False) -> None:
        self.matrix, self._diagonal = matrix, matrix.diagonal().copy()
        if not np.isfinite(self._diagonal).all():
            raise NotPositive(int(np.isfinite(self._diagonal).argmin()))
        lifted = matrix.T if overwrite else np.array(matrix.T, order="F")
        np.fill_diagonal(lifted, np.where(self._diagonal == 0, 1.0, self._diagonal * (1 + ridge)))
        self._root, failed = linalg.lapack.dpotrf(lifted, overwrite_a=True)
        if failed:
            raise NotPositive(failed - 1)

    def solve(self, vector: Array) -> Array:
        return linalg.cho_solve((self._root, False), vector, check_finite=False)

    def whiten(self, gradient: Array) -> Array:
        """whitening' gradient, without forming that."""
        return linalg.blas.dtrsv(self._root, gradient, trans=True)

    def spread(self, whitened: Array) -> Array:
        """whitening whitened, which takes a standard Gaussian to one with this precision."""
        return linalg.blas.dtrsv(self._root, whitened)

    def bounded_step(self, gradient: Array, position: Array, positive: sparse.csr_array) -> Array:
        """Newton's step among those that leave `positive @ position` at 0 or more."""
        step = self.solve(gradient)
        slack = positive @ (position + step)
        if slack.min(initial=0) >= 0:
            return step
        from scipy.optimize import nnls  # slow to import, and seldom needed

        # The dual problem: the least pushes along the bounds that bring the step inside them.
        axes = positive @ self.whitening
        lengths = np.linalg.norm(axes, axis=1)
        axes /= lengths[:, None]
        pushes = nnls(axes.T, -np.linalg.lstsq(axes, slack / lengths)[0], maxiter=50 * len(axes))[0]
        return step + self.whitening @ (pushes @ axes)

    @property
    def pivots(self) -> Array:
        """Each coordinate's 1 - R^2 on those before it."""
        return np.where(self._diagonal > 0, self._root.diagonal() ** 2 / np.maximum(self._diagonal, 1e-300), 0)

    @property
    def log_determinant(self) -> float:
        return 2 * float(np.log(self._root.diagonal()).sum())

    @property
    def least_pivot(self) -> float:
        return float(self.pivots.min())

    @cached_property
    def whitening(self) -> Array:
        """The upper triangular A with A A' equal to the inverse."""
        return linalg.lapack.dtrtri(self._root)[0]

    @cached_property
    def inverse(self) -> Array:
        return self.whitening @ self.whitening.T
