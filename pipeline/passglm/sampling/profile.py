"""How the loss at the mode depends on the family's parameter, as a function of t = log(precision / its estimate)."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from passglm.reducer.mode import Mode
from passglm_workers.runtime import Array
from passglm_workers.summaries.summary import Tally

# The posterior has no mass this many e-folds from the estimate.
_FURTHEST = 40.0
# From four values to the coefficients of the cubic through them.
_LAGRANGE = np.linalg.inv(np.vander(np.arange(-1.0, 3), increasing=True))


class Slice(NamedTuple):
    """For each walker."""

    #: Minus the log-likelihood at the mode's coefficients, up to a constant.
    loss: Array
    #: Its curvature in the coefficients, over that at the estimate.
    ratio: Array
    #: The score along each axis.
    score: Array


class Profile(ABC):
    precision: float

    @abstractmethod
    def at(self, t: Array) -> Slice: ...


def profile_of(mode: Mode, tally: Tally, axes: Array) -> Profile:
    return _Shape(mode, axes) if mode.point.objective.family.is_shaped else _Dispersion(mode, tally, axes)


class _Dispersion(Profile):
    """In closed form. Without a likelihood, Pearson's statistic is taken to be chi-squared."""

    def __init__(self, mode: Mode, tally: Tally, axes: Array) -> None:
        point, self.precision, self._family = mode.point, 1 / mode.dispersion, mode.point.objective.family
        self._loss = max(point.loss if self._family.has_likelihood else point.pearson / 2, 0) * self.precision
        self._score, (self._weights, self._counts) = point.score @ axes * self.precision, tally.weights.quadrature

    def at(self, t: Array) -> Slice:
        ratio, precisions = np.exp(t), self.precision * self._weights
        gain = self._family.normalizer(np.outer(ratio, precisions)) - self._family.normalizer(precisions)
        return Slice(self._loss * np.expm1(t) - gain @ self._counts, ratio, np.outer(ratio, self._score))


class Cubics:
    """Through a costly function on a grid, whose nodes are computed as the walkers reach them."""

    def __init__(self, function: Callable[[float], Array], sd: float, widest: float, least: float = -_FURTHEST) -> None:
        self._least = least
        # A log-density is about t^4 / sd^2 from a cubic, which this spacing keeps below a hundredth.
        self._spacing = min(0.5 * np.sqrt(sd), widest)
        self._node = functools.cache(lambda number: function(number * self._spacing))

    def __call__(self, t: Array) -> tuple[Array, Array]:
        """Its values and slopes, for each t. The first value is infinite where the posterior can have no mass."""
        inside = (self._least < t) & (t < _FURTHEST)
        below, x = np.divmod(np.where(inside, t, 0) / self._spacing, 1)
        firsts, own = np.unique(below, return_inverse=True)
        nodes = np.array([[self._node(int(first) + k) for k in range(-1, 3)] for first in firsts])
        a, b, c, d = (_LAGRANGE @ nodes)[own].transpose(1, 0, 2)
        x = x[:, None]
        values = a + x * (b + x * (c + x * d))
        values[~inside, 0] = np.inf
        return values, (b + x * (2 * c + 3 * x * d)) / self._spacing


class _Shape(Profile):
    """From the corrected loss."""

    def __init__(self, mode: Mode, axes: Array) -> None:
        self._point, self._axes, self.precision = mode.point, axes, mode.point.objective.family.precision
        self._cubics = Cubics(self._node, 1 / np.sqrt(max(self.precision**2 * mode.point.by_precision[1], 1)), 0.25)

    def _node(self, t: float) -> Array:
        here, weight = self._point, self._point.objective.evidence.weight
        there = here.at_precision(self.precision * np.exp(t))
        curvatures = [weight @ point.objective.family.information(here.eta) for point in (there, here)]
        return np.r_[there.loss - here.loss, np.log(np.divide(*curvatures)), there.score @ self._axes]

    def at(self, t: Array) -> Slice:
        values = self._cubics(t)[0]
        return Slice(values[:, 0], np.exp(values[:, 1]), values[:, 2:])
