"""Predictions for a frame in memory, in the frame's own kind."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from passglm.lake.frames import frame_to_table
from passglm.scoring.scorer import Scorer
from passglm.scoring.wanted import Wanted
from passglm_workers.errors import InputError, one_line, suggestion
from passglm_workers.reading.columns import Column, conformed
from passglm_workers.runtime import Array
from passglm_workers.scoring.predictor import OUTPUTS, as_arrays
from passglm_workers.scoring.routing import Router, Routing

_COLUMNS = pd.Index(OUTPUTS)


class FramePredictor:
    """It keeps what it built for the last few schemas, so that a single row costs little."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._router = scorer, functools.lru_cache(16)(self._build)

    def __reduce__(self) -> tuple[type, tuple[Scorer]]:
        return FramePredictor, (self._scorer,)

    def __call__(self, data: Any, wanted: Wanted) -> Any:
        library = type(data).__module__.partition(".")[0]
        if library == "dask":
            meta = pd.DataFrame(columns=_COLUMNS, dtype=float, index=data._meta.index)
            return data.map_partitions(functools.partial(self, wanted=wanted), meta=meta)
        if library == "polars":
            polars = sys.modules["polars"]
            own = data.lazy().select(
                [name for name in data.collect_schema() if name in self._scorer.first.columns] or polars.all()
            )
            return polars.from_arrow(self(own.collect().to_arrow(), wanted))
        if isinstance(data, pa.Table | pa.RecordBatch):
            return pa.table(as_arrays(self._outputs(pa.table(data), wanted)))
        if isinstance(data, pd.DataFrame):
            table, unreadable = frame_to_table(data, self._scorer.first.columns)
            for name, reason in unreadable.items():
                raise InputError(f"Cannot use the column {name!r}: {reason}. Give it a single type.")
            return pd.DataFrame(self._outputs(table, wanted, list(map(str, data.columns))).T, data.index, _COLUMNS)
        if isinstance(data, Mapping):
            return pd.DataFrame(self._outputs(_from_mapping(data), wanted).T, columns=_COLUMNS)
        raise InputError(
            f"Cannot predict for a {type(data).__name__}. Give a pandas, Polars, Arrow or Dask frame, or a dict. For "
            "files, use passglm.predict(fit, source, out=...)."
        )

    def _outputs(self, table: pa.Table, wanted: Wanted, names: list[str] | None = None) -> Array:
        try:
            router = self._router(tuple(zip(table.column_names, table.schema.types, strict=True)), wanted)
        except KeyError as error:
            name = error.args[0]
            raise InputError(
                f"The data has no column {name!r}. {suggestion(name, names or table.column_names)}"
            ) from None
        routing, own = Routing(router), table.select([*router.columns] or [0][: table.num_columns]).combine_chunks()
        batches = [conformed(batch, router.columns) for batch in own.to_batches(router.batch_rows)]
        with np.errstate(all="ignore"):
            return np.hstack([np.empty((len(OUTPUTS), 0)), *map(routing.outputs, batches)])

    def _build(self, schema: tuple[tuple[str, pa.DataType], ...], wanted: Wanted) -> Router:
        types = dict(schema)
        return self._scorer.router(lambda name: Column.of(types[name]), wanted, None)


def _from_mapping(data: Mapping[str, Any]) -> pa.Table:
    """A single value stands for every row."""
    rows = max((len(value) for value in data.values() if pd.api.types.is_list_like(value)), default=1)
    try:
        columns = (value if pd.api.types.is_list_like(value) else [value] * rows for value in data.values())
        return pa.table([pa.array(column, from_pandas=True) for column in columns], list(map(str, data)))
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise InputError(
            f"Cannot make columns of these values: {one_line(error)}. Give each one type and length."
        ) from None
