"""ISGD^{1/2} on its own: the estimate is the average of parallel chains that each run over the whole lake.

One summarizing read comes first. It finds the levels, scales the chains' steps, and gives the standard errors and
the yardstick for `error_sd`. The chains start from the null model, and its mode does not enter their updates.
"""

import math
from collections.abc import Sequence

import numpy as np

from passglm.driver.ensemble import CHAINS, DECORRELATED, MAX_SPREAD, Ensemble, build_geometry, null_chain
from passglm.driver.job import Job, Randomness
from passglm.lake.frames import Partition
from passglm.lake.plan import runs
from passglm.reducer.objective import Point
from passglm.reducer.reducer import Answer
from passglm.results.fit import Fit
from passglm_workers.chains.pile import Pile, Schedule, sweep
from passglm_workers.chains.steps import Chain
from passglm_workers.errors import ConvergenceError, InputError
from passglm_workers.runtime import Array

#: Each chain's budget: this many passes over its rows, or on a small lake this many steps.
MAX_EPOCHS, MAX_STEPS = 32, 30_000_000
_BLOCK_BYTES, _LEAST_BLOCK_ROWS = 32 << 20, 8_192


def fit_isgd(job: Job) -> Fit:
    if isinstance(job.lake.members[0][0], Partition):
        raise InputError("The isgd method does not read a Dask frame. Write it to Parquet, or use the default method.")
    answer, _ = job.summarize()
    ensemble, rows = start_chains(job, answer), answer.tally.rows
    budget = max(MAX_EPOCHS * rows, MAX_STEPS)
    if not ensemble.decorrelate(budget):
        raise _not_decorrelated(ensemble)
    while True:
        # Over whole passes the rows' noise cancels. What is left is a bias that falls as the step halves.
        ensemble.run_round(math.ceil(ensemble.steps / rows / 2) * rows)
        move = _distance(ensemble.aggregate, answer)
        errors = np.abs(answer.coding.to_user @ move) / answer.laplace.se
        if errors.max() <= job.options.allowed_error:
            break
        if ensemble.steps >= budget:
            raise ConvergenceError(
                f"The chains decorrelated, but after {ensemble.steps:,} steps their estimate of "
                f"{answer.coding.names[errors.argmax()]!r} is still {errors.max():.3g} sd from the exact one. They are "
                "slow with outliers, rare levels and nearly collinear terms. Raise --tolerance, or use the "
                "default method."
            )
    exact = answer.laplace.mode.point
    point = Point(exact.objective, exact.position + move)
    return job.finish(answer, point, float(errors.max()), {"rows": rows, **ensemble.report()})


def start_chains(job: Job, answer: Answer) -> Ensemble:
    design, mode, rows = job.design, answer.laplace.mode, answer.tally.rows
    layout, curvature = mode.point.objective.evidence.layout, mode.point.information / rows
    span = np.eye(layout.dense)
    if answer.coding.constant is None:  # the constant may only undo the columns' shifts
        span = np.vstack([layout.shift / layout.scale, span[1:]])[:, 1:]
    dense = slice(layout.dense)
    geometry = build_geometry(design, curvature[dense, dense], curvature.diagonal()[layout.dense :], span)
    shards = runs(job.lake.row_groups, job.lake.rows / CHAINS)
    piles = [job.executor.share(Pile(shard, design, layout, geometry)) for shard in shards]
    blocks, repeats = math.ceil(4 * geometry.record_words * rows / _BLOCK_BYTES), math.ceil(_LEAST_BLOCK_ROWS / rows)
    level, done = answer.tally.null_level(design.family), 0

    def run(chains: Sequence[Chain], steps: int) -> list[tuple[Chain, Array]]:
        nonlocal done
        job.progress.show("running the chains", f"{chains[0].steps:,} steps")
        numbers = range(done, done + math.ceil(steps * blocks / (rows * repeats)))
        done = numbers.stop
        tasks = [
            # Each chain fills another pile first.
            (chain, mode.point.objective.family, geometry, schedule(k), numbers, *piles[k:], *piles[:k])
            for k, chain in enumerate(chains)
        ]
        results = job.executor.map(sweep, tasks)
        job.reader.count(sum(decoded for _, _, decoded in results))
        return [(chain, mean) for chain, mean, _ in results]

    def schedule(chain: int) -> Schedule:
        return Schedule(blocks, repeats, (*job.seed(Randomness.SWEEPS), chain))

    def spread(thetas: Array) -> float:
        apart = thetas - thetas.mean(0)
        noise = mode.dispersion if design.family.has_dispersion else max(mode.point.deviance / rows, 1)
        return float(np.sqrt(max(np.vdot(apart @ curvature, apart), 0) / len(apart) / noise))

    return Ensemble(null_chain(geometry, level, job.options.step), geometry, run, spread, step_ratio=2)


def _distance(theta: Array, answer: Answer) -> Array:
    """From the exact mode to the chains' estimate, once a Gaussian likelihood around that is joined with the prior."""
    mode = answer.laplace.mode
    pull = answer.coding.basis.T @ (mode.point.information @ (theta - mode.point.theta)) / mode.dispersion
    return answer.laplace.curvature.solve(pull + mode.prior.slope(mode.point.position))


def _not_decorrelated(ensemble: Ensemble) -> ConvergenceError:
    if not all(chain.halvings for chain in ensemble.chains):
        cause = "the step is so small that the first burn-in has not ended. Raise --step"
    elif ensemble.spreads[-1] < MAX_SPREAD:
        cause = (
            f"they still move together (correlation {ensemble.correlations[-1]:.2f}, and the bound is {DECORRELATED}), "
            "as they do along nearly collinear terms or under separation. Simplify the model"
        )
    else:
        cause = f"they stay apart (spread {ensemble.spreads[-1]:.2g}, and the bound is {MAX_SPREAD}). Lower --step"
    return ConvergenceError(
        f"The chains did not decorrelate in {ensemble.steps:,} steps: {cause}, or use the default method."
    )
