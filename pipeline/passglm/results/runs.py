"""A job's results: an immutable folder for each run, and a pointer to the latest."""

import datetime
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from passglm.results.store import FITS, SEGMENTS, Folder, Format
from passglm_workers.errors import InputError

POINTER = Format("latest", 1)
_RUNS = "runs"
_RUN = re.compile(r"\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{6}")


def new_name() -> str:
    """Names sort by time."""
    return f"{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%f}Z-{uuid.uuid4().hex[:6]}"


def require_writable(out: Folder, sources: Sequence[str]) -> None:
    has_run = POINTER.manifest(out) is not None  # a run replaces nothing, so it may stand beside other files

    def is_ours(name: str) -> bool:
        if name == _RUNS and not has_run:
            return all(map(_RUN.fullmatch, (out / name).names()))
        return has_run or name == POINTER.manifest_name

    out.require_usable("runs", sources, is_ours, "a job needs an empty folder or one with its earlier runs")


def folder_of(out: Folder, name: str) -> Folder:
    return out / _RUNS / name


def publish(out: Folder, name: str, record: dict[str, Any], arrays: dict[str, Any], stored: Format = FITS) -> None:
    stored.write(folder_of(out, name), record, arrays, ())
    with out.saving("runs"):
        out.write(POINTER.manifest_name, json.dumps({**POINTER.stamp, "run": name}).encode())


def latest(out: Folder) -> Folder:
    """The run that the pointer names. A folder without one stands for itself."""
    pointer = POINTER.manifest(out)
    if pointer is None:
        return out
    POINTER.require_version(pointer, out)
    if not _RUN.fullmatch(str(pointer.get("run"))):
        raise InputError(
            f"{out}/{POINTER.manifest_name} is damaged. Run the job again, or give a folder under {_RUNS}."
        )
    return folder_of(out, pointer["run"])


def history(out: Folder, last: int | None) -> list[dict[str, Any]]:
    """The finished runs, the oldest first, each compared with the one before."""
    runs: list[dict[str, Any]] = []
    records = _records(out)
    name, record = next(records, ("", {}))
    if not name:
        raise InputError(f"{out} holds no finished run. Give the `out` of a job that has run, or the job's file.")
    while name and len(runs) != last:
        earlier_name, earlier = next(records, ("", {}))
        with FITS.reading(folder_of(out, name)):
            runs.append({"run": name, **_changes(record, earlier)})
        name, record = earlier_name, earlier
    return runs[::-1]


def _records(out: Folder) -> Any:
    for name in filter(_RUN.fullmatch, reversed((out / _RUNS).names())):
        if record := record_in(folder_of(out, name)):
            yield name, record


def record_in(folder: Folder) -> dict[str, Any]:
    """Segments come as one fit, and a run that was killed as nothing."""
    for stored in (FITS, SEGMENTS):
        if manifest := stored.manifest(folder):
            stored.require_version(manifest, folder)
            with stored.reading(folder):
                return manifest[stored.noun] if stored is FITS else _as_one(manifest[stored.noun])
    return {}


def _as_one(record: dict[str, Any]) -> dict[str, Any]:
    fits = record["segments"]
    named = {f"{label}: {name}": own for label, fit in fits.items() for name, own in fit["coefficients"].items()}
    totals = {
        "rows": sum(fit["rows"] for fit in fits.values()),
        "error_sd": max(fit["error_sd"] for fit in fits.values()),
    }
    return next(iter(fits.values())) | record | totals | {"coefficients": named}


def _changes(record: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    now, then = record["coefficients"], earlier.get("coefficients", record["coefficients"])
    moves = {name: (now[name]["mode"] - then[name]["mode"]) / (now[name]["se"] or 1) for name in now if name in then}
    return {
        **{key: record[key] for key in ("date", "rows", "passes", "error_sd")},
        "notes": record["job"]["notes"],
        "modes": {name: values["mode"] for name, values in now.items()},
        "moved_sd": dict(sorted(moves.items(), key=lambda pair: -abs(pair[1]))) if earlier else {},
        "new": [name for name in now if name not in then],
        "gone": [name for name in then if name not in now],
    }
