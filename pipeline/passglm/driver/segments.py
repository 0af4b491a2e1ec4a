"""One model for each value of a column. The segments go through the six steps together, and share each read."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import numpy as np

from passglm.driver.job import MAX_CHECKS, Job, Randomness
from passglm.driver.pilot import run_chains
from passglm.driver.reader import Reader
from passglm.driver.state import State
from passglm.driver.surveyor import LakeSurveyor
from passglm.lake.frames import as_argument
from passglm.lake.plan import runs
from passglm.model.transforms import Transforms
from passglm.reducer.reducer import Answer, Reducer
from passglm.results.assemble import stored_columns, written
from passglm.results.fit import Fit
from passglm.results.segments import Segments
from passglm_workers.design.encoding import row_bytes
from passglm_workers.errors import ConvergenceError, InputError, PassglmError
from passglm_workers.sample import draw_sample
from passglm_workers.segments import Found, Split, add_segments, by_segment
from passglm_workers.summaries.selection import Quota
from passglm_workers.summaries.summarize import Guide, summarize
from passglm_workers.summaries.summary import Summary
from passglm_workers.survey import Labels

MAX_SEGMENTS = 5_000
# All segments' rows that are kept at one time, short of leaving one too few.
_KEPT_BYTES, _LEAST_KEPT = 160 << 20, 2_000
_SHARD_ROWS = 1_000_000

#: Asks for reads by giving each one's argument, is sent their results, and returns the fit.
Steps = Generator[Any, list[Any], Fit]


def fit_segments(job: Job) -> Segments:
    assert job.options.by
    by, surveyor = (
        job.lake.expression(job.options.by),
        LakeSurveyor(job.lake, job.executor, job.progress, pretends=False),
    )
    columns = {name: job.lake.column(name) for name in by.columns} | job.design.columns
    by.kind(columns)
    if not by.columns:
        raise InputError(f"--by needs a column, and {by.text!r} names none.")
    transforms = Transforms([by], None, surveyor, {})
    split = stored_columns({name: columns[name] for name in by.columns})
    split |= {"by": written([by])[0], "transforms": transforms.learned}
    by = transforms.single(by)
    (labels,) = surveyor([(by, True)])
    assert isinstance(labels, Labels)
    job.reader.count(surveyor.values_decoded / len(columns))
    sizes = dict(zip(labels.table["label"].to_pylist(), labels.table["rows"].to_pylist(), strict=True))
    if not 0 < len(sizes) <= MAX_SEGMENTS:
        raise InputError(
            f"{by.text!r} has {len(sizes):,} values, and --by needs from 1 to {MAX_SEGMENTS:,}. Use cut() or pool()."
        )
    kept = min(job.most_rows, max(_KEPT_BYTES // row_bytes(job.design) // len(sizes), _LEAST_KEPT))
    going = {label: _steps(job, sizes[label], kept) for label in sorted(sizes, key=_natural)}
    asked, ended = {label: next(steps) for label, steps in going.items()}, dict[str, Fit | str]()
    task: Callable[..., Any] = draw_sample
    while asked:
        found = _read(job, Split(job.design, by, columns, task, asked))
        for label in list(asked):
            job.progress.show("fitting the segments", f"{len(ended):,} of {len(going):,}")
            try:
                own = found.pop(label)
                asked[label] = going[label].throw(own) if isinstance(own, InputError) else going[label].send(own)
            except (StopIteration, InputError, ConvergenceError) as end:
                ended[label] = str(end) if isinstance(end, PassglmError) else end.value
                del asked[label]
        task = summarize
    if not any(isinstance(each, Fit) for each in ended.values()):
        label = next(iter(going))
        raise InputError(f"No segment could be fitted. For {label!r}: {ended[label]}")
    left_out = job.lake.rows + job.lake.skipped_rows - sum(sizes.values())
    return Segments.of(split, {label: ended[label] for label in going}, job.reader.passes, left_out, job.lake.sources)


def _natural(label: str) -> tuple[float, str]:
    return float(label) if label.removeprefix("-").replace(".", "", 1).isdecimal() else np.inf, label


def _read(job: Job, split: Split) -> Found:
    graph, seed = job.executor.graph(), (*job.seed(Randomness.WITNESSES), round(1_000 * job.reader.passes))
    shards, shared = runs(job.lake.row_groups, _SHARD_ROWS), graph.constant(split)
    arguments = (as_argument(shard, list(split.columns), job.executor) for shard in shards)
    tasks = [graph.add(by_segment, shard, shared, (*seed, number)) for number, shard in enumerate(arguments)]
    job.progress.show("summarizing")
    job.reader.count(job.lake.rows)
    return job.executor.compute(graph, [graph.reduce(add_segments, job.design, tasks)])[0]


def _steps(whole: Job, rows: int, kept: int) -> Steps:
    """The first read draws a sample, which is all of a small segment. Later ones summarize a large one."""
    reader = Reader(whole.lake, whole.design, whole.executor, whole.progress)
    job = replace(
        whole,
        lake=replace(whole.lake, skipped_rows=0),
        reader=reader,
        reducer=Reducer(whole.model, whole.options, whole.local),
    )
    summary = reader.holding(*reader.standardized([(yield min(kept / rows, 1))], None))
    chains = run_chains(summary.witnesses.rows, summary.tally, job.design, job.local, job.seed(Randomness.CHAINS))
    state = State((), summary.layout, job.reducer.steer([summary], None, chains.centre)[0], chains.report)
    for _ in range(MAX_CHECKS):
        if rows > kept:
            (summary,) = yield _guide(state, summary, rows, 0 if job.design.family.quadratic else kept)
            state.layout = summary.layout
        outcome = job.reducer.conclude([summary], state.centre)
        if isinstance(outcome, Answer):
            reader.count(whole.reader.passes * (whole.lake.rows + whole.lake.skipped_rows))
            return job.finish(outcome, outcome.laplace.mode.point, outcome.error_sd, state.chains)
        state.centre, suspicion = outcome.centre, outcome.suspicion
        state.focus += outcome.focus
    raise suspicion or ConvergenceError("Its error stayed above the tolerance. Fit it alone, with --where.")


def _guide(state: State, last: Summary, rows: int, budget: int) -> Guide:
    quota = Quota.of(budget / rows, budget, rows, state.layout.width)
    centre, squares = state.centre, last.tally.squares * rows / last.tally.rows
    return Guide(state.layout, centre.theta, centre.family, centre.level, squares, state.recent_focus, quota)
