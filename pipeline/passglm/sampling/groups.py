"""The compressed posterior of a model with group effects, whose scales are sampled too.

The precision of z, where the working coefficients are mode + axes z, is a sum of parts: one for each scale, one for
the data, and one for the other priors. Each part is multiplied by the exponential of its own coordinate. The axes make
the parts nearly diagonal, and the sampler works on z standardized by those diagonals, so there is no funnel. The
density itself is exact.

An integrated term's scale has a coordinate too. It has no part of the precision, and changes the loss and the score.
"""

import numpy as np

from passglm.reducer.reducer import Answer
from passglm.sampling.move import Density
from passglm.sampling.profile import Cubics
from passglm.sampling.skew import Skew
from passglm_workers.runtime import Array

# The rows of a small level cannot stand in for one another.
_ROWS_PER_LEVEL = 20
_DIFFERENCE, _MAX_STEPS = 1e-3, 40


class GroupTarget(Density):
    """Over the standardized coefficients, then the logarithm of each scale's precision, and of the noise's."""

    is_gaussian = False

    def __init__(self, answer: Answer, rng: np.random.Generator) -> None:
        mode, prior, axes = answer.laplace.mode, answer.prior, answer.laplace.curvature.whitening
        position, scales, fixed = mode.point.position, prior.scales, answer.coding.fixed
        # Unlike multiples keep the parts' eigenvectors apart.
        mixture = sum(
            axes[each.numbers].T @ axes[each.numbers] / (each.value**2 * 3**k) for k, each in enumerate(scales)
        )
        axes = axes @ np.linalg.eigh(mixture)[1] if scales else axes
        self._answer, self._axes, self._count = answer, axes, len(axes)
        self._skew = Skew(answer.laplace, axes, rng, _ROWS_PER_LEVEL * (len(axes) - fixed))
        self._roots = [axes[each.numbers] / each.value for each in scales]
        self._effects = [position[each.numbers] / each.value for each in scales]
        self._fixed_axes, self._fixed_precision = axes[:fixed], prior.precision[:fixed, :fixed]
        self._pull = prior.slope(position)[:fixed] @ self._fixed_axes + self._skew.tilt
        self._score, self._loss = mode.point.score @ axes / mode.dispersion, mode.point.loss / mode.dispersion

        # For each coordinate of a precision: its part's diagonal, its pull on z, its number of terms, and its prior.
        shares = [np.square(root).sum(0) for root in self._roots]
        pulls = [-effects @ root for effects, root in zip(self._effects, self._roots, strict=True)]
        counts, sizes = [len(each) for each in self._effects], [each.value for each in scales]
        self._priors = [each.distribution for each in scales]
        self._slices = None
        if integrated := answer.integrated:
            to_z = answer.laplace.curvature.matrix @ axes

            def change(t: float) -> Array:
                moved = integrated.profile(-t / 2) - integrated.here
                return np.r_[moved[:2], moved[2:] @ to_z]

            self._slices = Cubics(change, 2 * integrated.newton[1], 0.5, -2 * integrated.reach)
            shares.append(np.zeros(len(axes)))
            pulls.append(np.zeros(len(axes)))
            counts.append(0)
            sizes.append(integrated.given.scale)
            self._priors.append(integrated.prior.distribution)
        self._has_noise = prior.parameter is not None
        if prior.parameter:
            others = np.einsum("ij,ij->j", self._fixed_axes, self._fixed_precision @ self._fixed_axes)
            shares.append(np.maximum(1 - sum(shares) - others, 0))
            pulls.append(self._score)
            counts.append(answer.tally.rows)
            sizes.append(np.sqrt(mode.dispersion))
            self._priors.append(prior.parameter)
        self._shares, self._pulls, self._counts, self._sizes = map(np.array, (shares, pulls, counts, sizes))
        self._rest = np.maximum(1 - self._shares.sum(0), 0)
        self.dimension = self._count + len(sizes)
        self.start, self._centre, self._unit = np.zeros(self.dimension), np.zeros(len(sizes)), np.ones(len(sizes))
        self._standardize(rng)

    def _standardize(self, rng: np.random.Generator) -> None:
        """Finds the peak and the width of the scales' density, on average over a few fixed values of z."""
        noise = rng.standard_normal((4, self._count))
        noise = np.vstack([noise, -noise])

        def slope(t: Array) -> Array:
            return self(np.hstack([noise, np.tile(t, (len(noise), 1))]))[1][:, self._count :].mean(0)

        peak, nudges = np.zeros(len(self._sizes)), np.eye(len(self._sizes)) * _DIFFERENCE
        for _ in range(_MAX_STEPS):
            bends = np.array([slope(peak - each) - slope(peak + each) for each in nudges]) / (2 * _DIFFERENCE)
            unit, (sizes, vectors) = 1 / np.sqrt(np.maximum(bends.diagonal(), 0.25)), np.linalg.eigh(bends)
            step = vectors @ (slope(peak) @ vectors / np.maximum(sizes, 0.25))
            peak = np.clip(peak + step / max(2 * np.abs(step).max(), 1), -4, 4)
            if np.all(np.abs(step) < 0.05 * unit):
                break
        self._centre, self._unit = peak, unit

    def _integrated(self, t: Array) -> tuple[Array, Array]:
        """What the integrated term adds to the two parts of the loss and to the score, and the slopes of those."""
        if self._slices is None:
            return np.zeros((1, 2 + self._count)), np.zeros((1, 2 + self._count))
        noise = t[:, -1] * self._has_noise
        (values, slopes), factor = self._slices(t[:, len(self._roots)] - noise), np.exp(noise)[:, None]
        # The grid holds the least loss and where it is. That at z = 0 is far too curved to interpolate.
        values[:, 0] += 0.5 * np.square(values[:, 2:]).sum(1)
        slopes[:, 0] += (values[:, 2:] * slopes[:, 2:]).sum(1)
        factor = np.where(np.arange(values.shape[1]) == 1, 1, factor)
        return factor * values, factor * slopes

    def _located(self, coords: Array) -> tuple[Array, Array, Array, Array, tuple[Array, Array]]:
        """The coordinates t of the precisions, and z with its conditional mean and precision."""
        t = np.clip(self._centre + self._unit * coords[:, self._count :], -60, 60)
        precision = self._rest + np.exp(t) @ self._shares
        added = self._integrated(t)
        mean = (self._skew.tilt + np.expm1(t) @ self._pulls + added[0][:, 2:]) / precision
        return t, mean + coords[:, : self._count] / np.sqrt(precision), mean, precision, added

    def __call__(self, z: Array) -> tuple[Array, Array]:
        return self._evaluate(z, True)

    def gradient(self, z: Array) -> Array:
        return self._evaluate(z, False)[1]

    def _evaluate(self, coords: Array, with_value: bool) -> tuple[Array, Array]:
        t, z, mean, precision, (added, slopes) = self._located(coords)
        ratio, losses = np.exp(t), np.zeros_like(t)
        fixed_bend = z @ self._fixed_axes.T @ self._fixed_precision @ self._fixed_axes
        value, gradient = np.einsum("ij,ij->i", z, self._pull - 0.5 * fixed_bend), self._pull - fixed_bend
        data_bend = z - fixed_bend
        for k, root in enumerate(self._roots):
            moves = z @ root.T
            losses[:, k], bend = 0.5 * np.square(self._effects[k] + moves).sum(1), moves @ root
            gradient += ratio[:, k, None] * (self._pulls[k] - bend)
            data_bend -= bend
        data_loss = np.einsum("ij,ij->i", z, 0.5 * data_bend - self._score)
        if self._has_noise:
            losses[:, -1] = self._loss + data_loss
            gradient += ratio[:, -1:] * (self._score - data_bend)
        else:
            value -= data_loss
            gradient += self._score - data_bend
        skew: Array | float = 0.0
        if self._skew.remainders:
            # What the coefficients move to make up for an integrated term's scale leaves the rows where they were.
            own = z - added[:, 2:] / precision
            skew = -self._skew.remainders(own, np.ones(1), np.ones(1), value if with_value else None)

        sizes = self._sizes * np.exp(-t / 2)
        value += ((self._counts - 1) / 2 * t - ratio * losses).sum(1) - 0.5 * np.log(precision).sum(1)
        by_t = (self._counts - 1) / 2 - ratio * losses
        if self._slices:
            gradient += added[:, 2:]
            value += np.einsum("ij,ij->i", z, added[:, 2:]) - added[:, 0] - added[:, 1]
            # Each changes the density both at a fixed z and by moving z.
            gain, rise = (
                np.einsum("ij,ij->i", z + gradient / precision, each[:, 2:]) - each[:, 0] for each in (added, slopes)
            )
            by_t[:, len(self._roots)] += rise - slopes[:, 1]
            by_t[:, -1] += (gain - rise + slopes[:, 1]) * self._has_noise
        for k, (prior, size) in enumerate(zip(self._priors, sizes.T, strict=True)):
            value += prior.log_density(size)
            by_t[:, k] -= size / 2 * prior.slopes(size)[0]
        gradient += skew
        # At fixed coordinates, z moves with t.
        through_z = (gradient / precision) @ self._pulls.T - (
            (gradient * (z + mean) + 1) / (2 * precision)
        ) @ self._shares.T
        gradient = np.hstack([gradient / np.sqrt(precision), (by_t + ratio * through_z) * self._unit])
        return np.where(np.isfinite(value), value, -np.inf), gradient

    def values(self, z: Array) -> Array:
        """The user's coefficients, the scales and any parameter, and then the group effects."""
        (t, z, *_), coding = self._located(z), self._answer.coding
        found = coding.to_user @ self._answer.laplace.mode.point.position + z @ (coding.to_user @ self._axes).T
        return np.hstack([found[:, : coding.fixed], self._sizes * np.exp(-t / 2), found[:, coding.fixed :]])
