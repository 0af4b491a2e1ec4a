"""Lakes to try things on. The flights are real, and the other two are simulated."""

import datetime
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from passglm.data import FLIGHTS
from passglm.results.store import Folder
from passglm_workers.errors import InputError, suggestion

Files = Iterator[tuple[str, pd.DataFrame]]


def write_sample(name: str, out: Folder) -> None:
    if name not in _LAKES:
        raise InputError(f"There is no sample {name!r}. {suggestion(name, _LAKES)}")
    out.require_usable("sample", (), lambda _: False, "a sample needs an empty folder")
    with out.saving("sample"):
        for partition, frame in _LAKES[name](np.random.default_rng(0)):
            (out / partition).write("part-0.parquet", frame.to_parquet(index=False))


def _flights(_: np.random.Generator) -> Files:
    for month, frame in pd.read_parquet(FLIGHTS).groupby("month"):
        yield f"month={month}", frame.drop(columns="month")


def _policies(rng: np.random.Generator, rows: int = 100_000) -> Files:
    regions, brands = {"capital": 0.35, "east": 0.0, "north": -0.2, "south": 0.1, "west": -0.05}, rng.normal(0, 0.2, 60)
    for number, year in enumerate(range(2022, 2027)):
        age, power, exposure = (
            18 + rng.gamma(4, 7, rows).clip(max=72).astype(int),
            rng.integers(40, 220, rows),
            rng.uniform(0.05, 1, rows).round(2),
        )
        region, brand = rng.choice([*regions], rows), _zipf(rng, len(brands), rows)
        eta = (
            -2.5
            + 0.9 * np.exp((18 - age) / 7)
            + 0.3 * np.log(power / 100)
            + brands[brand]
            + np.vectorize(regions.get)(region)
        )
        claims = rng.poisson(exposure * np.exp(eta))
        cost = 1_800 * (power / 100) ** 0.4 * np.where(region == "capital", 1.15, 1)
        severity = np.where(
            claims, rng.gamma(1.5 * claims.clip(1), cost / (1.5 * claims.clip(1))).round(2) + 0.01, np.nan
        )
        columns = {
            "policy": number * rows + np.arange(rows),
            "age": age,
            "power": power,
            "region": region,
            "brand": _labels("B", brand),
        }
        yield f"year={year}", pd.DataFrame(columns | {"exposure": exposure, "claims": claims, "severity": severity})


def _clicks(rng: np.random.Generator, rows: int = 60_000) -> Files:
    sites, ads = rng.normal(0, 0.4, 800), rng.normal(0, 0.3, 40)
    for number in range(14):
        day, seconds = datetime.date(2026, 12, 1) + datetime.timedelta(number), np.sort(rng.integers(86_400, size=rows))
        site, ad, position = _zipf(rng, len(sites), rows), _zipf(rng, len(ads), rows), rng.integers(1, 9, rows)
        device, seen = rng.choice(["desktop", "phone", "tablet"], rows, p=[0.3, 0.6, 0.1]), rng.poisson(2, rows)
        eta = -2.6 + sites[site] + ads[ad] - np.log(position) * np.where(device == "phone", 0.8, 0.4) - 0.1 * seen
        clicked = rng.logistic(size=rows) < eta - 0.25 * np.cos((seconds / 3_600 - 4) * np.pi / 12)
        columns = {
            "impression": number * rows + np.arange(rows),
            "time": pd.Timestamp(day) + pd.to_timedelta(seconds, "s"),
        }
        columns |= {"site": _labels("site", site), "ad": _labels("ad", ad), "device": device, "position": position}
        yield (
            f"day={day}",
            pd.DataFrame(columns | {"times_seen": np.where(rng.random(rows) < 0.1, np.nan, seen), "clicked": clicked}),
        )


def _zipf(rng: np.random.Generator, levels: int, rows: int) -> np.ndarray:
    chances = 1 / np.arange(1, levels + 1) ** 1.2
    return rng.choice(levels, rows, p=chances / chances.sum())


def _labels(prefix: str, codes: np.ndarray) -> np.ndarray:
    return np.array([f"{prefix}{code:03}" for code in range(codes.max() + 1)])[codes]


_LAKES: dict[str, Callable[[np.random.Generator], Files]] = {
    "flights": _flights,
    "policies": _policies,
    "clicks": _clicks,
}
