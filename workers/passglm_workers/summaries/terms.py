"""Each row's loss and its derivatives at a centre. Workers sum them, and the reducer repeats them on the witnesses."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from passglm_workers.caching import cached_property
from passglm_workers.families import Family
from passglm_workers.runtime import Array

# Of the precision. Any nearby quadratic would do, since the witnesses measure what it leaves out.
_DIFFERENCE = 1e-3
_TINY, _HUGE = 1e-300, 1e100


@dataclass(frozen=True)
class Terms:
    """For unit weights, computed as far as they are asked for. A row outside the link's range gets NaN."""

    family: Family
    response: Array
    eta: Any
    baseline: Any

    @cached_property
    def loss(self) -> Array:
        return self.family.loss(self.response, self.eta) - self.baseline

    @cached_property
    def _slopes(self) -> tuple[Array, Array]:
        return self.family.slopes(self.response, self.eta)

    @property
    def score(self) -> Array:
        return self._slopes[0]

    @property
    def curvature(self) -> Array:
        return self._slopes[1]

    @cached_property
    def information(self) -> Array:
        """The curvature that R's standard errors use."""
        return self.curvature if uses_observed_information(self.family) else self.family.information(self.eta)

    @cached_property
    def pearson(self) -> Array:
        ratio = np.divide(self.score, self.information + _TINY)
        ratio *= self.score
        return np.minimum(ratio, _HUGE, out=ratio)

    @cached_property
    def least_loss(self) -> Any:
        return self.family.least_loss(self.response) if self.family.is_shaped else 0.0

    @cached_property
    def by_precision(self) -> Array:
        """The loss's slope and curvature in the precision, and the slope of the score, by forward differences."""
        family = self.family
        assert family.parameter
        step = _DIFFERENCE * (family.precision + family.parameter.small)
        near, far = (Terms(family.at(family.precision + k * step), self.response, self.eta, 0.0) for k in (1, 2))
        bend = (far.loss - 2 * near.loss + self.loss) / step**2
        return np.array([(near.loss - self.loss) / step - bend * step / 2, bend, (near.score - self.score) / step])


def uses_observed_information(family: Family) -> bool:
    return family.link.name == family.canonical
