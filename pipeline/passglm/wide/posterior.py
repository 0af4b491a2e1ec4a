"""A wide model's posterior: the Gaussian at the mode, tilted, with the marginal of each rare level bent to its shape.

The exact rows that a narrow model samples with would cost a product with the whole factor at every step.
"""

import numpy as np
from scipy import special

from passglm.results.estimate import Estimate
from passglm.sampling.move import Density
from passglm.wide.climb import Climb, Reading
from passglm_workers.runtime import Array

_NEGLIGIBLE_SKEW = 0.05
# In sd: where a marginal is tabulated, and the normal scores at which its quantiles are.
_GRID, _SCORES = np.linspace(-12, 12, 481), np.linspace(-5, 5, 41)
_CHUNK = 1_024


class WideTarget(Density):
    """Over the whitened coefficients, then log(sigma) if the family has it."""

    is_gaussian = True

    def __init__(self, estimate: Estimate, climb: Climb, here: Reading) -> None:
        coding, self._whitening = estimate.coding, climb.curvature.whitening
        third, tilt, curvature = (coding.basis.T @ each for each in (*here.sums.skewness, climb.diagonal))
        self._to_user, self._mean = coding.to_user, here.position + climb.curvature.solve(tilt)
        self._noise = (np.sqrt(climb.dispersion), (2 * climb.freedom) ** -0.5) if estimate.prior.parameter else None
        self.dimension = len(coding) + bool(self._noise)
        self.start = np.zeros(self.dimension)

        # A level's rows move by `follows` for each unit of its coefficient, and their curvature grows at a `rate`.
        sd, curvature = estimate.se, np.maximum(curvature, 1e-300)
        follows = np.clip((sd**-2 - estimate.prior.root.power(2).sum(0)) / curvature, 0, 1)
        share, rate = curvature * (follows * sd) ** 2, third / curvature * follows * sd
        self._bent = np.flatnonzero(coding.indicator & (np.abs(share * rate) > _NEGLIGIBLE_SKEW))
        self._bent = self._bent[self._bent > 0]  # the intercept's column is no level
        self._sd = sd[self._bent]
        self._quantiles = np.array(list(map(_quantiles, share[self._bent], rate[self._bent]))).reshape(-1, len(_SCORES))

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


def _quantiles(share: float, rate: float) -> Array:
    """From the mean, of a standard Gaussian of whose curvature a `share` grows exponentially."""
    moved = np.minimum(rate * _GRID, 50)
    density = special.softmax(-0.5 * (1 - share) * _GRID**2 - share * (np.expm1(moved) - moved) / rate**2)
    return np.interp(special.ndtr(_SCORES), density.cumsum() - density / 2, _GRID) - density @ _GRID
