"""Gibbs sampling of the surrogate posterior, one forest at a time.

A forest moves together with the fixed coefficients, which keeps crossed terms mixing at any size (Papaspiliopoulos,
Roberts and Zanella, 2020). Its scales move with its levels integrated out.
"""

import numpy as np

from passglm.pooled.scales import ScaleMoves
from passglm.pooled.surrogate import Part, Surrogate
from passglm.reducer.linear import Curvature
from passglm_workers.runtime import Array, numerics
from passglm_workers.stopping import checkpoint

_ROUND, _MOST_ROUNDS = 6, 20
# The scale of a few levels mixes slowly, so a forest with under this share of them is drawn several times in a sweep.
_SMALL, _REPEATS = 0.02, 4


class Walkers:
    """Each array has a row for each walker."""

    surrogate: Surrogate

    def __init__(
        self, count: int, position: Array, levels: int, scales: Array, rows: int, rng: np.random.Generator
    ) -> None:
        """`scales` ends with the noise's, which is 1 for a family that has none."""
        self._rng, self._rows, self._fixed, self._moves = rng, rows, len(position), ScaleMoves(scales, rng)
        self.position, self.scales = (np.tile(each, (count, 1)) for each in (position, scales))
        #: The levels' draws, and their means given all else.
        self.levels, self.means = np.zeros((2, count, levels))

    @numerics()
    def enter(self, surrogate: Surrogate) -> None:
        """Tunes in rounds, until no scale is still on its way."""
        self.surrogate, last = surrogate, np.inf
        self._shares = np.array([self._share(part) for part in surrogate.parts])
        self._moves.retune()
        moving = self.scales.shape[1] - (surrogate.prior.parameter is None)
        for _ in range(_MOST_ROUNDS):
            seen = np.vstack([self.sweep()[:, :moving] for _ in range(_ROUND)])
            mean, sd = seen.mean(0), seen.std(0)
            if np.all(np.abs(mean - last) < sd) and self._moves.suit(sd):
                break
            last = mean
        self._moves.settle(mean, sd)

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
                self._move_forest(part, outside, scores)
            self._shares[number] = self._share(part)
        if model.prior.parameter:
            self._move_noise()
        return self.scales

    def _move_forest(self, part: Part, outside: Array, scores: list[Array]) -> None:
        """From the scores of the head and of its levels, given the other forests."""
        self._move_coefficients(part, outside, scores)
        model, spans, head = self.surrogate, part.forest.spans, self._head
        scores = [own - head @ model.cross[:, span] for own, span in zip(scores, spans, strict=True)]
        scores = self._move_scales(part, (outside - head @ model.head)[:, self._fixed :], scores)
        factored = part.forest.factored(_precisions(part, self.scales).T)
        noises = factored.noise(self.scales[:, -1], self._rng)
        for span, mean, noise in zip(spans, factored.solve(scores), noises, strict=True):
            self.means[:, span], self.levels[:, span] = mean, mean + noise

    def stacked(self, levels: Array) -> Array:
        return np.hstack([self.position, levels, self.scales])

    @property
    def _head(self) -> Array:
        return np.hstack([self.position - self.surrogate.origin, self.surrogate.gains(self.scales[:, :-1])])

    def _share(self, part: Part) -> Array:
        """What a forest's levels take from the head's score."""
        return np.sum([self.levels[:, span] @ self.surrogate.cross[:, span].T for span in part.forest.spans], axis=0)

    def _move_coefficients(self, part: Part, outside: Array, scores: list[Array]) -> None:
        """The forest's levels follow them. Those are drawn afresh next, so their move is not made."""
        model, fixed, dispersion = self.surrogate, self._fixed, self.scales[:, -1:] ** 2
        (shift, gains), changes = np.hsplit(self._head, [fixed]), _precisions(part, self.scales) - part.precisions
        gradient = outside[:, :fixed] - shift @ part.left - gains @ model.head[fixed:, :fixed]
        for span, follows, score, change in zip(part.forest.spans, part.follows, scores, changes.T, strict=True):
            gradient -= (score - gains @ model.cross[fixed:, span] - change[:, None] * self.levels[:, span]) @ follows.T
        gradient = gradient / dispersion + model.fixed_pull - shift @ model.fixed_precision
        for walker, change in enumerate(changes):
            precision = (part.left + np.tensordot(change, part.squares, 1)) / dispersion[walker] + model.fixed_precision
            self.position[walker] += Curvature(precision).draw(gradient[walker], self._rng)

    def _move_scales(self, part: Part, gain_score: Array, scores: list[Array]) -> list[Array]:
        """Returns the levels' scores at the new gains."""
        model, fixed = self.surrogate, self._fixed
        before = model.gains(self.scales[:, :-1])

        def scores_at(change: Array) -> list[Array]:
            pairs = zip(scores, part.forest.spans, strict=True)
            return [own - change @ model.cross[fixed:, span] for own, span in pairs] if change.any() else scores

        def log_density(scales: Array) -> Array:
            change, factored = model.gains(scales[:, :-1]) - before, part.forest.factored(_precisions(part, scales).T)
            total = factored.log_evidence(scores_at(change), scales[:, -1] ** 2)
            total += np.sum(change * (gain_score - change @ model.head[fixed:, fixed:] / 2), axis=1)
            return total + sum(model.prior.scales[k].distribution.log_density(scales[:, k]) for k in part.forest.terms)

        self.scales = self._moves(self.scales, log_density, part.forest.terms, part.forest.rivals)
        return scores_at(model.gains(self.scales[:, :-1]) - before)

    def _move_noise(self) -> None:
        loss, prior = self.surrogate.loss_at(self.position, self.levels), self.surrogate.prior.parameter
        assert prior

        def log_density(scales: Array) -> Array:
            return prior.log_density(scales[:, -1]) - self._rows * np.log(scales[:, -1]) - loss / scales[:, -1] ** 2

        # The likelihood's own law for it is nearly always taken. The jump is for a prior that disagrees.
        drawn, old = np.sqrt(2 * loss / self._rng.chisquare(self._rows - 1, len(loss))), self.scales[:, -1]
        accepted = self._rng.exponential(size=len(loss)) > prior.log_density(old) - prior.log_density(drawn)
        self.scales = np.column_stack([self.scales[:, :-1], np.where(accepted, drawn, old)])
        self.scales = self._moves(self.scales, log_density, [-1])


def _precisions(part: Part, scales: Array) -> Array:
    """Of the forest's terms, in units of the noise's."""
    return (scales[:, -1:] / scales[:, part.forest.terms]) ** 2
