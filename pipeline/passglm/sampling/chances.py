"""Chances of being kept, for a subset of rows that stands in for all of them."""

import numpy as np

from passglm_workers.runtime import Array


def chances_for(claims: Array, wanted: float) -> Array:
    """In proportion to the claims and at most 1, for about so many rows."""
    if len(claims) <= wanted:
        return np.ones(len(claims))
    for _ in range(20):
        claims = claims * wanted / np.minimum(claims, 1).sum()
    return np.minimum(claims, 1)
