"""The loss of the other coefficients once the levels are integrated out.

A step in them moves a level's rows by their mean, which acts as the level's own effect does and is taken up by its
curve; and by the rest, which is `within` the level and is left to the polynomial. The witnesses estimate what the two
parts miss.
"""

from dataclasses import dataclass, replace

import numpy as np

from passglm.levels.integrals import Curves, Integrals
from passglm.sampling.chances import chances_for
from passglm_workers.caching import cached_property
from passglm_workers.design.layout import padded
from passglm_workers.design.numbering import places_of
from passglm_workers.design.rows import Rows
from passglm_workers.levels.summarize import Smoothed
from passglm_workers.levels.sums import ROUGH_ROWS, LevelGuide, Spots
from passglm_workers.runtime import Array
from passglm_workers.summaries.polynomial import Polynomial
from passglm_workers.summaries.summary import Summary, Witnesses

# Witnesses that are written out in full, less their levels' means: the bounds on their number, and their values.
_FULL_ROWS, _FULL_VALUES = (4_000, 30_000), 2_000_000
_TILE_VALUES = 1 << 17
# A curve must span this many sd of its level's effect, either way.
_COVERED = 2.5
# A typical row's shift within its level.
_ASTRAY = 1.0


class Marginal:
    def __init__(self, summary: Summary, theta: Array, guide: LevelGuide, rng: np.random.Generator) -> None:
        assert summary.levels
        self.summary, self.sums, self.family = summary, summary.levels, summary.further.family
        self.is_rough = not len(guide.keys) and summary.tally.rows > ROUGH_ROWS
        self.curves = Curves(self.sums, guide.spots.take(places_of(self.sums.keys, guide.keys)), self.family)
        _, score, self.information = self.sums.totals.T.copy()
        #: Each level's mean row.
        self.means = self.sums.cross / np.where(self.information > 0, self.information, np.inf)[:, None]
        whole = summary.polynomial.at(padded(theta, summary.layout.width))
        within = whole.score - score @ self.means, whole.curvature - self.sum_of_products(self.information)
        self.within = Polynomial(whole.centre, whole.loss, *within)

        self.witnesses, self.rows = summary.witnesses, summary.witnesses.rows
        self.weight = self.rows.weight / self.witnesses.probability
        spots = self.curves.spots.take(self.rows.level)
        self.summed = Smoothed(self.family, self.rows.response, self.witnesses.centre, 0.0, spots)
        wanted = np.clip(_FULL_VALUES // summary.layout.width, *_FULL_ROWS)
        chances = chances_for(self.witnesses.probability, wanted)
        self.full = np.flatnonzero(rng.random(len(chances)) < chances)
        self.full_chance = chances[self.full]

    def sum_of_products(self, by_level: Array) -> Array:
        parts = (self.means[span] * np.sqrt(by_level[span, None]) for span in self._spans)
        return np.sum([part.T @ part for part in parts], axis=0)

    def variances(self, axes: Array) -> Array:
        """Of each level's shift, where the coefficients are these axes times a standard normal."""
        return np.concatenate([np.square(self.means[span] @ axes).sum(1) for span in self._spans])

    @property
    def _spans(self) -> list[slice]:
        step = max(_TILE_VALUES // self.means.shape[1], 4 * self.means.shape[1])
        return [slice(start, start + step) for start in range(0, len(self.means), step)]

    @cached_property
    def full_parts(self) -> tuple[Array, Array]:
        """Columns by full witnesses: the part within the level, and the level's mean."""
        rows = self.rows.take(self.full)
        table, mean = np.zeros((len(rows), self.means.shape[1])), self.means[rows.level]
        rows.add_totals_by(np.arange(len(rows), dtype=np.uint32), np.ones(len(rows)), table)
        return (table - mean).T.copy(), mean.T.copy()

    def by_level(self, by_row: Array) -> Array:
        return np.bincount(self.rows.level, by_row, len(self.means))


@dataclass(frozen=True)
class Given:
    """The marginal at one value of the coefficients, over the design's columns, and of the scale and the dispersion."""

    marginal: Marginal
    theta: Array
    scale: float
    dispersion: float

    @cached_property
    def _step(self) -> Array:
        return self.theta - self.marginal.within.centre

    @cached_property
    def _shifts(self) -> Array:
        return self.marginal.means @ self._step

    @cached_property
    def levels(self) -> Integrals:
        return self.marginal.curves.integrals(self._shifts, self.scale, self.dispersion)

    @cached_property
    def drift(self) -> Array:
        """How far each level's rows are from its centre, on average."""
        return self.levels.mean + self._shifts - self.marginal.curves.spots.centre

    @cached_property
    def row_shift(self) -> Array:
        """Of each witness, within its level."""
        rows = self.marginal.rows
        return rows.times(self._step) - self._shifts[rows.level]

    def _mean_slopes(self, row_shift: Array | float) -> tuple[Array, Array]:
        marginal, rows = self.marginal, self.marginal.rows
        effects, shares = marginal.curves.points(self.levels, rows.level)
        effects += marginal.witnesses.centre + row_shift + (self.drift - self.levels.mean)[rows.level]
        score, curvature = marginal.family.slopes(rows.response, effects)
        return np.einsum("ij,ij->j", score, shares), np.einsum("ij,ij->j", curvature, shares)

    @cached_property
    def _exact(self) -> tuple[Array, Array]:
        return self._mean_slopes(self.row_shift)

    @cached_property
    def missed(self) -> Array:
        """Each witness's mean score less its polynomial's, times the weight that it stands for."""
        summed, rows = self.marginal.summed, self.marginal.rows
        shift = self.row_shift + self.drift[rows.level]
        return self.marginal.weight * (self._exact[0] - summed.score + summed.curvature * shift)

    @cached_property
    def missed_by_curve(self) -> Array:
        """The same for its level's curve, which knows nothing of shifts within the level."""
        unshifted = self._mean_slopes(0.0)[0]
        return self.marginal.weight * (self._exact[0] - unshifted + self.marginal.summed.curvature * self.row_shift)

    @cached_property
    def _correction(self) -> Array:
        marginal = self.marginal
        return marginal.rows.totals(self.missed, len(self.theta)) - marginal.by_level(self.missed) @ marginal.means

    @cached_property
    def _within(self) -> Polynomial:
        return self.marginal.within.at(self.theta)

    @cached_property
    def log_spread(self) -> float:
        """The part of minus the log-likelihood that a dispersion does not divide, at a fixed ratio to the scale."""
        return 0.5 * float(np.log1p(self.marginal.information * self.levels.scale**2 / self.dispersion).sum())

    @property
    def loss(self) -> float:
        gain = self.dispersion * (self.levels.log_mass.sum() + self.log_spread)
        bent = self.marginal.weight * (self._exact[1] - self.marginal.summed.curvature)
        return float(self._within.loss - gain - self.row_shift @ (self.missed + 0.5 * bent * self.row_shift))

    @property
    def deviance(self) -> float:
        """With each effect at its mode."""
        return 2 * float(self._within.loss - self.dispersion * self.levels.log_peak.sum())

    @property
    def score(self) -> Array:
        pulls = self.dispersion * self.levels.mean / self.levels.scale**2
        return self._within.score + pulls @ self.marginal.means + self._correction

    @cached_property
    def curvature(self) -> Array:
        marginal, within = self.marginal, self.marginal.full_parts[0]
        bent = (marginal.weight * (self._exact[1] - marginal.summed.curvature))[marginal.full] / marginal.full_chance
        between = marginal.sum_of_products(self.dispersion * self.levels.shrinkage / self.levels.scale**2)
        return self._within.curvature + between + (within * bent) @ within.T

    @property
    def beyond(self) -> Array:
        """How far each level's posterior reaches past its curve."""
        reach = np.abs(self.drift) + _COVERED * np.sqrt(self.levels.variance)
        return np.maximum(reach - self.marginal.curves.spots.reach, 0) * (not self.marginal.family.quadratic)

    @property
    def typical_effect(self) -> float:
        """On the linear predictor, over the noise if there is a dispersion."""
        return self.scale / float(np.sqrt(self.dispersion))

    @property
    def is_astray(self) -> bool:
        """So far from the guide that the polynomial and the witnesses mean nothing."""
        marginal = self.marginal
        if marginal.family.quadratic:
            return False
        within = np.sqrt(marginal.weight @ self.row_shift**2 / marginal.weight.sum())
        return not (within < _ASTRAY and np.sqrt(np.mean(self._shifts**2)) < 4 * _ASTRAY)

    def next_guide(self, widest: "Given") -> LevelGuide:
        marginal, levels, sd = self.marginal, self.levels, np.sqrt(self.levels.variance)
        more = np.maximum(
            self.beyond, np.abs(widest.drift - self.drift) + 2 * _COVERED * (np.sqrt(widest.levels.variance) - sd)
        )
        known = zip((levels.mean, sd, levels.third / sd**3, more), (0, levels.scale, 0, 0), strict=True)
        spots = Spots.of(marginal.family, *(np.append(*each) for each in known))
        return LevelGuide(marginal.sums.keys, spots, int(marginal.sums.serial) + 1)

    def as_summary(self) -> Summary:
        """Of a model without the term, whose loss is this one's to second order.

        Its witnesses' rows have lost what their levels take back, and are centred here.
        """
        marginal, full, rows = self.marginal, self.marginal.full, self.marginal.rows.take(self.marginal.full)
        (within, mean), kept = marginal.full_parts, 1 - self.levels.shrinkage
        score = self.score + (kept * marginal.by_level(self.missed_by_curve)) @ marginal.means
        dense = within + mean * kept[rows.level]
        eta = marginal.witnesses.centre[full] + self.row_shift[full] + self.drift[rows.level]
        rows = Rows.of_dense(dense, np.array([rows.response, rows.weight, eta - self.theta @ dense]))
        chances = marginal.witnesses.probability[full] * marginal.full_chance
        # The step from the centres lowers Pearson's statistic by about as much as the deviance.
        further = marginal.summary.further
        pearson = max(further.pearson - 2 * marginal.within.loss + self.deviance, 0)
        return replace(
            marginal.summary,
            polynomial=Polynomial(self.theta, self.loss, score, self.curvature),
            further=replace(further, information=None, pearson=pearson),
            witnesses=Witnesses(rows, chances, eta, np.zeros(len(full), bool)),
            levels=None,
        )
