"""A label is the same however each file stores it, wherever it is used."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import passglm
from support import refusal, write

LONG = 10**17
#: Three labels in two files, and their names.
MIXES = {
    "floats": (pa.array([0.3, 0.7, 2], pa.float32()), pa.array([0.3, 0.7, 2]), ["0.3", "0.7", "2"]),
    "decimals": (pa.array(map(Decimal, ["0.30", "0.70", "2.00"])), pa.array([0.3, 0.7, 2]), ["0.3", "0.7", "2"]),
    "long ids": (
        pa.array([LONG, LONG + 1, LONG + 2], pa.decimal128(38, 0)),
        pa.array([LONG, LONG + 1, LONG + 2]),
        [str(LONG + k) for k in range(3)],
    ),
    "booleans": (pa.array([False, True, True]), pa.array([0, 1, 1], pa.int8()), ["0", "1"]),
    "views": (pa.array([*"abc"], pa.string_view()), pa.array([*"abc"]), [*"abc"]),
}


def lake_of(folder, *labels):
    rng, codes = np.random.default_rng(0), np.arange(300) % 3
    for number, own in enumerate(labels):
        column = pa.array(own.to_pylist() * 100, own.type)
        write({"g": column, "y": rng.normal(10 * np.minimum(codes, len(set(own)) - 1))}, folder / f"{number}.parquet")
    return folder


@pytest.mark.parametrize("mix", MIXES)
def test_files_of_two_types_share_their_labels(mix, tmp_path):
    *labels, names = MIXES[mix]
    lake = lake_of(tmp_path, *labels)
    for term in ("C(g)", "pool(g)", "C(fill(g, 'z'))" if mix == "views" else "C(fill(g, 0))"):
        fit = passglm.fit(f"y ~ {term}", lake, family="gaussian", draws=1)
        assert len(fit.levels[term]) == len(names)
        for own in labels:
            assert fit.predict(pa.table({"g": own}))["mean"].to_pylist()[:2] == pytest.approx([0, 10], abs=0.3)
    assert list(passglm.fit("y ~ 1", lake, family="gaussian", by="g", draws=1)) == names
    clustered = passglm.fit("y ~ 1", lake, family="gaussian", errors="cluster:g", draws=1)
    assert f"With {len(names)} clusters" in clustered.warnings[0]


def test_a_long_decimal_is_compared_by_its_digits(tmp_path):
    assert (
        passglm.fit("y ~ 1", lake_of(tmp_path, *MIXES["long ids"][:2]), family="gaussian", where=f"g != {LONG}").rows
        == 400
    )


@pytest.mark.parametrize("order", [1, -1])
def test_a_factor_in_one_file_is_one_in_all(order, tmp_path, rng):
    frame = pd.DataFrame({"g": [1, 2, 5] * 9, "y": rng.normal(size=27)})
    for number, own in enumerate([frame, frame.astype({"g": "category"})][::order]):
        write(own, tmp_path / f"{number}.parquet")
    assert passglm.fit("y ~ g", tmp_path, family="gaussian").levels == {"g": [1, 2, 5]}


def test_files_in_two_time_zones_are_refused(tmp_path):
    lake = lake_of(tmp_path, *(pa.array([0, 1, 2], pa.timestamp("ms", zone)) for zone in ("UTC", "Asia/Tokyo")))
    assert "time zone" in refusal(lake, "y ~ hour(g)", "gaussian")


def test_views_in_memory_can_lose_rows(rng):
    table = pa.table({"g": pa.array(["a", "b", None] * 50, pa.string_view()), "y": rng.normal(size=150)})
    fit = passglm.fit("y ~ g", table, family="gaussian", where="y < 9")
    assert (fit.rows, fit.predict(table)["mean"].null_count) == (100, 50)


@pytest.mark.parametrize("options", [{"formula": "y ~ pool(g, 1)"}, {"formula": "y ~ 1", "by": "g"}])
def test_bytes_that_are_no_text_are_refused(options):
    assert "UTF-8" in refusal(pa.table({"g": [b"\xff", b"a"], "y": [0, 1]}), **options)
