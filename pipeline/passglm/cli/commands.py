"""What each command does with its arguments."""

import sys
from collections.abc import Sequence
from typing import Any

import passglm
from passglm.api.fitting import results_folder
from passglm.api.using import loaded_fit
from passglm.data import FLIGHTS
from passglm.jobs.jobfile import OUTPUT_FLAGS, job_request, read_job, submitted_request
from passglm.model.options import require_flag
from passglm.request import CATALOG, Request
from passglm.results.listings import render_history, render_plan, render_statuses
from passglm.results.runs import latest
from passglm.results.store import FITS, SEGMENTS
from passglm.results.text import as_json as json_text
from passglm.results.text import printable

_DEMO: dict[str, Any] = {
    "formula": "late ~ carrier + origin + C(month) + hour + log(distance)",
    "source": str(FLIGHTS),
    "family": "binomial",
}


def fit(as_json: bool, dry_run: bool = False, **settings: Any) -> None:
    _execute(Request.of(settings), as_json, dry_run)


def demo(**settings: Any) -> None:
    fit(**_DEMO, **settings)


def run(job: str, as_json: bool, dry_run: bool = False, **settings: Any) -> None:
    written = read_job(job)
    flags = {name: written.get(name, False) for name in OUTPUT_FLAGS}
    for name, value in flags.items():
        require_flag(name, value)
    _execute(job_request(job, written, **settings), as_json or flags["json"], dry_run or flags["dry_run"])


def history(as_json: bool, **settings: Any) -> None:
    runs = passglm.history(**settings)
    _print({"runs": runs} if as_json else render_history(runs))


def predict(as_json: bool, **settings: Any) -> None:
    done = passglm.predict(**settings)
    _print(done if as_json else printable("Wrote {rows:,} rows, {null_rows:,} of them null, to {out}".format_map(done)))


def evaluate(fit: str, source: list[str], as_json: bool, against: Sequence[str] = (), **settings: Any) -> None:
    fits = [fit, *against]
    while len(source) > 1 and _is_fit(source[0], settings.get("endpoint")):
        fits.append(source.pop(0))
    evaluation = passglm.evaluate(fits, source, **settings)
    _print(evaluation.to_dict() if as_json else repr(evaluation))


def _is_fit(path: str, endpoint: str | None) -> bool:
    if path.startswith(CATALOG):
        return False
    folder = latest(results_folder(path, endpoint))
    return any(kind.manifest(folder) is not None for kind in (FITS, SEGMENTS))


def report(as_json: bool, out: str, source: Sequence[str] = (), **settings: Any) -> None:
    passglm.report(source=source or None, out=out, **settings)
    _print({"out": out} if as_json else f"Wrote {out}")


def export(fit: str, file: str, as_json: bool, segment: str | None = None, **settings: Any) -> None:
    loaded_fit(fit, settings.get("endpoint"), segment).export(file, **settings)
    _print({"out": file} if as_json else f"Wrote {file}")


def show(fit: str, as_json: bool, segment: str | None = None, endpoint: str | None = None) -> None:
    show_fit(passglm.load(fit, endpoint=endpoint) if segment is None else loaded_fit(fit, endpoint, segment), as_json)


def sample(as_json: bool, **settings: Any) -> None:
    passglm.sample(**settings)
    _print({"out": settings["out"]} if as_json else f"Wrote {settings['out']}")


def submit(source: list[str], as_json: bool, waits: bool = False, **settings: Any) -> None:
    from passglm.cluster import submission

    if len(source) == 1 and (source[0].endswith(".toml") or "formula" not in settings):
        request = submitted_request(source[0], None, **settings)
    else:
        request = submitted_request(settings.pop("formula", None), source, **settings)
    job, notes = submission.submit(request)
    warn(notes)
    if waits:
        print(f"passglm: submitted {job}", file=sys.stderr, flush=True)
        wait(job, as_json, scheduler=request.scheduler)
    else:
        _print({"id": job, "notes": notes} if as_json else job)


def status(job: str | None, as_json: bool, **settings: Any) -> None:
    found = passglm.status(job, **settings)
    _print((found if job else {"jobs": found}) if as_json else render_statuses([found] if job else found))


def wait(job: str, as_json: bool, **settings: Any) -> None:
    show_fit(passglm.wait(job, **settings), as_json)


def cancel(job: str, as_json: bool, **settings: Any) -> None:
    found = passglm.cancel(job, **settings)
    _print(found if as_json else render_statuses([found]))


def _execute(request: Request, as_json: bool, dry_run: bool) -> None:
    from passglm.driver.preview import preview
    from passglm.driver.run import run_job

    if dry_run:
        plan = preview(request)
        _print(plan if as_json else render_plan(plan))
    else:
        show_fit(run_job(request), as_json)


def show_fit(fit: passglm.Fit, as_json: bool) -> None:
    _print(fit._record if as_json else fit.summary())
    warn(fit.warnings if as_json else [])


def warn(warnings: list[str]) -> None:
    for warning in warnings:
        print(f"passglm: warning: {printable(warning)}", file=sys.stderr)


def _print(value: str | dict[str, Any]) -> None:
    print(value if isinstance(value, str) else json_text(value), flush=True)
