"""What a job remembers of its last run, and how much of that still holds."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from passglm.jobs.identity import model_settings, model_shape
from passglm.jobs.ledger import HEAD, Ledger
from passglm.lake.lake import Lake
from passglm.model.formula import Model
from passglm.request import Request
from passglm.results import runs
from passglm.results.fit import Fit
from passglm.results.segments import Segments
from passglm.results.store import Folder
from passglm_workers.design.layout import Label
from passglm_workers.errors import InputError, listed

#: Builds the model from what its transforms learned before, and from its reference levels.
Build = Callable[[dict[str, Any], dict[str, list[Label]]], Model]

# What gives the coefficients their meaning. Each result keeps it too, since the state may be lost.
# The reference levels, all so far and those in force, are by segment and then by factor.
_DEFINITION = ("settings", "shape", "references", "in_force")
#: The one segment of a plain fit.
_WHOLE = ""


@dataclass
class Memory:
    ledger: Ledger
    model: Model
    #: The contents of the head file.
    record: dict[str, Any]
    arrays: dict[str, Any] = field(default_factory=dict)
    #: The model rests on what an earlier run learned.
    is_recalled: bool = False

    @property
    def notes(self) -> list[str]:
        """What the user should know about this run."""
        return self.record["notes"]

    @classmethod
    def recall(cls, ledger: Ledger, request: Request, lake: Lake, build: Build) -> "Memory":
        settings, (record, arrays) = (
            model_settings(request.options, lake),
            ledger.read(HEAD) or (_published(request), {}),
        )
        if not record:
            reason = "The state was damaged or incomplete" if ledger.damaged or ledger.groups() else None
        elif request.relearn:
            reason = "The job was asked to relearn"
        elif changed := [name for name, value in settings.items() if record["settings"].get(name) != value]:
            reason = f"The model changed ({listed(changed)})"
        elif not set(record["sources"]) & set(lake.sources):
            reason = "The source changed"
        else:
            model = build(record["learned"], record["references"].get(_WHOLE, {}))
            if model_shape(model) == record["shape"]:
                return cls(ledger, model, record | {"sources": lake.sources}, arrays, is_recalled=True)
            reason = "The model changed with the lake's columns or their types"
        ledger.clear()
        ledger.damaged.clear()
        model = build({}, {})
        record = {"settings": settings, "shape": model_shape(model), "sources": lake.sources, "learned": model.learned}
        notes = [f"{reason}, so this run started afresh."] if reason else []
        return cls(ledger, model, record | {"references": {}, "in_force": {}, "notes": notes})

    def save(self) -> None:
        self.ledger.write(HEAD, self.record, self.arrays)

    def conclude(self, result: Fit | Segments) -> dict[str, Any]:
        """The run's notes, and the model's definition."""
        for segment, fit in result.items() if isinstance(result, Segments) else [(_WHOLE, result)]:
            place = f" in the segment {segment!r}" * isinstance(result, Segments)
            self._follow_references(fit, segment, place)
        if self.ledger.damaged:
            self.notes.append(f"{len(self.ledger.damaged)} of the state's files were damaged, and have been rebuilt.")
        notes = list(dict.fromkeys(self.notes))
        self.record["notes"] = []
        return {"notes": notes, "definition": {key: self.record[key] for key in _DEFINITION}}

    def _follow_references(self, fit: Fit, segment: str, place: str) -> None:
        """A reference keeps its claim while it has no rows."""
        references, before = (self.record[key].setdefault(segment, {}) for key in ("references", "in_force"))
        for name, (label, *_) in fit.levels.items():
            references[name] = list(dict.fromkeys([*references.get(name, ()), label]))
            if before.get(name, label) != label:
                cause = "was a stand-in" if before[name] in fit.levels[name] else "has no rows left"
                self.notes.append(
                    f"The reference level {before[name]!r} of {name!r}{place} {cause}, so it is now {label!r}. The "
                    "intercept and that factor's coefficients do not compare with the last run's."
                )
            before[name] = label


def _published(request: Request) -> dict[str, Any]:
    """The definition in the latest result."""
    if request.out and request.keeps_runs:
        with suppress(InputError, LookupError, TypeError):
            fit = runs.record_in(runs.latest(Folder(request.out, request.access.endpoint)))
            definition = {key: fit["job"]["definition"][key] for key in _DEFINITION}
            notes = ["There was no usable state, so the whole lake was read. Knots and references are the last run's."]
            return definition | {"sources": fit["sources"], "learned": fit["design"]["transforms"], "notes": notes}
    return {}
