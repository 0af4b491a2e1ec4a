"""A job file: TOML whose keys are the options of `fit`."""

import glob
import hashlib
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from passglm.request import SETTINGS, Request, folder_path
from passglm.storage import is_pattern
from passglm_workers.errors import InputError, one_line, suggestion
from passglm_workers.reading.stores import is_remote

#: Keys that concern the command line alone.
OUTPUT_FLAGS = ("json", "dry_run")
_KEYS = (*SETTINGS, "state", *OUTPUT_FLAGS)
_MOST_BYTES = 16 << 20


def read_job(file: str | os.PathLike[str]) -> dict[str, Any]:
    """Its settings, with the paths made absolute."""
    path, settings = Path(os.path.expanduser(file)).absolute(), {}
    for written, value in _parse(path).items():
        key = written.replace("-", "_")
        if key not in _KEYS:
            advice = "Keys stand at the top, under no [heading]." if isinstance(value, dict) else ""
            raise InputError(f"{path} has the unknown key {written!r}. {advice or suggestion(key, _KEYS)}")
        if key in settings:
            raise InputError(f"{path} sets {key} twice. Remove one.")
        settings[key] = value
    for key in settings.keys() & {"out", "state"}:
        settings[key] = _beside(path, key, settings[key])
    if "source" in settings:
        sources = (
            settings["source"] if isinstance(settings["source"], list) and settings["source"] else [settings["source"]]
        )
        settings["source"] = [_beside(path, "source", source) for source in sources]
    return settings


def job_request(
    file: str | os.PathLike[str], written: dict[str, Any], relearn: bool = False, **overrides: Any
) -> Request:
    settings = written | {key: value for key, value in overrides.items() if value is not None}
    settings = {key: value for key, value in settings.items() if key not in OUTPUT_FLAGS}
    given = settings.pop("state", None)
    state = given or default_state(folder_path("out", settings.get("out", file)), settings.get("endpoint"))
    return Request.of(
        settings, state=folder_path("state", state), has_default_state=not given, relearn=relearn, keeps_runs=True
    )


def submitted_request(job: str | os.PathLike[str], source: Any, relearn: bool = False, **options: Any) -> Request:
    """From a job file, or from a formula and a source."""
    if source is None:
        if (written := read_job(job)).get("dry_run"):
            raise InputError(f"{job} sets dry_run. Remove it, or see the plan with `passglm run`.")
        return job_request(job, written, relearn, **options)
    state = options.pop("state", None)
    return Request.of(
        {"formula": job, "source": source, **options}, state=state and folder_path("state", state), relearn=relearn
    )


def default_state(out: str, endpoint: str | None) -> str:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    place = f"{endpoint or ''} {out}" if is_remote(out) else os.path.realpath(out)
    return os.path.abspath(os.path.join(home, "passglm", hashlib.sha256(os.fsencode(place)).hexdigest()[:24]))


def _parse(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is over {_MOST_BYTES >> 20} MB, so it is no job file. To fit data, use `fit`.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read the job file {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"The job file {path} is not in the UTF-8 encoding (see byte {error.start}). Save it as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'The job file {path} is not valid TOML: {one_line(error)}. Write each line as key = "text" with straight '
            "quotes and plain spaces, or in 'single quotes' if it has backslashes, and save the file as UTF-8."
        ) from None


def _beside(job: Path, key: str, path: Any) -> str:
    if not (isinstance(path, str) and path):
        raise InputError(f"In {job}, {key} must be a path in quotes, not {path!r}.")
    if re.search(r"[\x00-\x1f]", path):
        raise InputError(f"In {job}, {key} is {path!r}: a backslash starts an escape. Write / or use 'single quotes'.")
    if is_remote(path):
        return path
    path = os.path.expanduser(path)
    is_glob = key == "source" and is_pattern(path) and not (job.parent / path).exists()
    return os.path.join(glob.escape(str(job.parent)) if is_glob else job.parent, path)
