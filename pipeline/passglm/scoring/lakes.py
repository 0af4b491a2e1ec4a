"""Opens a lake to be scored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from dask.task_spec import TaskRef

from passglm.driver.progress import Progress
from passglm.executor import Executor, Graph, connect, threads
from passglm.lake.lake import AllNull, Lake, Member
from passglm.lake.listing import list_lake
from passglm.model.options import Access
from passglm.request import scheduler_or_default, source_paths
from passglm.scoring.scorer import Scorer
from passglm_workers.reading.columns import Column, Kind
from passglm_workers.reading.files import File
from passglm_workers.reading.stores import is_remote
from passglm_workers.runtime import numerics


@dataclass(frozen=True)
class Opened:
    lake: Lake
    executor: Executor
    progress: Progress

    def column(self, name: str) -> Column:
        with suppress(AllNull):
            return self.lake.column(name)
        return Column.of(pa.null())

    def compute(self, graph: Graph, outputs: Sequence[TaskRef]) -> list[Any]:
        done = iter(range(1, len(outputs) + 1))
        return self.executor.compute(
            graph, outputs, lambda *_: self.progress.show("scoring", f"{next(done) / len(outputs):.0%}")
        )


@contextmanager
def open_lake(source: Any, fits: Sequence[Scorer], access: Access, scheduler: Any) -> Iterator[Opened]:
    with (
        Progress() as progress,
        numerics(),
        threads(remote=any(map(is_remote, source_paths(source)))) as local,
        connect(scheduler_or_default(scheduler), local) as executor,
    ):
        lake = list_lake(source, executor, access).with_rows()
        text = {name for fit in fits for name, column in fit.first.columns.items() if column.kind is Kind.TEXT}
        if labels := {name for name, kind in lake.partitions.items() if kind is Kind.INTEGER} & text:
            lake = replace(lake, members=[_with_text_labels(member, labels) for member in lake.members])
        yield Opened(lake, executor, progress)


def _with_text_labels(member: Member, names: set[str]) -> Member:
    """A Hive column that was text in the fit's lake can look like an integer in part of it."""
    file, footer = member
    assert isinstance(file, File)
    changed = {name: str(value) for name, value in file.partition if name in names and value is not None}
    columns = footer.columns | dict.fromkeys(changed, Column.of(pa.string()))
    return replace(file, partition=tuple((dict(file.partition) | changed).items())), replace(footer, columns=columns)
