"""The default method's four routes. How many levels a model has is known only once rows are read."""

from typing import TYPE_CHECKING

import numpy as np

from passglm.results.fit import Fit
from passglm.sampling.sampler import Unmixed
from passglm_workers.design.layout import MAX_COEFFICIENTS, MAX_POOLED, Block, Design, Layout, TooManyLevels

if TYPE_CHECKING:
    from passglm.driver.job import Job

# A term of group effects is integrated out once it has this many levels, while all others have at most so many.
_MANY_LEVELS, _BESIDE_INTEGRATED = 300, 100
# Past this many levels as columns, emcee would take longer than a few more passes.
_MOST_SAMPLED = 1_000


class Reroute(Exception):
    """The group effects are too many to be columns. One term can be integrated out, or else none is named."""

    def __init__(self, integrated: Block | None) -> None:
        self.integrated = integrated


def require_few_group_effects(design: Design, layout: Layout) -> None:
    """Or the job starts again, by a route for many."""
    blocks = design.blocks
    sizes = np.bincount(layout.block_of[layout.dense :], minlength=len(blocks)) * [each.pooled for each in blocks]
    most, total = sizes.max(initial=0), sizes.sum()
    if design.integrated:
        if total > _BESIDE_INTEGRATED:
            raise Reroute(None)
    elif most >= _MANY_LEVELS and total - most <= _BESIDE_INTEGRATED and blocks[sizes.argmax()].can_be_integrated:
        raise Reroute(blocks[sizes.argmax()])
    elif total > _MOST_SAMPLED:
        raise Reroute(None)


def fit_default(job: "Job") -> Fit:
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
