"""The first pass of a route that needs every level before it can begin."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from passglm.driver.job import Job, Randomness
from passglm.lake.plan import plan_shards
from passglm.model.checks import no_rows_left, require_fitting
from passglm.model.coding import Coding, build_coding
from passglm.model.priors import Prior, build_prior, parse_priors
from passglm.reducer.parameter import refuse_constant_response
from passglm_workers.census import Census, add_censuses, take_census
from passglm_workers.design.layout import MAX_COEFFICIENTS
from passglm_workers.errors import InputError, listed

# The sample sets the columns' shifts and scales, and no more.
_SAMPLED_ROWS = 20_000


class Posed(NamedTuple):
    #: Any group effects come last in its layout, in the order of the coding's.
    census: Census
    coding: Coding
    prior: Prior


def posed(job: Job) -> Posed:
    design, family = job.design, job.design.family
    layout = job.reader.sampled_rows(_SAMPLED_ROWS, job.seed(Randomness.SAMPLE))[1]
    shards = plan_shards(job.lake.row_groups, MAX_COEFFICIENTS**2)
    census: Census = job.reader.sum(shards, take_census, lambda _: (design, layout), add_censuses, design)
    if not (tally := census.tally).rows:
        raise no_rows_left(tally.dropped)
    cells = sorted(census.layout.cells, key=lambda cell: cell if design.blocks[cell[0]].pooled else (-1,))
    census = census.within(replace(census.layout, cells=tuple(cells)))
    coding, parameter = build_coding(job.model, census.layout), family.parameter.name if family.parameter else None
    require_fitting(job.options, job.model, coding, census.tally, parameter)
    refuse_constant_response(census.tally, design)
    prior = build_prior(parse_priors(job.options.priors), coding, census.tally, family, parameter)
    model = Posed(census, coding, prior)
    _refuse_separated_levels(model, job)
    return model


def _refuse_separated_levels(model: Posed, job: Job) -> None:
    """It would take many passes to show that they have no mode."""
    (census, coding, prior), family = model, job.design.family
    rows, flat, layout = census.tally.sums, prior.proper.power(2).sum(0) == 0, census.layout
    at_an_end = (census.responses == family.lowest * rows) | (census.responses == family.highest * rows)
    # A reference level has no coefficient, and runs off with the intercept and all the others.
    is_free = np.where(np.diff(coding.basis.indptr), abs(coding.basis) @ ~flat == 0, flat[: coding.fixed].all())
    is_level = (layout.block_of >= job.design.valued_blocks) & (rows > 0)
    cells = [layout.cells[column - layout.dense] for column in np.flatnonzero(is_level & is_free & at_an_end)]
    if names := list(map(job.design.cell_name, cells)):
        raise InputError(
            f"Separation: {job.design.response_text!r} is the same in every row with {listed(names)}, so under a flat "
            "prior there is no finite estimate. Use the default prior."
        )
