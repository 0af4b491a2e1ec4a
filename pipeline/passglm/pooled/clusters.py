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
# With so many slow clusters for each coarse level, the two terms' scales are slow too.
_SLOW_SCALES = 0.05


@dataclass(frozen=True)
class Clusters:
    """Of the levels of two terms, the finer first. No level is in two."""

    terms: Rivals
    #: Clusters by all levels: 1 at each coarse level, and at each fine one what best undoes that in its rows.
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
    (fine, coarse), levels = spans, np.r_[tuple(spans)]
    shared = pairs[fine, coarse]
    # Rounded, these are exactly 1 for two intercepts, so that the rows within a cluster do not move at all.
    ratios = (shared.sum(1) / (diagonal[fine] + 1e-300)).astype(np.float32).astype(float)
    weights, shared = np.r_[-ratios, np.ones(shared.shape[1])], sparse.diags_array(ratios) @ shared
    volumes = weights**2 * diagonal[levels]
    if volumes.sum() <= _SLOW * (volumes.sum() - 2 * shared.sum()):
        return
    rivals = Rivals(terms[0], terms[1], np.sqrt(diagonal[coarse].sum() / diagonal[fine].sum()))
    for number, (labels, inside, is_new) in enumerate(_rounds(sparse.block_array([[None, shared], [shared.T, None]]))):
        volume = np.bincount(labels, volumes)
        if len(slow := np.flatnonzero((volume > _SLOW * (volume - inside))[is_new])):
            directions = sparse.csr_array((weights, (labels, levels)), (len(volume), len(diagonal)))[is_new]
            yield Clusters(rivals, directions, slow, not number and len(slow) > 1 + _SLOW_SCALES * shared.shape[1])


def _rounds(links: sparse.sparray) -> Iterator[tuple[Array, Array, Array]]:
    """In each, every cluster joins the one with which it shares most, as in Boruvka's algorithm.

    Gives each node's cluster; and for each cluster, the sum of the links inside it, and whether it has just grown.
    """
    links, labels = links.tocsr(), np.arange(links.shape[0])
    while True:
        nodes, ones = np.arange(links.shape[0]), np.ones(links.shape[0])
        choices = sparse.csr_array((ones, (nodes, _heaviest(links.indptr, links.indices, links.data))), links.shape)
        count, joined = connected_components(choices, directed=False)
        if count == len(nodes):
            return
        gather = sparse.csr_array((ones, (joined, nodes)))
        links, labels = gather @ links @ gather.T.tocsr(), joined[labels]
        yield labels, links.diagonal(), np.bincount(joined) > 1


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
