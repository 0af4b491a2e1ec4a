"""Each level's posterior given all else, by adaptive Gauss-Hermite quadrature on its curve."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev, hermite_e

from passglm_workers.families import Family
from passglm_workers.levels.sums import TIERS, LevelSums, Spots, curves_of, nodes_of
from passglm_workers.runtime import CORES, Array, in_threads, kernel

_POINTS = TIERS + 2
# For each tier, its quadrature's nodes and the logarithms of their weights under a flat measure.
_NODES, _LOG_WEIGHTS = np.zeros((2, len(TIERS), _POINTS[-1]))
for _tier, _count in enumerate(_POINTS):
    _nodes, _weights = hermite_e.hermegauss(_count)
    _NODES[_tier, :_count], _LOG_WEIGHTS[_tier, :_count] = _nodes, np.log(_weights / _weights.sum()) + _nodes**2 / 2
# Of the sd that the best known level has without its prior. A smaller scale is as good as 0, and all rounding.
_LEAST_SCALE = 1e-3
_WORTH_THREADS, _STEEPEST = 5_000, 1e4
# A series whose last terms move the log-likelihood by more than this has too few nodes.
_UNRESOLVED = 0.05
# With few nodes the last terms are no error but the curve's own, up to this share of its curvature.
_MANY_NODES, _OWN_TERMS = 20, 1e-2


@dataclass(frozen=True)
class Integrals:
    """For each level."""

    scale: float
    #: Its likelihood's mean under the prior, and its likelihood at its mode, over that at its centre.
    log_mass: Array
    log_peak: Array
    mode: Array
    width: Array
    #: The first four cumulants of its effect.
    mean: Array
    variance: Array
    third: Array
    fourth: Array
    #: Of its quadrature's points.
    shares: Array

    @property
    def shrinkage(self) -> Array:
        """The share of a shift in its rows' predictors that its effect takes back."""
        return np.clip(1 - self.variance / self.scale**2, 0, 1)


class Curves:
    """The levels' log-likelihoods, as Chebyshev series in their distances from their centres."""

    def __init__(self, sums: LevelSums, spots: Spots, family: Family) -> None:
        self.spots, self._most_information = spots, sums.totals[:, 2].max()
        self._series = np.zeros((len(spots.tier), TIERS[spots.tier.max()] + 1))
        for tier in np.flatnonzero(np.bincount(spots.tier)):
            own, count = np.flatnonzero(spots.tier == tier), TIERS[tier]
            integrating = chebyshev.chebint(np.linalg.inv(chebyshev.chebvander(nodes_of(count), count - 1)))
            self._series[own, : count + 1] = (
                curves_of(sums, spots, family, own, count) @ integrating.T * spots.reach[own, None]
            )

        last = np.abs(np.take_along_axis(self._series, TIERS[spots.tier, None] - [0, 1], axis=1)).max(1)
        #: It is not with a reach too long for the nodes. Small errors of one sign add up.
        self.is_resolved = family.quadratic or bool(
            np.all(last < _UNRESOLVED * (1 + _OWN_TERMS * sums.totals[:, 2]))
            and last @ (TIERS[spots.tier] > _MANY_NODES) < _UNRESOLVED * math.sqrt(len(last))
        )
        self._unit = np.inf if family.quadratic else 1.0

    def integrals(self, shifts: Array, scale: float, dispersion: float) -> Integrals:
        """With the other coefficients moving each level's rows by its shift."""
        spots, scale = self.spots, max(scale, _LEAST_SCALE * math.sqrt(dispersion / max(self._most_information, 1e-9)))
        out, shares = np.empty((8, len(shifts))), np.zeros((len(shifts), _POINTS[spots.tier.max()]))
        rule = TIERS + 1, _POINTS, _NODES, _LOG_WEIGHTS
        given = (
            self._series,
            spots.tier,
            spots.reach,
            self._unit,
            shifts - spots.centre,
            scale**-2,
            dispersion,
            rule,
            out,
            shares,
        )
        threads = CORES if len(shifts) > _WORTH_THREADS else 1
        in_threads(lambda share: _integrate(*given, len(shifts) * np.array([share, share + 1]) // threads), threads)
        return Integrals(scale, *out, shares)  # type: ignore[call-arg]

    def points(self, found: Integrals, levels: Array) -> tuple[Array, Array]:
        """Values of the effect of each of these levels, and their shares of its posterior."""
        nodes = _NODES.T[: found.shares.shape[1]].take(self.spots.tier[levels], axis=1)
        nodes *= found.width[levels]
        nodes += found.mode[levels]
        return nodes, found.shares.take(levels, axis=0).T


@kernel
def _curve(series: Array, reach: float, unit: float, distance: float) -> tuple[float, float, float]:
    """Its value, slope and downward bend. Beyond its reach it goes on as a parabola.

    If it still rises there, that peaks where an exponential would. Its own bend could put the peak thousands away.
    """
    x = min(max(distance / reach, -1.0), 1.0)
    value, slope, bend = series[0] + series[1] * x, series[1], 0.0
    last, now = (1.0, 0.0, 0.0), (x, 1.0, 0.0)
    for k in range(2, len(series)):
        last, now = (
            now,
            (2 * x * now[0] - last[0], 2 * (x * now[1] + now[0]) - last[1], 2 * (x * now[2] + 2 * now[1]) - last[2]),
        )
        value, slope, bend = value + series[k] * now[0], slope + series[k] * now[1], bend + series[k] * now[2]
    slope, bend, beyond = slope / reach, max(-bend / reach**2, 0.0), distance - x * reach
    if beyond * slope > 0 and unit < np.inf:
        bend = abs(slope) / (unit * math.log1p(min(abs(slope) / (bend * unit), _STEEPEST)))
    return value + beyond * (slope - 0.5 * bend * beyond), slope - bend * beyond, bend


@kernel
def _height(series: Array, reach: float, unit: float, distance: float) -> float:
    """Within its reach the value alone takes a third of the work, by Clenshaw's recurrence."""
    if abs(distance) > reach:
        return _curve(series, reach, unit, distance)[0]
    x, last, now = distance / reach, 0.0, 0.0
    for k in range(len(series) - 1, 0, -1):
        last, now = now, series[k] - last + 2 * x * now
    return series[0] - last + x * now


@kernel
def _integrate(
    series: Array,
    tiers: Array,
    reaches: Array,
    unit: float,
    distances: Array,
    precision: float,
    dispersion: float,
    rule: tuple[Array, Array, Array, Array],
    out: Array,
    shares: Array,
    span: Array,
) -> None:
    """`distances` are those from the levels' centres when their effects are 0."""
    lengths, points, nodes, log_weights = rule
    for level in range(span[0], span[1]):
        tier, reach, distance = tiers[level], reaches[level], distances[level]
        own, mode = series[level, : lengths[tier]], -distance
        low, high, peak, width = -np.inf, np.inf, 0.0, 0.0
        for _ in range(100):
            peak, slope, bend = _curve(own, reach, unit, distance + mode)
            pull, width = slope / dispersion - precision * mode, 1 / math.sqrt(bend / dispersion + precision)
            if not abs(pull) * width > 1e-3:
                break
            low, high = (
                (mode, min(high, mode + pull / precision)) if pull > 0 else (max(low, mode + pull / precision), mode)
            )
            step = mode + pull * width * width
            mode = step if low < step < high or not bend > 0 else 0.5 * (low + high)
        total = first = second = third = fourth = 0.0
        for point in range(points[tier]):
            x = nodes[tier, point]
            rise = (_height(own, reach, unit, distance + mode + width * x) - peak) / dispersion
            share = math.exp(log_weights[tier, point] + rise - precision * width * x * (mode + 0.5 * width * x))
            shares[level, point], total, first = share, total + share, first + share * x
        first /= total
        for point in range(points[tier]):
            shares[level, point] /= total
            share, x = shares[level, point], (nodes[tier, point] - first) * width
            second, third, fourth = second + share * x * x, third + share * x**3, fourth + share * x**4
        mass = peak / dispersion - 0.5 * precision * mode * mode + math.log(total * width * math.sqrt(precision))
        found = mass, peak / dispersion, mode, width, mode + first * width, second, third, fourth - 3 * second * second
        for k in range(len(found)):
            out[k, level] = found[k]
