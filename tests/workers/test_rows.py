"""The compiled products against a plain one-hot matrix."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from passglm_workers.design.rows import Rows


@given(
    count=st.sampled_from([0, 1, 5, 263, 265, 2_100]),
    columns=st.sampled_from([1, 2, 4, 7, 128, 129]),
    blocks=st.integers(0, 8),
    valued=st.integers(0, 3),
    signed=st.booleans(),
    listed=st.sampled_from([0, 5]),
    threads=st.integers(1, 3),
)
def test_products(count, columns, blocks, valued, signed, listed, threads):
    rng, valued, levels = np.random.default_rng(count), min(valued, blocks), 3
    width = columns + levels * blocks + listed
    dense = np.vstack([np.ones(count), rng.normal(size=(columns - 1, count))])
    codes = (columns + levels * np.arange(blocks)[:, None] + rng.integers(levels, size=(blocks, count))).astype("u4")
    rows = Rows(dense, codes, rng.normal(size=(valued, count)), *np.zeros((3, count)))
    has = rng.random((count, listed)) < 0.4
    rows = replace(rows, token_counts=has.sum(1, "i4"), tokens=(width - listed + has.nonzero()[1]).astype("u4"))
    x = np.hstack([dense.T, np.zeros((count, levels * blocks)), has])
    for block in range(blocks):
        x[np.arange(count), codes[block]] = rows.values[block] if block < valued else 1

    theta, weight, matrix = rng.normal(size=width), rng.random(count) - 0.5 * signed, rng.normal(size=(width, width))
    matrix += matrix.T
    sums, squares = np.zeros((2, width))
    rows.add_moments(sums, squares)
    half, by_slot, slots, some = (
        np.zeros((width, width)),
        np.zeros((2, width)),
        np.arange(count) % 2,
        np.arange(count)[::-2],
    )
    totals, by_row = np.zeros(width), rng.normal(size=count)
    rows.add_products(by_row, weight, totals, half, threads)
    rows.add_totals_by(slots, weight, by_slot)
    pairs = [
        (half + half.T, x.T * weight @ x),
        (totals, by_row @ x),
        (by_slot, [weight * (slots == slot) @ x for slot in (0, 1)]),
        (rows.times_by(slots, by_slot), np.sum(x * by_slot[slots], axis=1)),
        (Rows.joined([rows.take(some), rows]).times(theta), np.r_[x[some] @ theta, x @ theta]),
        (rows.coded(width).toarray()[:, columns:], x[:, columns:]),
        (rows.times_and_norms(theta, theta**2), (x @ theta, x**2 @ theta**2)),
        (rows.totals(weight, width), weight @ x),
        (rows.gram(weight, width), x.T * weight @ x),
        (rows.forms(matrix), np.sum(x @ matrix * x, axis=1)),
        ((sums, squares), (x.sum(0), np.sum(x**2, axis=0))),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-9)
