"""Fitting, running a job, and loading the results."""

import datetime
import os
from typing import Any

from passglm.jobs.jobfile import job_request, read_job
from passglm.model.options import Access, Options, Priors
from passglm.request import Path, Request, folder_path
from passglm.results import runs
from passglm.results.fit import Fit
from passglm.results.segments import stored_result
from passglm.results.store import Folder
from passglm_workers.errors import InputError


def fit(
    formula: str,
    source: Any,
    *,
    family: str,
    link: str | None = None,
    offset: str | None = None,
    weights: str | None = None,
    trials: str | None = None,
    power: float | None = None,
    df: float | None = None,
    where: str | None = None,
    allow_missing: bool = False,
    prior: Priors = None,
    errors: str = Options.errors,
    method: str = Options.method,
    degree: int | None = None,
    radius: float | None = None,
    step: float | None = None,
    tolerance: float | None = None,
    draws: int = Options.draws,
    witnesses: int | None = None,
    seed: int = Options.seed,
    scheduler: Any = None,
    out: Path | None = None,
    endpoint: str | None = None,
    table_version: int | str | None = None,
    require_success: bool = False,
    date: datetime.date | str | None = None,
    by: str | None = None,
) -> Any:
    """Fit a generalized linear model and sample its posterior. Returns a `Fit`.

    Args:
        formula: Such as ``"claims ~ age + region"``.
        source: A Parquet file, folder or glob, or a Delta or Iceberg table, as a path or a URI; a list of those;
            a pandas or Dask frame; or an Arrow table.
        family: ``binomial``, ``poisson``, ``negative_binomial``, ``gaussian``, ``gamma``, ``inverse_gaussian``,
            ``tweedie``, ``huber``, ``student_t`` or ``cauchy``.
        link: By default R's: ``logit``, ``log``, ``identity``, ``inverse`` for gamma.
        offset: A column or expression added to the linear predictor, such as ``"log(exposure)"``.
        weights: A column of prior weights, as in R's ``glm``.
        trials: For ``binomial``, the column of trials of which the response counts the successes.
        power: The variance power of ``tweedie``; by default 1.5.
        df: The degrees of freedom of ``student_t``; by default 4.
        where: Keeps the rows for which an expression holds, such as ``"exposure > 0"``.
        allow_missing: Fit even if null predictors drop more than half of the rows.
        errors: ``model``, ``quasi``, ``robust`` or ``cluster:COLUMN``. The draws follow the choice.
        prior: ``"DIST"`` or ``"NAME=DIST"``, a list of those, or a mapping from names to distributions.
        method: ``auto``, or one paper's method alone: ``chebyshev`` or ``isgd``.
        degree: Of the ``chebyshev`` polynomial; by default 2.
        radius: The ``chebyshev`` polynomial follows the loss on [-radius, radius]; by default 4.
        step: The starting step of the ``isgd`` chains; by default 1 over the number of columns.
        tolerance: How far a mode may be from the exact one, in posterior sd; by default 0.05, and 1 under ``isgd``.
        draws: The least number of posterior draws.
        witnesses: The number of rows kept to check the approximation. Smaller data is fitted exactly.
        seed: The same seed gives the same answer on any number of workers.
        scheduler: A Dask scheduler's address or a ``Client``. By default the active client, or else local threads.
        out: A folder to save the fit in. It is checked before any row is read.
        endpoint: The URL of an S3-compatible server.
        table_version: A Delta table's version, or an Iceberg table's snapshot, tag or branch; by default the latest.
        require_success: Take only the partitions that have a ``_SUCCESS`` file.
        date: What ``today()`` is in `where`.
        by: A column or expression. Each of its values gets a model of its own, and the result is `Segments`.

    Raises:
        InputError: The data, the model or an option cannot be used as given.
        ConvergenceError: The promised accuracy was not reached.
        TransientError: A store or a cluster failed, or a file changed meanwhile.
    """
    return _execute(Request.of(locals()))


def run(job: Path, *, date: datetime.date | str | None = None, relearn: bool = False, scheduler: Any = None) -> Any:
    """Run a job file, reading only what changed since its last run.

    Args:
        job: A TOML file whose keys are the options of `fit`, with ``source`` and ``state``.
        date: What ``today()`` is in the job's filter.
        relearn: Start afresh, with new reference levels, knots, cuts and pooling.
        scheduler: In place of the file's own.
    """
    if (written := read_job(job)).get("dry_run"):
        raise InputError(f"{job} sets dry_run, so there is no fit to return. Remove it, or use the command line.")
    return _execute(job_request(job, written, relearn, date=date, scheduler=scheduler))


def _execute(request: Request) -> Fit:
    from passglm.driver.run import run_job  # the numerical libraries load only for a fit

    return run_job(request)


def load(folder: Path, *, endpoint: str | None = None) -> Any:
    """Read the `Fit` or `Segments` that `save` or ``--out`` wrote, or a job's latest run from its ``out`` or file."""
    return stored_result(runs.latest(results_folder(folder, endpoint)))


def history(folder: Path, *, last: int | None = None, endpoint: str | None = None) -> list[dict[str, Any]]:
    """A job's runs, the oldest first, with how far each coefficient moved in sd. Give its ``out`` or its file."""
    return runs.history(results_folder(folder, endpoint), last)


def results_folder(folder: Path, endpoint: str | None) -> Folder:
    path = folder_path("folder", folder)
    if path.endswith(".toml") and os.path.isfile(path):
        job = read_job(path)
        path, endpoint = folder_path("out", job.get("out")), endpoint or job.get("endpoint")
    return Folder(path, Access(endpoint).endpoint)
