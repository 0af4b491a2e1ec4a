"""What many tests share: outside answers, the contract's bounds, and ways to write a lake."""

import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import special

import passglm
from passglm_workers.families import FAMILIES

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the outside test files in ../shared are absent")
EVERY_FAMILY = [
    kind(link, kind.chosen.default if kind.chosen else 0, 1.7) for kind in FAMILIES.values() for link in kind.links
]


def reference(file, name):
    case = next(case for case in json.loads((SHARED / "reference" / file).read_text()) if case["name"] == name)
    return case | {"source": SHARED / "reference" / "data" / case["data"]}


def fit_reference(case, **options):
    model = {key: case.get(key) for key in ("link", "offset", "weights", "trials", "power")} | {
        "where": case.get("filter")
    }
    return passglm.fit(case["formula"], case["source"], family=case["family"], **model, **options)


def assert_agrees(fit, exact):
    """The contract, under a flat prior."""
    mode_error, se_error = exact.errors(fit.coefficients)
    assert mode_error <= 0.05
    assert se_error <= 0.02
    assert_mixed(fit)


def assert_mixed(fit):
    table = pd.concat([fit.coefficients, fit.parameters])
    assert table["ess"].min() >= 1_000
    assert table["rhat"].max() <= 1.01


def assert_same_estimates(left, right, sd=1e-6):
    assert list(left.coefficients.index) == list(right.coefficients.index)
    distance = (left.coefficients["mode"] - right.coefficients["mode"]) / right.coefficients["se"]
    assert np.abs(distance).max() <= sd
    np.testing.assert_allclose(left.coefficients["se"], right.coefficients["se"], rtol=sd)


def write(data, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pandas(data, preserve_index=False) if isinstance(data, pd.DataFrame) else pa.table(data)
    pq.write_table(table, path, **options)
    return path


def logistic(source, formula="y ~ a + b + g", **options):
    return passglm.fit(formula, source, family="binomial", **options)


def refusal(source, formula="y ~ a + b + g", family="binomial", **options):
    """The message with which a fit is refused."""
    with pytest.raises(passglm.InputError) as caught:
        passglm.fit(formula, source, family=family, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def write_job(folder, name="job.toml", **settings):
    settings = {"source": "lake", "formula": "y ~ a + b + g", "family": "binomial", "out": "out"} | settings
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in settings.items() if value is not None)
    (folder / name).write_text("".join(lines))
    return folder / name


def assert_same_mode(left, right):
    """For exact fits whose searches start apart. A search stops within 1e-4 sd."""
    assert_same_estimates(left, right, sd=1e-4)


def until(holds, tries=6_000, pause=0.01):
    for _ in range(tries):
        if found := holds():
            return found
        time.sleep(pause)
    raise AssertionError("it never held")


def moments(grid, log_density):
    weights = special.softmax(log_density)
    mean = (weights * grid).sum()
    return mean, np.sqrt((weights * (grid - mean) ** 2).sum())


def assert_matches(row, mean, sd):
    noise = 4.5 / np.sqrt(row["ess"])
    assert row["ess"] >= 400
    assert abs(row["mean"] - mean) <= (0.15 + noise) * sd
    assert abs(row["sd"] / sd - 1) <= 0.1 + noise / np.sqrt(2)


def shops(family, rows=6_000, weekly=0):
    """`size` is constant within a shop, and a shop lies in one area."""
    rng = np.random.default_rng(1)
    shop = np.minimum(rng.integers(400, size=rows), rng.integers(400, size=rows)) * (rng.random(rows) > 0.1)
    frame = pd.DataFrame(
        {"shop": shop, "area": shop % 12, "x": rng.normal(size=rows), "size": rng.normal(size=400)[shop]}
    )
    frame["g"] = rng.choice([*"abc"], rows, p=[0.6, 0.397, 0.003])
    eta = 0.6 * frame["x"] + 0.3 * frame["size"] + rng.normal(0, 0.6, 400)[shop] + rng.normal(0, 0.4, 12)[frame["area"]]
    eta += frame["x"] * rng.normal(0, 0.2, 400)[shop] - 0.5
    frame["week"] = np.arange(rows) % 30
    eta += weekly * np.sin(frame["week"])
    draw = {"binomial": lambda: rng.logistic(size=rows) < eta, "poisson": lambda: rng.poisson(np.exp(eta))}
    return frame.assign(y=draw.get(family, lambda: 1e3 + 50 * rng.normal(eta))())


def assert_same_groups(fit, exact, frame):
    """The bounds for group effects, on the tables and on predictions for `shops`."""
    for ours, theirs in [
        (fit.coefficients, exact.coefficients),
        (fit.parameters, exact.parameters),
        *((fit.groups[name], own) for name, own in exact.groups.items()),
    ]:
        noise = 4.5 * np.sqrt(1 / theirs["ess"] + 1 / ours["ess"].fillna(np.inf))
        assert ((ours["mean"] - theirs["mean"]).abs() <= (0.15 + noise) * theirs["sd"]).all()
        assert ((ours["sd"] / theirs["sd"] - 1).abs() <= 0.1 + noise / np.sqrt(2)).all()
    rows = pd.concat([frame[:200], frame[frame["g"] == "c"], frame[:5].assign(shop=-1)])
    ours, theirs = (each.predict(rows, scale="link") for each in (fit, exact))
    assert ((ours - theirs).abs().max(axis=1) < 0.15 * (theirs["upper"] - theirs["lower"])).all()
