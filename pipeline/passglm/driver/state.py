"""What the driver knows between reads. It is plain data: no file, client or thread."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from passglm.lake.plan import Group, rows_in
from passglm.reducer.reducer import Centre, total_tally
from passglm_workers.design.layout import Design, Layout, padded
from passglm_workers.runtime import Array
from passglm_workers.summaries.selection import Quota
from passglm_workers.summaries.summarize import Guide
from passglm_workers.summaries.summary import Summary

# Directions kept from earlier checks. Each costs one more product with every row that is read.
_MOST_FOCUS = 32


@dataclass
class State:
    """Changed in place, so that a summary's memory is free as soon as it is replaced."""

    #: Each group's shards, with their files' versions.
    groups: Sequence[Group]
    layout: Layout
    centre: Centre
    #: The report of the chains that found the first centre.
    chains: dict[str, Any]
    #: The summaries read so far, by group, all in `layout`. Each carries its own centre.
    summaries: dict[int, Summary] = field(default_factory=dict)
    #: The chains' sample as a polynomial. It steadies the centre until every group has been read.
    anchor: Summary | None = None
    focus: list[Array] = field(default_factory=list)
    #: The modes of a job's last two runs that read rows, the later one last.
    modes: list[Array] = field(default_factory=list)
    #: Waves read so far, which seeds the next.
    waves: int = 0
    failed_checks: int = 0

    @property
    def in_order(self) -> list[Summary]:
        return [self.summaries[number] for number in sorted(self.summaries)]

    @property
    def unread(self) -> list[int]:
        return [number for number in range(len(self.groups)) if number not in self.summaries]

    @property
    def recent_focus(self) -> tuple[Array, ...]:
        return tuple(self.focus[-_MOST_FOCUS:])

    def rows(self, numbers: Sequence[int]) -> int:
        return sum(rows_in(self.groups[number]) for number in numbers)

    def guide(self, witness_rate: float, budget: int, lake_rows: int) -> Guide:
        tally = total_tally([*self.in_order, self.anchor] if self.anchor else self.in_order)
        squares = tally.squares * lake_rows / max(tally.rows + tally.dropped.total(), 1)
        quota = Quota.of(witness_rate, budget, lake_rows, self.layout.width)
        centre = padded(self.centre.theta, self.layout.width)
        precision = np.float32 if self.centre.is_well_conditioned else np.float64
        return Guide(
            self.layout,
            centre,
            self.centre.family,
            self.centre.level,
            squares,
            self.recent_focus,
            quota,
            precision,
            self.centre.levels,
        )

    def forget(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self.summaries.pop(number, None)

    def add(self, summaries: dict[int, Summary], design: Design) -> None:
        parts = [*summaries.values(), self.anchor] if self.anchor else summaries.values()
        self.layout = self.layout.including((cell for new in parts for cell in new.layout.cells), design)
        self.summaries |= summaries
        for number, summary in self.summaries.items():
            self.summaries[number] = summary.within(self.layout)
        self.anchor = self.anchor.within(self.layout) if self.anchor and self.unread else None
        self.waves += 1

    def drop_empty_levels(self) -> None:
        used = np.logical_or.reduce([summary.used_columns for summary in self.summaries.values()])
        self.summaries = {number: summary.only(used) for number, summary in self.summaries.items()}
        self.centre = replace(self.centre, theta=padded(self.centre.theta, len(used))[used], position=None)
        self.focus = [padded(direction, len(used))[used] for direction in self.focus]
        self.modes = [padded(mode, len(used))[used] for mode in self.modes]
        self.layout = self.layout.only(used)
