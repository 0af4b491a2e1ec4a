"""A whole job, from the flat settings that Python, the command line and job files share."""

import os
from dataclasses import dataclass, fields
from typing import Any

from passglm.model.options import Access, Options, prior_texts, require_flag
from passglm.storage import absolute
from passglm_workers.errors import InputError, suggestion
from passglm_workers.reading.stores import checked, is_remote, require_no_key

Path = str | os.PathLike[str]

#: How a source names an Iceberg table in a catalog.
CATALOG = "iceberg://"
_OPTIONS = [field.name for field in fields(Options) if field.name != "priors"]
_ACCESS = [field.name for field in fields(Access) if field.init]
SETTINGS = (*_OPTIONS, "prior", *_ACCESS, "source", "out", "scheduler")


@dataclass(frozen=True)
class Request:
    options: Options
    access: Access
    source: Any
    out: str | None = None
    scheduler: Any = None
    #: The folder of a job that reads only what changed.
    state: str | None = None
    has_default_state: bool = False
    #: A run that finds the state in use waits for it. Going ahead is safe too, and repeats the other's work.
    waits_for_state: bool = True
    relearn: bool = False
    #: `out` gathers a folder for each run, and is not replaced.
    keeps_runs: bool = False

    @classmethod
    def of(cls, settings: dict[str, Any], **more: Any) -> "Request":
        for name in settings:
            if name not in SETTINGS:
                raise InputError(f"There is no option {name!r}. {suggestion(name, SETTINGS)}")
        for name in ("source", "formula", "family"):
            if settings.get(name) is None:
                raise InputError(f"The job needs a {name}.")
        require_flag("relearn", more.get("relearn", False))
        options, access = (
            {name: settings[name] for name in names if name in settings} for names in (_OPTIONS, _ACCESS)
        )
        out = None if settings.get("out") is None else folder_path("out", settings["out"])
        model = Options(**options, priors=prior_texts(settings.get("prior")))
        return cls(
            model, Access(**access), settings["source"], out, scheduler_or_default(settings.get("scheduler")), **more
        )


def scheduler_or_default(scheduler: Any) -> Any:
    return scheduler or os.environ.get("PASSGLM_SCHEDULER") or None


def folder_path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InputError(f"{name} is a folder, so give a path and not {value!r}.")
    return absolute(checked(value))


def source_paths(source: Any) -> list[str]:
    """Empty for a frame or a table."""
    paths = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        return []
    paths = list(map(os.fspath, paths))
    for path in filter(is_remote, paths):
        require_no_key(path)
    return [path if path.startswith(CATALOG) else checked(path) for path in paths]
