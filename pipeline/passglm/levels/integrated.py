"""An integrated term at the mode: how the posterior changes with its scale, and how far off it can be."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from passglm.levels.marginal import Given
from passglm.model.priors import Scale
from passglm.reducer.check import Laplace, worst_error
from passglm.reducer.linear import Curvature, NotPositive
from passglm.reducer.parameter import CANCELLED
from passglm_workers.runtime import Array, in_threads

_DIFFERENCE, LONGEST_STEP = 0.02, 0.7
# Newton's step is the last if it moves a typical row's predictor by less than the first, and is cut to the second.
_SHORT, _LONG, _MAX_STEPS = 0.03, 1.0, 12
# The scale's logarithm is followed outwards in these strides, until the log-density has fallen by the last.
_STRIDE, _MOST_STRIDES, _FAR_OUT = 0.4, 8, 6.0
# It is not followed past this typical effect, where the curves run out of nodes.
_WIDEST = 8.0


@dataclass(frozen=True)
class Integrated:
    given: Given
    laplace: Laplace
    prior: Scale
    #: The best working coefficients at each scale so far.
    _positions: dict[float, Array] = field(default_factory=dict)

    def profile(self, log_ratio: float) -> Array:
        """With the scale so much larger: the least loss, what a dispersion does not divide, and the best coefficients.

        The second includes the change in the coefficients' curvature, which the sampler holds fixed.
        """
        mode, marginal = self.laplace.mode, self.given.marginal
        coding, prior, scale = mode.point.objective.coding, mode.prior, self.given.scale * math.exp(log_ratio)
        nearest = min(sorted(self._positions), key=lambda known: abs(known - log_ratio), default=0)
        # Near the mode all start alike, so that their errors cancel in differences.
        position = (
            mode.point.position if abs(log_ratio) < _STRIDE / 2 else self._positions.get(nearest, mode.point.position)
        )
        for number in range(_MAX_STEPS):
            there = (
                replace(self.given, theta=coding.basis @ position, scale=scale) if number or log_ratio else self.given
            )
            gradient = there.score @ coding.basis / there.dispersion + prior.slope(position)
            try:
                curvature = Curvature(coding.project(there.curvature) / there.dispersion + prior.precision)
            except NotPositive:  # far out, where the witnesses' noise outweighs what is left
                curvature = self.laplace.curvature
            step = curvature.solve(gradient)
            loss = there.loss / there.dispersion - prior.gain(mode.point.position, position) - gradient @ step / 2
            size = 0 if marginal.family.quadratic else math.sqrt(np.mean(marginal.rows.times(coding.basis @ step) ** 2))
            position = position + step / max(size / _LONG, 1)
            if not size > _SHORT:
                break
        self._positions[log_ratio] = position
        return np.r_[loss, there.log_spread + curvature.log_determinant / 2, position]

    @cached_property
    def here(self) -> Array:
        return self.profile(0.0)

    @cached_property
    def newton(self) -> tuple[float, float, Array]:
        """A step in the scale's logarithm, that logarithm's sd, and how the working coefficients follow it."""
        moves, sides = _DIFFERENCE * np.arange(-1, 2), np.empty((2, len(self.here)))
        in_threads(lambda side: np.copyto(sides[side], self.profile(moves[2 * side])), 2)
        profiles = np.array([sides[0], self.here, sides[1]])
        prior = self.prior.distribution.log_density(self.given.scale * np.exp(moves)) + moves
        below, middle, above = profiles[:, :2].sum(1) - prior
        bend = max((below + above - 2 * middle) / _DIFFERENCE**2, 0.25)
        step = np.clip((below - above) / (2 * _DIFFERENCE * bend), -LONGEST_STEP, LONGEST_STEP)
        return float(step), bend**-0.5, (profiles[2, 2:] - profiles[0, 2:]) / (2 * _DIFFERENCE)

    @cached_property
    def widest(self) -> Given:
        """At the largest scale that the posterior reaches, which the curves must span."""
        found, basis = self.given, self.laplace.mode.point.objective.coding.basis
        for move in _STRIDE * np.arange(1, _MOST_STRIDES + 1) if self.newton[1] > _STRIDE / 3 else ():
            if self.given.typical_effect * math.exp(move) > _WIDEST and not self.given.marginal.family.quadratic:
                break
            profile, scales = self.profile(move), self.given.scale * np.exp([0, move])
            gain = np.diff(self.prior.distribution.log_density(scales))[0] + move
            if (profile - self.here)[:2].sum() - gain > _FAR_OUT:
                break
            found = replace(self.given, theta=basis @ profile[2:], scale=scales[1])
        return found

    @property
    def reach(self) -> float:
        """The scale's logarithm has no mass this far above its estimate."""
        return math.log(self.widest.scale / self.given.scale) + 2 * _STRIDE

    def errors(self, chance: float) -> float:
        """The distance in sd that any coefficient, level or the scale exceeds with at most this chance."""
        given, marginal, levels = self.given, self.given.marginal, self.given.levels
        if marginal.family.quadratic:
            return 0.0 if CANCELLED * marginal.summary.polynomial.loss < given.loss else np.inf
        if marginal.is_rough or given.beyond.any() or not marginal.curves.is_resolved or self.widest.beyond.any():
            return np.inf
        sampled = 1 - marginal.witnesses.probability
        noise = (sampled * given.missed**2)[marginal.full] / marginal.full_chance
        variances = np.square(self.laplace.influence.T @ marginal.full_parts[0]) @ noise
        # Shifts within the levels bend their curves: by their mean square, and by the rows that are certain witnesses.
        curvature = marginal.weight * marginal.summed.curvature * (sampled > 0)
        square = float(curvature @ given.row_shift**2 / max(curvature.sum(), 1e-300))
        pulls = marginal.information * square / 2 + np.abs(marginal.by_level(given.missed_by_curve * (sampled == 0)))
        sd = np.sqrt(levels.variance + levels.shrinkage**2 * self._shift_variances)
        return max(worst_error(variances, chance), float(np.max(pulls * levels.variance / sd)), square / self.newton[1])

    @cached_property
    def _shift_variances(self) -> Array:
        basis = self.laplace.mode.point.objective.coding.basis
        return self.given.marginal.variances(basis @ self.laplace.curvature.whitening)
