"""Streams a lake through a fit, into a folder of Parquet files."""

import os
import re
import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from passglm.lake.frames import as_argument
from passglm.lake.plan import plan_shards
from passglm.model.options import Access
from passglm.results.store import Folder
from passglm.scoring.lakes import Opened, open_lake
from passglm.scoring.scorer import Scorer
from passglm.scoring.wanted import Wanted
from passglm.storage import storage_for
from passglm_workers.errors import InputError
from passglm_workers.reading.columns import Column, Kind
from passglm_workers.reading.stores import is_remote
from passglm_workers.scoring.predictor import OUTPUTS
from passglm_workers.scoring.writing import Output, write_predictions

_WHAT, _WHOLE = "predictions", "_SUCCESS"
_PART, _STAGING = re.compile(r"part-\d+\.predictions\.parquet"), re.compile(r"_predicting-[0-9a-f]{32}")
_COMMON = {Kind.BOOLEAN: pa.bool_(), Kind.INTEGER: pa.int64(), Kind.REAL: pa.float64(), Kind.TEXT: pa.string()}


def predict_lake(
    fit: Scorer,
    source: Any,
    out: Folder,
    protected: Sequence[str],
    keep: Sequence[str],
    where: str | None,
    wanted: Wanted,
    access: Access,
    scheduler: Any,
) -> dict[str, Any]:
    with open_lake(source, [fit], access, scheduler) as opened:
        lake, executor = opened.lake, opened.executor

        def require_replaceable() -> None:
            rule = "only an empty folder or earlier predictions are replaced"
            out.require_usable(_WHAT, [*lake.sources, *protected], _is_ours, rule)

        require_replaceable()
        router = fit.router(opened.column, wanted, None if where is None else lake.condition(where, access.today))
        kept, staging = {name: _kept(name, opened) for name in keep}, _staging(out)
        graph = executor.graph()
        shared = graph.constant(router)
        try:
            with out.saving(_WHAT):
                staging.write(_WHOLE, b"")
            executor.require_visible([f"{staging}/{_WHOLE}"], out.endpoint)
            output, names = (
                Output(staging.path, out.endpoint, kept),
                [*{**kept, **router.columns}] or lake.column_names[:1],
            )
            shards = (as_argument(shard, names, executor) for shard in plan_shards(lake.row_groups, 0))
            written = opened.compute(graph, [graph.add(write_predictions, shard, shared, output) for shard in shards])
            require_replaceable()
            with out.saving(_WHAT):
                _publish(staging, [name for name, _ in written], out)
        finally:
            storage_for(out.path, out.endpoint).remove_folder(staging.path)
    return {"out": out.path, "files": len(written), "rows": lake.rows, "null_rows": sum(nulls for _, nulls in written)}


def _is_ours(name: str) -> bool:
    return name == _WHOLE or bool(_PART.fullmatch(name) or _STAGING.fullmatch(name))


def _kept(name: str, opened: Opened) -> tuple[Column, pa.DataType | None]:
    if name in OUTPUTS:
        raise InputError(f"The output has a column {name!r} of its own, so that one cannot be kept. Rename it.")
    column, types = opened.column(name), {footer.columns[name].type_name for _, footer in opened.lake.members}
    is_uniform = len(types) == 1 and name not in opened.lake.partitions and not opened.lake.tables
    if column.kind is Kind.TIME and not is_uniform:
        return column, pa.date32() if all("date" in each for each in types) else pa.timestamp("us", column.zone)
    return column, None if is_uniform else _COMMON.get(column.kind)


def _can_rename(out: Folder) -> bool:
    real = os.path.realpath(out.path)
    above = os.path.dirname(real)
    return not (
        is_remote(out.path) or os.path.ismount(real) or (os.path.isdir(above) and not os.access(above, os.W_OK))
    )


def _staging(out: Folder) -> Folder:
    """Beside the folder if that can be renamed, and else inside it. Readers pass over names that start with _."""
    name = f"_predicting-{uuid.uuid4().hex}"
    return Folder(os.path.dirname(os.path.realpath(out.path))) / name if _can_rename(out) else out / name


def _publish(staging: Folder, names: Sequence[str], out: Folder) -> None:
    storage, renames = storage_for(out.path, out.endpoint), _can_rename(out)
    ready = staging / "ready" if renames else out
    for name in sorted(ready.names()):  # the marker goes first
        if name == _WHOLE or _PART.fullmatch(name):
            ready.remove(name)
    for number, name in enumerate(names):
        storage.move(f"{staging}/{name}", f"{ready}/part-{number:06}.predictions.parquet")
    ready.write(_WHOLE, b"")
    if renames:
        real = os.path.realpath(out.path)
        if os.path.exists(real):
            os.rename(real, f"{staging}/earlier")
        os.rename(ready.path, real)
