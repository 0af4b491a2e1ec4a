"""What the rows add to the Gaussian at the mode: a tilt, and the remainders of those that bend it.

A row's loss departs from its quadratic by a remainder that grows with the posterior variance of its linear
predictor. Where that variance is small the remainder only shifts the mean, which a linear tilt does as well.
The other rows keep their exact remainders; when they are many, a weighted subset stands in for them.
"""

from dataclasses import replace

import numpy as np

from passglm.reducer.check import Laplace
from passglm.sampling.chances import chances_for
from passglm.sampling.remainders import Remainders
from passglm_workers.design.rows import Rows
from passglm_workers.families import Family
from passglm_workers.runtime import Array

# Variances are in units that make them the square of the skewness that a level of such rows has.
# Below this variance (a level with 64 events) skewness is under 1/8, and moves a 5% quantile by under 0.035 sd.
_GAUSSIAN_ENOUGH = 1 / 64
# Rows kept for each unit of leverage times variance: 25 for a level with 64 events, 1,600 for one with 1.
_DENSITY = 1_600
_LEAST_ROWS, _MOST_ROWS = 2_000, 20_000
# A weighted row could take away more curvature than there is, and make the target improper. So its remainder
# goes on as a straight line beyond this many sd, or further where the mode's curvature says little.
_REACH, _FURTHEST_REACH = 6.0, 30.0
# Remainders whose skewness adds up to less than this are not worth a step of the sampler.
_NEGLIGIBLE_SKEW = 0.03
_RAKING_SWEEPS = 4
# A difference's width, in the family's unit. Only rounding gives a skewness above the bound.
_NUDGE, _MOST_SKEWED = 0.01, 10.0


class Skew:
    """Over z, where the working coefficients are mode + axes z."""

    def __init__(
        self, laplace: Laplace, axes: Array, rng: np.random.Generator, more_rows: int = 0, widening: float = 1
    ) -> None:
        """`widening` is the posterior's variance over that at the mode."""
        point = laplace.mode.point
        evidence, basis, family = point.objective.evidence, point.objective.coding.basis, point.objective.family
        self.tilt = np.zeros(len(axes))
        self.remainders: Remainders | None = None
        #: No row's loss is known to flatten out or turn back.
        self.is_concave = True
        if family.quadratic:
            return
        response, weight, unit = evidence.rows.response, evidence.weight / laplace.mode.dispersion, point.unit
        sd, score, curvature = (
            np.sqrt(np.maximum(laplace.row_variance, 1e-300)),
            point.terms.score,
            point.terms.curvature,
        )
        variance = widening * (sd * _skewness(family, point.eta, unit)) ** 2

        # The mean curvature over two sd either way also counts a row that is flat at the mode and steep nearby.
        span = np.minimum(2 * sd, 100 * unit)
        below, above = _either_side(family, response, point.eta, span)[0]
        steepness = np.maximum((below - above) / (2 * span), np.maximum(curvature, family.information(point.eta)))
        leverage = np.fmin(weight * steepness * sd**2, 1)
        bent = variance > _GAUSSIAN_ENOUGH
        if leverage[bent] @ np.sqrt(variance[bent]) < _NEGLIGIBLE_SKEW:
            bent[:] = False

        # The remainder's expected slope is half the third derivative times the variance.
        step = np.minimum(sd, unit)
        below, above = _either_side(family, response, point.eta, step)[0]
        tilt = evidence.rows.totals(~bent * weight * ((below + above) / 2 - score), basis.shape[0])
        self.tilt = (basis.T @ tilt) @ axes
        if not bent.any():
            return

        roles = rng.normal(size=2) @ [response, evidence.rows.offset]
        candidates, copy_of = evidence.rows.distinct(np.flatnonzero(bent), basis.shape[0], roles, rng)
        merged, leverage, chance_left = (
            np.bincount(copy_of, each[bent]) for each in (weight, leverage, 1 - evidence.witnesses.probability)
        )
        claims = _DENSITY * leverage * np.minimum(variance[candidates], 1)
        chances = chances_for(claims, np.clip(np.minimum(claims, 1).sum(), _LEAST_ROWS, _MOST_ROWS + more_rows))
        drawn = rng.random(len(candidates)) < chances
        kept, exact = candidates[drawn], (chance_left + 1 - chances)[drawn] < 1e-9
        rows = evidence.rows.take(kept)
        whole = evidence.rows.totals(1.0 * ~bent, basis.shape[0]) == 0
        targets = np.where(whole, point.information.diagonal() / laplace.mode.dispersion, np.nan)
        rows = replace(rows, weight=_raked(rows, (merged / chances)[drawn], curvature[kept], exact, targets))
        reach = np.where(exact, np.inf, sd[kept] * np.clip(_REACH * np.sqrt(variance[kept]), _REACH, _FURTHEST_REACH))
        far = _either_side(family, rows.response, point.eta[kept], _REACH * sd[kept])[1]
        self.is_concave = not any((curvatures < 0).any() for curvatures in far)
        self.remainders = Remainders(family, rows, point.eta[kept], curvature[kept], reach, basis @ axes)


def _either_side(family: Family, response: Array, eta: Array, step: Array) -> list[tuple[Array, ...]]:
    """The scores a step below and above, and then the curvatures."""
    return list(zip(family.slopes(response, eta - step), family.slopes(response, eta + step), strict=True))


def _skewness(family: Family, eta: Array, unit: Array) -> Array:
    """For each unit of sd. It is at least 1 in the family's unit, and 3 for a Gaussian under the log link."""
    below, above = _either_side(family, family.mean(eta), eta, _NUDGE * unit)[1]
    return np.fmin(np.fmax(np.abs((above - below) / (above + below)) / _NUDGE, 1), _MOST_SKEWED) / unit


def far_precision(laplace: Laplace, axes: Array) -> Array:
    """The precision of z, less that of the rows whose loss flattens out on one side within a few sd."""
    point, sd = laplace.mode.point, np.sqrt(np.maximum(laplace.row_variance, 0))
    evidence, curvature = point.objective.evidence, np.maximum(point.terms.curvature, 0)
    below, above = _either_side(point.objective.family, evidence.rows.response, point.eta, _REACH * sd)[1]
    lost = (
        evidence.weight
        * np.nan_to_num(curvature - np.clip(np.fmin(below, above), 0, curvature))
        * (sd > point.unit / 2)
    )
    gram = point.objective.coding.project(evidence.rows.gram(lost / laplace.mode.dispersion, len(point.theta)))
    return np.eye(len(axes)) - axes.T @ gram @ axes


def _raked(rows: Rows, weight: Array, curvature: Array, exact: Array, targets: Array) -> Array:
    """Scales the sampled rows' weights until each level with a target has exactly that curvature."""
    for _ in range(_RAKING_SWEEPS):
        for codes in rows.codes[len(rows.values) :]:
            fixed, free = (np.bincount(codes, weight * curvature * part, len(targets)) for part in (exact, ~exact))
            factor = np.clip(np.nan_to_num((targets - fixed) / free, nan=1.0), 0.2, 5)
            weight = np.where(exact, weight, weight * factor[codes])
    return weight
