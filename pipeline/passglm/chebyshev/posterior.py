"""The polynomial posterior: its loss from the monomial statistics, its mode, and a target for the sampler."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import Polynomial

from passglm.chebyshev.series import Series
from passglm.model.coding import Coding
from passglm.model.priors import Prior
from passglm.reducer.linear import Curvature
from passglm.sampling.move import Density
from passglm_workers.design.layout import Design
from passglm_workers.errors import ConvergenceError, InputError
from passglm_workers.expressions.expression import Expression
from passglm_workers.expressions.tree import Operation
from passglm_workers.monomials.statistics import Statistics
from passglm_workers.monomials.tensor import Tensor, contract
from passglm_workers.runtime import Array
from passglm_workers.stopping import checkpoint

# Bounds on a Newton step's squared length in posterior sd: to stop, and to take it without a look at the loss.
_SETTLED, _SAFE = 1e-10, 1e-3
_MAX_STEPS, _MAX_HALVINGS = 500, 60


def known_part(design: Design) -> Expression | None:
    """The polynomial's argument less x.theta: the offset, less the response for a residual loss."""
    if not design.family.of_residual:
        return design.offset
    assert design.response
    offset = design.offset.tree if design.offset else 0
    return Expression(design.response_text, Operation("-", (offset, design.response.tree)))


def with_known_part(design: Design) -> Design:
    """The known part is one more dense column, whose coefficient is fixed at 1."""
    known = known_part(design)
    return replace(design, numerics=(*design.numerics, (known,))) if known else design


class PolynomialLoss:
    """The sum over rows of weight * (P(s) - y s), and its derivatives in the working coefficients."""

    def __init__(self, statistics: Statistics, series: Series, coding: Coding, design: Design) -> None:
        layout, tensor = statistics.layout, statistics.monomials
        if not np.isfinite(tensor.sums).all():
            raise InputError(
                f"A column is too large to be raised to the power {tensor.order}. Rescale it, as I(x/1e6)."
            )
        self._coding, self._least = coding, statistics.least_loss
        self._linear = statistics.linear * (not design.family.of_residual)
        self._fixed = np.zeros(layout.width)
        if known_part(design):
            self._fixed[[0, layout.dense - 1]] = layout.shift[-1], 1
        powers = series.polynomial.convert(kind=Polynomial)
        self._powers = [powers.deriv(order).coef for order in range(3)]
        self._sums, self._ranks = {tensor.order: tensor.sums}, {}
        for order in range(tensor.order, 0, -1):
            self._ranks[order] = Tensor(layout.width, order, self._sums[order]).extensions(layout.width)[0]
            self._sums[order - 1] = self._sums[order][self._ranks[order][:, 0]]

    @property
    def gram(self) -> Array:
        """X' diag(weight) X over the design's columns."""
        return self._sums[2][self._ranks[2]]

    def theta(self, position: Array) -> Array:
        """Over the design's columns, with x.theta the polynomial's argument."""
        return self._coding.basis @ position + self._fixed

    def centred_start(self) -> Array:
        """The least-squares fit of the polynomial's argument to 0, which puts most rows inside the interval."""
        pull = self._coding.basis.T @ (self.gram @ self._fixed)
        return -Curvature(self._coding.project(self.gram), 1e-9).solve(pull) if pull.any() else pull

    def value(self, position: Array) -> float:
        """Half the deviance."""
        theta = self.theta(position)
        return float(self._horner(0, theta)[0] - self._linear @ theta - self._least)

    def gradient(self, position: Array) -> Array:
        return self._coding.basis.T @ (self._horner(1, self.theta(position)) - self._linear)

    def curvature(self, position: Array) -> Array:
        return self._coding.project(self._horner(2, self.theta(position))[self._ranks[2]])

    def _horner(self, derivative: int, theta: Array) -> Array:
        """The sums of weight * (that derivative of P)(x.theta) * each product of that many columns."""
        powers, order = self._powers[derivative], len(self._ranks)
        total, scale = self._sums[order], powers[-1]
        for power in powers[-2::-1]:
            lower = power * self._sums[order - 1]
            contract(total, self._ranks[order], scale * theta, lower)
            total, scale, order = lower, 1.0, order - 1
        return scale * total


@dataclass(frozen=True)
class Posterior:
    loss: PolynomialLoss
    prior: Prior

    def log_density(self, position: Array) -> float:
        return self.prior.gain(np.zeros_like(position), position) - self.loss.value(position)

    def slope(self, position: Array) -> Array:
        return self.prior.slope(position) - self.loss.gradient(position)

    def precision(self, position: Array, *, convex: bool = False) -> Array:
        return self.loss.curvature(position) + self.prior.curvature(position, convex=convex)

    def mode(self, start: Array) -> Array:
        """Newton's method. The polynomial need not be convex."""
        position = start
        for _ in range(_MAX_STEPS):
            checkpoint()
            slope = self.slope(position)
            step = _made_positive(self.precision(position)).solve(slope)
            if slope @ step > _SAFE:
                height = self.log_density(position)
                for _ in range(_MAX_HALVINGS):
                    if self.log_density(position + step) > height:
                        break
                    step /= 2
            position = position + step
            if slope @ step < _SETTLED:
                return position
        raise ConvergenceError(
            "The search for the polynomial posterior's mode did not settle: rows far outside the interval swamp the "
            "others. Use a larger radius, a lower degree, or the default method."
        )


def _made_positive(matrix: Array) -> Curvature:
    try:
        return Curvature(matrix)
    except np.linalg.LinAlgError:
        scale = np.sqrt(np.abs(matrix.diagonal())) + 1e-150
        values, vectors = np.linalg.eigh(np.nan_to_num(matrix / np.outer(scale, scale)))
        return Curvature(np.outer(scale, scale) * ((vectors * np.maximum(np.abs(values), 1e-8)) @ vectors.T))


class PolynomialTarget(Density):
    """The posterior over z, where the working coefficients are mode + whitening z."""

    def __init__(self, posterior: Posterior, mode: Array, curvature: Curvature, coding: Coding, gaussian: bool) -> None:
        self._posterior, self._mode, self._whitening = posterior, mode, curvature.whitening
        self._to_user = coding.to_user
        self.dimension, self.start, self.is_gaussian = len(mode), np.zeros(len(mode)), gaussian

    def __call__(self, z: Array) -> tuple[Array, Array]:
        if self.is_gaussian:
            return -0.5 * np.einsum("ij,ij->i", z, z), -z
        return np.array([self._posterior.log_density(each) for each in self._positions(z)]), self.gradient(z)

    def gradient(self, z: Array) -> Array:
        return np.array([self._posterior.slope(each) for each in self._positions(z)]) @ self._whitening

    def values(self, z: Array) -> Array:
        return (self._to_user @ self._positions(z).T).T

    def _positions(self, z: Array) -> Array:
        return self._mode + z @ self._whitening.T
