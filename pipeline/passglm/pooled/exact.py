"""Walkers that also heed the remainder, so that they sample the posterior itself.

The surrogate gives them their coordinates. While a scale moves, each level keeps its place in the Gaussian that the
surrogate gives it, so tiny groups mix nearly as well as if they were integrated out.
"""

from collections.abc import Sequence

import emcee
import numpy as np

from passglm.pooled.forest import Factored
from passglm.pooled.gibbs import Walkers, factored_at
from passglm.pooled.surrogate import Part, Surrogate
from passglm.reducer.linear import Curvature
from passglm.sampling.move import Density, RotationMove
from passglm_workers.runtime import Array

# A level is proposed afresh from a logistic law of this width, whose tails are longer than any posterior's.
_WIDTH = 0.62
# Or with this chance it takes a step, which serves one that is far from its parabolas.
_STEP_CHANCE, _STEP = 0.15, 2.0
_GOOD_ACCEPTANCE, _MOST_STEPS = 0.6, 32


class ExactWalkers(Walkers):
    def __init__(self, crew: Walkers) -> None:
        super().__init__(crew.position, crew.levels, crew.scales, crew.rows, crew.rng)
        self.means = self.levels
        self._moves, self._trade_moves = crew._moves, crew._trade_moves  # whose steps took several passes to tune

    def enter(self, surrogate: Surrogate) -> None:
        assert surrogate.remainder
        self.remainder = surrogate.remainder
        #: By forest: the remainder's usual pull on the whitened coefficients.
        self._pulls = {part.forest.terms[0]: np.zeros(len(surrogate.origin)) for part in surrogate.parts}
        #: While tuning: which walkers took each of the coefficients' moves in this round.
        self._taken: list[Array] | None = []
        self._steps = 1
        super().enter(surrogate)
        self._taken = None

    def leave(self) -> None:
        super().leave()
        del self.remainder

    def _end_round(self, sd: Array) -> bool:
        assert self._taken
        taken, self._taken = np.mean(self._taken, axis=0), []
        # The surrogate can leave a walker behind a wall, from where every move overshoots.
        for each in (self.position, self.levels, self.scales):
            each[taken == 0] = each[taken.argmax()]
        self._find_shares()
        is_poor = bool(taken.mean() < _GOOD_ACCEPTANCE and self._steps < _MOST_STEPS)
        self._steps *= 1 + is_poor
        return super()._end_round(sd) and not is_poor and taken.all()

    def _move_coefficients(self, part: Part, precisions: Sequence[Curvature], mean: Array) -> None:
        density, usual = _Coefficients(self, part, precisions, mean), self._pulls[part.forest.terms[0]]
        self._tried = density.tried
        log_density, gradient = density(-mean)
        if self._taken is not None:
            usual += (np.median(gradient - mean, axis=0) - usual) / 2
        move = RotationMove(density, len(usual), self.rng)
        move.mean, move.steps, move.known = usual, self._steps, (-mean, gradient)
        state, accepted = move.propose(None, emcee.State(-mean, log_prob=log_density))
        self.position, self.levels[:] = density.moved(state.coords)
        if self._taken is not None:
            self._taken.append(accepted)

    def _move_forest(self, part: Part, scores: list[Array]) -> None:
        forest, factored, remainder = part.forest, factored_at(part, self.scales), self.remainder
        means = zip(forest.spans, factored.solve(scores), strict=True)
        places = factored.standardized([self.levels[:, span] - mean for span, mean in means])

        def levels_at(factored: Factored) -> Array:
            levels = self.levels.copy()
            for span, mean, distance in zip(forest.spans, factored.solve(scores), factored.spread(places), strict=True):
                levels[:, span] = mean + distance
            return levels

        def log_density(scales: Array) -> Array:
            factored = factored_at(part, scales)
            if scales is not self.scales:
                loss = remainder.by_level(self._shift, levels_at(factored), forest.terms[0])[:, forest.spans[0]]
                self._tried.append((self.position, scales, loss))
            return self._log_marginal(part, factored, scores, scales) - self._recalled(scales).sum(1)

        self.scales = self._moves(self.scales, log_density, forest.terms, forest.rivals)
        factored = factored_at(part, self.scales)
        # A level takes its descendants along, so only its own rows change.
        for number, (term, span) in enumerate(zip(forest.terms, forest.spans, strict=True)):
            old = places[number]
            here = (
                remainder.by_level(self._shift, levels_at(factored), term)[:, span]
                if number
                else self._recalled(self.scales)
            )
            places[number], odds = self._proposed(old)
            there = remainder.by_level(self._shift, levels_at(factored), term)[:, span]
            accepted = odds + self.rng.standard_exponential(old.shape) > there - here
            places[number] = np.where(accepted, places[number], old)
        self.levels[:] = levels_at(factored)

    def _recalled(self, scales: Array) -> Array:
        """The remainder by the forest's finest levels. Each walker is at a point that it has tried in this turn."""
        found = np.full_like(self._tried[0][2], np.nan)
        for position, own, loss in self._tried:
            same = (position == self.position).all(1) & (own == scales).all(1)
            found[same] = loss[same]
        return found

    def _proposed(self, old: Array) -> tuple[Array, Array]:
        """And the log of the odds, but for the remainder."""
        noise, steps = self.rng.logistic(size=old.shape), self.rng.random(old.shape) < _STEP_CHANCE
        new = np.where(steps, old + _STEP * _WIDTH * noise, _WIDTH * noise)
        fresh = 2 * np.log(np.cosh(noise / 2) / np.cosh(old / (2 * _WIDTH)))
        return new, (old * old - new * new) / 2 + np.where(steps, 0, fresh)


class _Coefficients(Density):
    """Over the whitened coefficients, which the surrogate alone would make standard Gaussians."""

    def __init__(self, crew: ExactWalkers, part: Part, precisions: Sequence[Curvature], mean: Array) -> None:
        self._crew, self._forest, self._precisions, self._mean = crew, part.forest, precisions, mean
        #: The coefficients and the scales at the first call and the last, and the remainder there.
        self.tried: list[tuple[Array, Array, Array]] = []
        self._follows = list(zip(part.forest.spans, part.follows, strict=True))

    def moved(self, z: Array) -> tuple[Array, Array]:
        step, levels = np.array(list(map(Curvature.spread, self._precisions, z + self._mean))), self._crew.levels.copy()
        for span, follows in self._follows:
            levels[:, span] -= step @ follows
        return self._crew.position + step, levels

    def __call__(self, z: Array) -> tuple[Array, Array]:
        (position, levels), origin, term = self.moved(z), self._crew.surrogate.origin, self._forest.terms[0]
        loss, score, level_scores = self._crew.remainder.with_scores(position - origin, levels, term)
        self.tried[1:] = [(position, self._crew.scales, loss := loss[:, self._forest.spans[0]])]
        for span, follows in self._follows:
            score -= level_scores[:, span] @ follows.T
        gradient = np.array(list(map(Curvature.whiten, self._precisions, score))) - z
        return -np.einsum("ij,ij->i", z, z) / 2 - loss.sum(1), gradient
