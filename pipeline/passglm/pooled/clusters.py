"""Directions in which two forests can trade their effects, and few rows notice.

Where shops lie almost wholly in one area, the data fix the sum of a shop's effect and its area's. Neither can then move
far alone, but an area can rise while its shops fall. So can any cluster of levels that shares few rows with the rest.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from passglm.pooled.forest import Forest
from passglm.pooled.scales import Rivals
from passglm_workers.runtime import Array, kernel

# A cluster is slow if its levels' curvatures sum to this many times its own. Without a trade it can take so many
# sweeps to forget its place. The priors are left out of this, since the scales may not be known yet.
_SLOW = 6.0
# With this share of slow clusters, the two terms' scales are slow too.
_SLOW_SCALES = 0.05


@dataclass(frozen=True)
class Clusters:
    """Of the levels of two terms, the finer first. No level is in two."""

    terms: Rivals
    #: Clusters by all levels: 1 at each coarse level, and minus the terms' ratio at each fine one.
    directions: sparse.csr_array
    #: Those that need a trade.
    slow: Array
    holds_scales: bool


def slow_clusters(forests: Sequence[Forest], diagonal: Array, pairs: sparse.csr_array) -> Iterator[Clusters]:
    for both in itertools.combinations(forests, 2):
        for each in itertools.product(*(zip(forest.terms, forest.spans, strict=True) for forest in both)):
            terms, spans = zip(*sorted(each, key=lambda own: own[1].start - own[1].stop), strict=True)
            yield from _between(terms, spans, diagonal, pairs)


def _between(
    terms: Sequence[int], spans: Sequence[slice], diagonal: Array, pairs: sparse.csr_array
) -> Iterator[Clusters]:
    """Each cluster joins the one with which it shares most, round after round, as in Boruvka's algorithm."""
    (fine, coarse), levels = spans, np.r_[tuple(spans)]
    shared, is_coarse = pairs[fine, coarse], np.arange(len(levels)) >= fine.stop - fine.start
    # Rounded, it is exactly 1 for two intercepts, so that the rows within a cluster do not move at all.
    ratio = float(np.float32(shared.sum() / (diagonal[fine].sum() + 1e-300)))
    weights = np.where(is_coarse, 1, -ratio)
    volumes = weights**2 * diagonal[levels]
    if volumes.sum() <= _SLOW * (volumes.sum() - 2 * ratio * shared.sum()):
        return
    links, labels = ratio * sparse.block_array([[None, shared], [shared.T, None]], format="csr"), np.arange(len(levels))
    for number in itertools.count():
        ends = np.arange(links.shape[0] + 1)
        choices = sparse.csr_array((ends[1:], _heaviest(links.indptr, links.indices, links.data), ends))
        choices.resize(links.shape)
        count, joined = connected_components(choices, directed=False)
        if count in (1, len(joined)):
            return
        gather = sparse.csr_array((np.ones(len(joined)), (joined, ends[:-1])))
        links, labels, is_new = gather @ links @ gather.T.tocsr(), joined[labels], np.bincount(joined) > 1
        volume, size = np.bincount(labels, volumes), np.bincount(labels, is_coarse)
        # The intercept trades with all the levels at once, and so with any cluster that has most of them.
        is_slow = ((volume > _SLOW * (volume - links.diagonal())) & (size <= is_coarse.sum() / 2))[is_new]
        if is_slow.any():
            directions = sparse.csr_array((weights, (labels, levels)), (count, len(diagonal)))[is_new]
            holds_scales = not number and is_slow.mean() > _SLOW_SCALES
            yield Clusters(Rivals(terms[0], terms[1], abs(ratio)), directions, np.flatnonzero(is_slow), holds_scales)


def independent_sets(links: sparse.csr_array) -> list[Array]:
    colours = _colours(links.indptr, links.indices)
    return np.split(np.argsort(colours, kind="stable"), np.cumsum(np.bincount(colours))[:-1])


@kernel
def _heaviest(ends: Array, others: Array, weights: Array) -> Array:
    """Each node's heaviest neighbour, or itself if it has none."""
    found = np.arange(len(ends) - 1)
    for node in range(len(found)):
        most = 0.0
        for entry in range(ends[node], ends[node + 1]):
            if weights[entry] > most and others[entry] != node:
                found[node], most = others[entry], weights[entry]
    return found


@kernel
def _colours(ends: Array, others: Array) -> Array:
    colours, barred_for = np.zeros(len(ends) - 1, np.intp), np.full(len(ends) - 1, -1)
    for node in range(len(colours)):
        for entry in range(ends[node], ends[node + 1]):
            if others[entry] < node:
                barred_for[colours[others[entry]]] = node
        while barred_for[colours[node]] == node:
            colours[node] += 1
    return colours
