"""The task that drives a submitted job from a worker."""

import hashlib
import json
import logging
import time
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

import distributed

from passglm.cluster import board
from passglm.cluster.executor import is_unwanted
from passglm.request import Request
from passglm.results.fit import Fit
from passglm_workers.errors import InputError, PassglmError, TransientError, one_line
from passglm_workers.stopping import checkpoint, obeying

# Nobody is there to submit the job again, so a transient failure is met with these pauses, in seconds.
_PAUSES = (2, 10, 60)
_POSTS_A_SECOND = 4


def drive(job: str, request: Request) -> None:
    """It leaves the worker's thread pool, so that its tasks can run there even if that has one thread."""
    with obeying(is_unwanted()), distributed.worker_client() as client:
        try:
            fit = _persevere(replace(request, scheduler=client, waits_for_state=False), _Poster(client, job))
        except CancelledError:
            raise distributed.Reschedule from None  # unless it was cancelled, it goes to another worker
        except Exception as error:
            known = isinstance(error, PassglmError)
            if not known:
                logging.getLogger("distributed.worker").exception("The passglm job %s failed", job)
            message = str(error) if known else f"{type(error).__name__}: {one_line(error)}. See the worker's log."
            board.conclude(
                client,
                job,
                board.FAILED,
                error=message,
                error_kind=(InputError if isinstance(error, InputError) else type(error)).__name__,
            )
        else:
            record = fit.to_dict()
            found = {
                "run": record["job"]["run"] if request.keeps_runs else None,
                "digest": digest(fit),
                "passes": fit.passes,
            }
            board.conclude(client, job, board.DONE, stage=None, progress=1.0, **found)


def digest(fit: Fit) -> str:
    return hashlib.sha256(json.dumps(fit.to_dict()).encode()).hexdigest()[:16]


def _persevere(request: Request, poster: "_Poster") -> Fit:
    poster("starting", 0.0, 0.0)
    from passglm.driver.run import run_job

    for pause in _PAUSES:
        try:
            return run_job(request, poster)
        except TransientError as error:
            poster(f"waiting to try again: {error}", 0.0, 0.0)
            for _ in range(4 * pause):
                checkpoint()
                time.sleep(1 / 4)
    return run_job(request, poster)


class _Poster:
    def __init__(self, client: distributed.Client, job: str) -> None:
        self._client, self._job, self._stage, self._time = client, job, "", 0.0

    def __call__(self, stage: str, progress: float, passes: float) -> None:
        if stage != self._stage or time.monotonic() > self._time + 1 / _POSTS_A_SECOND:
            self._stage, self._time = stage, time.monotonic()
            now: dict[str, Any] = {"state": board.RUNNING, "stage": stage, "progress": progress, "passes": passes}
            board.post(self._client, self._job, "progress", now)
