"""A pass that finds every level, and its totals."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from passglm_workers.design.encoding import Encoder
from passglm_workers.design.layout import Design, Layout, padded
from passglm_workers.reading.shards import Shard
from passglm_workers.runtime import Array, numerics
from passglm_workers.summaries.polynomial import spread
from passglm_workers.summaries.summary import Tally


@dataclass(frozen=True)
class Census:
    layout: Layout
    tally: Tally
    #: Each column's total of the responses.
    responses: Array

    def within(self, wider: Layout) -> "Census":
        positions = self.layout.within(wider)
        tally = self.tally.renumbered(positions, wider.width)
        return Census(wider, tally, spread(self.responses, positions, wider.width))


@numerics()
def take_census(shard: Shard, design: Design, layout: Layout) -> Census:
    encoder, tally, responses = Encoder(design, layout), Tally.empty(layout.width), np.zeros(layout.width)
    for rows in map(encoder.encode, encoder.usable_batches(shard)):
        width = encoder.layout.width
        tally, responses = tally + Tally.of(rows, width), padded(responses, width) + rows.totals(rows.response, width)
    return Census(encoder.layout, replace(tally, dropped=encoder.dropped), responses)


def add_censuses(design: Design, *parts: Census) -> Census:
    layout = parts[0].layout.including((cell for part in parts for cell in part.layout.cells), design)
    aligned = [part.within(layout) for part in parts]
    tally, responses = (reduce(add, (getattr(part, name) for part in aligned)) for name in ("tally", "responses"))
    return Census(layout, tally, responses)
