"""The mode of a wide model. A gradient costs one light pass, and a curvature a heavy one and a factorization.

So each curvature serves several steps of L-BFGS, and the last must be from so near the mode that no row's weight has
changed by more than the standard errors can bear.
"""

from dataclasses import dataclass, replace

import numpy as np

from passglm.driver.job import Job
from passglm.executor import thread_count
from passglm.lake.plan import plan_shards
from passglm.model.coding import Coding
from passglm.model.priors import Prior
from passglm.reducer.check import SE_TOLERANCE
from passglm.reducer.identifiability import COLLINEAR
from passglm.reducer.linear import Curvature, NotPositive
from passglm.reducer.parameter import least_dispersion
from passglm_workers.census import Census
from passglm_workers.errors import ConvergenceError, InputError
from passglm_workers.runtime import Array, on_cores
from passglm_workers.wide import Probe, Spread, Sums, add_sums, exact_sums, unfolded

_MAX_CURVATURES, _STEPS_PER_CURVATURE = 12, 6
# A standard error changes by half as much as the weights do.
_MOST_DRIFT = 1.5 * SE_TOLERANCE
# With no coefficient moving further than the first, the next curvature will be the last. Past the second, a step is
# tried before a curvature is spent on it.
_NEAR, _SAFE = 0.002, 0.3
# All tasks of a curvature's pass together hold about this much, however many run at once.
_CURVATURE_BYTES, _CURVATURE_SHARDS = 10e9, (2, 24)
# Of the dispersion, which also weighs the prior against the data.
_SETTLED = 0.002
_PROBES = 64


@dataclass(frozen=True)
class Reading:
    position: Array
    sums: Sums


class Climb:
    curvature: Curvature
    #: The diagonal of the last curvature, over the design's columns.
    diagonal: Array

    def __init__(self, job: Job, census: Census, coding: Coding, prior: Prior) -> None:
        self._job, self._census, self._coding, self._prior = job, census, coding, prior
        tally, family = census.tally, job.design.family
        self.level = tally.null_level(family)
        self.dispersion = tally.response_scatter / tally.rows if family.has_dispersion else 1.0
        #: The residual degrees of freedom.
        self.freedom = float(tally.rows)
        self._factored_at = np.zeros(census.layout.width)

    def to_mode(self) -> Array:
        position = np.zeros(len(self._coding))
        position[0] = self.level
        for _ in range(_MAX_CURVATURES):
            vars(self).pop("curvature", None)  # its memory is needed
            here, before = self._factor(position), self.dispersion
            here, step, has_arrived = self._steps(here)
            self._update_dispersion(here, step)
            if has_arrived and here.sums.drift < _MOST_DRIFT and abs(self.dispersion / before - 1) < _SETTLED:
                self.dispersion = before
                return here.position + step
            position = here.position + step * (np.abs(step).max() < _SAFE)
        worst = self._coding.names[np.abs(step).argmax()]
        raise ConvergenceError(
            f"The mode had not settled after {self._job.reader.passes:.0f} passes, and {worst!r} moved most. Under a "
            "flat prior that means separation: use the default prior. Or look for extreme values in the predictors."
        )

    def read(self, position: Array, *, with_curvature: bool = False, spread: Spread | None = None) -> Reading:
        job, layout, theta = self._job, self._census.layout, self._coding.basis @ position
        shards = plan_shards(job.lake.row_groups, layout.width**2)
        if with_curvature:
            count = int(np.clip(_CURVATURE_BYTES / (12 * layout.width**2), *_CURVATURE_SHARDS))
            count, self._factored_at = min(count, len(shards)), theta
            shards = [sum(shards[k::count], ()) for k in range(count)]
        probe = Probe(job.design, layout, theta, self.level, None if with_curvature else self._factored_at, spread)
        sums: Sums = job.reader.sum(shards, exact_sums, lambda _: (probe,), add_sums, None, fan_in=2)
        self.level = sums.further.next_level
        return Reading(position, sums)

    def gradient(self, here: Reading, score: Array | None = None) -> Array:
        pull = self._coding.basis.T @ (here.sums.score if score is None else score) / self.dispersion
        return pull + self._prior.pull - self._prior.root.T @ (self._prior.root @ here.position)

    def _cost(self, here: Reading) -> float:
        rooted = self._prior.root @ here.position
        return float(here.sums.loss / self.dispersion + rooted @ rooted / 2 - self._prior.pull @ here.position)

    def _factor(self, position: Array) -> Reading:
        """Each square is let go as soon as the next is made."""
        here = self.read(position, with_curvature=True)
        self._job.progress.show("factoring the curvature")
        matrix = unfolded(here.sums.triangle, self._census.layout.width)
        here = Reading(position, replace(here.sums, triangle=np.empty(0)))
        self.diagonal, matrix = matrix.diagonal().copy(), self._coding.project(matrix)
        matrix /= self.dispersion
        self._prior.add_precision(matrix)
        try:
            with on_cores(thread_count(remote=False)):
                self.curvature = Curvature(matrix, overwrite=True)
            worst = int(self.curvature.pivots.argmin())
            if self.curvature.least_pivot > COLLINEAR / (100 if self._prior.is_proper else 1):
                return here
        except NotPositive as error:
            worst = error.args[0]
        raise InputError(
            f"The column {self._coding.names[worst]!r} is collinear with those before it, and the prior is too wide to "
            "tell them apart. Remove a term, or give them a proper prior such as the default."
        )

    def _steps(self, here: Reading) -> tuple[Reading, Array, bool]:
        """The last reading, the step that is left, and whether that is within the tolerance."""
        pairs: list[tuple[Array, Array]] = []
        share = 0.0
        for number in range(_STEPS_PER_CURVATURE + 1):
            gradient = self.gradient(here)
            step = self._direction(gradient, pairs)
            # No coefficient is further off, in sd, than the root of this.
            has_arrived = gradient @ step < (self._job.options.allowed_error / 2) ** 2
            is_stale = here.sums.drift > _MOST_DRIFT and np.abs(step).max() < _NEAR
            if has_arrived or is_stale or number == _STEPS_PER_CURVATURE:
                break
            if share:
                step = step * share / max(np.abs(step).max(), 1)
            elif not self._job.design.family.quadratic:  # up an exponential, Newton's step is far too long
                step = np.where(np.abs(step) > 1, np.sign(step) * (1 + np.log(np.abs(step))), step)
            there = self.read(here.position + step)
            if not self._cost(there) < self._cost(here) + 1e-12 * abs(self._cost(here)):
                share = (share or 2) / 4
                continue
            if step @ (change := gradient - self.gradient(there)) > 0:
                pairs.append((step, change))
            here, share = there, 0.0
        return here, step, bool(has_arrived)

    def _direction(self, gradient: Array, pairs: list[tuple[Array, Array]]) -> Array:
        if not pairs:
            return self.curvature.solve(gradient)
        step, change = pairs[-1]
        share = step @ gradient / (step @ change)
        earlier = self._direction(gradient - share * change, pairs[:-1])
        return earlier + step * (share - change @ earlier / (step @ change))

    def _update_dispersion(self, here: Reading, step: Array) -> None:
        """Coefficients that the prior holds use up no row. Their number is a trace, which random probes estimate."""
        tally, root = self._census.tally, self._prior.root
        if self._job.design.family.has_dispersion:
            probes = root.T @ np.random.default_rng(0).choice([-1.0, 1.0], (root.shape[0], _PROBES))
            held = np.vdot(probes, self.curvature.solve(probes)) / _PROBES
            self.freedom = max(tally.rows - len(step) + float(held), 1)
            self.dispersion = max(2 * here.sums.loss / self.freedom, least_dispersion(tally))
