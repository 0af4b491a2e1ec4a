"""A dry run: what a job would read, and the memory that it would take."""

from typing import Any

from passglm.driver.job import Job
from passglm.driver.run import open_job
from passglm.driver.segments import KEPT_BYTES
from passglm.executor import thread_count
from passglm.jobs.incremental import IncrementalJob
from passglm.request import Request, source_paths
from passglm_workers.design.encoding import row_bytes
from passglm_workers.reading.stores import is_remote

# Fitted to the peaks in docs/benchmarks.md: the libraries, each thread's batches, and what a store's reader fetches.
_BASE, _PER_THREAD, _PER_FETCH = 260 << 20, 110 << 20, 30 << 20
# The copies of the witnesses, of a square matrix besides the groups' own, and of the draws.
_WITNESS_COPIES, _SQUARES, _DRAW_COPIES = 4, 30, 3
#: Levels are unknown until the rows are read, so a second estimate is for a model this wide.
WIDE = 1_000


def preview(request: Request) -> dict[str, Any]:
    with open_job(request, dry=True) as job:
        lake, design = job.lake, job.design
        state = job.resumed() if isinstance(job, IncrementalJob) else None
        width = state.layout.width if state else design.guessed_width
        remote = any(map(is_remote, source_paths(request.source)))
        widths = [width] if state or not design.blocks or width >= WIDE else [width, WIDE]
        return {
            "sources": lake.sources,
            "tables": lake.tables,
            "date": lake.date,
            "files": len(lake.members),
            "row_groups": len(lake.row_groups),
            "rows": lake.rows,
            "skipped_rows": lake.skipped_rows,
            "rows_to_read": state.rows(state.unread) if state else lake.rows,
            "columns": {name: column.type_name for name, column in design.columns.items()},
            "memory": [{"coefficients": each, "mib": _memory(job, each, remote) >> 20} for each in widths],
            "state": request.state,
            "notes": job.memory.notes if isinstance(job, IncrementalJob) else [],
        }


def _memory(job: Job, width: int, remote: bool) -> int:
    if job.design.by:
        witnesses = min(job.lake.rows * row_bytes(job.design), KEPT_BYTES)
    else:
        witnesses = min(job.lake.rows, job.most_rows if job.is_small else job.budget(width)) * row_bytes(job.design)
    threads = thread_count(remote=remote) * (_PER_THREAD + remote * _PER_FETCH)
    squares = (len(job.plan(width)) + _SQUARES) * 8 * width**2
    return _BASE + threads + _WITNESS_COPIES * witnesses + squares + _DRAW_COPIES * 8 * width * job.options.draws
