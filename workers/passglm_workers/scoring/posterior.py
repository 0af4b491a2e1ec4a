"""The posterior of each row's linear predictor and mean, and intervals for a new observation."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from passglm_workers.caching import cached_property
from passglm_workers.design.rows import Rows
from passglm_workers.families import Family
from passglm_workers.runtime import Array

# Up to this sd of the predictor, in its family's unit, three points give the mean to 1e-6. Beyond it, these do.
_NARROW, _NODES = 0.25, np.polynomial.hermite_e.hermegauss(21)
# In interquartile ranges, or 6 sd of a Gaussian. Under a heavy tail one draw from further out would decide the mean.
_FURTHEST = 4.5
# Draws times rows, at a time.
_TILE_VALUES = 1 << 20


def standard_quantiles(level: float, skewness: Any, kurtosis: Any) -> Array:
    """The ends of a central interval, in sd from the mean, by Cornish and Fisher's expansion."""
    z, skewness = special.ndtri(0.5 + level / 2) * np.array([[-1], [1]]), np.clip(skewness, -1, 1)
    bend = np.clip(kurtosis, -1, 3) * (z**3 - 3 * z) / 24 - skewness**2 * (2 * z**3 - 5 * z) / 36
    return z + skewness * (z * z - 1) / 6 + bend


@dataclass(frozen=True)
class LevelEffects:
    """Of the integrated term. After the known levels comes one that stands for any other."""

    keys: pa.Array
    #: The first four, by levels.
    cumulants: Array
    #: Levels by columns.
    covariance: Array


@dataclass(frozen=True)
class Posterior:
    """Over a design's columns. A row's predictor is Gaussian, unless the row has a column whose draws are not."""

    #: At the posterior's median precision.
    family: Family
    mean: Array
    #: Or, where there are `shapes`, a root of it.
    covariance: Array
    skewed: Array
    #: Columns by draws. There are none if no column is skewed.
    draws: Array
    precision: float
    #: Of the precision's logarithm.
    precision_sd: float
    levels: LevelEffects | None = None
    #: Where a root stands in for the draws, each skewed level's third and fourth cumulant.
    shapes: Array | None = None


@dataclass(frozen=True)
class Prediction:
    posterior: Posterior
    rows: Rows
    #: The share of the posterior that an interval holds.
    level: float

    @cached_property
    def link_mean(self) -> Array:
        eta = self.rows.times(self.posterior.mean) + self.rows.offset
        return eta + self._of_level(1) if self.posterior.levels else eta

    def _of_level(self, order: int) -> Array:
        """A cumulant of the effect of each row's integrated level."""
        assert self.posterior.levels
        return self.posterior.levels.cumulants[order - 1, self.rows.level]

    @cached_property
    def _sd(self) -> Array:
        rows, matrix = self.rows, self.posterior.covariance
        if self.posterior.shapes is None:
            variance = rows.forms(matrix)
        else:
            parts = map(
                rows.take, np.array_split(np.arange(len(rows)), 1 + len(rows) * matrix.shape[1] // _TILE_VALUES)
            )
            variance = np.concatenate([np.square(_times(part, matrix)).sum(1) for part in parts])
        if levels := self.posterior.levels:
            variance += self._of_level(2) + 2 * rows.times_by(rows.level, levels.covariance)
        return np.sqrt(np.maximum(variance, 0))

    @cached_property
    def _reach(self) -> float:
        return float(special.ndtri(0.5 + self.level / 2))

    @cached_property
    def _from_draws(self) -> tuple[Array, Array]:
        """The rows with a skewed column, and for each its predictor's bounds and its mean response."""
        skewed, draws, rows = self.posterior.skewed, self.posterior.draws, self.rows
        if not draws.size:
            return np.empty(0, np.intp), np.empty((3, 0))
        chosen = np.flatnonzero(rows.times_and_norms(1.0 * skewed, 1.0 * skewed)[1])
        first, copy_of = rows.distinct(chosen, len(skewed), self.link_mean, np.random.default_rng(0))
        found, step = np.empty((3, len(first))), max(_TILE_VALUES // draws.shape[1], 1)
        ranks = np.round((0.5 + np.array([-1, 1]) * self.level / 2) * (draws.shape[1] - 1)).astype(int)
        for start in range(0, len(first), step):
            own = first[start : start + step]
            eta = _times(rows.take(own), draws) + rows.offset[own, None]
            if self.posterior.levels:  # a level's effect widens the draws, or takes back part of them
                eta -= eta.mean(1, keepdims=True)
                spare = (self._sd[own] ** 2 - eta.var(1))[:, None]
                eta *= np.sqrt(1 + np.minimum(spare, 0) / (eta.var(1, keepdims=True) + 1e-300))
                eta += self.link_mean[own, None] + np.sqrt(np.maximum(spare, 0)) * normal_scores(draws.shape[1], 0)
            eta.sort(axis=1)
            found[:2, start : start + step] = eta[:, ranks].T
            low, middle, high = (eta[:, [k * draws.shape[1] // 4]] for k in (1, 2, 3))
            np.clip(eta, middle - _FURTHEST * (high - low), middle + _FURTHEST * (high - low), out=eta)
            found[2, start : start + step] = self.posterior.family.mean(eta).mean(1)
        return chosen, found[:, copy_of]

    @cached_property
    def _shape(self) -> Array:
        """Skewness and excess kurtosis, by rows."""
        posterior = self.posterior
        if not posterior.levels and posterior.shapes is None:
            return np.zeros((2, 1))
        cumulants = map(self._of_level, (3, 4)) if posterior.shapes is None else map(self.rows.times, posterior.shapes)
        return np.array([each / (self._sd**order + 1e-300) for order, each in enumerate(cumulants, 3)])

    @cached_property
    def link_bounds(self) -> Array:
        bounds, (chosen, found) = (
            self.link_mean + self._sd * standard_quantiles(self.level, *self._shape),
            self._from_draws,
        )
        bounds[:, chosen] = found[:2]
        return bounds

    @cached_property
    def mean(self) -> Array:
        family, eta, (chosen, found) = self.posterior.family, self.link_mean, self._from_draws
        link, skewness = family.link, np.broadcast_to(self._shape[0], len(eta))
        if link.name == "identity" and not link.is_restricted:
            return eta
        is_wide = (self._sd > _NARROW * link.unit(eta)) & (not link.is_restricted)
        if link.name == "log" and not link.is_restricted:  # under which a long right tail would have no mean
            mean, is_wide = np.exp(eta + 0.5 * self._sd**2), is_wide & (skewness < 0)
        else:
            step = math.sqrt(3) * self._sd
            mean = (4 * family.mean(eta) + family.mean(eta - step) + family.mean(eta + step)) / 6
        if len(wide := np.flatnonzero(is_wide)):
            bend = np.clip(skewness[wide, None], -1, 1) / 6
            nodes = (_NODES[0] + bend * (_NODES[0] ** 2 - 1)) / np.sqrt(1 + 2 * bend**2)
            mean[wide] = family.mean(eta[wide, None] + self._sd[wide, None] * nodes) @ _NODES[1] / _NODES[1].sum()
        mean[chosen] = found[2]
        return mean

    @property
    def bounds(self) -> Array:
        return self.posterior.family.mean(self._rising(self.link_bounds))

    def _rising(self, link_bounds: Array) -> Array:
        return link_bounds if self.posterior.family.is_rising else link_bounds[::-1]

    @property
    def observation_bounds(self) -> Array:
        """The noise, the predictor and the precision each take their share of the normal quantile.

        That is exact where they add up as Gaussians, and right to first order otherwise.
        """
        posterior, family, eta, weight = self.posterior, self.posterior.family, self.link_mean, self.rows.weight
        precision = posterior.precision * weight if family.has_dispersion else posterior.precision
        noise = np.sqrt(1 / (family.information(eta) * (precision if family.has_dispersion else weight)))
        growth = 0.5 if family.has_dispersion else float(family.of_residual)  # of the noise, as the precision falls
        parts = np.array([noise, self._sd, noise * growth * self._reach * posterior.precision_sd])
        of_noise, of_predictor, of_precision = np.nan_to_num(parts / np.linalg.norm(parts, axis=0), nan=1)
        means = family.mean(eta + of_predictor * (self._rising(self.link_bounds) - eta))
        chances = special.ndtr(np.outer([-self._reach, self._reach], of_noise))
        wider = precision * np.exp(-of_precision * self._reach * posterior.precision_sd)
        return family.quantile(chances, means, wider, weight)


def normal_scores(count: int, seed: int) -> Array:
    """As if drawn from a standard normal, with no noise in their spread."""
    return np.random.default_rng(seed).permutation(special.ndtri((np.arange(count) + 0.5) / count))


def _times(rows: Rows, matrix: Array) -> Array:
    return rows.dense.T @ matrix[: len(rows.dense)] + rows.coded(len(matrix)) @ matrix
