"""Metrics of one fit or several, from one read of a lake."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from passglm.driver.reader import count_progress
from passglm.driver.surveyor import LakeSurveyor
from passglm.lake.frames import as_argument
from passglm.lake.plan import plan_shards
from passglm.model.checks import no_rows_left
from passglm.model.options import Access
from passglm.model.transforms import learned_alone
from passglm.scoring.lakes import open_lake
from passglm.scoring.restored import Restored
from passglm.scoring.scorer import Scorer
from passglm.scoring.wanted import Wanted
from passglm_workers.design.encoding import FILTERED
from passglm_workers.errors import InputError
from passglm_workers.reading.columns import Kind
from passglm_workers.runtime import Array
from passglm_workers.scoring.routing import Router
from passglm_workers.scoring.scores import SUMS, Scores, Scoring, add_scores, score

_PARTS = 10
# A number with more values than this is shown in ranges.
_MOST_VALUES = 30
# A shard's sums have about this many entries.
_ENTRIES = 4 << 20


def evaluate_lake(
    fits: Mapping[str, Scorer],
    source: Any,
    by: Sequence[str],
    where: str | None,
    unseen: str,
    access: Access,
    scheduler: Any,
) -> dict[str, Any]:
    _require_comparable(list(fits.values()))
    with open_lake(source, list(fits.values()), access, scheduler) as opened:
        lake, executor = opened.lake.filtered(where, access.today, opened.executor), opened.executor
        opened, groups = replace(opened, lake=lake), [lake.expression(text) for text in by]
        routers = _on_shared_segments(
            [fit.router(opened.column, Wanted(unseen=unseen), lake.where, response=True) for fit in fits.values()]
        )
        columns = {name: opened.column(name) for each in groups for name in each.columns}
        columns |= {name: column for router in routers for name, column in router.columns.items()}
        labelled = [each.is_categorical(columns) or each.kind(columns) in (Kind.TIME, Kind.BOOLEAN) for each in groups]
        surveyor = LakeSurveyor(lake, executor, opened.progress, pretends=False)
        groups, graph = [learned_alone(each, surveyor) for each in groups], executor.graph()
        scoring = graph.constant(Scoring(routers, list(zip(groups, labelled, strict=True)), columns))
        shards = (as_argument(shard, list(columns), executor) for shard in plan_shards(lake.row_groups, _ENTRIES))
        tasks = [graph.add(score, shard, scoring) for shard in shards]
        outputs = [*(graph.add(count_progress, task) for task in tasks), graph.reduce(add_scores, None, tasks)]
        found: list[Scores] = opened.compute(graph, outputs)[-1]
        dropped = found[0].dropped + Counter({FILTERED: lake.skipped_rows})
        if not len(found[0].bins):
            raise no_rows_left(dropped)
        return {
            "rows": int(found[0].ranked[:, 0].sum()),
            "dropped": {cause: sum(n for (own, _), n in dropped.items() if own == cause) for cause, _ in dropped},
            "warnings": ["Deviances of different families do not compare."]
            * (len({fit.first.family.name for fit in fits.values()}) > 1),
            "fits": {name: _metrics(own, fit.first, by) for (name, fit), own in zip(fits.items(), found, strict=True)},
        }


def _require_comparable(fits: Sequence[Scorer]) -> None:
    records = [fit.first.record for fit in fits]
    outcomes = {
        str([record[key] for key in ("success", "trials", "weights")] + record["design"]["roles"]["response"])
        for record in records
    }
    if len(outcomes) != 1:
        raise InputError(
            "Fits compare only if there are some, with the same response, trials and weights. Evaluate each alone."
        )
    if len({fit.definition for fit in fits} - {None}) > 1:
        raise InputError("Segments compare with plain fits, or with segments of the same column. Evaluate each alone.")


def _on_shared_segments(routers: Sequence[Router]) -> list[Router]:
    """A segment that one fit lacks counts as failed in all."""
    own = [set(router.predictors) for router in routers if router.by]
    lacking = set().union(*own) - set.intersection(*own) if own else set()
    if own and all(labels <= lacking for labels in own):
        raise InputError("These fits have no segment in common. Evaluate each alone.")
    return [
        replace(
            router,
            predictors={label: each for label, each in router.predictors.items() if label not in lacking},
            failed={*router.failed, *lacking},
        )
        if router.by
        else router
        for router in routers
    ]


def _metrics(scores: Scores, fit: Restored, by: Sequence[str]) -> dict[str, Any]:
    family = fit.family
    (weight, deviance, likelihood, negatives), (rows, exposure, actual, _) = scores.totals, scores.ranked.T
    auc = _area(actual, exposure - actual) if family.highest == 1 else None
    concentration = auc if family.highest == 1 or negatives else _area(actual, exposure)
    count = rows.sum() if family.has_dispersion or fit.record["trials"] else weight
    overall = actual.sum() / exposure.sum()
    deciles = [_row(sums) for sums in _equal_parts(scores.ranked)]
    return {
        "deviance": float(deviance),
        "mean_deviance": float(deviance / weight),
        "log_score": _finite(likelihood / count) if family.has_likelihood else None,
        "auc": auc,
        "gini": None if concentration is None else 2 * concentration - 1,
        **_row(scores.ranked.sum(0)),
        "calibration": [each | {"lift": _finite(each["actual"] / each["exposure"] / overall)} for each in deciles],
        "by": {text: _groups(table) for text, table in zip(by, scores.groups, strict=True)},
    }


def _area(events: Array, others: Array) -> float | None:
    """The chance that an event ranks above one of the others. A tie counts half."""
    return _finite(events @ (others.cumsum() - others / 2) / (events.sum() * others.sum()))


def _finite(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None


def _row(sums: Array) -> dict[str, Any]:
    return dict(zip(SUMS, sums.tolist(), strict=True)) | {"rows": round(sums[0]), "ratio": _finite(sums[2] / sums[3])}


def _parts(sums: Array) -> Array:
    """Where each tenth of the exposure starts. A bin is never split."""
    exposure = sums[:, 1]
    return np.unique(((exposure.cumsum() - exposure / 2) / exposure.sum() * _PARTS).astype(int), return_index=True)[1]


def _equal_parts(sums: Array) -> Array:
    return np.add.reduceat(sums, _parts(sums))


def _groups(table: pa.Table) -> list[dict[str, Any]]:
    table = table.sort_by("key")
    known = table.filter(table["key"].is_valid())
    sums, labels = np.column_stack([table[name] for name in SUMS]), table["key"].to_pylist()
    if pa.types.is_floating(table["key"].type) and len(known):
        starts = _parts(sums[: len(known)]) if len(known) > _MOST_VALUES else np.arange(len(known))
        lows, highs = known["low"].to_numpy()[starts], np.maximum.reduceat(known["high"].to_numpy(), starts)
        ranges = [
            f"{low:.10g}" if low == high else f"{low:.6g} to {high:.6g}" for low, high in zip(lows, highs, strict=True)
        ]
        labels, sums = (
            ranges + labels[len(known) :],
            np.vstack([np.add.reduceat(sums[: len(known)], starts), sums[len(known) :]]),
        )
    return [{"value": label, **_row(own)} for label, own in zip(labels, sums, strict=True)]
