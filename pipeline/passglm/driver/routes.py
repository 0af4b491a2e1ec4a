"""The default method's three routes. How many levels a model has is known only once rows are read."""

from passglm.driver.job import Job
from passglm.results.fit import Fit
from passglm.wide.estimator import fit_wide
from passglm_workers.design.layout import TooManyLevels
from passglm_workers.errors import InputError


def fit_default(job: Job) -> Fit:
    """A model with too many columns starts again: with a term of group effects integrated out, or as a wide one."""
    tried = {job.design.integrated.name} if job.design.integrated else set()
    while True:
        try:
            return job.run()
        except TooManyLevels as error:
            name, groups = error.args[1], job.model.written.groups
            if not groups:
                break
            if name in tried or not any(each.pooled and each.name == name for each in job.design.blocks):
                raise InputError(f"{error} (A model without group effects can be four times as wide.)") from None
        tried.add(name)
        job = job.rerouted(job.model.integrating(name))
    return fit_wide(job.rerouted(job.model.widened()))
