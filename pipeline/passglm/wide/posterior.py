"""A wide model's posterior: the Gaussian at the mode, tilted, with the marginal of each rare level bent to its shape.

The exact rows that a narrow model samples with would cost a product with the whole factor at every step.
"""

import numpy as np
from scipy import special

from passglm.results.estimate import Estimate
from passglm.sampling.move import Density
from passglm.wide.climb import Climb, Reading
from passglm_workers.runtime import Array
from passglm_workers.wide import CURVED_VARIANCE, NODES

# In sd: where a marginal is tabulated, and the normal scores at which its quantiles are.
_GRID, _SCORES = np.linspace(-12, 12, 481), np.linspace(-5, 5, 41)
_CHUNK = 1_024


class WideTarget(Density):
    """Over the whitened coefficients, then log(sigma) if the family has it."""

    is_gaussian = True

    def __init__(self, estimate: Estimate, climb: Climb, here: Reading) -> None:
        coding, self._whitening = estimate.coding, climb.curvature.whitening
        tilt, own_tilt, *curves = (
            here.sums.skewness @ coding.basis if len(here.sums.skewness) else np.zeros((2 + len(NODES), len(coding)))
        )
        self._to_user, self._mean = coding.to_user, here.position + climb.curvature.solve(tilt)
        self._noise = (np.sqrt(climb.dispersion), (2 * climb.freedom) ** -0.5) if estimate.prior.parameter else None
        self.dimension = len(coding) + bool(self._noise)
        self.start = np.zeros(self.dimension)

        # A level's rows move by `follows` for each unit of its coefficient: the other coefficients take the rest.
        sd, curvature = estimate.se, np.maximum(coding.basis.T @ climb.diagonal, 1e-300)
        follows = np.clip((sd**-2 - estimate.prior.root.power(2).sum(0)) / curvature, 0, 1)
        is_level = coding.indicator & (np.diff(coding.basis.tocsc().indptr) == 1) & (coding.shift == 0)
        self._bent = np.flatnonzero(
            is_level & (climb.variances @ coding.basis > CURVED_VARIANCE) & np.any(curves, axis=0)
        )
        self._sd, secants = sd[self._bent], -np.transpose(curves)[self._bent] / NODES
        self._quantiles = list(map(_quantiles, (follows * sd)[self._bent], secants - curvature[self._bent, None]))
        self._mean[self._bent] -= (own_tilt * follows * sd**2)[self._bent]

    def __call__(self, z: Array) -> tuple[Array, Array]:
        return -0.5 * np.einsum("ij,ij->i", z, z), -z

    def values(self, z: Array) -> Array:
        count = len(self._mean)
        moves = np.empty((count, len(z)))
        for start in range(0, count, _CHUNK):  # the rest of a triangle is 0
            moves[start : start + _CHUNK] = self._whitening[start : start + _CHUNK, start:] @ z[:, start:count].T
        for number, sd, quantiles in zip(self._bent, self._sd, self._quantiles, strict=True):
            moves[number] = sd * np.interp(moves[number] / sd, _SCORES, quantiles)
        moves += self._mean[:, None]
        found = (self._to_user @ moves).T
        return np.column_stack([found, self._noise[0] * np.exp(self._noise[1] * z[:, -1])]) if self._noise else found


def _quantiles(unit: float, surplus: Array) -> Array:
    """Of a standard Gaussian whose rows move by a `unit`, and have so much more curvature out to each node."""
    slope = -_GRID * np.maximum(1 + unit**2 * np.interp(unit * _GRID, NODES, surplus), 0)
    density = special.softmax((slope.cumsum() - slope / 2) * (_GRID[1] - _GRID[0]))
    return np.interp(special.ndtr(_SCORES), density.cumsum() - density / 2, _GRID)
