"""One fit for each value of a column."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from passglm.request import Path, folder_path
from passglm.results import runs, store
from passglm.results.fit import Fit
from passglm.results.table import render_segments
from passglm.results.text import Text

if TYPE_CHECKING:
    import pandas as pd

    from passglm.scoring.frames import FramePredictor
    from passglm.scoring.scorer import Scorer


class Segments(Mapping[str, Fit]):
    """Maps each segment's label, as text, to its fit. `passglm.fit(..., by=...)` makes one."""

    def __init__(self, record: dict[str, Any], arrays: dict[str, Any]) -> None:
        self._record, self._arrays, self._fits = record, arrays, {}
        for number, (label, own) in enumerate(record["segments"].items()):
            prefix = f"{number}-"
            names = (name for name in ("draws", "covariance", "group_draws") if prefix + name in arrays)
            self._fits[label] = Fit(own, {name: arrays[prefix + name] for name in names})
        #: For each segment that could not be fitted, why.
        self.failures: dict[str, str] = record["failures"]
        self.passes: float = record["passes"]
        failed = (f"The segment {label!r} could not be fitted. {why}" for label, why in self.failures.items())
        self.warnings: list[str] = [*record.get("job", {}).get("notes", ()), *failed]

    @classmethod
    def of(
        cls, by: str, ended: Mapping[str, Fit | str], passes: float, left_out: int, sources: list[str]
    ) -> "Segments":
        fits = {label: fit for label, fit in ended.items() if isinstance(fit, Fit)}
        record = {"by": by, "passes": passes, "rows_in_no_segment": left_out, "sources": sources}
        record |= {"failures": {label: why for label, why in ended.items() if label not in fits}}
        arrays = {f"{k}-{name}": array for k, fit in enumerate(fits.values()) for name, array in fit._arrays.items()}
        return cls(
            record | {"segments": {label: fit._record | {"segment": label} for label, fit in fits.items()}},
            arrays,
        )

    def __getitem__(self, label: Any) -> Fit:
        return self._fits[label if isinstance(label, str) else _as_label(label)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    @property
    def coefficients(self) -> "pd.DataFrame":
        """One row for each segment and coefficient or parameter."""
        import pandas as pd

        tables = {label: pd.concat([fit.coefficients, fit.parameters]) for label, fit in self.items()}
        return pd.concat(tables, names=["segment", "coefficient"])

    def summary(self) -> str:
        return Text(render_segments(self._record, self.warnings))

    def predict(
        self, data: Any, *, level: float = 0.9, scale: str = "response", interval: str = "mean", unseen: str = "error"
    ) -> Any:
        """As `Fit.predict`, with each row's own segment. One that has no fit is an error, unless `unseen` is null."""
        from passglm.scoring.wanted import Wanted

        return self._predictor(data, Wanted(level, scale, interval, unseen))

    @cached_property
    def _scorer(self) -> "Scorer":
        from passglm.scoring.scorer import Scorer

        return Scorer({label: fit._restored for label, fit in self.items()}, splits=True, failed=set(self.failures))

    @cached_property
    def _predictor(self) -> "FramePredictor":
        from passglm.scoring.frames import FramePredictor

        return FramePredictor(self._scorer)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Segments, (self._record, self._arrays)

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(self._record))

    def save(self, folder: Path, *, endpoint: str | None = None) -> None:
        """As `Fit.save` does."""
        store.SEGMENTS.write(
            store.Folder(folder_path("out", folder), endpoint), self._record, self._arrays, self._record["sources"]
        )

    def _as_run(self, out: store.Folder | None, about: dict[str, Any]) -> "Segments":
        name = runs.new_name()
        record = self._record | {"job": {"run": name, "notes": [], **about}}
        if out:
            runs.publish(out, name, record, self._arrays, store.SEGMENTS)
        return Segments(record, self._arrays)

    def __repr__(self) -> str:
        return f"<passglm.Segments by {self._record['by']!r}, {len(self):,} fitted, {len(self.failures):,} failed>"


def _as_label(value: Any) -> Any:
    import pyarrow as pa

    from passglm_workers.reading.labels import text_labels

    try:
        return text_labels(pa.array([value]))[0].as_py()
    except (pa.ArrowException, OverflowError):
        raise KeyError(value) from None


def stored_result(folder: store.Folder) -> Any:
    """A `Fit`, or `Segments`."""
    kind, stored = (Segments, store.SEGMENTS) if store.SEGMENTS.manifest(folder) else (Fit, store.FITS)
    with stored.read(folder) as (record, arrays):
        return kind(record, arrays)
