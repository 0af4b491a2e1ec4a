"""The default method's four routes. How many levels a model has is known only once rows are read."""

from passglm.driver.job import Job, Reroute
from passglm.results.fit import Fit
from passglm.sampling.sampler import Unmixed
from passglm_workers.design.layout import MAX_COEFFICIENTS, MAX_POOLED, TooManyLevels


def fit_default(job: Job) -> Fit:
    """A model with many levels starts again: with one term integrated out, with sparse terms, or as a wide one."""
    while True:
        try:
            return job.run()
        except Reroute as signal:
            term = signal.integrated
        except TooManyLevels as error:
            term = error.block if error.block.can_be_integrated and not job.design.integrated else None
        except Unmixed:
            if len(job.model.written.groups) < 2:
                raise
            term = None
        if term is None:
            break
        job = job.rerouted(job.model.holding(term.name))
    if job.model.written.groups:
        from passglm.pooled.estimator import fit_pooled

        return fit_pooled(job.rerouted(job.model.holding(None, MAX_POOLED)))
    from passglm.wide.estimator import fit_wide

    return fit_wide(job.rerouted(job.model.holding(None, MAX_COEFFICIENTS)))
