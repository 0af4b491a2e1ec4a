"""Sends the workers to the lake, and keeps count of what they decode."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from passglm.driver.progress import Progress
from passglm.executor import FAN_IN, Executor, Finished, Graph
from passglm.lake.frames import Partition, as_argument
from passglm.lake.lake import Lake
from passglm.lake.plan import Group, plan_shards, rows_in, runs, sampled_shards
from passglm.model.checks import no_rows_left
from passglm.model.coding import spread_or_size
from passglm.reducer.objective import Point
from passglm.results.text import rounded
from passglm_workers.design.encoding import Dropped, batch_rows
from passglm_workers.design.layout import Design, Layout
from passglm_workers.design.rows import Rows
from passglm_workers.levels.summarize import summarize_levels
from passglm_workers.monomials.statistics import Statistics, accumulate, combine
from passglm_workers.monomials.tensor import product_count
from passglm_workers.reading.shards import Shard
from passglm_workers.runtime import Array
from passglm_workers.sample import Sample, draw_sample
from passglm_workers.sandwich import Scorer, add_clusters, add_products, cluster_scores, row_products
from passglm_workers.summaries.summarize import Guide, summarize
from passglm_workers.summaries.summary import Summary, Witnesses, merge

_WHOLE_LAKE_SHARDS = 64
_USUAL = (0.002, 0.5, 0.998)
# A table of clusters is large, so there are few.
_CLUSTER_SHARDS, _LEAST_CLUSTER_ROWS = 8, 500_000

#: A group's usable rows, and the count of the others.
Held = tuple[Rows, Dropped]


class Reader:
    def __init__(self, lake: Lake, design: Design, executor: Executor, progress: Progress) -> None:
        self._lake, self._design, self._executor, self._progress = lake, design, executor, progress
        #: The low, middle and high values of each numeric predictor, in the first rows that were drawn.
        self.ranges: dict[str, list[float]] = {}
        self._decoded = float(lake.counting_passes * lake.rows)

    @property
    def passes(self) -> float:
        return self._decoded / (self._lake.rows + self._lake.skipped_rows)

    def for_design(self, design: Design) -> "Reader":
        """It counts on from here."""
        reader = Reader(self._lake, design, self._executor, self._progress)
        reader._decoded = self._decoded
        return reader

    def hold(self, groups: Sequence[Group], layout: Layout | None) -> tuple[list[Held], Layout]:
        """Every row of each group. The first rows to be read set the layout's shifts and scales."""
        shards = [shard for group in groups for shard in group]
        samples = iter(self._draw(shards, rows_in(shards), (0,)))
        return self.standardized([[next(samples) for _ in group] for group in groups], layout)

    def sample(self, wanted: int, seed: Sequence[int]) -> Summary:
        """Rows from many shards, held exactly."""
        return self.holding(*self.sampled_rows(wanted, seed))

    def sampled_rows(self, wanted: int, seed: Sequence[int]) -> tuple[list[Held], Layout]:
        samples = self._draw(sampled_shards(self._lake.row_groups, wanted, np.random.default_rng(seed)), wanted, seed)
        if not any(sample.batches for sample in samples):  # the usable rows lie elsewhere, if there are any
            samples = self._draw(self.whole_lake, wanted, seed)
        return self.standardized([samples], None)

    def holding(self, parts: Sequence[Held], layout: Layout) -> Summary:
        rows, dropped = Rows.joined([rows for rows, _ in parts]), sum((dropped for _, dropped in parts), Dropped())
        return Summary.holding(rows, layout, self._design.family, dropped)

    @property
    def whole_lake(self) -> Group:
        return tuple(runs(self._lake.row_groups, max(self._lake.rows / _WHOLE_LAKE_SHARDS, batch_rows(self._design))))

    def summarize(self, groups: Sequence[Group], guide: Guide, seed: Sequence[int], arrived: Finished) -> list[Summary]:
        graph, outputs = self._executor.graph(), []
        design, guided = graph.constant(self._design), graph.constant(guide)
        task = summarize_levels if guide.levels else summarize
        for group in groups:
            tasks = [graph.add(task, self._argument(shard), design, guided, (*seed, len(graph))) for shard in group]
            outputs.append(graph.reduce(merge, design, tasks))
        return self._compute(graph, outputs, [rows_in(group) for group in groups], arrived)

    def accumulate(self, design: Design, degree: int, witness_rate: float, seed: Sequence[int]) -> Statistics:
        """The whole lake's monomial statistics, in exactly one pass."""
        shards = plan_shards(self._lake.row_groups, 8 * product_count(design.guessed_width, degree))
        return self.sum(shards, accumulate, lambda k: (design, degree, witness_rate, (*seed, k)), combine, design)

    def score_products(self, point: Point) -> tuple[Array, int | None]:
        """The sum of the scores' outer products by row or by cluster, and the number of clusters if that is known."""
        scorer = Scorer(self._design, point.objective.evidence.layout, point.theta, point.objective.family)
        if self._design.cluster is None:
            shards = plan_shards(self._lake.row_groups, scorer.layout.width**2)
            return self.sum(shards, row_products, lambda _: (scorer,), add_products, scorer), None
        shards = runs(self._lake.row_groups, max(self._lake.rows / _CLUSTER_SHARDS, _LEAST_CLUSTER_ROWS))
        table = self.sum(shards, cluster_scores, lambda _: (scorer,), add_clusters, scorer, fan_in=2)
        return table.products(), table.count

    def sum(
        self,
        shards: Sequence[Shard],
        task: Callable[..., Any],
        arguments: Callable[[int], Sequence[Any]],
        add: Callable[..., Any],
        context: Any,
        fan_in: int = FAN_IN,
    ) -> Any:
        graph = self._executor.graph()
        tasks = [graph.add(task, self._argument(shard), *arguments(number)) for number, shard in enumerate(shards)]
        # Outputs that hold nothing show the progress, and leave each shard's result free once it is summed.
        outputs = [*(graph.add(count_progress, each) for each in tasks), graph.reduce(add, context, tasks, fan_in)]
        return self._compute(graph, outputs, [*(rows_in([shard]) for shard in shards), 0])[-1]

    def count(self, rows: float) -> None:
        self._decoded += rows

    def _compute(
        self, graph: Graph, outputs: Sequence[TaskRef], sizes: list[int], arrived: Finished | None = None
    ) -> list[Any]:
        def finished(place: int, value: Any) -> None:
            self.count(sizes[place])
            self._progress.passes = self.passes
            self._progress.show("summarizing", f"{self.passes:.2f} passes over {self._lake.rows:,} rows")
            if arrived:
                arrived(place, value)

        return self._executor.compute(graph, outputs, finished)

    def _argument(self, shard: Shard) -> Any:
        return as_argument(shard, list(self._design.columns), self._executor)

    def _draw(self, shards: Sequence[Shard], wanted: int, seed: Sequence[int]) -> list[Sample]:
        pieces, share = [piece for shard in shards for piece in shard], wanted / rows_in(shards)
        self.count(sum((piece.source if isinstance(piece.source, Partition) else piece).rows for piece in pieces))
        tasks = [(self._argument(shard), self._design, share, (*seed, k)) for k, shard in enumerate(shards)]
        return self._executor.map(draw_sample, tasks)

    def standardized(self, groups: Sequence[Sequence[Sample]], frozen: Layout | None) -> tuple[list[Held], Layout]:
        """Joins each group's samples, in one layout."""
        cells = (cell for group in groups for sample in group for cell in sample.layout.cells)
        layout, held = (frozen or Layout.unscaled(self._design)).including(cells, self._design), []
        for group in groups:
            parts = [Witnesses.none(self._design).rows]
            for sample in group:
                positions = sample.layout.within(layout)
                parts += [batch.renumbered(positions) for batch in sample.batches]
            held.append((Rows.joined(parts), sum((sample.dropped for sample in group), Dropped())))
        if frozen is None:
            layout, self.ranges = _scaled_to(held, layout), _ranges([sample for group in groups for sample in group])
        for rows, _ in held:
            np.subtract(rows.dense, layout.shift[:, None], out=rows.dense)
            np.divide(rows.dense, layout.scale[:, None], out=rows.dense)
        return held, layout


def _ranges(samples: Sequence[Sample]) -> dict[str, list[float]]:
    """Rounded, so that they give no row's value away."""
    ranges = {}
    for name in samples[0].values:
        values = np.concatenate([sample.values[name] for sample in samples])
        if len(values := values[np.isfinite(values)]):
            points = np.quantile(values, _USUAL)
            if spread := points[2] - points[0]:
                ranges[name] = rounded(points, spread)
    return ranges


def count_progress(_: Any) -> None:
    """Tells the driver that a shard is done, without its result."""


def _scaled_to(held: Sequence[Held], layout: Layout) -> Layout:
    if not any(len(rows) for rows, _ in held):
        raise no_rows_left(sum((dropped for _, dropped in held), Dropped()))
    shift, scale = np.zeros(layout.dense), np.ones(layout.dense)
    for j in range(1, layout.dense):
        column = np.concatenate([rows.dense[j] for rows, _ in held])
        shift[j] = column.mean()
        column -= shift[j]
        scale[j] = spread_or_size(shift[j], np.sqrt(column @ column / len(column)))
    return Layout(shift, scale, layout.cells)
