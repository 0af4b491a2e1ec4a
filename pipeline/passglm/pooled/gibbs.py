"""Gibbs sampling of the surrogate posterior, one forest at a time.

A forest moves together with the fixed coefficients, which keeps crossed terms mixing at any size (Papaspiliopoulos,
Roberts and Zanella, 2020). Its scales move with its levels integrated out.
"""

from collections.abc import Callable

import numpy as np

from passglm.pooled.surrogate import Part, Surrogate
from passglm.reducer.linear import Curvature
from passglm_workers.runtime import Array, numerics
from passglm_workers.stopping import checkpoint

# A scale's proposal jumps by its step either way, give or take this share. Short jumps would be wasted.
_JITTER, _ACCEPTANCE = 0.3, 0.3
_FIRST_STEP, _FREEDOM = 0.3, 4
_ROUND, _MOST_ROUNDS, _WIDEST_STEP = 6, 20, 6


class Walkers:
    """Each array has a row for each walker."""

    surrogate: Surrogate

    def __init__(
        self, count: int, position: Array, levels: int, scales: Array, rows: int, rng: np.random.Generator
    ) -> None:
        """`scales` ends with the noise's, which is 1 for a family that has none."""
        self._rng, self._rows, self._fixed, self._steps = rng, rows, len(position), _FIRST_STEP * scales
        self.position, self.scales = (np.tile(each, (count, 1)) for each in (position, scales))
        #: The levels' draws, and their means given all else.
        self.levels, self.means = np.zeros((2, count, levels))
        #: The mean and sd of the scales, once the walkers are tuned.
        self._usual: Array | None = None

    @numerics()
    def tune(self, surrogate: Surrogate) -> None:
        """In rounds, until no scale is still on its way, or has steps far wider than its spread."""
        self.surrogate, self._usual, last = surrogate, None, np.inf
        self._shares = np.array([self._share(part) for part in surrogate.parts])
        moving = len(self._steps) - (surrogate.prior.parameter is None)
        for _ in range(_MOST_ROUNDS):
            seen = np.vstack([self.sweep()[:, :moving] for _ in range(_ROUND)])
            mean, sd, steps = seen.mean(0), seen.std(0), self._steps[:moving]
            if np.all((np.abs(mean - last) < sd) & (steps < _WIDEST_STEP * sd)):
                break
            last = mean
        self._usual = np.array([mean, np.maximum(sd, steps / 2)])

    def sweep(self) -> Array:
        """Returns the scales."""
        checkpoint()
        model = self.surrogate
        for number, part in enumerate(model.parts):
            spans, outside = part.forest.spans, model.head_score - np.delete(self._shares, number, axis=0).sum(0)
            scores = [model.score[span] for span in spans]
            if len(model.parts) > 1:
                by_level = self.levels.T.copy()
                scores = [score - (own @ by_level).T.copy() for score, own in zip(scores, part.crossed, strict=True)]
            self._move_coefficients(part, outside, scores)
            head = self._head
            scores = [own - head @ model.cross[:, span] for own, span in zip(scores, spans, strict=True)]
            scores = self._move_scales(part, (outside - head @ model.head)[:, self._fixed :], scores)
            factored = part.forest.factored(_precisions(part, self.scales).T)
            noises = factored.noise(self.scales[:, -1], self._rng)
            for span, mean, noise in zip(spans, factored.solve(scores), noises, strict=True):
                self.means[:, span], self.levels[:, span] = mean, mean + noise
            self._shares[number] = self._share(part)
        if model.prior.parameter:
            self._move_noise()
        return self.scales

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

        self._jump(part.forest.terms, log_density)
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
        self._jump([-1], log_density)

    def _jump(self, numbers: list[int], log_density: Callable[[Array], Array]) -> None:
        """Metropolis steps in some scales. Once tuned, half of the proposals are Student's t around the usual value."""
        rng, here = self._rng, log_density(self.scales)
        for number in numbers:
            scales, old, odds = self.scales.copy(), self.scales[:, number], rng.exponential(size=len(here))
            sides = 2 * rng.integers(2, size=len(old)) - 1
            scales[:, number] = np.abs(old + self._steps[number] * rng.normal(sides, _JITTER))
            if self._usual is not None:
                (centre, sd), new = self._usual[:, number], rng.standard_t(_FREEDOM, len(old))
                is_fresh = rng.random(len(old)) < 0.5
                ratio = np.log((_FREEDOM + new**2) / (_FREEDOM + ((old - centre) / sd) ** 2)) * (_FREEDOM + 1) / 2
                scales[is_fresh, number], odds = (centre + sd * new)[is_fresh], odds + is_fresh * ratio
            there = log_density(scales)
            accepted = (odds > here - there) & (scales[:, number] > 0)
            self.scales, here = np.where(accepted[:, None], scales, self.scales), np.where(accepted, there, here)
            if self._usual is None:
                self._steps[number] *= np.exp(accepted.mean() - _ACCEPTANCE)


def _precisions(part: Part, scales: Array) -> Array:
    """Of the forest's terms, in units of the noise's."""
    return (scales[:, -1:] / scales[:, part.forest.terms]) ** 2
