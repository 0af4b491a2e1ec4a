"""One model for each value of a column. The segments go through the six steps together, and share each read."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import numpy as np

from passglm.driver.job import Job, Randomness
from passglm.driver.reader import Reader
from passglm.driver.state import State
from passglm.driver.surveyor import LakeSurveyor
from passglm.lake.frames import as_argument
from passglm.lake.plan import runs
from passglm.model.priors import parse_priors, require_known_names, subjects_of
from passglm.reducer.reducer import Answer, Reducer
from passglm.results.fit import Fit
from passglm.results.segments import Segments
from passglm_workers.design.encoding import row_bytes
from passglm_workers.design.factors import require_short
from passglm_workers.errors import ConvergenceError, InputError, PassglmError
from passglm_workers.sample import draw_sample
from passglm_workers.segments import Found, Split, add_segments, by_segment
from passglm_workers.summaries.summarize import summarize
from passglm_workers.survey import Labels

MAX_SEGMENTS = 5_000
# All segments' rows that are kept at one time, short of leaving one too few.
KEPT_BYTES, _LEAST_KEPT = 160 << 20, 2_000
_SHARD_ROWS = 1_000_000

#: Asks for reads by giving each one's argument, is sent their results, and returns the fit.
Steps = Generator[Any, list[Any], Fit]


def fit_segments(job: Job) -> Segments:
    sizes, subjects = _sizes(job), dict[str, None]()
    kept = min(job.most_rows, max(KEPT_BYTES // row_bytes(job.design) // len(sizes), _LEAST_KEPT))
    going = {label: _steps(job, label, sizes[label], kept, subjects) for label in sorted(sizes, key=_natural)}
    asked, ended = {label: next(steps) for label, steps in going.items()}, dict[str, Fit | str]()
    task: Callable[..., Any] = draw_sample
    while asked:
        found = _read(job, Split(job.design, task, asked))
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
    parameter = job.design.family.parameter
    require_known_names(parse_priors(job.options.priors), subjects, parameter.name if parameter else None)
    left_out, by = job.lake.rows + job.lake.skipped_rows - sum(sizes.values()), job.model.written.by[0].text
    return Segments.of(by, {label: ended[label] for label in going}, job.reader.passes, left_out, job.lake.sources)


def _sizes(job: Job) -> dict[str, int]:
    """The rows of each segment."""
    by, surveyor = job.design.by, LakeSurveyor(job.lake, job.executor, job.progress, pretends=False)
    assert by
    (labels,) = surveyor([(by, True)])
    assert isinstance(labels, Labels)
    job.reader.count(surveyor.values_decoded / len(job.design.columns))
    if not len(labels.table):
        raise InputError(f"No row is left to fit: none has a value for {by.text!r} and passes any filter. Check both.")
    if len(labels.table) > MAX_SEGMENTS:
        raise InputError(
            f"{by.text!r} has {len(labels.table):,} values, and --by takes up to {MAX_SEGMENTS:,}. Use cut() or pool()."
        )
    require_short(labels.table["label"].combine_chunks(), repr(by.text))
    return dict(zip(labels.table["label"].to_pylist(), labels.table["rows"].to_pylist(), strict=True))


def _natural(label: str) -> tuple[float, str]:
    return float(label) if label.removeprefix("-").replace(".", "", 1).isdecimal() else np.inf, label


def _read(job: Job, split: Split) -> Found:
    graph, seed = job.executor.graph(), (*job.seed(Randomness.WITNESSES), round(1_000 * job.reader.passes))
    shards, shared = runs(job.lake.row_groups, _SHARD_ROWS), graph.constant(split)
    arguments = (as_argument(shard, list(job.design.columns), job.executor) for shard in shards)
    tasks = [graph.add(by_segment, shard, shared, (*seed, number)) for number, shard in enumerate(arguments)]
    job.progress.show("summarizing")
    job.reader.count(job.lake.rows)
    return job.executor.compute(graph, [graph.reduce(add_segments, job.design, tasks)])[0]


def _steps(whole: Job, label: str, rows: int, kept: int, subjects: dict[str, None]) -> Steps:
    """The first read draws a sample, which is all of a small segment. Later ones summarize a large one.

    It adds to `subjects` what a prior could name in this segment.
    """
    model, local = replace(whole.model, references=whole.references(label)), whole.local
    lake, reader = replace(whole.lake, skipped_rows=0), Reader(whole.lake, whole.design, local, whole.progress)
    job = Job(whole.options, lake, model, reader, Reducer(model, whole.options, local), local, local, whole.progress)
    sample = reader.holding(*reader.standardized([(yield min(kept / rows, 1))], None))
    state = State([()], sample.layout, *job.first_centre(sample), {0: sample})
    budget = 0 if job.design.family.quadratic else kept
    while True:
        if rows > kept:
            (summary,) = yield state.guide(budget / rows, budget, rows)
            state.add({0: summary}, job.design)
        subjects |= dict.fromkeys(subjects_of(job.reducer.coding(state.layout)))
        reader.count((whole.reader.passes - reader.passes) * (whole.lake.rows + whole.lake.skipped_rows))
        if isinstance(answer := job.check(state), Answer):
            return job.finish(answer, answer.laplace.mode.point, answer.error_sd, state.chains)
