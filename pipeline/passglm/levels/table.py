"""Each level's posterior, from its integrals over the draws of all else."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse.linalg import spsolve

from passglm.levels.integrated import Integrated
from passglm_workers.design.factors import labels_of
from passglm_workers.design.layout import Design
from passglm_workers.runtime import Array
from passglm_workers.scoring.posterior import standard_quantiles

# The draws are taken in so many bins of the scale. Within one, an effect is linear in the coefficients.
_BINS = 5
_TILE, _LEAST_ROWS = 4_096, 5


@dataclass(frozen=True)
class LevelTable:
    """In the order of the labels."""

    rows: list[dict[str, Any]]
    #: `level_loadings` says how each effect follows the coefficients and the other effects. `level_rest` has the
    #: variance, third and fourth cumulant of what is left.
    arrays: dict[str, Array]


def level_table(found: Integrated, design: Design, draws: Array) -> LevelTable:
    assert design.integrated
    coding, marginal, prior = found.laplace.mode.point.objective.coding, found.given.marginal, found.laplace.mode.prior
    count = len(prior.all_scales) + bool(prior.parameter)
    own, parameters, effects = np.split(draws.reshape(-1, draws.shape[2]).T, [coding.fixed, coding.fixed + count])
    to_design = coding.basis @ spsolve(coding.to_user.tocsc(), np.eye(len(coding))).reshape(len(coding), -1)
    thetas = to_design @ np.vstack([own, effects])
    scales, noise = parameters[len(prior.scales)], parameters[-1] if prior.parameter else np.ones(thetas.shape[1])
    bins = np.array_split(np.argsort(scales), _BINS)
    centres = np.array([thetas[:, each].mean(1) for each in bins])
    parts = [
        replace(
            found.given,
            theta=centre,
            scale=float(np.sqrt(np.mean(scales[each] ** 2))),
            dispersion=float(np.mean(noise[each] ** 2)),
        ).levels
        for centre, each in zip(centres, bins, strict=True)
    ]
    means, variances, thirds, fourths, shrinkages = (
        np.array([getattr(part, name) for part in parts])
        for name in ("mean", "variance", "third", "fourth", "shrinkage")
    )
    shrinkage, mean = shrinkages.mean(0), means.mean(0)
    apart = means - mean + shrinkage * ((centres - centres.mean(0)) @ marginal.means.T)
    rest, third = (variances + apart**2).mean(0), (thirds + apart * (3 * variances + apart**2)).mean(0)
    fourth = (fourths + 4 * thirds * apart + 3 * (variances + apart**2) ** 2 - 2 * apart**4).mean(0) - 3 * rest**2
    sizes, axes = np.linalg.eigh(np.atleast_2d(np.cov(thetas)))
    sd = np.sqrt(rest + shrinkage**2 * marginal.variances(axes * np.sqrt(np.maximum(sizes, 0))))
    bounds = mean + sd * standard_quantiles(0.9, third / sd**3, fourth / sd**4)

    labels = labels_of(marginal.sums.keys, [factor.kind(design.columns) for factor in design.integrated.factors])
    order = sorted(range(len(labels)), key=labels.__getitem__)
    rows = [
        {"level": list(labels[k]), "mean": a, "sd": b, "q05": c, "q95": d, "ess": None, "rhat": None}
        for k, a, b, c, d in zip(order, *np.vstack([mean, sd, bounds])[:, order].tolist(), strict=True)
    ]
    # The mean of a few rows would give them away, so such levels share theirs, and the rest of their variance stays.
    is_small = marginal.sums.totals[:, 0] < _LEAST_ROWS
    shared = is_small @ marginal.means / is_small.sum() if is_small.sum() >= _LEAST_ROWS else np.zeros(len(thetas))
    rest = np.where(is_small, np.maximum(sd**2 - shrinkage**2 * np.var(shared @ thetas, ddof=1), 0), rest)
    loadings = np.empty((len(order), len(coding)))
    for start in range(0, len(order), _TILE):
        chosen = order[start : start + _TILE]
        known = np.where(is_small[chosen, None], shared, marginal.means[chosen])
        loadings[start : start + _TILE] = (known * -shrinkage[chosen, None]) @ to_design
    arrays = {"level_loadings": loadings, "level_rest": np.array([rest, third, fourth])[:, order]}
    return LevelTable(rows, arrays)
