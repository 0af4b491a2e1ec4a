"""A family is a loss in its natural predictor `xi`, that loss's slopes, its valid responses and its links.

A family's own parameter enters as a `precision`. Either it multiplies the whole loss, and is one over a dispersion,
or it shapes the loss, as one over a scale or over the negative binomial's theta.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from passglm_workers.families.links import Link
from passglm_workers.runtime import Array

FAMILIES: dict[str, type["Family"]] = {}


@dataclass(frozen=True)
class Parameter:
    name: str
    #: Its value is the precision to this power.
    power: float
    shapes_loss: bool = False
    #: The size below which a precision counts as near 0.
    small: float = 0.0


@dataclass(frozen=True)
class Constant:
    """A number that the user chooses, strictly between two bounds."""

    option: str
    default: float
    bounds: tuple[float, float]


@dataclass(frozen=True)
class Family(ABC):
    link: Link
    constant: float = 0.0
    #: Of a parameter that shapes the loss.
    precision: Any = 1.0

    name: ClassVar[str]
    #: The default comes first.
    links: ClassVar[tuple[Link, ...]]
    #: The link under which R's expected information is also the observed one.
    canonical: ClassVar[str | None] = None
    responses: ClassVar[str] = "a finite number"
    lowest: ClassVar[float] = -np.inf
    highest: ClassVar[float] = np.inf
    parameter: ClassVar[Parameter | None] = None
    chosen: ClassVar[Constant | None] = None
    #: The natural predictor is the mean, and the loss a function of y - xi.
    of_residual: ClassVar[bool] = False
    #: Without one, the loss is a quasi-likelihood.
    has_likelihood: ClassVar[bool] = True
    #: The link under which PASS-GLM's fixed polynomial applies.
    chebyshev_link: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FAMILIES[cls.name] = cls

    @abstractmethod
    def natural_loss(self, y: Array, xi: Any) -> Array:
        """Minus the log-likelihood at a dispersion of 1, up to a function of `y` alone."""

    @staticmethod
    @abstractmethod
    def natural_slopes(y: Any, xi: Any, precision: Any, constant: float) -> tuple[Any, Any]:
        """The score, -loss', and the curvature, loss''. The chains compile it, so it is plain arithmetic."""

    @abstractmethod
    def natural_information(self, xi: Any) -> Any:
        """The curvature's mean over responses."""

    @abstractmethod
    def natural_predictor(self, mean: float) -> float:
        """Kept finite at the ends of the range."""

    @abstractmethod
    def natural_mean(self, xi: Array) -> Array: ...

    @abstractmethod
    def natural_of(self, mean: Array) -> Array: ...

    @abstractmethod
    def quantile(self, chance: Array, mean: Array, precision: Any, weight: Array) -> Array:
        """Of one response. Where a weight divides the dispersion, it is part of `precision`."""

    @abstractmethod
    def least_loss(self, y: Array) -> Array:
        """The loss of a perfect prediction. Twice the excess over it is the deviance."""

    @abstractmethod
    def log_constant(self, y: Array, weight: Array) -> Any:
        """Each row's log-likelihood, less the parts in its loss over `baseline` and in `normalizer`."""

    def normalizer(self, precision: Array) -> Array:
        """What a row's log-likelihood gains from its weight over the dispersion."""
        return 0.5 * np.log(precision)

    @property
    def quadratic(self) -> bool:
        """The loss is its own polynomial."""
        return False

    @property
    def natural_link(self) -> Link:
        return next(link for link in self.links if link.is_natural)

    @property
    def is_shaped(self) -> bool:
        return self.parameter is not None and self.parameter.shapes_loss

    @property
    def has_dispersion(self) -> bool:
        return self.parameter is not None and not self.parameter.shapes_loss

    @property
    def is_rising(self) -> bool:
        """The mean rises with the predictor, as it does not under an inverse link."""
        return self.predictor(0.6) > self.predictor(0.4)

    @property
    def can_separate(self) -> bool:
        """A response can lie at an end of the range, which a predictor reaches only at infinity."""
        return self.lowest == 0

    def at(self, precision: Any) -> Self:
        return replace(self, precision=precision)

    def baseline(self, y: Array) -> Any:
        """Taken from every loss to keep the sums small. It must not depend on the precision."""
        return 0.0 if self.is_shaped else self.least_loss(y)

    def mean(self, eta: Array) -> Array:
        return self.natural_mean(self.link.natural(eta))

    def loss(self, y: Array, eta: Any) -> Array:
        return self.natural_loss(y, self.link.natural(eta))

    def slopes(self, y: Any, eta: Any) -> tuple[Any, Any]:
        xi = self.link.natural(eta)
        score, curvature = self.natural_slopes(y, xi, self.precision, self.constant)
        if self.link.is_natural:
            return score, curvature
        first, second = self.link.slopes(eta, xi)
        return score * first, curvature * first**2 - score * second

    def information(self, eta: Any) -> Any:
        xi = self.link.natural(eta)
        return self.natural_information(xi) * self.link.slopes(eta, xi)[0] ** 2

    def predictor(self, mean: float) -> float:
        return float(self.link.predictor(self.natural_predictor(mean)))

    def unit(self, eta: Any) -> Any:
        """A change in the predictor that changes a row's curvature by about its own size."""
        return self.link.unit(eta)
