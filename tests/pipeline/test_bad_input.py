"""Each refusal names the file, column or option at fault."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from support import refusal, write


@pytest.fixture(params=[None, 1_000], ids=["held", "compressed"])
def refused_with(request, frame, tmp_path):
    """The message for a lake whose last file holds one changed row."""

    def refused(changes, *arguments, **options):
        frame["w"] = 1.0
        write(frame, tmp_path / "a-good.parquet")
        bad = frame.astype(dict.fromkeys(changes, float))
        bad.loc[len(frame) - 1, list(changes)] = list(changes.values())
        write(bad, tmp_path / "z-bad.parquet")
        message = refusal(tmp_path, *arguments, witnesses=request.param, **options)
        assert "z-bad.parquet" in message
        return message

    return refused


@pytest.mark.parametrize(("family", "value"), [("binomial", 2), ("binomial", -1), ("poisson", -3)])
def test_a_response_outside_the_range(refused_with, family, value):
    assert f"The response 'y' is {value} " in refused_with({"y": value}, family=family)


@pytest.mark.parametrize("column", ["a", "y", "w"])
def test_an_infinite_value(refused_with, column):
    assert f"{column!r} is infinite" in refused_with({column: np.inf}, family="gaussian", weights="w")


def test_a_negative_weight(refused_with):
    assert "The weight 'w' is negative (-2)" in refused_with({"w": -2}, weights="w")


@pytest.mark.parametrize("term", ["log(b)", "sqrt(b)", "I(log(b) > 1)", "log(b):g"])
def test_a_nan_made_by_a_transform(refused_with, term):
    message = refused_with({"b": -1}, f"y ~ {term}")
    assert "undefined (NaN)" in message
    assert "b is -1" in message


def test_zero_exposure(refused_with):
    assert "'log(b)' is infinite" in refused_with({"b": 0}, "y ~ a", "poisson", offset="log(b)")


def test_missing_and_empty_sources(frame, tmp_path):
    assert "does not exist" in refusal(tmp_path / "nowhere")
    assert "matches no Parquet files" in refusal(f"{tmp_path}/*.parquet")
    assert "no Parquet files" in refusal(tmp_path)
    assert "no rows" in refusal(write(frame[:0], tmp_path / "empty.parquet"))
    assert "no rows" in refusal(frame[:0])
    assert "'a' is null in every row" in refusal(frame.assign(a=np.nan))
    assert "all were dropped (2,000 for missing 'a')" in refusal(
        pa.table(frame).set_column(0, "a", [np.full(2_000, np.nan)])
    )
    assert "Cannot read this ndarray" in refusal(np.zeros(3))


@pytest.mark.parametrize("damage", ["truncated", "overwritten", "flipped", "text"])
def test_a_corrupt_file(frame, damage, tmp_path):
    write(frame, tmp_path / "good.parquet")
    path = write(frame, tmp_path / "bad.parquet", write_page_checksum=True, use_dictionary=False, compression="none")
    whole = path.read_bytes()
    damaged = {
        "truncated": whole[:-100],
        "overwritten": whole[:4] + bytes(200) + whole[204:],
        "flipped": whole[:1000] + bytes([whole[1000] ^ 1]) + whole[1001:],
        "text": frame.to_csv().encode(),
    }
    path.write_bytes(damaged[damage])
    assert f"Cannot read {path} as Parquet" in refusal(tmp_path)


def test_files_that_disagree(frame, tmp_path):
    write(frame, tmp_path / "good.parquet")
    path = write(frame.drop(columns="b"), tmp_path / "odd.parquet")
    assert f"The column 'b' is missing from {path}" in refusal(tmp_path)
    write(frame.astype({"b": str}), path)
    assert f"string in {path}" in refusal(tmp_path)


def test_columns_that_a_model_cannot_use(frame):
    assert "'b' is a time, of the type timestamp" in refusal(frame.assign(b=pd.Timestamp("2020-01-01")))
    assert "Cannot use the column 'b'" in refusal(frame.assign(b=[1, "x"] * 1_000))
    assert "two columns named 'a'" in refusal(pd.concat([frame, frame["a"]], axis=1))


@pytest.mark.parametrize("levels", [21_000, 300_000])
def test_too_many_levels(levels):
    frame = pd.DataFrame({"y": np.arange(300_000) % 2, "customer": (np.arange(300_000) % levels).astype(str)})
    assert "'customer' has too many levels" in refusal(frame, "y ~ customer")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"family": "binomal"}, "Did you mean 'binomial'?"),
        ({"link": "sqrt"}, "Choose from logit"),
        ({"weights": "bb"}, "Did you mean 'b'?"),
        ({"weights": np.ones(3)}, "weights must be given as text"),
        ({"offset": "g"}, "must be a number"),
        ({"tolerance": 0}, "tolerance must be a positive number"),
        ({"tolerance": float("nan")}, "tolerance must be a positive number"),
        ({"draws": 10**9}, "draws must be a whole number"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"witnesses": 10}, "witnesses must be a whole number"),
    ],
)
def test_bad_options(frame, options, cause):
    assert cause in refusal(frame, **options)
