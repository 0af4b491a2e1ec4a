"""Lines along which the posterior has mass far from its mode, and Metropolis leaps along them.

A small level's likelihood can flatten out, or peak again at an outlier. A narrow prior with heavy tails makes a second
peak at its own centre. Hamiltonian moves seldom get to either, and no diagnostic can see where no walker has been.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from passglm.model.coding import Coding
from passglm.model.distributions import Distribution
from passglm_workers.runtime import Array

#: Of z, for walkers by coordinates. The mode is at 0, where the posterior is near a standard Gaussian.
LogDensity = Callable[[Array], Array]
#: Each prior that is no parabola, with its coefficients at the mode and their slopes in z.
Curved = Sequence[tuple[Distribution, Array, Array]]

# The edges of a line's cells: in sd around the mode, or in a prior's scales around its centre.
_AROUND_MODE, _AROUND_PRIOR = np.sinh(np.arange(-33, 34) / 4), np.sinh(np.arange(-200, 201) / 10)
# A line is scanned if its log-density is clearly not concave over these distances.
_NEAR, _FAR, _CONCAVE = 5.0, 15.0, 0.95
# It is kept if this share of its variance lies beyond the nearer one, unless this share of that mass is at its ends.
_FAR_VARIANCE, _AT_THE_END = 0.003, 0.25
# A prior whose scale is over this many sd makes no second peak. One counts past a dip to this share of its height.
_NARROW, _DIP, _LEAST_PEAK = 2.0, 0.5, 1e-6
_MOST_LEAPS, _SCANNED_AT_ONCE = 8, 64


@dataclass(frozen=True)
class Line:
    """A point's place on it is z.reading, and `direction` adds 1 to that."""

    direction: Array
    reading: Array
    edges: Array
    #: The logarithm of each cell's chance of being proposed.
    chances: Array

    @classmethod
    def of(cls, direction: Array, reading: Array, edges: Array, log_masses: Array) -> "Line":
        """The masses hold only for the line through the mode, so the chances are flatter."""
        return cls(direction, reading, edges, special.log_softmax(log_masses / 2))

    def proposed(self, z: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """And the log of the proposal's own odds."""
        place, widths = z @ self.reading, np.diff(self.edges)
        cells = np.searchsorted(np.cumsum(np.exp(self.chances[:-1])), rng.random(len(z)))
        heights = np.r_[-np.inf, self.chances - np.log(widths), -np.inf]
        steps = self.edges[cells] + widths[cells] * rng.random(len(z)) - place
        return z + np.outer(steps, self.direction), heights[np.searchsorted(self.edges, place)] - heights[cells + 1]


def leapt(z: Array, lines: Sequence[Line], log_density: LogDensity, rng: np.random.Generator) -> Array:
    here = log_density(z)
    for number in rng.permutation(len(lines))[:_MOST_LEAPS]:
        proposed, odds = lines[number].proposed(z, rng)
        there = log_density(proposed)
        accepted = odds + rng.exponential(size=len(z)) > here - there
        z, here = np.where(accepted[:, None], proposed, z), np.where(accepted, there, here)
    return z


def level_lines(coding: Coding, user_axes: Array, log_density: LogDensity) -> Iterator[Line]:
    """Each coefficient alone is tried, and each term against the constant, which moves its reference level alone."""
    moves, terms = np.eye(len(coding)), np.array(coding.terms)
    if coding.constant:
        against = moves[coding.constant].sum(0) - (terms == np.unique(np.delete(terms, coding.constant))[:, None])
        moves = np.vstack([moves, against])
    directions = np.linalg.solve(user_axes, moves.T).T
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)

    def falls(directions: Array, places: Array) -> Array:
        z = (places[:, None, None] * directions).reshape(-1, directions.shape[1])
        parts = np.split(z, range(_SCANNED_AT_ONCE, len(z), _SCANNED_AT_ONCE))
        return top - np.concatenate(list(map(log_density, parts))).reshape(len(places), -1)

    top, places = log_density(0 * directions[:1])[0], (_AROUND_MODE[1:] + _AROUND_MODE[:-1]) / 2
    near, far = np.split(falls(directions, np.array([-_NEAR, _NEAR, -_FAR, _FAR])), 2)
    for direction in directions[(far / _FAR < _CONCAVE * near / _NEAR).any(0)]:
        log_masses = np.log(np.diff(_AROUND_MODE)) - falls(direction[None], places)[:, 0]
        masses, distances = special.softmax(log_masses), np.abs(places)
        variances, is_far = masses * places**2, distances > _NEAR
        # Under a flat prior a likelihood that flattens out has no end, so only its peak can be described.
        is_proper = masses[distances > distances.max() / 2].sum() < _AT_THE_END * masses[is_far].sum()
        if is_proper and variances[is_far].sum() > _FAR_VARIANCE * variances.sum():
            yield Line.of(direction, direction, _AROUND_MODE, log_masses)


def prior_lines(priors: Curved) -> Iterator[Line]:
    """The likelihood is taken to be Gaussian."""
    narrow = [
        (prior, value, reading)
        for prior, values, readings in priors
        for value, reading in zip(values, readings, strict=True)
        if prior.is_heavy and prior.scale < _NARROW * np.linalg.norm(reading)
    ]
    if not narrow:
        return
    # The other narrow coefficients follow, or else they stay, as they must while they are in their own priors' peaks.
    for (prior, value, reading), alone in zip(narrow, np.linalg.pinv([each[2] for each in narrow]).T, strict=True):
        edges = prior.loc - value + prior.scale * _AROUND_PRIOR
        places, (slope, curvature, _) = (edges[1:] + edges[:-1]) / 2, prior.slopes(value)
        beyond_parabola = prior.log_density(value + places) - places * (slope - curvature * places / 2)
        for direction in [reading / (reading @ reading), alone][: len(narrow)]:
            bend = max(direction @ direction, curvature)
            log_masses = np.log(np.diff(edges)) + beyond_parabola - bend * places**2 / 2
            if _has_second_peak(special.softmax(log_masses)):
                yield Line.of(direction, reading, edges, log_masses)


def _has_second_peak(masses: Array) -> bool:
    rims = np.minimum(np.maximum.accumulate(masses), np.maximum.accumulate(masses[::-1])[::-1])
    return bool(np.any((masses < _DIP * rims) & (rims > _LEAST_PEAK)))
