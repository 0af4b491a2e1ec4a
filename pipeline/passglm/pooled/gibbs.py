"""Gibbs sampling of the surrogate posterior, one forest at a time.

A forest moves together with the fixed coefficients, which keeps well crossed terms mixing at any size
(Papaspiliopoulos, Roberts and Zanella, 2020). Its scales move with its levels integrated out.
"""

from collections.abc import Sequence

import numpy as np

from passglm.pooled.forest import Factored
from passglm.pooled.scales import ScaleMoves
from passglm.pooled.surrogate import Part, Surrogate
from passglm.reducer.linear import Curvature
from passglm_workers.runtime import Array, numerics
from passglm_workers.stopping import checkpoint

_ROUND, _MOST_ROUNDS = 6, 20
# In interquartile ranges of a scale's logarithm.
_STRAGGLING = 4
# The scale of a few levels mixes slowly, so a forest with under this share of them is drawn several times in a sweep.
_SMALL, _REPEATS = 0.02, 4
# In a sweep. There are more only where each cluster shares rows with many, and those hold it in place.
_MOST_TRADES = 32


class Walkers:
    """Each array has a row for each walker."""

    surrogate: Surrogate

    def __init__(self, position: Array, levels: Array, scales: Array, rows: int, rng: np.random.Generator) -> None:
        """`scales` ends with the noise's, which is 1 for a family that has none."""
        self.position, self.levels, self.scales = position.copy(), levels.copy(), scales.copy()
        self.rows, self.rng = rows, rng
        #: Values that have the levels' mean, with less noise than their draws.
        self.means, self._moves = levels.copy(), ScaleMoves(scales.mean(0), rng)
        #: By pair of terms, since their steps are longer when they trade.
        self._trade_moves: dict[tuple[int, int], ScaleMoves] = {}

    @numerics()
    def enter(self, surrogate: Surrogate) -> None:
        """Tunes in rounds, until no scale is still on its way."""
        self.surrogate, last = surrogate, np.inf
        self._find_shares()
        for trade in surrogate.scale_trades:
            self._trade_moves.setdefault(trade.terms.both, ScaleMoves(self.scales.mean(0), self.rng))
        for moves in (every := [self._moves, *self._trade_moves.values()]):
            moves.retune(surrogate.remainder is None)
        moving = self.scales.shape[1] - (surrogate.prior.parameter is None)
        for _ in range(_MOST_ROUNDS):
            seen = np.vstack([self.sweep()[:, :moving] for _ in range(_ROUND)])
            mean, sd = seen.mean(0), seen.std(0)
            if self._end_round(sd) and np.all(np.abs(mean - last) < sd) and not _straggles(seen):
                break
            last = mean
        for moves in every:
            moves.settle(mean, sd)

    def _end_round(self, sd: Array) -> bool:
        """Says whether the moves suit the posterior."""
        return self._moves.suit(sd)

    def leave(self) -> None:
        """Frees the surrogate's memory for the next."""
        del self.surrogate

    def sweep(self) -> Array:
        """Returns the scales."""
        checkpoint()
        model = self.surrogate
        for number, part in enumerate(model.parts):
            outside = model.head_score - np.delete(self._shares, number, axis=0).sum(0)
            scores = [model.score[span] for span in part.forest.spans]
            is_small = sum(map(len, scores)) < _SMALL * len(model.score)
            if len(model.parts) > 1:
                by_level = self.levels.T.copy()
                scores = [score - (own @ by_level).T.copy() for score, own in zip(scores, part.crossed, strict=True)]
            for _ in range(_REPEATS if is_small else 1):
                self._move_coefficients(part, *self._coefficients_law(part, outside, scores))
                pairs = zip(scores, part.forest.spans, strict=True)
                self._move_forest(part, [own - self._shift @ model.cross[:, span] for own, span in pairs])
            self._shares[number] = self._share(part)
        if model.level_trades:
            self._trade()
        if model.prior.parameter:
            self._move_noise()
        return self.scales

    def stacked(self, levels: Array) -> Array:
        return np.hstack([self.position, levels, self.scales])

    @property
    def _shift(self) -> Array:
        return self.position - self.surrogate.origin

    def _find_shares(self) -> None:
        self._shares = np.array([self._share(part) for part in self.surrogate.parts])

    def _share(self, part: Part) -> Array:
        """What a forest's levels take from the head's score."""
        return np.sum([self.levels[:, span] @ self.surrogate.cross[:, span].T for span in part.forest.spans], axis=0)

    def _coefficients_law(self, part: Part, outside: Array, scores: list[Array]) -> tuple[list[Curvature], Array]:
        """Each walker's precision and whitened gradient, for a move that the forest's levels follow.

        From the scores of the head and of those levels, given the other forests.
        """
        model, dispersion = self.surrogate, self.scales[:, -1:] ** 2
        changes, gradient = _precisions(part, self.scales) - part.precisions, outside - self._shift @ part.left
        for span, follows, score, change in zip(part.forest.spans, part.follows, scores, changes.T, strict=True):
            gradient -= (score - change[:, None] * self.levels[:, span]) @ follows.T
        gradient = gradient / dispersion + model.fixed_pull - self._shift @ model.fixed_precision
        precisions = [
            Curvature((part.left + np.tensordot(change, part.squares, 1)) / own + model.fixed_precision)
            for change, own in zip(changes, dispersion, strict=True)
        ]
        return precisions, np.array(list(map(Curvature.whiten, precisions, gradient)))

    def _move_coefficients(self, part: Part, precisions: Sequence[Curvature], mean: Array) -> None:
        """The levels are drawn afresh next, so their move is not made."""
        self.position += list(map(Curvature.spread, precisions, self.rng.normal(mean)))

    def _move_forest(self, part: Part, scores: list[Array]) -> None:
        """Its scales and its levels, from their scores given all else."""

        def log_density(scales: Array) -> Array:
            return self._log_marginal(part, factored_at(part, scales), scores, scales)

        self.scales = self._moves(self.scales, log_density, part.forest.terms, part.forest.rivals)
        factored = factored_at(part, self.scales)
        noises = factored.spread([self.rng.standard_normal(each.shape, np.float32) for each in factored.pivots])
        for span, mean, noise in zip(part.forest.spans, factored.solve(scores), noises, strict=True):
            self.means[:, span], self.levels[:, span] = mean, mean + self.scales[:, -1:] * noise

    def _log_marginal(self, part: Part, factored: Factored, scores: list[Array], scales: Array) -> Array:
        priors = (self.surrogate.prior.scales[k].distribution.log_density(scales[:, k]) for k in part.forest.terms)
        return sum(priors, factored.log_evidence(scores, scales[:, -1] ** 2))

    def _trade(self) -> None:
        model, shift, levels = self.surrogate, self._shift, self.levels.T.copy()
        for number in self.rng.permutation(len(model.level_trades))[:_MOST_TRADES]:
            model.level_trades[number].move_levels(shift, levels, self.scales, self.rng)
        for trade in model.scale_trades:
            self.scales = trade.move_scales(shift, levels, self.scales, self._trade_moves[trade.terms.both])
        self.levels[:] = levels.T
        self._find_shares()

    def _move_noise(self) -> None:
        loss, prior = self.surrogate.loss_at(self.position, self.levels), self.surrogate.prior.parameter
        assert prior

        def log_density(scales: Array) -> Array:
            return prior.log_density(scales[:, -1]) - self.rows * np.log(scales[:, -1]) - loss / scales[:, -1] ** 2

        # The likelihood's own law for it is nearly always taken. The jump is for a prior that disagrees.
        drawn, old = np.sqrt(2 * loss / self.rng.chisquare(self.rows - 1, len(loss))), self.scales[:, -1]
        accepted = self.rng.exponential(size=len(loss)) > prior.log_density(old) - prior.log_density(drawn)
        self.scales = np.column_stack([self.scales[:, :-1], np.where(accepted, drawn, old)])
        self.scales = self._moves(self.scales, log_density, [-1])


def _straggles(scales: Array) -> bool:
    """A walker that is still on its way down widens the sd enough to pass for settled."""
    low, middle, high, top = np.quantile(np.log(scales), [0.25, 0.5, 0.75, 1], axis=0)
    return bool(np.any(top - middle > _STRAGGLING * (high - low)))


def factored_at(part: Part, scales: Array) -> Factored:
    return part.forest.factored(_precisions(part, scales).T)


def _precisions(part: Part, scales: Array) -> Array:
    """Of the forest's terms, in units of the noise's."""
    return (scales[:, -1:] / scales[:, part.forest.terms]) ** 2
