"""The compressed posterior, in coordinates where it is near a standard Gaussian.

Over z, where the working coefficients are mode + axes z, it is a Gaussian, plus what the rows and the priors add to
that. Along these axes the likelihood's and the prior's precisions are both diagonal. So given the family's parameter
the z are independent, and the sampler works on their standardized values: there is no funnel, however few the rows.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from passglm.reducer.reducer import Answer
from passglm.sampling.leaps import leapt, level_lines, prior_lines
from passglm.sampling.move import Density
from passglm.sampling.profile import Slice, profile_of
from passglm.sampling.skew import Skew
from passglm.sampling.warp import Warp
from passglm_workers.runtime import Array

# A central difference of this width, in sd, guides the move. The acceptance test uses exact values.
_DIFFERENCE = 1e-3
# Up to this sd of log(precision), the move can do without what the remainders add to its slope.
_NARROW = 0.03


class PosteriorTarget(Density):
    """Over the standardized coefficients, then log(precision) if the family has one.

    With `covariance`, of the working coefficients, the draws are rescaled from the model's own to that.
    """

    def __init__(self, answer: Answer, covariance: Array | None, rng: np.random.Generator) -> None:
        self._answer, self._mode, self._prior = answer, answer.laplace.mode, answer.prior
        point, axes = self._mode.point, answer.laplace.curvature.whitening
        self._family, self._count, self._data_share = point.objective.family, len(axes), np.ones(len(axes))
        prior_curvature = self._prior.curvature(point.position)
        if self._prior.parameter and prior_curvature.any():
            prior_share, rotation = np.linalg.eigh(axes.T @ prior_curvature @ axes)
            axes, self._data_share = axes @ rotation, 1 - prior_share
        self._axes, self._skew = axes, Skew(answer.laplace, axes, rng, widening=_widening(answer))
        self._pull = self._prior.slope(point.position) @ axes + self._skew.tilt
        self._score = point.score @ axes / self._mode.dispersion
        self._curved = [(each, rows @ point.position, rows @ axes) for each, rows in self._prior.curved.items()]
        # Where an exact curvature was singular, the axes come from a stand-in, which the Gaussian part then has.
        self._convex = not np.allclose(
            self._mode.precision().diagonal(), answer.laplace.curvature.matrix.diagonal(), atol=0
        )
        self._warp = Warp(answer.laplace, axes, self._pull + self._score, self._curved)
        self._profile = profile_of(self._mode, answer.tally, axes) if self._prior.parameter else None
        self._centre, self._unit = _peak(self._marginal) if self._profile else (0.0, 0.0)
        self.dimension = self._count + bool(self._profile)
        self.start = np.zeros(self.dimension)
        self.is_gaussian = not (self._profile or self._skew.remainders or self._curved) and self._warp.is_shift
        self._user_axes = answer.coding.to_user @ axes
        self._rescaling = None if covariance is None else self._rescaling_to(covariance)
        self._bounds = self._prior.positive @ point.position, self._prior.positive @ axes
        self.lines = list(prior_lines(self._curved))
        if not self._skew.is_concave:
            self.lines += level_lines(answer.coding, self._user_axes, partial(self._given, np.array([self._centre])))

    def _slice(self, t: Array) -> Slice:
        return self._profile.at(t) if self._profile else Slice(np.zeros(1), np.ones(1), self._score[None])

    def _parameter(self, t: Array) -> Array:
        assert self._profile and self._family.parameter
        return (self._profile.precision * np.exp(t)) ** self._family.parameter.power

    def _log_prior(self, t: Array) -> Array:
        if self._prior.parameter is None:
            return np.zeros(1)
        value = self._parameter(t)
        return self._prior.parameter.log_density(value) + np.log(value)

    def _conditional(self, here: Slice) -> tuple[Array, Array]:
        """The precision of z given the parameter, and how far its mean has moved from that at the estimate."""
        precision = 1 + np.outer(here.ratio - 1, np.clip(self._data_share, 0, 1))
        moved = (here.score + self._pull) / precision - (self._score + self._pull)
        return precision, moved * (not self._warp.is_bounded)

    def _marginal(self, t: Array) -> Array:
        """Of t, were z Gaussian."""
        here = self._slice(t)
        precision, moved = self._conditional(here)
        fitted = precision * (moved + self._score + self._pull) ** 2 * (not self._warp.is_bounded)
        return self._log_prior(t) - here.loss + 0.5 * (fitted - np.log(precision)).sum(1)

    def _located(self, coords: Array) -> tuple[Array, Slice, Array, Array]:
        t = self._centre + self._unit * coords[:, -1]
        here = self._slice(t)
        precision, moved = self._conditional(here)
        return t, here, precision, moved + coords[:, : self._count] / np.sqrt(precision)

    def _evaluate(self, coords: Array, with_value: bool) -> tuple[Array, Array]:
        """The log-density, and its gradient in the coefficients' coordinates."""
        t, here, precision, v = self._located(coords)
        z, jacobian = self._warp(v)
        value, gradient = self._over_z(z, t, here, with_value)
        value += jacobian - 0.5 * np.log(precision).sum(1)
        return np.where(np.isfinite(value), value, -np.inf), self._warp.pulled_back(v, gradient) / np.sqrt(precision)

    def _over_z(self, z: Array, t: Array, here: Slice, with_value: bool) -> tuple[Array, Array]:
        linear, bend = here.score + self._pull, (1 + np.outer(here.ratio - 1, self._data_share)) * z
        value = np.einsum("ij,ij->i", z, linear - 0.5 * bend) + self._log_prior(t) - here.loss
        gradient = linear - bend
        if self._skew.remainders:
            gradient -= self._skew.remainders(z, np.exp(t), here.ratio, value if with_value else None)
        for distribution, at_mode, along in self._curved:
            moves, slopes = z @ along.T, distribution.slopes(at_mode)
            slope, curvature = slopes[0], slopes[1 + self._convex]
            exact = distribution.log_density(at_mode + moves) - distribution.log_density(at_mode)
            value += (exact - moves * (slope - 0.5 * curvature * moves)).sum(1)
            gradient += (distribution.slopes(at_mode + moves)[0] - slope + curvature * moves) @ along
        return value, gradient

    def _given(self, t: Array, z: Array) -> Array:
        """The log-density over z, where no warp keeps it within its bounds."""
        t = np.broadcast_to(t, len(z))
        value, (distances, slopes) = self._over_z(z, t, self._slice(t), True)[0], self._bounds
        is_allowed = np.isfinite(value) & (distances + z @ slopes.T >= 0).all(1) & self._warp.reaches(z)
        return np.where(is_allowed, value, -np.inf)

    def leap(self, coords: Array, rng: np.random.Generator) -> Array:
        t, _, precision, v = self._located(coords)
        z, moved = self._warp(v)[0], coords.copy()
        there = leapt(z, self.lines, partial(self._given, t), rng)
        steps = (self._warp.inverse(there) - v) * np.sqrt(precision)
        moved[:, : self._count] += np.where((there != z).any(1, keepdims=True), steps, 0)
        return moved

    def __call__(self, z: Array) -> tuple[Array, Array]:
        if self.is_gaussian:
            return -0.5 * np.einsum("ij,ij->i", z, z), -z
        value, gradient = self._evaluate(z, True)
        return value, self._with_parameter(z, gradient)

    def gradient(self, z: Array) -> Array:
        return self._with_parameter(z, self._evaluate(z, False)[1])

    def _with_parameter(self, coords: Array, gradient: Array) -> Array:
        if self._profile is None:
            return gradient
        nudged = np.vstack([coords, coords])
        nudged[:, -1] += np.repeat([-_DIFFERENCE, _DIFFERENCE], len(coords))
        if self._unit > _NARROW and (self._skew.remainders or self._curved or not self._warp.is_shift):
            below, above = np.split(self._evaluate(nudged, True)[0], 2)
        else:
            below, above = np.split(self._marginal(self._centre + self._unit * nudged[:, -1]), 2)
        return np.column_stack([gradient, (above - below) / (2 * _DIFFERENCE)])

    def _rescaling_to(self, covariance: Array) -> Array:
        """The symmetric root turns the draws least, so a skewed coefficient keeps its shape."""
        to_z = self._axes.T @ self._answer.laplace.curvature.matrix
        values, vectors = np.linalg.eigh(to_z @ covariance @ to_z.T)
        precision = self._conditional(self._slice(np.array([self._centre])))[0]
        return np.sqrt(precision).T * ((vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T)

    def values(self, z: Array) -> Array:
        """The user's coefficients, then the parameter."""
        t, _, _, v = self._located(z) if self._profile else (z, None, None, z)
        z, to_user = self._warp(v)[0], self._answer.coding.to_user
        z = z if self._rescaling is None else z @ self._rescaling
        coefficients = to_user @ self._mode.point.position + z @ self._user_axes.T
        return np.column_stack([coefficients, self._parameter(t)]) if self._profile else coefficients


def _widening(answer: Answer) -> float:
    """The mode has Pearson's dispersion, and the likelihood can favour a larger one."""
    mode, freedom = answer.laplace.mode, max(answer.tally.rows - len(answer.coding), 1)
    family = mode.point.objective.family
    return (
        max(2 * mode.point.loss / freedom / mode.dispersion, 1)
        if family.has_dispersion and family.has_likelihood
        else 1
    )


def _peak(log_density: Callable[[Array], Array]) -> tuple[float, float]:
    """The mode of a density over t, and its sd by the curvature there."""
    t, width, curvature = 0.0, 1e-3, 1.0
    for _ in range(200):
        below, here, above = log_density(t + width * np.array([-1, 0, 1]))
        slope, curvature = (above - below) / (2 * width), max((2 * here - below - above) / width**2, 0.25)
        step = float(np.clip(slope / curvature, -0.5, 0.5))
        # Far from the mode the density can be so large that a narrower difference would be all rounding.
        t, width = t + step, float(np.clip(0.1 / np.sqrt(curvature), 1e-6, 0.05))
        if abs(step) * np.sqrt(curvature) < 0.02:
            break
    return t, float(1 / np.sqrt(curvature))
