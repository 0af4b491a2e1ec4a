"""Whatever is given to a parser ends in a fit or a clear refusal, and damage never in a wrong fit."""

import contextlib
import decimal
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import passglm
from passglm.request import SETTINGS
from support import write, write_job

ROWS = 60
RNG = np.random.default_rng(0)
NULLS = np.arange(ROWS) % 9 == 0
TABLE = pa.table(
    {
        "y": RNG.normal(size=ROWS),
        "x": pa.array(RNG.gamma(2, size=ROWS).astype(np.float32), mask=NULLS),
        "k": pa.array(RNG.integers(4, size=ROWS, dtype=np.uint8), mask=np.roll(NULLS, 1)),
        "f": pa.array(RNG.random(ROWS) < 0.5, mask=np.roll(NULLS, 2)),
        "g": pa.array(RNG.choice(["a", "b", ""], ROWS), mask=np.roll(NULLS, 3)),
        "d": pa.array(RNG.integers(3, size=ROWS), mask=np.roll(NULLS, 4)).dictionary_encode(),
        "m": [decimal.Decimal(row % 5) / 10 for row in range(ROWS)],
        "t": pa.array(pd.date_range("2024-01-01", periods=ROWS, freq="31h", tz="Europe/Paris"), mask=NULLS),
        "day": pa.array(pd.date_range("2024-01-01", periods=ROWS).date),
    }
)
LITERALS = st.sampled_from(
    ["0", "1", "-2", "3", "0.5", "1e300", "True", "'a'", "'2024-02-01'", "[1, 2]", "[]", "['a']", "None", "inf"]
)
WITH_SETTINGS = ["bs", "cr", "poly", "center", "cut", "pool", "fill"]
FUNCTIONS = [*WITH_SETTINGS, "log", "abs", "scale", "isnull", "month", "hour", "offset", "C", "I", "Q"]
SYMBOLS = ["+", "*", "/", "%", "**", "==", "<", "!=", "in", "not in", "is", "and", "|"]
EXPRESSIONS = st.recursive(
    st.sampled_from(TABLE.column_names[1:]),
    lambda inner: (
        st.builds("{}({})".format, st.sampled_from([*FUNCTIONS, "-", "not "]), inner | LITERALS)
        | st.builds("{}({}, {})".format, st.sampled_from(WITH_SETTINGS), inner, LITERALS)
        | st.builds("({} {} {})".format, inner | LITERALS, st.sampled_from(SYMBOLS), inner | LITERALS)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return TABLE, write(TABLE, tmp_path_factory.mktemp("lake") / "data.parquet", row_group_size=25)


@settings(max_examples=400)
@given(
    text=EXPRESSIONS, place=st.sampled_from(["y ~ I({})", "y ~ C({}):x", "where", "weights"]), source=st.integers(0, 1)
)
def test_no_expression_crashes(sources, text, place, source):
    options = {"formula": place.format(text)} if "~" in place else {"formula": "y ~ 1", place: text}
    with contextlib.suppress(passglm.InputError):
        fit = passglm.fit(source=sources[source], family="gaussian", draws=1, allow_missing=True, **options)
        assert np.isfinite(fit.coefficients).all(axis=None)


def fits_or_is_refused(formula="y ~ x + g", **options):
    with contextlib.suppress(passglm.InputError, passglm.ConvergenceError):
        fit = passglm.fit(formula, TABLE, family="gaussian", draws=1, allow_missing=True, **options)
        assert np.isfinite(fit.coefficients).all(axis=None)


PIECES = [*"xkg.01+-*:/()|~`' ", "**", "^", "%in%", "||", "2", "C(", "(1|", "tokens(", "offset(", "[", "]", "{", "}"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=7))
def test_no_formula_crashes(pieces):
    fits_or_is_refused("y ~ " + "".join(pieces))


NUMBERS = st.sampled_from(
    ["0", "1", "-1", "2.5", "1e-9", "1e9", "1e-200", "1e200", "nan", "inf", "", "x", "1_0", "\u0663"]
)
NAMES = st.sampled_from(["", "x=", "g=", "g[T.a]=", "sigma=", "Intercept=", "=", "sd(g)=", "x=x="])
LAWS = st.sampled_from(
    ["flat", "normal", "student_t", "cauchy", "half_normal", "half_cauchy", "exponential", "Normal", ""]
)


@settings(max_examples=300)
@given(st.builds("{}{}({})".format, NAMES, LAWS, st.lists(NUMBERS, max_size=3).map(",".join)) | st.text(max_size=12))
def test_no_prior_crashes(prior):
    fits_or_is_refused(prior=prior)


VALUES = st.sampled_from(
    [
        "0",
        "-1",
        "7",
        "1.5",
        "nan",
        "inf",
        "1e300",
        "99999999999999999999",
        "true",
        "''",
        "'x'",
        "'k'",
        "'auto'",
        "[]",
        "[1]",
        "['x']",
        "[[]]",
        "{}",
        "{x = 1}",
        "2027-01-01",
        "10:00:00",
        '"\\u0000"',
    ]
)


@settings(max_examples=300)
@given(
    key=st.sampled_from(
        [each for each in (*SETTINGS, "state", "json", "dry_run") if each not in ("scheduler", "endpoint")]
    ),
    value=VALUES,
)
def test_no_job_option_crashes(tmp_path_factory, key, value):
    """The two options that name a server are left out, since any text would be tried as one."""
    folder = tmp_path_factory.mktemp("job")
    write(TABLE, folder / "lake" / "rows.parquet")
    usual = {
        "source": "'lake'",
        "formula": "'y ~ x'",
        "family": "'gaussian'",
        "state": "'state'",
        "out": "'out'",
        "draws": "1",
    }
    (folder / "job.toml").write_text("".join(f"{name} = {own}\n" for name, own in (usual | {key: value}).items()))
    with contextlib.suppress(passglm.InputError):
        assert np.isfinite(passglm.run(folder / "job.toml").coefficients).all(axis=None)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    write(TABLE, folder / "lake" / "rows.parquet")
    job = write_job(folder, formula="y ~ x + g", family="gaussian", draws=1, state="state")
    fit = passglm.run(job)
    fit.save(folder / "fit")
    shutil.copytree(folder / "state", folder / "sound")
    return folder, job, fit


DAMAGE = st.tuples(
    st.integers(0, 99),
    st.floats(0, 1),
    st.integers(0, 3),
    st.binary(max_size=3) | st.sampled_from([b"7", b"null", b'"']),
)


def damage(folder, which, place, removed, added):
    files = sorted(path for path in folder.iterdir() if path.stat().st_size)
    file = files[which % len(files)]
    data, at = file.read_bytes(), int(place * file.stat().st_size)
    file.write_bytes(data[:at] + added + data[at + removed :] * (removed < 3))


@settings(max_examples=300)
@given(DAMAGE)
def test_a_damaged_fit_is_refused_or_whole(tmp_path_factory, finished, harm):
    folder, _, fit = finished
    damage(copy := shutil.copytree(folder / "fit", tmp_path_factory.mktemp("fit") / "fit"), *harm)
    with contextlib.suppress(passglm.InputError):
        loaded = passglm.load(copy)
        assert json.dumps(loaded.to_dict()) == json.dumps(fit.to_dict())
        np.testing.assert_array_equal(loaded.draws, fit.draws)


@settings(max_examples=100)
@given(DAMAGE)
def test_a_damaged_state_is_rebuilt(finished, harm):
    folder, job, fit = finished
    shutil.rmtree(folder / "state")
    damage(shutil.copytree(folder / "sound", folder / "state"), *harm)
    np.testing.assert_allclose(passglm.run(job).coefficients["mode"], fit.coefficients["mode"], atol=1e-6)
