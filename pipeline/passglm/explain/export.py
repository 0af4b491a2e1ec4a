"""A fit's tables as files for other programs."""

import io
import re
from typing import Any

import numpy as np
import pandas as pd

import passglm
from passglm_workers.errors import InputError

# A spreadsheet takes these for text as they are. Anything else could become a formula, a number or a date.
_PLAIN = re.compile(
    r"(?!(?i:true|false)$|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*[-/ ]?\d)[^\W\d_]|[(\[].*, "
)


def as_csv(table: pd.DataFrame) -> bytes:
    """The byte-order mark tells Excel that it is UTF-8."""
    texts = {
        name: [label if _PLAIN.match(label) else f"'{label}" for label in table[name]] for name in ("term", "level")
    }
    return table.assign(**texts).to_csv(index=False).encode("utf-8-sig")


def as_parquet(table: pd.DataFrame) -> bytes:
    return table.to_parquet(index=False)


def posterior_dataset(record: dict[str, Any], arrays: dict[str, Any]) -> Any:
    """Names stay in a coordinate, since a / in a variable's name would make a group."""
    try:
        import xarray
    except ImportError:
        raise InputError("This needs ArviZ. Install it with: pip install 'passglm[arviz]'") from None
    draws = arrays["draws"]
    names, walk = list(record["coefficients"]), ("chain", "draw")
    variables = {"coefficients": ((*walk, "coefficient"), draws[:, :, : len(names)])}
    variables |= {
        name.replace("/", "_"): (walk, draws[:, :, number])
        for number, name in enumerate(record["parameters"], len(names))
    }
    coordinates = {"chain": np.arange(draws.shape[0]), "draw": np.arange(draws.shape[1]), "coefficient": names}
    if "group_draws" in arrays:
        variables["group_effects"] = (*walk, "group_level"), arrays["group_draws"]
        sampled = (item for item in record["groups"].items() if item[0] != record["design"]["integrated"])
        levels = ((name, row["level"]) for name, rows in sampled for row in rows)
        coordinates["group_level"] = [f"{name}[{':'.join(map(str, level))}]" for name, level in levels]
    about = {
        "inference_library": "passglm",
        "inference_library_version": passglm.__version__,
        "formula": record["formula"],
    }
    return xarray.Dataset(variables, coordinates, about)


def as_netcdf(dataset: Any) -> bytes:
    buffer = io.BytesIO()
    dataset.to_netcdf(buffer, group="posterior", engine="h5netcdf")
    return buffer.getvalue()


def as_arviz(dataset: Any) -> Any:
    import arviz
    import xarray

    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(posterior=dataset)
    return xarray.DataTree.from_dict({"posterior": dataset})
