"""A summary as JSON and arrays."""

import json
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pyarrow as pa

from passglm.results.parts import restored_cells, restored_tally, stored_tally
from passglm_workers.design.layout import Layout
from passglm_workers.design.rows import Rows
from passglm_workers.families import Family
from passglm_workers.levels.sums import LevelGuide, LevelSums, Spots
from passglm_workers.summaries.further import Further
from passglm_workers.summaries.polynomial import Polynomial
from passglm_workers.summaries.summary import Summary, Witnesses

_SUMS = ("pearson", "least_loss", "log_constant", "outside")
_WITNESS = ("probability", "centre", "held")
_LEVELS = ("level_totals", "level_curves", "level_cross", "level_serial")


def stored(summary: Summary) -> tuple[dict[str, Any], dict[str, Any]]:
    further, (tally, arrays) = summary.further, stored_tally(summary.tally)
    for prefix, polynomial in (("", summary.polynomial), ("null_", further.null)):
        arrays |= {prefix + name: value for name, value in vars(polynomial).items()}
    arrays |= {name: getattr(further, name) for name in (*_SUMS, "by_precision", "cross")}
    arrays |= {} if further.information is None else {"information": further.information}
    arrays |= {f"row_{name}": value for name, value in summary.witnesses.rows.arrays.items()}
    arrays |= {f"witness_{name}": getattr(summary.witnesses, name) for name in _WITNESS}
    if levels := summary.levels:
        arrays |= _stored_keys("level", levels.keys) | dict(zip(_LEVELS, (*levels.tables, levels.serial), strict=True))
    return {"cells": summary.layout.cells, "tally": tally, "precision": float(further.family.precision)}, arrays


def restored(record: dict[str, Any], arrays: dict[str, Any], layout: Layout, family: Family) -> Summary:
    """`layout` gives the shifts and scales."""

    def polynomial(prefix: str) -> Polynomial:
        centre, loss, score, curvature = (arrays[prefix + field.name] for field in fields(Polynomial))
        return Polynomial(centre, float(loss), score, curvature)

    layout = Layout(layout.shift, layout.scale, restored_cells(record["cells"]))
    further = Further.zero(family.at(record["precision"]), 0.0, 0)
    further = replace(
        further,
        null=polynomial("null_"),
        by_precision=arrays["by_precision"],
        cross=arrays["cross"],
        information=None if further.information is None else arrays["information"],
        **{name: arrays[name].item() for name in _SUMS},
    )
    rows = Rows(*(arrays[f"row_{field.name}"] for field in fields(Rows)))
    if (
        len(arrays["score"]) != layout.width
        or len(rows.dense) != layout.dense
        or rows.cells.max(initial=0) >= layout.width
    ):
        raise ValueError("its summary belongs to another model")
    witnesses = Witnesses(rows, *(arrays[f"witness_{name}"] for name in _WITNESS))
    levels = (
        LevelSums(_restored_keys("level", arrays), *map(arrays.__getitem__, _LEVELS)) if _LEVELS[0] in arrays else None
    )
    return Summary(layout, restored_tally(record["tally"], arrays), polynomial(""), further, witnesses, levels)


def stored_guide(guide: LevelGuide | None) -> dict[str, Any]:
    if guide is None:
        return {}
    spots = {f"guide_{name}": own for name, own in guide.spots._asdict().items()}
    return _stored_keys("guide", guide.keys) | spots | {"guide_serial": guide.serial}


def restored_guide(arrays: dict[str, Any]) -> LevelGuide | None:
    if "guide_keys" not in arrays:
        return None
    spots = Spots(*(arrays[f"guide_{name}"] for name in Spots._fields))
    return LevelGuide(_restored_keys("guide", arrays), spots, int(arrays["guide_serial"]))


def _stored_keys(prefix: str, keys: pa.Array) -> dict[str, Any]:
    return {f"{prefix}_keys": np.frombuffer(json.dumps(keys.to_pylist()).encode(), np.uint8)}


def _restored_keys(prefix: str, arrays: dict[str, Any]) -> pa.Array:
    return pa.array(json.loads(arrays[f"{prefix}_keys"].tobytes()), pa.large_string())
