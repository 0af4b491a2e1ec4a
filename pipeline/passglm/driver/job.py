"""The six steps of a job."""

import itertools
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from passglm.driver.pilot import run_chains
from passglm.driver.progress import Progress
from passglm.driver.reader import Reader
from passglm.driver.routes import require_few_group_effects
from passglm.driver.state import State
from passglm.executor import Executor
from passglm.lake.lake import Lake
from passglm.lake.plan import Group, even_parts, group_count, plan_groups, plan_waves, whole_group
from passglm.levels.reducer import LevelReducer
from passglm.levels.table import level_table
from passglm.model.formula import Model
from passglm.model.options import Options
from passglm.reducer.errors import Errors, dispersion_misfit, find_errors
from passglm.reducer.objective import Point
from passglm.reducer.reducer import Answer, Centre, Reducer
from passglm.results.assemble import assemble
from passglm.results.estimate import Estimate
from passglm.results.fit import Fit
from passglm.sampling.diagnostics import STATISTICS
from passglm.sampling.groups import GroupTarget
from passglm.sampling.sampler import LOOSELY_MIXED, MAX_DOUBLINGS, Draws, sample
from passglm.sampling.target import PosteriorTarget
from passglm_workers.design.encoding import row_bytes
from passglm_workers.design.layout import Design, Label
from passglm_workers.errors import ConvergenceError
from passglm_workers.levels.sums import LevelGuide
from passglm_workers.runtime import Array
from passglm_workers.summaries.selection import Quota
from passglm_workers.summaries.summarize import Guide, expand
from passglm_workers.summaries.summary import Summary

#: Each check that fails brings the centres closer, and ordinary lakes need one or two.
MAX_CHECKS = 16
# The witnesses' noise grows with the columns. Their memory is bounded, short of leaving too few to fit a model.
_WITNESSES_PER_COLUMN, _LEAST_WITNESSES, _MOST_WITNESSES = 1_000, 60_000, 200_000
# Past this many columns a check takes long enough to be worth sparing, by reading stale groups with the last wave.
_COSTLY_CHECK = 60
# So that the rows of a group of under 20 are held, however few witnesses there are.
_HELD_PER_LEVEL = 40
# Where one of several scales is near 0, more doublings of the draws take longer than passes over so many rows.
_DOUBLINGS, _CHEAP_TO_READ = 4, 20_000_000
_WITNESS_BYTES, _ROWS_PER_NUMERIC = 48 << 20, 10


class Randomness(IntEnum):
    """Each use of randomness has its own stream of the seed."""

    SAMPLE, CHAINS, WAVES, WITNESSES, DRAWS, SWEEPS, THINNING = range(7)


@dataclass(frozen=True)
class Job:
    options: Options
    lake: Lake
    model: Model
    reader: Reader
    reducer: Reducer
    executor: Executor
    #: Threads of this process, for the reducer's own work.
    local: Executor
    progress: Progress

    def run(self) -> Fit:
        answer, chains = self.summarize()
        return self.finish(answer, answer.laplace.mode.point, answer.error_sd, chains)

    def rerouted(self, model: Model) -> "Job":
        """The same job afresh, with its terms held in another way."""
        reducer = reducer_for(model, self.reducer.options, self.local)
        return replace(self, model=model, reader=self.reader.for_design(model.design), reducer=reducer)

    def summarize(self) -> tuple[Answer, dict[str, Any]]:
        state = self.start()
        self.read_in_waves(state)
        return self.refine(state), state.chains

    def finish(self, answer: Answer, point: Point, error_sd: float, chains: dict[str, Any]) -> Fit:
        """The standard errors, and the draws around `point`."""
        errors = find_errors(answer, self.options, lambda: self.score_products(answer.laplace.mode.point))
        self.progress.show("sampling")
        draws = self.draw(answer, errors)
        if point is not answer.laplace.mode.point:
            draws = draws.shifted(answer.coding.to_user @ (point.position - answer.laplace.mode.point.position))
        estimate = Estimate.of(answer, errors, point, error_sd)
        misfit = dispersion_misfit(answer, estimate.se, draws.statistics[STATISTICS.index("sd"), : len(estimate.mode)])
        details = {"passes": self.reader.passes, "chains": chains, "ranges": self.reader.ranges}
        levels = level_table(answer.integrated, self.design, draws.values) if answer.integrated else None
        return assemble(
            self.options, self.lake, self.model, estimate, draws, details, (*errors.warnings, *misfit), levels
        )

    def draw(self, answer: Answer, errors: Errors) -> Draws:
        rng, names, least = np.random.default_rng(self.seed(Randomness.DRAWS)), answer.coding.names, self.options.draws
        parameters = [each.name for each in (*answer.prior.all_scales, self.design.family.parameter) if each]
        names = [*names[: answer.coding.fixed], *parameters, *names[answer.coding.fixed :]]
        if answer.coding.pooled:
            can_reroute = len(answer.coding.pooled) > 1 and not self.options.by and self.lake.rows < _CHEAP_TO_READ
            doublings = _DOUBLINGS if can_reroute else MAX_DOUBLINGS
            return sample(GroupTarget(answer, rng), least, rng, self.local, names, LOOSELY_MIXED, doublings)
        target = PosteriorTarget(answer, None if self.options.errors == "model" else errors.covariance, rng)
        return sample(target, least, rng, self.local, names, leap=target.leap if target.lines else None)

    def start(self) -> State:
        self.progress.show("running the chains")
        if self.is_small:
            groups = self.plan(self.design.guessed_width)
            held, layout = self.reader.hold(groups, None)
            sample = self.reader.holding(held, layout)
        else:
            sample = self.reader.sample(self.budget(self.design.guessed_width), self.seed(Randomness.SAMPLE))
        require_few_group_effects(self.design, sample.layout)
        (centre, chains), layout = self.first_centre(sample), sample.layout
        if self.is_small:
            parts = even_parts(len(groups), self.most_groups(layout.width))
            summaries = {number: self.reader.holding(held[part], layout) for number, part in enumerate(parts)}
            return State([sum(groups[part], ()) for part in parts], layout, centre, chains, summaries)
        guide = Guide(layout, centre.theta, centre.family, centre.level, sample.tally.squares, (), Quota(0, 0, np.inf))
        anchor = expand([sample.witnesses.rows], self.design, guide, self.seed(Randomness.WITNESSES))
        if self.design.integrated:
            centre = replace(centre, levels=LevelGuide.first(centre.family))
        return State(self.plan(layout.width), layout, centre, chains, anchor=anchor)

    def first_centre(self, sample: Summary) -> tuple[Centre, dict[str, Any]]:
        """The chains' aggregate on a sample, settled on that sample's own mode, and their report."""
        rows, seed = sample.witnesses.rows, self.seed(Randomness.CHAINS)
        chains = run_chains(rows, sample.tally, self.design, self.executor, seed)
        return self.reducer.steer([sample], None, chains.centre)[0], chains.report

    def read_in_waves(self, state: State) -> None:
        """The first pass. Each wave is centred on all before it, and the small, stale ones get denser witnesses."""
        if not state.unread:
            return
        # An earlier run's centre will do, or for a Gaussian any. An integrated term's sums must all share one.
        if state.anchor is None or self.design.family.quadratic or self.design.integrated:
            self.read(state, state.unread, 1 / self.lake.rows)
            return
        waves = plan_waves(state.unread, len(state.groups), np.random.default_rng(self.seed(Randomness.WAVES)))
        share = state.rows(state.unread) / self.lake.rows / len(waves)
        for wave in waves:
            freed = 0.0
            if state.summaries:
                rows = self.lake.rows * (wave is waves[-1] and state.layout.width > _COSTLY_CHECK)
                state.centre, stale = self.reducer.steer(state.in_order, state.anchor, state.centre, rows)
                again = list(itertools.compress(sorted(state.summaries), stale))
                freed = sum(len(state.summaries[each].witnesses) for each in again) / self.budget(state.layout.width)
                wave = sorted([*wave, *again])
            self.read(state, wave, (share + freed) / state.rows(wave))

    def refine(self, state: State) -> Answer:
        """Reads the stalest groups again until the contract holds."""
        while not isinstance(outcome := self.check(state), Answer):
            if state.failed_checks == 1:
                self.aim(state, outcome)
            self.read(state, outcome, 1 / self.lake.rows)
        return outcome

    def check(self, state: State) -> Answer | list[int]:
        """Or else the groups to read again, around the state's new centre."""
        self.progress.show("checking the error")
        outcome = self.reducer.conclude(state.in_order, state.centre)
        if isinstance(outcome, Answer):
            return outcome
        state.centre, state.failed_checks = outcome.centre, state.failed_checks + 1
        state.focus += outcome.focus
        if state.failed_checks < MAX_CHECKS:
            return outcome.stale
        raise outcome.suspicion or ConvergenceError(
            f"The error was still above the tolerance after {self.reader.passes:.1f} passes over the lake. Raise "
            "--witnesses or --tolerance, take the log of a heavy-tailed predictor, or give rare levels a narrow prior."
        )

    def read(self, state: State, numbers: list[int], share: float) -> None:
        """Summarizes some groups, and draws `share` of the witness budget for each of their rows."""
        budget = 0 if self.design.family.quadratic else self.budget(state.layout.width)
        most_held = (
            max(budget, _HELD_PER_LEVEL * state.layout.width) if budget and self.model.written.groups else budget
        )
        guide = state.guide(min(share * budget, 2), most_held, self.lake.rows)
        seed = (*self.seed(Randomness.WITNESSES), state.waves)
        state.forget(numbers)
        groups = [state.groups[number] for number in numbers]
        if self.is_small:
            held, layout = self.reader.hold(groups, state.layout)
            summaries = [self.reader.holding([each], layout) for each in held]
            for group, summary in zip(groups, summaries, strict=True):
                self.arrived(group, summary)
        else:
            summaries = self.reader.summarize(groups, guide, seed, lambda k, summary: self.arrived(groups[k], summary))
        state.add(dict(zip(numbers, summaries, strict=True)), self.design)
        require_few_group_effects(self.design, state.layout)

    def aim(self, state: State, stale: list[int]) -> None:
        """A job that will run again moves the centre to where its mode is heading."""

    def arrived(self, group: Group, summary: Summary) -> None:
        """A job that can resume stores the summary."""

    def references(self, segment: str) -> dict[str, list[Label]]:
        """A job that has run before remembers each segment's reference levels."""
        return {}

    def plan(self, width: int) -> list[Group]:
        if self.design.integrated:
            return [whole_group(self.lake.row_groups)]
        return [self.reader.whole_lake] if self.is_small else plan_groups(self.lake.row_groups, width)

    def most_groups(self, width: int) -> int:
        return group_count(width)

    def score_products(self, point: Point) -> tuple[Array, int | None]:
        return self.reader.score_products(point)

    @property
    def is_small(self) -> bool:
        return self.lake.rows <= self.most_rows and not self.design.integrated

    @property
    def design(self) -> Design:
        return self.model.design

    @property
    def most_rows(self) -> int:
        """The most rows to keep whole. A lake of no more is fitted exactly."""
        return self.affordable(_MOST_WITNESSES)

    def affordable(self, rows: int) -> int:
        most = max(_WITNESS_BYTES // row_bytes(self.design), _ROWS_PER_NUMERIC * len(self.design.numerics))
        return int(self.options.witnesses or min(most, rows))

    def budget(self, width: int) -> int:
        """The number of witnesses for a design of `width` columns."""
        wanted = max(_WITNESSES_PER_COLUMN * width, _LEAST_WITNESSES)
        return self.most_rows if self.options.witnesses else min(wanted, self.most_rows)

    def seed(self, stream: Randomness) -> tuple[int, int]:
        return int(self.options.seed), int(stream)


def reducer_for(model: Model, options: Options, local: Executor) -> Reducer:
    return (LevelReducer if model.design.integrated else Reducer)(model, options, local)
