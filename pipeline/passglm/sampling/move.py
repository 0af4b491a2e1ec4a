"""An emcee move for nearly Gaussian targets: Hamiltonian dynamics with the Gaussian part integrated exactly.

Under a Gaussian the dynamics are a rotation of position and momentum, and a quarter turn gives an independent
draw. The rest of the target acts through kicks between partial turns (Shahbaba, Lan, Johnson and Neal, 2014).
"""

from collections.abc import Callable
from typing import Any, Protocol

import emcee
import numpy as np

from passglm_workers.runtime import Array

# Each walker's turn varies by this share, so that no fixed step size can trap one.
_JITTER = 0.2
# Now and then a walker takes a far shorter turn, which gets it off a steep wall.
_CREEP_CHANCE, _CREEP = 0.05, 0.1


#: Moves walkers' coordinates, and leaves their density as it is.
Leap = Callable[[Array, np.random.Generator], Array]


class Density(Protocol):
    def __call__(self, z: Array) -> tuple[Array, Array]:
        """The log-density and its gradient, for walkers by coordinates."""

    def gradient(self, z: Array) -> Array:
        return self(z)[1]


class ExactMove(emcee.moves.Move):
    """The quarter turn for a target that is a standard Gaussian around `mean`, where nothing is left to kick."""

    def __init__(self, mean: Array, rng: np.random.Generator) -> None:
        self._mean, self._rng = mean, rng

    def propose(self, model: Any, state: emcee.State) -> tuple[emcee.State, Array]:
        moves = self._rng.standard_normal(state.coords.shape)
        log_prob = -0.5 * np.einsum("ij,ij->i", moves, moves)
        moves += self._mean
        return emcee.State(moves, log_prob=log_prob), np.ones(len(moves), bool)


class RotationMove(emcee.moves.Move):
    """`mean` and `scale` describe the Gaussian, and each proposal turns by `angle` in `steps` steps."""

    def __init__(self, density: Density, dimension: int, rng: np.random.Generator) -> None:
        self.mean, self.scale, self.angle, self.steps = np.zeros(dimension), np.ones(dimension), np.pi / 2, 1
        self._density, self._rng = density, rng
        #: Some coordinates, and the gradient there.
        self.known: tuple[Array, Array] | None = None
        #: Comes before each turn.
        self.leap: Leap | None = None
        self.accepted = 0

    def propose(self, model: Any, state: emcee.State) -> tuple[emcee.State, Array]:
        rng, walkers = self._rng, len(state.coords)
        if self.leap and not np.array_equal(coords := self.leap(state.coords, rng), state.coords):
            state.log_prob, gradient = self._density(coords)
            state.coords, self.known = coords, (coords, gradient)
        if self.known is None or not np.array_equal(self.known[0], state.coords):
            self.known = state.coords, self._density.gradient(state.coords)
        gradient = self.known[1]
        position, momentum = (state.coords - self.mean) / self.scale, rng.standard_normal(state.coords.shape)
        energy = 0.5 * np.einsum("ij,ij->i", momentum, momentum) - state.log_prob

        turn = self.angle / self.steps * rng.uniform(1 - _JITTER, 1 + _JITTER, (walkers, 1))
        turn *= np.where(rng.random((walkers, 1)) < _CREEP_CHANCE * (self.steps > 1), _CREEP, 1)
        cosine, sine = np.cos(turn), np.sin(turn)
        for step in range(1, self.steps + 1):
            momentum += turn / 2 * (gradient * self.scale + position)
            position, momentum = cosine * position + sine * momentum, cosine * momentum - sine * position
            coords = self.mean + self.scale * position
            if step < self.steps:
                gradient = self._density.gradient(coords)
            else:
                log_prob, gradient = self._density(coords)
            momentum += turn / 2 * (gradient * self.scale + position)

        change = 0.5 * np.einsum("ij,ij->i", momentum, momentum) - log_prob - energy
        accepted = rng.exponential(size=walkers) > change  # false for NaN
        self.accepted += int(accepted.sum())
        state = self.update(state, emcee.State(coords, log_prob=log_prob), accepted)
        self.known = state.coords.copy(), np.where(accepted[:, None], gradient, self.known[1])
        return state, accepted
