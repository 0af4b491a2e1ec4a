"""Step 2: chains on a sample of the lake, whose aggregate is the first centre."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from passglm.driver.ensemble import CHAINS, Ensemble, build_geometry, null_chain, round_steps
from passglm.executor import Executor
from passglm.reducer.linear import Curvature
from passglm.reducer.reducer import Centre
from passglm_workers.chains.steps import Chain, resample
from passglm_workers.design.layout import Design
from passglm_workers.design.rows import Rows
from passglm_workers.families import Family
from passglm_workers.runtime import Array
from passglm_workers.summaries.summary import Tally
from passglm_workers.summaries.terms import Terms

# The chains' budget, in rounds of the first length.
_MAX_ROUNDS = 12
# More rows than this would not be visited by a short chain.
_ROWS_PER_COLUMN, _LEAST_ROWS = 64, 16_384
_PROBE_ROWS = 2_048


@dataclass(frozen=True)
class Aggregate:
    centre: Centre
    report: dict[str, Any]


def run_chains(sample: Rows, tally: Tally, design: Design, executor: Executor, seed: Sequence[int]) -> Aggregate:
    """The chains use the family's natural link. Under another, the centre is the one that best matches their means."""
    width, dense, link = len(tally.sums), len(sample.dense), design.family.link
    order = np.random.default_rng(seed).permutation(len(sample))
    kept = sample.take(order[: max(_ROWS_PER_COLUMN * width, _LEAST_ROWS)])
    rows = kept if link.is_natural else replace(kept, offset=np.zeros(len(kept)))
    family, level = _null_model(design.family, rows)
    curvature = float(rows.weight.mean() * family.information(level + rows.offset.mean()))
    if family.can_separate and not family.has_dispersion:  # the sample can lack events, which must not lengthen steps
        curvature = max(curvature, float(rows.weight.mean()))
    gram, shares = rows.dense @ rows.dense.T / len(rows), tally.squares[dense:] / tally.rows + 1 / width
    geometry = build_geometry(design, curvature * gram, curvature * shares, np.eye(dense))
    records = geometry.records(rows)
    parts = np.array_split(records, CHAINS) if len(rows) >= CHAINS else [records] * CHAINS
    shared = list(map(executor.share, parts))

    def run(chains: Sequence[Chain], steps: int) -> list[tuple[Chain, Array]]:
        tasks = [(chain, shared[k], family, geometry, steps, (*seed, k)) for k, chain in enumerate(chains)]
        return executor.map(resample, tasks)

    probe, first = rows.take(np.arange(min(len(rows), _PROBE_ROWS))), null_chain(geometry, level)
    # A bias of the order of the step does a centre no harm, so the moves need not span a halving.
    ensemble = Ensemble(first, geometry, run, lambda thetas: _spread(thetas, probe, family, curvature), step_ratio=1)
    ensemble.decorrelate(_MAX_ROUNDS * round_steps(first.step))
    theta = ensemble.aggregate
    if not link.is_natural:
        target, level = link.predictor(np.clip(rows.times(theta), *_central(rows.times(theta)))), link.predictor(level)
        theta = Curvature(rows.gram(np.ones(len(rows)), width), 1e-9).solve(rows.totals(target - kept.offset, width))
        level -= kept.offset.mean()
    centre = Centre(np.nan_to_num(theta, posinf=0, neginf=0), replace(family, link=link), float(level))
    return Aggregate(centre, {"rows": len(rows), **ensemble.report()})


def _central(values: Array) -> Array:
    return np.quantile(values, [0.01, 0.99])


def _null_model(family: Family, rows: Rows) -> tuple[Family, float]:
    """The family under its natural link with a first precision, and a first intercept."""
    family = replace(family, link=family.natural_link)
    if not (family.of_residual and family.is_shaped):
        return family, family.predictor(float(np.average(rows.response, weights=rows.weight))) - rows.offset.mean()
    level = float(np.median(rows.response - rows.offset))  # a mean would follow the outliers
    distances = np.abs(rows.response - rows.offset - level)
    return family.at(1 / (float(np.median(distances)) or float(distances.mean()) or 1.0)), level


def _spread(thetas: Array, rows: Rows, family: Family, unit: float) -> float:
    """How far the chains' linear predictors are from their average, each row weighed by its curvature."""
    terms = Terms(family, rows.response, rows.times(thetas.mean(0)) + rows.offset, 0.0)
    curvature = rows.weight * family.information(terms.eta)
    variance = np.var([rows.times(theta) for theta in thetas], axis=0)
    noise = np.mean(rows.weight * terms.pearson) if family.has_dispersion else 1.0 if family.of_residual else unit
    return float(np.sqrt(np.mean(curvature * variance) / noise))
