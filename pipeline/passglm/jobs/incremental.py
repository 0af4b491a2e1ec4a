"""The six steps, resumed from the summaries of the last run."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from passglm.driver.job import Job, Randomness
from passglm.driver.state import State
from passglm.jobs.drift import lead
from passglm.jobs.identity import RowKeys, digest
from passglm.jobs.ledger import ANCHOR, PRODUCTS
from passglm.jobs.memory import Memory
from passglm.jobs.regroup import MOST_GROUPS, Members, regroup
from passglm.jobs.stored import restored, restored_guide, stored, stored_guide
from passglm.lake.plan import Group, group_count, rows_in, runs, shard_rows
from passglm.model.checks import no_rows_left
from passglm.model.formula import Model
from passglm.reducer.objective import Point
from passglm.reducer.reducer import Answer, Centre, total_tally
from passglm.results.parts import restored_cells
from passglm_workers.design.layout import Label, Layout, padded
from passglm_workers.errors import ConvergenceError, InputError, Outgrown
from passglm_workers.runtime import Array
from passglm_workers.summaries.summary import Summary

# Past the first of these multiples of the budget, the witnesses are thinned to the second.
_CROWDED, _THINNED = 1.6, 1.3
# In its own sd, the furthest that a column may lie from the shift that the first run froze.
_OFF_CENTRE = 300.0
# An integrated term's sums can be far larger than the polynomial, so such a job keeps few groups.
_SIZE_WITH_LEVELS = 1_400
_ROWS_PER_WITNESS, _MOST_STORED_WITNESSES = 25, 600_000


@dataclass(frozen=True)
class IncrementalJob(Job):
    memory: Memory
    #: The file that holds each group's summary, by the key of its first row group.
    _files: dict[str, str] = field(default_factory=dict)

    def summarize(self) -> tuple[Answer, dict[str, Any]]:
        resumes = "cells" in self.memory.record
        try:
            return super().summarize()
        except ConvergenceError:
            if not resumes:
                raise
        except Outgrown as error:
            if self.memory.is_recalled and self.model.learned:
                raise InputError(f"{error} If the data has moved on since the job learned it, use --relearn.") from None
            raise
        del self.memory.record["cells"]
        self.memory.notes.append("The stored summaries no longer suited the data, so the whole lake was read.")
        return super().summarize()

    def rerouted(self, model: Model) -> Job:
        self.memory.record.pop("cells", None)
        self.memory.record["integrated"] = model.design.integrated and model.design.integrated.name
        self.memory.ledger.clear()
        self._files.clear()
        return super().rerouted(model)

    def start(self) -> State:
        if state := self.resumed():
            return state
        self.memory.ledger.clear()
        state = super().start()
        self.memory.record["start"], self.memory.arrays = uuid.uuid4().hex, {}
        if state.anchor:
            self._write(ANCHOR, state.anchor)
        self._save(state)
        for number, summary in state.summaries.items():
            self.arrived(state.groups[number], summary)
        return state

    def resumed(self) -> State | None:
        """From the stored summaries whose rows are all as they were. The others' files are removed."""
        record, arrays, ledger = self.memory.record, self.memory.arrays, self.memory.ledger
        if "cells" not in record:
            return None
        self.reader.ranges = record["ranges"]
        layout, orphans = self._stored_layout, set[int]()
        found = list(self._stored_groups(orphans))
        layout = layout.including((cell for _, _, summary in found for cell in summary.layout.cells), self.design)
        staying, fresh = regroup(self.lake, self._size(layout.width), [members for _, members, _ in found], orphans)
        ledger.remove(*(name for number, (name, _, _) in enumerate(found) if number not in staying))
        anchor = self._read(ANCHOR)
        if not (staying or anchor):
            return None
        groups = [self._group(members, layout.width) for members in (*(found[k][1] for k in staying), *fresh)]
        self._files.update({self._keys.of(group)[0]: found[k][0] for group, k in zip(groups, staying, strict=False)})
        centre = Centre(
            arrays["centre"], self.design.family.at(record["precision"]), record["level"], levels=restored_guide(arrays)
        )
        state = State(
            groups, layout, centre, record["chains"], anchor=anchor and anchor[1], focus=list(arrays["focus"])
        )
        state.waves, state.modes = record["waves"], list(arrays["modes"])
        state.add({number: found[k][2] for number, k in enumerate(staying)}, self.design)
        return state

    def _stored_groups(self, orphans: set[int]) -> Iterator[tuple[str, Members, Summary]]:
        taken: set[int] = set()
        for name in self.memory.ledger.groups():
            keys, summary = self._read(name) or ([], None)
            members = [self._keys.places[key] for key in keys if key in self._keys.places]
            if summary and len(members) == len(keys) and taken.isdisjoint(members):
                taken.update(members)
                yield name, members, summary
            else:
                orphans.update(members)
                self.memory.ledger.remove(name)

    def references(self, segment: str) -> dict[str, list[Label]]:
        return self.memory.record["references"].get(segment, {})

    def plan(self, width: int) -> list[Group]:
        return [self._group(members, width) for members in regroup(self.lake, self._size(width), [], set())[1]]

    def most_groups(self, width: int) -> int:
        return group_count(width, MOST_GROUPS)

    def budget(self, width: int) -> int:
        """With more witnesses, a summary bears more drift before it is read again."""
        return self.affordable(max(self.most_rows, min(self.lake.rows // _ROWS_PER_WITNESS, _MOST_STORED_WITNESSES)))

    def read(self, state: State, numbers: list[int], share: float) -> None:
        self._save(state)
        super().read(state, numbers, share)

    def aim(self, state: State, stale: list[int]) -> None:
        state.centre = replace(state.centre, theta=state.centre.theta + lead(state, stale))

    def arrived(self, group: Group, summary: Summary) -> None:
        self._write(self._files.setdefault(self._keys.of(group)[0], self.memory.ledger.new_group()), summary, group)

    def refine(self, state: State) -> Answer:
        self.memory.ledger.remove(ANCHOR)
        tally = total_tally(state.in_order)
        if not tally.rows:
            raise no_rows_left(tally.dropped)
        mean, square = (each[: state.layout.dense] / tally.rows for each in (tally.sums, tally.squares))
        if self.reader.passes < 1 and np.any((mean**2 > _OFF_CENTRE**2 * (square - mean**2) + 1e-12)[1:]):
            raise ConvergenceError("The stored shifts are so far from the columns' means that the sums would cancel.")
        if self.reader.passes:  # on an unchanged lake, nothing may happen that could call for a read
            self._thin(state)
        state.drop_empty_levels()
        self._hold_rare_levels(state)
        answer = super().refine(state)
        state.centre = answer.centre
        state.modes = [*state.modes[-1:], answer.centre.theta] if self.reader.passes else state.modes
        self._save(state)
        return answer

    def score_products(self, point: Point) -> tuple[Array, int | None]:
        options, cells = self.options, point.objective.evidence.layout.cells
        key = digest(self.memory.record["start"], list(self._keys.places), cells, options.errors, options.priors)
        record, arrays = self.memory.ledger.read(PRODUCTS) or ({}, {})
        if record.get("key") == key:
            return arrays["products"], record["clusters"]
        products, clusters = super().score_products(point)
        self.memory.ledger.write(PRODUCTS, {"key": key, "clusters": clusters}, {"products": products})
        return products, clusters

    def _thin(self, state: State) -> None:
        """Old groups drew their witnesses at the rate of a smaller lake."""
        budget = self.budget(state.layout.width)
        drawn = {number: int(np.sum(~summary.witnesses.held)) for number, summary in state.summaries.items()}
        if sum(drawn.values()) <= _CROWDED * budget:
            return
        rng = np.random.default_rng((*self.seed(Randomness.THINNING), state.waves))
        for number, summary in state.summaries.items():
            share = _THINNED * budget * rows_in(state.groups[number]) / self.lake.rows / max(drawn[number], 1)
            if share < 1:
                state.summaries[number] = replace(summary, witnesses=summary.witnesses.thinned(share, rng))
                self.arrived(state.groups[number], state.summaries[number])

    def _hold_rare_levels(self, state: State) -> None:
        """The rows of a level that deletions have left rare belong outside the polynomials, as in a fresh fit."""
        layout, counts, peaks = state.layout, total_tally(state.in_order).squares, self.memory.record.get("peaks", ())
        before = dict(zip(restored_cells([cell for cell, _ in peaks]), (count for _, count in peaks), strict=True))
        most = np.maximum(counts, [0] * layout.dense + [before.get(cell, 0) for cell in layout.cells])
        rare = (counts < most / 2) & (counts < self.budget(layout.width) / (2 * layout.width))
        if stale := [
            k for k, summary in state.summaries.items() if summary.polynomial.curvature.diagonal()[rare].any()
        ]:
            self.read(state, stale, 1 / self.lake.rows)
        most[rare] = counts[rare]
        self.memory.record["peaks"] = list(zip(layout.cells, most[layout.dense :].tolist(), strict=True))

    @cached_property
    def _keys(self) -> RowKeys:
        return RowKeys(self.lake, list(self.design.columns))

    @property
    def _stored_layout(self) -> Layout:
        arrays = self.memory.arrays
        return Layout(arrays["shift"], arrays["scale"], restored_cells(self.memory.record["cells"]))

    def _size(self, width: int) -> int:
        """The width of a square that stands for one summary's memory."""
        return max(width, _SIZE_WITH_LEVELS) if self.design.integrated else width

    def _group(self, members: Members, width: int) -> Group:
        return tuple(
            runs(
                [self.lake.row_groups[number] for number in members], shard_rows(self.lake.rows, self._size(width) ** 2)
            )
        )

    def _read(self, name: str) -> tuple[list[str], Summary] | None:
        record, arrays = self.memory.ledger.read(name) or ({}, {})
        if record.get("start") != self.memory.record["start"]:
            return None
        return record["keys"], restored(record, arrays, self._stored_layout, self.design.family)

    def _write(self, name: str, summary: Summary, group: Group = ()) -> None:
        record, arrays = stored(summary.only(summary.used_columns).without_empty_levels())
        record |= {"keys": self._keys.of(group), "paths": sorted({piece.name for shard in group for piece in shard})}
        self.memory.ledger.write(name, record | {"start": self.memory.record["start"]}, arrays)

    def _save(self, state: State) -> None:
        layout, centre, memory = state.layout, state.centre, self.memory
        memory.record |= {
            "cells": layout.cells,
            "chains": state.chains,
            "waves": state.waves,
            "ranges": self.reader.ranges,
        }
        memory.record |= {"precision": float(centre.family.precision), "level": centre.level}
        memory.arrays |= {"shift": layout.shift, "scale": layout.scale, "centre": padded(centre.theta, layout.width)}
        memory.arrays |= stored_guide(centre.levels)
        for name, vectors in (("focus", state.recent_focus), ("modes", state.modes)):
            memory.arrays[name] = np.array([padded(each, layout.width) for each in vectors])
        memory.save()
