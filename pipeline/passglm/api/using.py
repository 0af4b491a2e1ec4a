"""What is done with a fit and a lake."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from passglm.api.fitting import history, load, results_folder
from passglm.model.options import Access
from passglm.request import Path, folder_path, source_paths
from passglm.results.evaluation import Evaluation
from passglm.results.fit import Fit
from passglm.results.runs import POINTER
from passglm.results.segments import Segments
from passglm.results.store import Folder, write_file
from passglm_workers.errors import InputError, listed, suggestion

if TYPE_CHECKING:
    from passglm.scoring.scorer import Scorer

Fitted = Fit | Segments

_REPORTED_RUNS = 60


def predict(
    fit: Fitted | Path,
    source: Any,
    *,
    out: Path,
    keep: str | Sequence[str] = (),
    where: str | None = None,
    level: float = 0.9,
    scale: str = "response",
    interval: str = "mean",
    unseen: str = "error",
    scheduler: Any = None,
    **access: Any,
) -> dict[str, Any]:
    """Stream a lake through a fit, and write a row of Parquet for each of its rows. Returns the counts.

    `keep` names columns to copy, and a row for which `where` does not hold gets nulls. `access` is ``endpoint``,
    ``table_version``, ``require_success`` and ``date``, as for `fit`. The rest is as for `Fit.predict`.
    """
    from passglm.scoring.predict import predict_lake
    from passglm.scoring.wanted import Wanted

    lake, wanted = Access(**access), Wanted(level, scale, interval, unseen)
    scorer, folder = _loaded(fit, lake.endpoint)._scorer, Folder(folder_path("out", out), lake.endpoint)
    protected = [
        *scorer.first.record["sources"],
        *([] if isinstance(fit, Fitted) else [results_folder(fit, lake.endpoint).path]),
    ]
    return predict_lake(scorer, source, folder, protected, _several(keep), where, wanted, lake, scheduler)


def evaluate(
    fits: Fitted | Path | Sequence[Fitted | Path] | Mapping[str, Fitted | Path],
    source: Any,
    *,
    by: str | Sequence[str] = (),
    where: str | None = None,
    unseen: str = "error",
    scheduler: Any = None,
    **access: Any,
) -> Evaluation:
    """Measure one fit, or several on the same rows, in one read. `by` names columns for actual against expected."""
    if isinstance(fits, Segments) or not isinstance(fits, Mapping):
        fits = {
            f"fit {k}" if isinstance(fit, Fitted) else os.fspath(fit): fit for k, fit in enumerate(_several(fits), 1)
        }
    scorers = {str(name): _loaded(fit, access.get("endpoint"))._scorer for name, fit in fits.items()}
    return _evaluated(scorers, source, by=by, where=where, unseen=unseen, scheduler=scheduler, **access)


def _evaluated(
    scorers: "Mapping[str, Scorer]",
    source: Any,
    *,
    where: str | None,
    by: str | Sequence[str] = (),
    unseen: str = "error",
    scheduler: Any = None,
    **access: Any,
) -> Evaluation:
    from passglm.scoring.evaluate import evaluate_lake

    return Evaluation(evaluate_lake(scorers, source, _several(by), where, unseen, Access(**access), scheduler))


def report(
    fit: Fitted | Path, source: Any = None, *, out: Path, where: str | None = None, segment: Any = None, **options: Any
) -> None:
    """Write one HTML file about a fit. A job's ``out`` or file adds its history.

    Calibration is measured on `source`, with the options of `evaluate`; by default, on the fit's own lake.
    Of segments, `segment` names the one to report, which is measured on its own rows.
    """
    from passglm.explain.report import render_report
    from passglm.scoring.scorer import Scorer

    path, endpoint = folder_path("out", out), options.get("endpoint")
    if not path.lower().endswith((".html", ".htm")):
        raise InputError(f"A report is one file, so out must end in .html, and {path} does not.")
    loaded = loaded_fit(fit, endpoint, segment)
    record, evaluation, earlier = loaded.to_dict(), None, []
    scorers = {"fit": Scorer.of_own_rows(loaded._restored)}
    if source is not None:
        evaluation = _evaluated(scorers, source, where=where, **options)
        basis = f"Measured on {evaluation.rows:,} rows of {', '.join(source_paths(source)) or 'the given data'}"
        basis += f", where {where}." if where else "."
    elif record["sources"]:
        own = {"date": record["date"], "unseen": "null"} | options
        try:
            evaluation = _evaluated(scorers, record["sources"], where=where or record["where"], **own)
            basis = (
                f"Measured on {evaluation.rows:,} rows of the fit's own lake as it is now. New data is a harder test."
            )
        except InputError as error:
            basis = f"It was not measured on the fit's own lake. {error}"
    else:
        basis = "It was not measured, since the fit's rows were in memory. Give the report a source."
    if segment is None and not isinstance(fit, Fitted) and POINTER.manifest(results_folder(fit, endpoint)):
        earlier = history(fit, last=_REPORTED_RUNS, endpoint=endpoint)
    page = render_report(loaded, loaded._effects, evaluation.to_dict() if evaluation else None, basis, earlier)
    write_file(path, endpoint, page.encode(), (), b"Made by passglm")


def sample(name: str, out: Path, *, endpoint: str | None = None) -> None:
    """Write a lake to try things on: the real ``flights``, or the simulated ``policies`` or ``clicks``."""
    from passglm.samples import write_sample

    write_sample(name, Folder(folder_path("out", out), endpoint))


def loaded_fit(fit: Fitted | Path, endpoint: str | None, segment: Any = None) -> Fit:
    found = _loaded(fit, endpoint)
    if isinstance(found, Fit):
        if segment is not None:
            raise InputError("This is one fit, and has no segments. Leave --segment out.")
        return found
    if segment is None:
        raise InputError(f"This needs one fit, and not segments. Choose one with --segment: {listed(list(found))}.")
    if segment not in found:
        why = found.failures.get(str(segment)) or suggestion(str(segment), found)
        raise InputError(f"There is no fit for the segment {segment!r}. {why}")
    return found[segment]


def _loaded(fit: Fitted | Path, endpoint: str | None) -> Fitted:
    return fit if isinstance(fit, Fitted) else load(fit, endpoint=endpoint)


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
