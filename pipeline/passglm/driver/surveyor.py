"""The read that teaches transforms their knots, bins and levels. It decodes their columns alone."""

from collections.abc import Sequence

import pyarrow as pa

from passglm.driver.progress import Progress
from passglm.executor import Executor
from passglm.lake.frames import as_argument
from passglm.lake.lake import Lake
from passglm.lake.plan import plan_shards
from passglm_workers.expressions.expression import Expression
from passglm_workers.survey import POINTS, UNSEEN, Findings, Labels, Survey, add_findings, survey


class LakeSurveyor:
    def __init__(self, lake: Lake, executor: Executor, progress: Progress, *, pretends: bool) -> None:
        self._lake, self._executor, self._progress = lake, executor, progress
        self._pretends, self.values_decoded = pretends, 0

    def __call__(self, subjects: Sequence[tuple[Expression, bool]]) -> Findings:
        self._progress.show("learning the transforms")
        where, graph = self._lake.where, self._executor.graph()
        names = [name for each in (where, *(subject for subject, _ in subjects)) if each for name in each.columns]
        plan = Survey(tuple(subjects), where, {name: self._lake.column(name) for name in names})
        self.values_decoded += self._lake.rows * len(plan.columns)
        if self._pretends:
            return [
                Labels.of(each.text, pa.array(["a", "b"]), "") if labelled else UNSEEN for each, labelled in subjects
            ]
        shards = plan_shards(self._lake.row_groups, 64 * POINTS)
        tasks = [graph.add(survey, as_argument(shard, list(plan.columns), self._executor), plan) for shard in shards]
        return self._executor.compute(graph, [graph.reduce(add_findings, plan, tasks)])[0]
