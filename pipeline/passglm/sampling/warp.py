"""A change of coordinates that brings two kinds of coefficient nearer to a Gaussian.

One that its prior keeps positive is sampled as a logarithm, as is the predictor of a row near the end of its link's
range. One that a heavy-tailed prior does much to determine is sampled through asinh, which shortens its tails.
The others follow along the direction that the likelihood leaves
open far from the mode: under separation that is the coefficient alone, and under collinearity it is the ridge.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from passglm.reducer.check import Laplace
from passglm.reducer.linear import Curvature
from passglm.sampling.leaps import Curved
from passglm.sampling.skew import far_precision
from passglm_workers.runtime import Array

# A heavy-tailed prior shapes the tails when the posterior sd is above this share of its scale.
_PRIOR_MATTERS = 0.2
# asinh is nearly straight within this many sd.
_STRAIGHT = 1.0
# Under a prior whose scale is below this many sd, it is straight only within the prior's own peak.
_SPIKE = 0.5
# A bound this many sd from the mode is never met.
_OUT_OF_REACH = 12.0
# Rows within this many sd of the end are warped, if this much of their direction is not that of those before them.
_NEAR_THE_END, _INDEPENDENT, _MOST_ROWS = 4.0, 0.7, 200
# The steps suffice to halve the way to a bound down to the narrowest prior.
_LEAST_PRECISION, _MAX_STEPS = 1e-4, 1_000


class Warp:
    """Maps v to z, where the working coefficients are position + axes z and the posterior is near N(mean, I)."""

    def __init__(self, laplace: Laplace, axes: Array, mean: Array, curved: Curved) -> None:
        prior, position = laplace.mode.prior, laplace.mode.point.position
        bounds, distances = _standardized(prior.positive, axes, position)
        near = distances + np.minimum(bounds @ mean, 0) < _OUT_OF_REACH
        bounds, distances = bounds[near], distances[near]
        heavy, from_peak, peak_widths = _heavy(curved, len(axes))
        for row, distance in _rows_near_the_end(laplace, axes):
            others = np.vstack([bounds, heavy])
            if np.linalg.norm(row - np.linalg.lstsq(others.T, row)[0] @ others) > _INDEPENDENT:
                bounds, distances = np.vstack([bounds, row]), np.append(distances, distance)
        self.is_bounded, self._logarithms = bool(len(bounds)), len(bounds)
        self.is_shift = not (len(bounds) or len(heavy))
        self._centre = mean
        if self.is_shift:
            return
        self._centre, curvature = _barrier_mode(bounds, distances, mean)
        self._whitening, self._unwhitening = curvature.whitening, curvature.whitening.T @ curvature.matrix
        warped, (values, vectors) = np.vstack([bounds, heavy]), np.linalg.eigh(far_precision(laplace, axes))
        open_axes = vectors / np.sqrt(np.maximum(values, _LEAST_PRECISION))
        self._rows, self._directions = warped @ self._whitening, open_axes @ np.linalg.pinv(warped @ open_axes)
        self._readings, widths = warped, _STRAIGHT * np.linalg.norm(self._rows[len(bounds) :], axis=1)
        from_peak, is_spike = from_peak + heavy @ self._centre, peak_widths < _SPIKE * widths
        widths = np.where(is_spike, np.hypot(peak_widths, from_peak), widths)
        self._scales = np.concatenate([distances + bounds @ self._centre, widths])
        #: Where on its asinh each is at the centre.
        self._starts = np.concatenate([0 * distances, is_spike * np.arcsinh(from_peak / peak_widths)])

    def _bend(self, v: Array) -> tuple[Array, Array, Array]:
        """For each warped coefficient: what the warp adds, its slope, and the slope of that slope's logarithm."""
        x = v @ self._rows.T / self._scales
        is_log, start, end = np.arange(x.shape[1]) < self._logarithms, self._starts, self._starts + x
        warped = np.where(is_log, np.expm1(x), (np.sinh(end) - np.sinh(start)) / np.cosh(start))
        slope = np.where(is_log, np.exp(x), np.cosh(end) / np.cosh(start))
        return (warped - x) * self._scales, slope, np.where(is_log, 1, np.tanh(end)) / self._scales

    def __call__(self, v: Array) -> tuple[Array, Array | float]:
        """z, and the logarithm of the Jacobian."""
        if self.is_shift:
            return self._centre + v, 0.0
        added, slope, _ = self._bend(v)
        return self._centre + v @ self._whitening.T + added @ self._directions.T, np.log(slope).sum(1)

    def reaches(self, z: Array) -> Array:
        return np.ones(len(z), bool) if self.is_shift else np.all(self._warped(z)[:, : self._logarithms] > -1, axis=1)

    def inverse(self, z: Array) -> Array:
        if self.is_shift:
            return z - self._centre
        warped, start = self._warped(z), self._starts
        x = np.arcsinh(warped * np.cosh(start) + np.sinh(start)) - start
        x[:, : self._logarithms] = np.log1p(warped[:, : self._logarithms])
        return (z - self._centre - ((warped - x) * self._scales) @ self._directions.T) @ self._unwhitening.T

    def _warped(self, z: Array) -> Array:
        return (z - self._centre) @ self._readings.T / self._scales

    def pulled_back(self, v: Array, gradient: Array) -> Array:
        """A log-density's gradient in z, as that of the density over v."""
        if self.is_shift:
            return gradient
        _, slope, jacobian = self._bend(v)
        return gradient @ self._whitening + ((gradient @ self._directions) * (slope - 1) + jacobian) @ self._rows


def _heavy(curved: Curved, dimension: int) -> tuple[Array, ...]:
    """What leans on a heavy-tailed prior, as unit vectors over z. In sd, its distance from the peak, and the scale."""
    found: list[tuple[Array, ...]] = [(np.empty((0, dimension)), np.empty(0), np.empty(0))]
    for each, values, along in curved:
        if each.is_heavy and not each.is_positive:
            sd = np.linalg.norm(along, axis=1)
            own = along / sd[:, None], (values - each.loc) / sd, each.scale / sd
            found.append(tuple(part[sd > _PRIOR_MATTERS * each.scale] for part in own))
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def _rows_near_the_end(laplace: Laplace, axes: Array) -> Iterator[tuple[Array, float]]:
    """Each one's predictor as a unit vector over z, and its distance from the end in sd. The nearest come first."""
    point = laplace.mode.point
    if point.objective.family.link.is_restricted:
        distances = np.abs(point.eta) / np.sqrt(np.maximum(laplace.row_variance, 1e-300))
        nearest = np.argsort(distances)[: min(np.count_nonzero(distances < _NEAR_THE_END), _MOST_ROWS)]
        rows = point.objective.evidence.rows.take(nearest)
        along = np.array([rows.times(axis) for axis in (point.objective.coding.basis @ axes).T]).T
        along *= (np.sign(point.eta[nearest]) / np.linalg.norm(along, axis=1))[:, None]
        yield from zip(along, distances[nearest], strict=True)


def _standardized(rows: sparse.csr_array, axes: Array, position: Array) -> tuple[Array, Array]:
    """Each combination as a unit vector over z, and its value in sd."""
    along = rows @ axes
    sd = np.linalg.norm(along, axis=1)
    return along / sd[:, None], np.maximum(rows @ position / sd, 0)


def _barrier_mode(bounds: Array, distances: Array, mean: Array) -> tuple[Array, Curvature]:
    """The mode of N(mean, I) times each bounded coefficient, which is the mode over their logarithms."""
    z = np.linalg.lstsq(bounds, np.maximum(0.01 - distances, 0))[0]
    for _ in range(_MAX_STEPS):
        scaled = bounds / (distances + bounds @ z)[:, None]
        curvature, gradient = Curvature(np.eye(len(z)) + scaled.T @ scaled), mean - z + scaled.sum(0)
        step = curvature.solve(gradient)
        z = z + step / max(1, -2 * (scaled @ step).min(initial=0))  # at most halfway to a bound
        if gradient @ step < 1e-4:
            break
    return z, curvature
