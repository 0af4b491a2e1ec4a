"""A wide model's posterior: the Gaussian at the mode, moved to the mean, with each rare level bent to its own shape.

The exact rows that a narrow model samples with would cost a product with the whole factor at every step. But under
any posterior the score averages 0. So the mean is found by more passes, which average each row's score over the
shapes of its levels, and find those shapes anew.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from passglm.model.coding import Coding
from passglm.model.priors import Prior
from passglm.sampling.move import Density
from passglm.wide.climb import Climb, Reading
from passglm_workers.runtime import Array
from passglm_workers.wide import CURVED_VARIANCE, NODES, Spread

# In a level's sd at the mode, where its density is tabulated; and the normal scores at which its quantiles are.
_GRID, _SCORES = np.linspace(-9, 9, 145), np.linspace(-5, 5, 41)
_CASES = 32
# In sd: a step of the means below this is the last.
_SETTLED, _MAX_PASSES = 0.1, 12
# A reference level has no prior of its own, and counts as having this one.
_LEAST_PRECISION = 0.1
_CHUNK = 1_024


@dataclass(frozen=True)
class Shapes:
    """Of the design's columns that have curves, each given the others."""

    columns: Array
    #: At the mode.
    variances: Array
    #: Columns by `_SCORES`, as distances from the mean.
    quantiles: Array

    @cached_property
    def cases(self) -> Array:
        """Columns by equally likely values, each the mean of its slice."""
        scores = special.ndtri((np.arange(8 * _CASES) + 0.5) / (8 * _CASES))
        slices = np.array([np.interp(scores, _SCORES, each) for each in np.eye(len(_SCORES))])
        return self.quantiles @ slices.reshape(-1, _CASES, 8).mean(2)


class Mean:
    def __init__(self, climb: Climb, coding: Coding, prior: Prior, is_level: Array, rng: np.random.Generator) -> None:
        self._climb, self._coding, self._prior = climb, coding, prior
        self._is_reference = coding.basis.sum(1) == 0
        self._precisions = coding.basis @ prior.root.power(2).sum(0) + _LEAST_PRECISION * self._is_reference
        variances = 1 / (climb.diagonal + self._precisions + 1e-300)
        is_curved = is_level & (variances > CURVED_VARIANCE) & (climb.diagonal > 0)
        columns = np.flatnonzero(is_curved)
        self.shapes = Shapes(columns, variances[columns], np.outer(np.sqrt(variances[columns]), _SCORES))
        self._spread = Spread(np.minimum(variances, 1) * ~is_curved, np.empty(0), 1.0 * is_curved)
        self._order = rng.permuted(np.tile(np.arange(_CASES), (len(columns), 1)), axis=1)

    def read(self, position: Array) -> Reading:
        cases = np.zeros((_CASES, len(self._precisions)))
        cases[:, self.shapes.columns] = np.take_along_axis(self.shapes.cases, self._order, axis=1).T
        return self._climb.read(position, spread=replace(self._spread, cases=cases))

    def find(self, here: Reading, se: Array) -> tuple[Array, tuple[str, ...]]:
        """And any warning. The first reading is at the mode, and with rare levels its step is not taken."""
        for number in range(_MAX_PASSES):
            step = self._climb.curvature.solve(self._climb.gradient(here, here.sums.averaged[0]))
            if len(self.shapes.columns):
                self.shapes, step = self._reshaped(here), step * bool(number)
            position = here.position + step / max(np.abs(step).max(), 1)
            if not len(self.shapes.columns) or 0 < np.abs(self._coding.to_user @ step / se).max() < _SETTLED:
                return position, ()
            here = self.read(position)
        advice = "Read the modes, or make the factor with the smallest levels a group effect."
        return position, (f"The posterior means had not settled after {_MAX_PASSES} passes. {advice}",)

    def _reshaped(self, here: Reading) -> Shapes:
        """The other levels' spread acts as a shift of each curve: the one that gives its mean score."""
        shapes, root = self.shapes, self._prior.root
        scores, curves = here.sums.averaged[0, shapes.columns], here.sums.averaged[1:, shapes.columns].T
        low, high = np.full((2, len(curves), 1), [[[-3.0]], [[3.0]]])
        for _ in range(12):
            shift = (low + high) / 2
            is_short = (_along(curves, shapes.cases + shift).mean(1) > scores)[:, None]
            low, high = np.where(is_short, shift, low), np.where(is_short, high, shift)
        pulls = self._coding.basis @ (self._prior.pull - root.T @ (root @ here.position))
        pulls = np.where(self._is_reference[shapes.columns], -scores, pulls[shapes.columns])
        grid = np.outer(np.sqrt(shapes.variances), _GRID)
        slope = _along(curves, grid + shift) + pulls[:, None] - self._precisions[shapes.columns, None] * grid
        density = special.softmax((slope.cumsum(1) - slope / 2) * (grid[:, 1:2] - grid[:, :1]), axis=1)
        levels = special.ndtri(np.clip(density.cumsum(1) - density / 2, 1e-15, 1 - 1e-15))
        grid -= (density * grid).sum(1, keepdims=True)
        return replace(
            shapes, quantiles=np.array([np.interp(_SCORES, *each) for each in zip(levels, grid, strict=True)])
        )


def _along(curves: Array, moves: Array) -> Array:
    below, share = np.divmod(np.interp(moves, NODES, np.arange(len(NODES))).clip(max=len(NODES) - 1.001), 1)
    left, right = (np.take_along_axis(curves, below.astype(int) + k, axis=1) for k in (0, 1))
    return left + share * (right - left)


class WideTarget(Density):
    """Over the whitened coefficients, then log(sigma) if the family has it."""

    is_gaussian = True

    def __init__(self, climb: Climb, coding: Coding, mean: Array, se: Array, shapes: Shapes | None) -> None:
        self._to_user, self._whitening, self._mean = coding.to_user, climb.curvature.whitening, mean
        self._noise = None if shapes else (np.sqrt(climb.dispersion), (2 * climb.freedom) ** -0.5)
        self.dimension = len(coding) + bool(self._noise)
        self.start = np.zeros(self.dimension)
        self._bent: list[tuple[int, float, Array]] = []
        if shapes:
            owners, is_single = coding.basis[shapes.columns].tocoo(), np.diff(coding.basis.tocsc().indptr) == 1
            weights = special.softmax(-0.5 * _SCORES**2)
            for place, number in zip(*(each[is_single[owners.col]] for each in owners.coords), strict=True):
                # What the other coefficients add to its variance stays Gaussian.
                quantiles, others = shapes.quantiles[place], max(se[number] ** 2 - shapes.variances[place], 0)
                own = weights @ quantiles**2
                if own:
                    quantiles = quantiles * own / (own + others) + _SCORES * np.sqrt(own) * others / (own + others)
                    self._bent.append(
                        (number, se[number], quantiles * np.sqrt((own + others) / (weights @ quantiles**2)))
                    )

    def __call__(self, z: Array) -> tuple[Array, Array]:
        return -0.5 * np.einsum("ij,ij->i", z, z), -z

    def values(self, z: Array) -> Array:
        count = len(self._mean)
        moves = np.empty((count, len(z)))
        for start in range(0, count, _CHUNK):  # the rest of a triangle is 0
            moves[start : start + _CHUNK] = self._whitening[start : start + _CHUNK, start:] @ z[:, start:count].T
        for number, sd, quantiles in self._bent:
            moves[number] = np.interp(moves[number] / sd, _SCORES, quantiles)
        moves += self._mean[:, None]
        found = (self._to_user @ moves).T
        return np.column_stack([found, self._noise[0] * np.exp(self._noise[1] * z[:, -1])]) if self._noise else found
