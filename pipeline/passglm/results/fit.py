"""A finished fit."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from passglm.request import folder_path
from passglm.results import runs, store
from passglm.results.table import render, render_html
from passglm.results.text import Text
from passglm_workers.errors import InputError, suggestion

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

    from passglm.explain.effects import Effects
    from passglm.scoring.frames import FramePredictor
    from passglm.scoring.restored import Restored
    from passglm.scoring.scorer import Scorer


class Fit:
    """A posterior, and how it was reached. `passglm.fit` and `passglm.load` make one."""

    def __init__(self, record: dict[str, Any], arrays: "dict[str, NDArray[Any]]") -> None:
        self._record, self._arrays = record, arrays
        #: Rows used.
        self.rows: int = record["rows"]
        #: Rows dropped, by cause and column.
        self.dropped: dict[str, dict[str, int]] = record["dropped"]
        #: Values decoded, over one read of the model's columns.
        self.passes: float = record["passes"]
        #: The estimated worst distance of a mode from the exact one, in posterior sd. A stream has none.
        self.error_sd: float | None = record["error_sd"]
        self.deviance: float = record["deviance"]
        self.null_deviance: float | None = record["null_deviance"]
        self.aic: float | None = record["aic"]
        self.dispersion: float = record["dispersion"]
        self.priors: dict[str, str] = record["priors"]
        self.chains: dict[str, Any] = record["chains"]
        #: The polynomial of the chebyshev method, and its errors.
        self.approximation: dict[str, Any] = record.get("approximation", {})
        self.warnings: list[str] = record["warnings"]
        #: Each factor's levels, the reference first.
        self.levels: dict[str, list[Any]] = record["design"]["levels"]
        #: The coefficients, then the parameters.
        self.names: list[str] = [*record["coefficients"], *record["parameters"]]
        #: Walkers by steps by `names`.
        self.draws = arrays["draws"]
        #: Of the coefficients, at the mode. `se` is the root of its diagonal. A wide model keeps none.
        self.covariance = arrays.get("covariance")
        if self.draws.shape[2] != len(self.names):
            raise ValueError("its draws belong to another fit")

    @property
    def coefficients(self) -> "pd.DataFrame":
        """One row for each coefficient: mode, se, mean, sd, q05, q95, ess and rhat."""
        return self._frame("coefficients")

    @property
    def parameters(self) -> "pd.DataFrame":
        """One row for each of the family's own parameters: mean, sd, q05, q95, ess and rhat."""
        return self._frame("parameters")

    @property
    def terms(self) -> "pd.DataFrame":
        """One row for each term, with Wald's test that all its coefficients are 0: df, chi2 and p."""
        return self._frame("terms")

    @property
    def ratios(self) -> "pd.DataFrame":
        """The exponentiated mode, q05 and q95 of each coefficient, under a log, logit or cloglog link."""
        return self._frame("ratios")

    @property
    def groups(self) -> "dict[str, pd.DataFrame]":
        """For each term of group effects, one row for each level: mean, sd, q05, q95, ess and rhat."""
        import pandas as pd

        return {
            name: pd.DataFrame(
                rows, [row["level"][0] if len(row["level"]) == 1 else ":".join(map(str, row["level"])) for row in rows]
            )
            .drop(columns="level")
            .astype(float)
            for name, rows in self._record["groups"].items()
        }

    def _frame(self, key: str) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame.from_dict(self._record[key], orient="index")

    def summary(self) -> str:
        """The table that the command line prints."""
        return Text(render(self._record))

    def predict(
        self, data: Any, *, level: float = 0.9, scale: str = "response", interval: str = "mean", unseen: str = "error"
    ) -> Any:
        """The posterior ``mean`` and an interval, ``lower`` to ``upper``, for each row. Null predictors give nulls.

        Args:
            data: A pandas, Polars, Arrow or Dask frame, whose kind the result has; or a dict of values or columns.
            level: The share of the posterior that the interval holds.
            scale: ``response``, or ``link`` for the linear predictor.
            interval: For the ``mean``, or for a new ``observation``.
            unseen: A level that the fit has not seen is an ``error``, gives a ``null``, or counts as the ``reference``.
        """
        from passglm.scoring.wanted import Wanted

        return self._predictor(data, Wanted(level, scale, interval, unseen))

    def effect(self, term: str, *, at: Mapping[str, Sequence[Any]] | None = None, level: float = 0.9) -> "pd.DataFrame":
        """How the linear predictor changes with a term or a column, over its levels, its usual values or those `at`."""
        return self._effects.effect(term, at or {}, level)

    def contrast(self, weights: Mapping[str, float] | str, *, level: float = 0.9) -> "pd.Series":
        """A weighted sum of coefficients, such as ``{"g[T.b]": 1, "g[T.c]": -1}``, or one coefficient by its name."""
        from passglm.explain.effects import described, with_ratios

        weights = {weights: 1} if isinstance(weights, str) else weights
        references = {f"{factor}[T.{labels[0]}]" for factor, labels in self.levels.items()}  # their coefficients are 0
        weights = {name: weight for name, weight in weights.items() if name not in references}
        for name in weights:
            if name not in self._record["coefficients"]:
                raise InputError(f"There is no coefficient {name!r}. {suggestion(name, self._record['coefficients'])}")
        draws = self.draws[:, :, list(map(self.names.index, weights))] @ list(weights.values())
        return with_ratios(described(draws.reshape(1, -1), level), self._record["link"]).iloc[0].rename(None)

    def probability_positive(self, weights: Mapping[str, float] | str) -> float:
        """The posterior probability that a coefficient or a contrast is above 0."""
        return float(self.contrast(weights)["p_positive"])

    def draws_frame(self) -> "pd.DataFrame":
        """A column for each of `names`, indexed by chain and draw."""
        import pandas as pd

        index = pd.MultiIndex.from_product(map(range, self.draws.shape[:2]), names=["chain", "draw"])
        return pd.DataFrame(self.draws.reshape(len(index), -1), index, self.names, copy=True)

    def rating_table(self, *, at: Mapping[str, Sequence[Any]] | None = None, level: float = 0.9) -> "pd.DataFrame":
        """Each term's entry for each of its levels, reference levels included. A row's entries add up."""
        return self._effects.rating_table(at or {}, level)

    def plot(
        self, term: str | None = None, *, at: Mapping[str, Sequence[Any]] | None = None, most: int = 60
    ) -> "Figure":
        """A term's effect, or else the coefficients: the `most` that are clearest."""
        from passglm.explain import plots

        if term is None:
            return plots.coefficients(self.coefficients, most)
        return plots.effect(term, self.effect(term, at=at), self._record["link"])

    def to_arviz(self) -> Any:
        """An ``InferenceData`` under ArviZ 0.23, and a ``DataTree`` under 1.x."""
        from passglm.explain.export import as_arviz, posterior_dataset

        return as_arviz(posterior_dataset(self._record, self._arrays))

    def export(self, file: str | os.PathLike[str], *, endpoint: str | None = None, **table: Any) -> None:
        """Write the rating table to a ``.csv`` or ``.parquet`` file, or the draws to a ``.nc`` file for ArviZ."""
        from passglm.explain import export

        kind = os.path.splitext(file)[1].lower()
        if kind not in (".csv", ".parquet", ".nc"):
            raise InputError(f"Cannot export to {os.fspath(file)!r}. Give a name that ends in .csv, .parquet or .nc.")
        if kind == ".nc":
            data = export.as_netcdf(export.posterior_dataset(self._record, self._arrays))
        else:
            data = (export.as_csv if kind == ".csv" else export.as_parquet)(self.rating_table(**table))
        store.write_file(
            folder_path("file", file),
            endpoint,
            data,
            self._record["sources"],
            b"passglm" if kind == ".nc" else b"p_positive",
        )

    @cached_property
    def _restored(self) -> "Restored":
        from passglm.scoring.restored import Restored

        return Restored(self._record, self._arrays)

    @cached_property
    def _scorer(self) -> "Scorer":
        from passglm.scoring.scorer import Scorer

        return Scorer.of_one(self._restored)

    @cached_property
    def _predictor(self) -> "FramePredictor":
        from passglm.scoring.frames import FramePredictor

        return FramePredictor(self._scorer)

    @cached_property
    def _effects(self) -> "Effects":
        from passglm.explain.effects import Effects

        return Effects(self._restored)

    def _repr_html_(self) -> str:
        return render_html(self._record)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Fit, (self._record, self._arrays)

    def to_dict(self) -> dict[str, Any]:
        """The object that ``--json`` prints."""
        return json.loads(json.dumps(self._record))

    def save(self, folder: str | os.PathLike[str], *, endpoint: str | None = None) -> None:
        """Write the fit, atomically, to a new or empty folder or URI, or over one earlier fit."""
        place = store.Folder(folder_path("out", folder), endpoint)
        store.FITS.write(place, self._record, self._arrays, self._record["sources"])

    def _as_run(self, out: store.Folder | None, about: dict[str, Any]) -> "Fit":
        """With a job's notes, and published as its latest run."""
        job = {"run": runs.new_name(), "notes": [], **about}
        record = self._record | {"job": job, "warnings": [*job["notes"], *self.warnings]}
        if out:
            runs.publish(out, str(job["run"]), record, self._arrays)
        return Fit(record, self._arrays)

    def __repr__(self) -> str:
        return f"<passglm.Fit {self._record['formula']!r}, {self._record['family']}, {self.rows:,} rows>"
