"""PASS-GLM's statistics as an object that grows batch by batch."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any, NoReturn, Self

from passglm.chebyshev.estimator import polynomial_fit, series_for, sized_design
from passglm.chebyshev.posterior import with_known_part
from passglm.chebyshev.stored import restored, stored
from passglm.driver.progress import Progress
from passglm.driver.reader import Reader
from passglm.executor import connect, threads
from passglm.lake.lake import AllNull, Lake
from passglm.lake.listing import list_lake
from passglm.model.formula import Model, build_model, require_known_columns
from passglm.model.options import DEGREE, RADIUS, Access, Options, Priors, prior_texts
from passglm.request import folder_path
from passglm.results import store
from passglm.results.fit import Fit
from passglm.results.parts import restored_counts
from passglm_workers.design.encoding import Dropped
from passglm_workers.design.factors import as_label
from passglm_workers.design.layout import Design
from passglm_workers.errors import InputError
from passglm_workers.monomials.statistics import Statistics, combine
from passglm_workers.reading.columns import Column, Kind
from passglm_workers.reading.files import Footer
from passglm_workers.runtime import numerics

_SETTINGS = ("formula", "family", "offset", "weights", "degree", "radius")
_EARLIER = "the earlier batches"


class Stream:
    """The statistics of ``method="chebyshev"``, for rows that arrive in batches. It keeps no row.

    The arguments are those of `passglm.fit`. The order and the splitting of the rows change nothing.
    """

    def __init__(
        self,
        formula: str,
        *,
        family: str,
        degree: int = DEGREE,
        radius: float = RADIUS,
        offset: str | None = None,
        weights: str | None = None,
    ) -> None:
        options = Options(formula, family, None, offset, weights, method="chebyshev", degree=degree, radius=radius)
        self._series = series_for(options)
        self._options = replace(options, degree=self._series.degree, radius=float(self._series.radius))
        self._state: tuple[Model, Statistics] | None = None
        #: The paths read, which a save must stay clear of, and the rows dropped before the model could be built.
        self._sources: list[str] = []
        self._unread: Dropped = Counter()

    @property
    def rows(self) -> int:
        """Rows used so far."""
        return self._state[1].tally.rows if self._state else 0

    def update(self, batch: Any, *, scheduler: Any = None) -> Self:
        """Add the rows of a frame, an Arrow table or batch, or Parquet files. A refused batch changes nothing."""
        with Progress() as progress, numerics(), threads() as local, connect(scheduler, local) as executor:
            lake = list_lake(batch, executor, Access())
            if not lake.rows:
                return self
            require_known_columns(self._options.formula, lake)
            try:
                model = self._model_with(lake)
            except AllNull as error:  # its type is not known yet, and no row has a value for it
                self._unread["missing", error.column] += lake.rows
            else:
                design, reader = sized_design(model, self._series), Reader(lake, model.design, executor, progress)
                self._state = self._joined(model, reader.accumulate(design, self._series.degree, 0, (0,)))
        self._sources = list(dict.fromkeys(self._sources + lake.sources))
        return self

    def merge(self, other: "Stream") -> "Stream":
        """A new stream with the rows of both."""
        if not isinstance(other, Stream):
            raise InputError(f"A stream merges with another stream, not a {type(other).__name__}. Use update for rows.")
        for name, ours in self._settings.items():
            if str(ours).replace(" ", "") != str(other._settings[name]).replace(" ", ""):
                raise InputError(f"These streams differ in their {name}: {ours!r} and {other._settings[name]!r}.")
        merged = Stream(**self._settings)
        merged._state, merged._unread = self._state, self._unread + other._unread
        merged._sources = list(dict.fromkeys(self._sources + other._sources))
        if other._state:
            model = self._model_with(_described(other._state[0].design.columns, "the other stream"))
            _require_same_terms(model, other._state[0])
            merged._state = self._joined(model, other._state[1])
        return merged

    def posterior(
        self, *, prior: Priors = None, draws: int = Options.draws, seed: int = Options.seed, allow_missing: bool = False
    ) -> Fit:
        """The polynomial posterior of the rows so far."""
        options = replace(self._options, priors=prior_texts(prior), draws=draws, seed=seed, allow_missing=allow_missing)
        if self._state is None:
            raise InputError("The stream has no rows yet. Call update with a batch first.")
        model, statistics = self._state
        tally = replace(statistics.tally, dropped=statistics.tally.dropped + self._unread)
        statistics = replace(_relabelled(statistics, model.design), tally=tally)
        with numerics(), threads() as local:
            return polynomial_fit(options, Lake([], self._sources), model, statistics, 1.0, local)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the stream, atomically, to a new or empty folder, or over one earlier stream."""
        record: dict[str, Any] = {
            "settings": self._settings,
            "sources": self._sources,
            "unread": [*self._unread.items()],
        }
        arrays: dict[str, Any] = {}
        if self._state:
            record["columns"] = {name: asdict(column) for name, column in self._state[0].design.columns.items()}
            record["statistics"], arrays = stored(self._state[1])
        store.STREAMS.write(store.Folder(folder_path("folder", folder)), record, arrays, self._sources)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Stream":
        """Read a stream that `save` wrote."""
        with store.STREAMS.read(store.Folder(folder_path("folder", folder))) as (record, arrays):
            stream = cls(**record["settings"])
            stream._sources, stream._unread = list(record["sources"]), restored_counts(record["unread"])
            if arrays:
                columns = {name: Column(**{**c, "kind": Kind(c["kind"])}) for name, c in record["columns"].items()}
                model = stream._model_with(_described(columns, _EARLIER))
                stream._state = (
                    model,
                    restored(record["statistics"], arrays, with_known_part(model.design), stream._series.degree),
                )
        return stream

    @property
    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self._options, name) for name in _SETTINGS}

    def _model_with(self, lake: Lake) -> Model:
        """The model whose columns' types hold the earlier batches and this one."""
        if self._state is None:
            return build_model(self._options, lake, _cannot_learn)
        earlier = self._state[0]
        lake = replace(lake, members=_described(earlier.design.columns, _EARLIER).members + lake.members)
        same_types = all(lake.column(name) == column for name, column in earlier.design.columns.items())
        if same_types and "." not in self._options.formula:
            return earlier
        model = build_model(self._options, lake, _cannot_learn)
        _require_same_terms(model, earlier)
        return model

    def _joined(self, model: Model, statistics: Statistics) -> tuple[Model, Statistics]:
        return model, combine(with_known_part(model.design), *(self._state[1:] if self._state else ()), statistics)

    def __repr__(self) -> str:
        return f"<passglm.Stream {self._options.formula!r}, {self._options.family}, {self.rows:,} rows>"


def _described(columns: dict[str, Column], name: str) -> Lake:
    return Lake([(name, Footer(columns, ()))])


def _require_same_terms(model: Model, other: Model) -> None:
    if (model.terms, model.design.response) != (other.terms, other.design.response):
        raise InputError(
            "These rows give the model other terms than the stream's. Use one formula, keep the columns in one "
            "order under '.', and write C(name) for a number that is a factor."
        )


def _relabelled(statistics: Statistics, design: Design) -> Statistics:
    """A level that was first met as the integer 1 is 1.0 once another batch has held real numbers."""

    def labels(block: int, met: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(map(as_label, met, (factor.kind(design.columns) for factor in design.blocks[block].factors)))

    cells = tuple((block, labels(block, met)) for block, met in statistics.layout.cells)
    return replace(statistics, layout=replace(statistics.layout, cells=cells))


def _cannot_learn(_: object) -> NoReturn:
    raise InputError(
        "A stream sees its rows once, so it cannot learn a spline, a scaling, a pooling or a text response's labels. "
        "Write them out, as in I((x - 40) / 10), cut(x, [0, 40, inf]) or I(status == 'paid')."
    )
