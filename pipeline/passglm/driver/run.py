"""Sets up a job, and hands it to its method."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from passglm.chebyshev.estimator import fit_chebyshev
from passglm.driver.isgd import fit_isgd
from passglm.driver.job import Job, reducer_for
from passglm.driver.progress import Listener, Progress
from passglm.driver.reader import Reader
from passglm.driver.routes import fit_default
from passglm.driver.segments import fit_segments
from passglm.driver.surveyor import LakeSurveyor
from passglm.executor import LostWork, connect, threads
from passglm.jobs.incremental import IncrementalJob
from passglm.jobs.ledger import Ledger
from passglm.jobs.memory import Memory
from passglm.lake.listing import list_lake
from passglm.model.family import build_family
from passglm.model.formula import build_model, require_known_columns
from passglm.model.options import Options
from passglm.model.priors import parse_priors
from passglm.request import Request, source_paths
from passglm.results import runs
from passglm.results.fit import Fit
from passglm.results.store import FITS, SEGMENTS, Folder
from passglm_workers.errors import InputError
from passglm_workers.reading.files import Changed
from passglm_workers.reading.stores import is_remote
from passglm_workers.runtime import numerics

_METHODS: dict[str, Callable[[Job], Fit]] = {"auto": fit_default, "chebyshev": fit_chebyshev, "isgd": fit_isgd}
# With a state, another attempt costs only the files that changed meanwhile.
_ATTEMPTS = 3
# A job that reads no more than it must passes its check narrowly, night after night, so it aims inside the tolerance.
_NIGHTLY_MARGIN = 0.75


def run_job(request: Request, listener: Listener | None = None, attempts: int = _ATTEMPTS) -> Any:
    """A `Fit`, or with `by` the `Segments`."""
    try:
        with open_job(request, listener) as job:
            method = fit_segments if request.options.by else _METHODS[request.options.method]
            return _saved(method(job), job, request)
    except (Changed, LostWork) as error:
        if attempts == 1 or (isinstance(error, Changed) and request.state is None):
            raise
    except InputError:
        if request.state:
            Ledger(Folder(request.state, request.access.endpoint)).forget_deleted()
        raise
    return run_job(request, listener, attempts - 1)


def _saved(fit: Any, job: Job, request: Request) -> Any:
    job.progress.show("saving")
    about = job.memory.conclude(fit) if isinstance(job, IncrementalJob) else {}
    if request.keeps_runs:
        fit = fit._as_run(None if request.out is None else Folder(request.out, request.access.endpoint), about)
    elif request.out:
        fit = fit._as_run(None, about) if about else fit
        fit.save(request.out, endpoint=request.access.endpoint)
    if isinstance(job, IncrementalJob):
        job.memory.save()  # only now, so that the notes of a run that is killed are given again
    return fit


def require_model(options: Options) -> None:
    """A mistake in these is refused before the lake is listed."""
    build_family(options), parse_priors(options.priors)


def require_folders(request: Request, sources: Sequence[str]) -> None:
    if request.out:
        single = SEGMENTS if request.options.by else FITS
        require_writable = runs.require_writable if request.keeps_runs else single.require_writable
        require_writable(Folder(request.out, request.access.endpoint), sources)
    if request.state:
        Ledger(Folder(request.state, request.access.endpoint)).require_usable(sources, request.out)


@contextmanager
def open_job(request: Request, listener: Listener | None = None, *, dry: bool = False) -> Iterator[Job]:
    """Step 1: lists the lake, and builds the model. A `dry` job reads no row and writes nothing."""
    options, access = request.options, request.access
    require_model(options)
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(listener))
        stack.enter_context(numerics())
        local = stack.enter_context(threads(remote=any(map(is_remote, source_paths(request.source)))))
        executor = stack.enter_context(connect(request.scheduler, local))
        progress.show("planning")
        lake = list_lake(request.source, executor, access, options.text).with_rows()
        require_folders(request, lake.sources)
        require_known_columns(options.formula, lake)
        lake = lake.filtered(options.where, access.today, executor)
        surveyor, memory = LakeSurveyor(lake, executor, progress, pretends=dry), None
        build = partial(build_model, options, lake, surveyor)
        if request.state:
            ledger = Ledger(Folder(request.state, access.endpoint), read_only=dry)
            stack.enter_context(ledger.locked(waits=request.waits_for_state))
            memory = Memory.recall(ledger, request, lake, build)
        model = memory.model if memory else build()
        if memory and (name := memory.record.get("integrated")):
            model = model.holding(name)
        reader = Reader(lake, model.design, executor, progress)
        reader.count(surveyor.values_decoded / len(model.design.columns))
        aims = replace(options, tolerance=_NIGHTLY_MARGIN * options.allowed_error) if memory else options
        parts = options, lake, model, reader, reducer_for(model, aims, local), executor, local, progress
        yield IncrementalJob(*parts, memory) if memory else Job(*parts)
