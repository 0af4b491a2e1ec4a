"""From a lake to the fit of a model with several large terms of group effects."""

import numpy as np

from passglm.driver.census import Posed, posed
from passglm.driver.job import Job
from passglm.model.groups import refuse_lone_rows
from passglm.pooled.chain import Chain, Moments
from passglm.pooled.passes import Passes
from passglm.reducer.errors import collinearity, overdispersion
from passglm.results.assemble import assemble
from passglm.results.estimate import Estimate
from passglm.results.fit import Fit
from passglm.sampling.diagnostics import STATISTICS
from passglm.sampling.sampler import LOOSELY_MIXED, WALKERS, described, require_room_for_draws, until_mixed
from passglm_workers.design.layout import NARROW_COEFFICIENTS
from passglm_workers.errors import InputError
from passglm_workers.runtime import Array
from passglm_workers.scoring.posterior import standard_quantiles

#: Levels times fixed coefficients: 2 GB, of which the sampler holds a few.
MAX_CROSS = 250_000_000
# Each walker keeps as many draws of the levels as give so many values, within these bounds.
_KEPT_VALUES, _KEPT = 500_000, (4, 32)


def fit_pooled(job: Job) -> Fit:
    model, family, options = posed(job), job.design.family, job.options
    _require_supported(model, job)
    (census, coding, prior), passes = model, Passes(job, model)
    surrogate, fixed = passes.settled(), coding.fixed
    chain = Chain(passes.crews, job.local, int(np.clip(_KEPT_VALUES // len(coding), *_KEPT)))
    parameters = [each.name for each in (*prior.scales, family.parameter) if each]
    to_user = coding.to_user[:fixed, :fixed].toarray()

    def draw(steps: int, thin: int) -> Array:
        values = chain.draw(steps, thin)[:, :, : fixed + len(parameters)]
        values[:, :, :fixed] = values[:, :, :fixed] @ to_user.T
        return values

    def statistics_of(values: Array) -> Array:
        levels = _statistics(chain.moments(), values.shape[1] * WALKERS)[:, fixed : len(coding)]
        return np.hstack([described(values, job.local), levels])

    names = [*coding.names[:fixed], *parameters, *coding.names[fixed:]]
    draws, found = until_mixed(draw, statistics_of, options.draws, names, LOOSELY_MIXED), chain.moments()
    own, further = draws.values[:, :, :fixed].reshape(-1, fixed), surrogate.further
    loss, noise = surrogate.loss, found.mean[-1]
    if family.quadratic:
        loss = float(surrogate.loss_at(found.mean[None, :fixed], found.mean[None, fixed : len(coding)])[0])
    null = further.null.loss - further.null.score[0] ** 2 / further.null.curvature[0, 0] / 2
    covariance = np.atleast_2d(np.cov(own.T))
    estimate = Estimate(coding, prior, census.tally, own.mean(0), covariance, 2 * loss, noise**2, None, 2 * null)
    details = {"passes": job.reader.passes, "chains": {}, "ranges": job.reader.ranges}
    warnings = (
        *collinearity(surrogate.head, coding),
        *overdispersion(family, further.pearson, census.tally, coding),
    )
    arrays = {
        "coefficient_root": to_user @ found.root[:fixed],
        "level_root": found.root[fixed : len(coding)],
        "level_cumulants": found.cumulants[:, fixed : len(coding)],
    }
    return assemble(options, job.lake, job.model, estimate, draws, details, warnings, arrays=arrays)


def _statistics(found: Moments, count: int) -> Array:
    """As `describe` gives them."""
    variance, third, fourth = found.cumulants
    bounds = found.mean + found.sd * standard_quantiles(0.9, third / variance**1.5, fourth / variance**2)
    doubt = found.doubt / variance
    known = {"mean": found.mean, "sd": found.sd, "q05": bounds[0], "q95": bounds[1]}
    known |= {"ess": 1 / np.maximum(doubt, 1 / count), "rhat": np.sqrt(1 + WALKERS * doubt)}
    return np.array([known[name] for name in STATISTICS])


def _require_supported(model: Posed, job: Job) -> None:
    coding, levels = model.coding, len(model.coding) - model.coding.fixed
    if coding.fixed > (most := min(NARROW_COEFFICIENTS, MAX_CROSS // levels)):
        raise InputError(
            f"The model has {coding.fixed:,} coefficients, and beside {levels:,} group effects the limit is {most:,}. "
            "Make its largest factor a group effect too, pool() rare levels, or leave a term out."
        )
    require_room_for_draws(job.options.draws, coding.fixed + len(coding.groups))
    for block in job.design.blocks:
        if block.pooled:
            refuse_lone_rows(job.design, block, len(coding.groups[block.name][0]), model.census.tally.rows)
