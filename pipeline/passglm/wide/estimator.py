"""From a lake to the fit of a wide model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from passglm.driver.census import posed
from passglm.driver.job import Job, Randomness
from passglm.executor import thread_count
from passglm.model.coding import Coding
from passglm.model.formula import INTERCEPT
from passglm.model.groups import PLAIN_FAMILIES, is_plain
from passglm.model.priors import parse_priors
from passglm.reducer.errors import overdispersion
from passglm.results.assemble import assemble
from passglm.results.estimate import Estimate, akaike
from passglm.results.fit import Fit
from passglm.sampling.sampler import sample_thinned
from passglm.wide.climb import Climb
from passglm.wide.posterior import Mean, WideTarget
from passglm_workers.design.layout import NARROW_COEFFICIENTS
from passglm_workers.errors import InputError
from passglm_workers.runtime import Array, on_cores

# A joint test factors its term's covariance, so a larger term has none.
_MOST_TESTED = 1_000
_ROWS_PER_COEFFICIENT = 1.25


class Root:
    """Of the covariance of the user's coefficients, which is never formed."""

    def __init__(self, coding: Coding, whitening: Array) -> None:
        self._to_user, self._whitening = coding.to_user, whitening
        chunks = np.array_split(np.arange(len(coding)), 1 + len(coding) // _MOST_TESTED)
        self.se = np.concatenate([np.linalg.norm(self.rows(each), axis=1) for each in chunks])

    def rows(self, numbers: Array) -> Array:
        rows = self._to_user[numbers]
        used = np.unique(rows.indices)
        return rows[:, used] @ self._whitening[used]


@dataclass(frozen=True, kw_only=True)
class WideEstimate(Estimate):
    root: Root

    @property
    def se(self) -> Array:
        return self.root.se

    def covariance_of(self, numbers: Sequence[int]) -> Array | None:
        return (rows := self.root.rows(np.array(numbers))) @ rows.T if len(numbers) <= _MOST_TESTED else None


def fit_wide(job: Job) -> Fit:
    design, family, options = job.design, job.design.family, job.options
    _require_supported(job)
    census, coding, prior = posed(job)
    tally = census.tally
    if family.has_dispersion and tally.rows < _ROWS_PER_COEFFICIENT * len(coding):
        raise InputError(
            f"There are {tally.rows:,} rows for {len(coding):,} coefficients, and a wide model needs "
            f"{_ROWS_PER_COEFFICIENT} for each to tell its noise. Shrink it, or make its largest factor a group effect."
        )

    climb = Climb(job, census, coding, prior)
    mode = climb.to_mode()
    rng, is_level = np.random.default_rng(job.seed(Randomness.DRAWS)), census.layout.block_of >= design.valued_blocks
    mean = None if family.quadratic else Mean(climb, coding, prior, is_level, rng)
    last = mean.read(mode) if mean else climb.read(mode)
    job.progress.show("sampling")
    with on_cores(thread_count(remote=False)):
        root = Root(coding, climb.curvature.whitening)
    left, further = coding.to_user @ climb.curvature.solve(climb.gradient(last)), last.sums.further
    deviance, null = 2 * last.sums.loss, 2 * further.null.at(np.array([climb.level])).loss
    aic = akaike(family, further.log_constant, last.sums.loss, deviance, len(coding), tally)
    found = coding.to_user @ mode, np.empty(0), deviance, climb.dispersion
    estimate = WideEstimate(coding, prior, tally, *found, float(np.abs(left / root.se).max()), null, aic, root=root)
    centre, warnings = mean.find(last, root.se) if mean else (mode, ())
    target = WideTarget(climb, coding, centre, root.se, mean.shapes if mean else None)
    del climb, mean  # and their factor
    draws = sample_thinned(target, options.draws, rng, job.local)
    details = {"passes": job.reader.passes, "chains": {}, "ranges": job.reader.ranges}
    warnings += overdispersion(family, further.pearson, tally, coding)
    return assemble(options, job.lake, job.model, estimate, draws, details, warnings)


def _require_supported(job: Job) -> None:
    family, requests = job.design.family, parse_priors(job.options.priors)
    needs = {
        PLAIN_FAMILIES: is_plain(family),
        "model errors": job.options.errors == "model",
        "normal or flat priors": all(each.name in ("normal", "flat") for each in requests.values()),
        "the default prior on sigma": not (family.parameter and family.parameter.name in requests),
        "an intercept": job.model.terms[0].name == INTERCEPT,
    }
    for need, is_met in needs.items():
        if not is_met:
            raise InputError(
                f"The model has more than {NARROW_COEFFICIENTS:,} coefficients, and one so wide needs {need}. Change "
                "that, or shrink it: pool() rare levels, hash tokens into fewer buckets, or leave a term out."
            )
