"""Hands a job to a cluster, and follows it from any client."""

import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import distributed

from passglm.cluster import board, probes
from passglm.cluster.connection import ask_workers, client_for, patience, require_ready, require_visible
from passglm.cluster.driver import digest, drive
from passglm.driver.progress import Progress
from passglm.jobs.jobfile import default_state
from passglm.request import CATALOG, Request, source_paths
from passglm.results import runs
from passglm.results.fit import Fit
from passglm.results.segments import stored_result
from passglm.results.store import Folder
from passglm.results.text import printable
from passglm.storage import absolute
from passglm_workers import errors
from passglm_workers.errors import InputError, PassglmError, TransientError
from passglm_workers.reading.stores import is_remote

_POLL = (0.02, 0.5)


def submit(request: Request) -> tuple[str, list[str]]:
    """The job's id, and what the user should know about it."""
    sources = list(map(absolute, source_paths(request.source)))
    if not sources:
        raise InputError("A submitted job outlives this process, so its source must be a path or a URI.")
    if request.out is None:
        raise InputError("A submitted job needs `out`, a folder or URI for its result that all workers share.")
    with client_for(request.scheduler) as client:
        require_ready(client)
        require_visible(client, [path for path in sources if not path.startswith(CATALOG)], request.access.endpoint)
        if request.has_default_state:
            request = replace(request, state=_on_a_worker(client, default_state, request.out, request.access.endpoint))
        request = replace(
            request, source=sources, scheduler=None, access=replace(request.access, date=request.access.today)
        )
        for other in board.statuses(client) if not request.keeps_runs else ():
            if other["out"] == request.out and other["state"] in (board.QUEUED, board.RUNNING):
                raise InputError(
                    f"The job {other['id']} is still to write to {request.out}. Cancel it, or choose another out."
                )
        _on_a_worker(client, _require_acceptable, request)
        request, notes = _with_shared_folders(client, request)

        job = uuid.uuid4().hex[:8]
        about = {"formula": request.options.formula, "out": request.out, "endpoint": request.access.endpoint}
        board.forget_old(client)
        board.post(client, job, "about", about | {"submitted": time.time(), "notes": notes})
        future = client.submit(drive, job, request, key=board.task_key(job))
        distributed.fire_and_forget(future)
        _wait_until(lambda: future.done() or board.task_state(client, job) is not None)
        board.post(client, job, "accepted", True)
        future.release()
    return job, notes


def _wait_until(holds: Callable[[], bool]) -> None:
    """For a message to reach the scheduler, before the client closes."""
    deadline = time.monotonic() + patience()
    while not holds():
        if time.monotonic() > deadline:
            raise TransientError(f"The Dask scheduler did not confirm in {patience():g} s. Look at `passglm status`.")
        time.sleep(_POLL[0])


def _require_acceptable(request: Request) -> None:
    """What can be refused without the lake."""
    from passglm.driver.run import require_folders, require_model

    require_model(request.options)
    require_folders(request, request.source)


def _with_shared_folders(client: distributed.Client, request: Request) -> tuple[Request, list[str]]:
    """The driver can be on any worker, and on another after a fault."""
    out, state = (Folder(path or "", request.access.endpoint) for path in (request.out, request.state))
    if reason := _not_shared(client, out, with_client=True):
        raise InputError(f"The workers do not share {out}: {reason}. Give a folder that all of them mount, or a URI.")
    if request.state and (reason := _not_shared(client, state, with_client=False)):
        note = f"The workers do not share the state {state}: {reason}. So the job starts afresh, and keeps no state."
        return replace(request, state=None), [note]
    return request, []


def _not_shared(client: distributed.Client, folder: Folder, *, with_client: bool) -> str | None:
    if is_remote(folder.path):
        return None
    name = f"probe-{uuid.uuid4().hex}.tmp"
    _on_a_worker(client, probes.leave, folder, name)
    try:
        if blind := [
            worker for worker, has in ask_workers(client, probes.has, folder, name).items() if has is not True
        ]:
            return f"{blind[0]} does not see what another writes there"
        disks = set(ask_workers(client, probes.private_disk, folder).values())
        if with_client and None not in disks and not probes.has(folder, name):
            return f"it lies on the own disk of {', '.join(disks)}, which this client does not see"
        return None
    finally:
        ask_workers(client, folder.remove, name)


def _on_a_worker(client: distributed.Client, question: Callable[..., Any], *arguments: Any) -> Any:
    for worker in client.nthreads():
        for answer in ask_workers(client, question, *arguments, workers=[worker]).values():
            if isinstance(answer, BaseException):
                raise answer
            return answer
    raise TransientError(f"No worker answered in {patience():g} s. Check the cluster, and try again.")


def status(job: str | None, scheduler: Any) -> Any:
    with client_for(scheduler) as client:
        return board.statuses(client) if job is None else board.status(client, job)


def wait(job: str, scheduler: Any, timeout: float | None) -> Fit:
    start = staffed = time.monotonic()
    pause = _POLL[0]
    with client_for(scheduler) as client, Progress() as progress:
        while (now := board.status(client, job))["state"] in (board.QUEUED, board.RUNNING):
            if timeout is not None and time.monotonic() - start >= timeout:
                raise TransientError(f"The job {job} is still {now['state']} after {timeout:g} s. It goes on.")
            staffed = time.monotonic() if now["state"] == board.RUNNING or client.nthreads() else staffed
            if time.monotonic() - staffed > patience():
                raise TransientError(
                    f"The cluster has had no workers for {patience():g} s. The job {job} goes on once one starts."
                )
            progress.show(printable(now["stage"] or now["state"]), f"{now['passes']:.2f} passes")
            time.sleep(pause)
            pause = min(1.2 * pause, _POLL[1])
        if now["state"] == board.CANCELLED:
            raise PassglmError(f"The job {job} was cancelled.")
        if now["state"] == board.FAILED:
            kinds = {kind.__name__: kind for kind in (InputError, errors.ConvergenceError, TransientError)}
            raise kinds.get(now["error_kind"], PassglmError)(now["error"])
        try:
            return _result(now)
        except InputError:  # this machine need not mount what the workers do
            if not client.nthreads():
                raise
            return _on_a_worker(client, _result, now)


def _result(status: dict[str, Any]) -> Fit:
    out = Folder(status["out"], status["endpoint"])
    fit = stored_result(runs.folder_of(out, status["run"]) if status["run"] else out)
    if digest(fit) != status["digest"]:
        raise InputError(f"The result of the job {status['id']} in {out} has been replaced by another fit.")
    return fit


def cancel(job: str, scheduler: Any) -> dict[str, Any]:
    with client_for(scheduler) as client:
        if board.status(client, job)["state"] in (board.QUEUED, board.RUNNING):
            board.cancel(client, job)
        return board.status(client, job)
