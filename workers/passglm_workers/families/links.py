"""A link maps the linear predictor `eta` to the family's natural one, `xi`: a logit, a log or the mean itself.

Working from `xi` and not from the mean keeps both tails to full precision. Outside a link's range `xi` is NaN.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import special

from passglm_workers.elementary import exp, log, log1p

HALF_LOG_TWO_PI = 0.5 * np.log(2 * np.pi)
# exp stays finite up to here, with room to square it and sum it over a lake.
LARGEST_LOG = 300.0


@dataclass(frozen=True)
class Link:
    """The natural link, whose predictor is `xi` itself."""

    name: str
    #: Some predictors give no valid mean.
    is_restricted: ClassVar[bool] = False

    @property
    def is_natural(self) -> bool:
        return type(self) is Link

    def natural(self, eta: Any) -> Any:
        return eta

    def slopes(self, eta: Any, xi: Any) -> tuple[Any, Any]:
        """The first two derivatives of `xi`."""
        return 1.0, 0.0

    def predictor(self, xi: Any) -> Any:
        return xi

    def unit(self, eta: Any) -> Any:
        """A change in the predictor that changes a row's curvature by about its own size."""
        return 1.0


@dataclass(frozen=True)
class Power(Link):
    """eta = mean^power, for a family of positive means."""

    power: float
    is_restricted = True

    def natural(self, eta: Any) -> Any:
        return log(np.where(eta > 0, eta, np.nan)) / self.power

    def slopes(self, eta: Any, xi: Any) -> tuple[Any, Any]:
        first = 1 / (self.power * eta)
        return first, -first / eta

    def predictor(self, xi: Any) -> Any:
        return exp(self.power * xi)

    def unit(self, eta: Any) -> Any:
        return np.abs(eta) / 2


class LogOfMean(Link):
    def natural(self, eta: Any) -> Any:
        return exp(np.minimum(eta, LARGEST_LOG / 2))

    def slopes(self, eta: Any, xi: Any) -> tuple[Any, Any]:
        return xi, xi

    def predictor(self, xi: Any) -> Any:
        return log(np.maximum(xi, 1e-12))


class InverseOfMean(Link):
    """Of a positive mean, so that no step crosses the pole at 0."""

    is_restricted = True

    def natural(self, eta: Any) -> Any:
        return 1 / np.where(eta > 0, eta, np.nan)

    def slopes(self, eta: Any, xi: Any) -> tuple[Any, Any]:
        return -(xi**2), 2 * xi**3

    def predictor(self, xi: Any) -> Any:
        return 1 / np.maximum(xi, 1e-12)

    def unit(self, eta: Any) -> Any:
        return np.abs(eta) / 2


class Probit(Link):
    def natural(self, eta: Any) -> Any:
        rarer = special.log_ndtr(-np.abs(eta))
        return np.copysign(log1p(-exp(rarer)) - rarer, eta)

    def slopes(self, eta: Any, xi: Any) -> tuple[Any, Any]:
        odds = exp(-np.abs(xi))
        first = exp(np.abs(xi) - 0.5 * eta**2 - HALF_LOG_TWO_PI) * (1 + odds) ** 2
        return first, first * (first * np.copysign((1 - odds) / (1 + odds), eta) - eta)

    def predictor(self, xi: Any) -> Any:
        return special.ndtri(special.expit(xi))


class Cloglog(Link):
    def natural(self, eta: Any) -> Any:
        rate = exp(np.clip(eta, -LARGEST_LOG, LARGEST_LOG / 2))
        return rate + log(-np.expm1(-rate))

    def slopes(self, eta: Any, xi: Any) -> tuple[Any, Any]:
        rate = exp(np.clip(eta, -LARGEST_LOG, LARGEST_LOG / 2))
        first = rate / -np.expm1(-rate)
        return first, first * (1 - first * exp(-rate))

    def predictor(self, xi: Any) -> Any:
        return log(np.logaddexp(0, xi))


class LogOfProbability(Link):
    is_restricted = True

    def natural(self, eta: Any) -> Any:
        return eta - log(-np.expm1(np.where(eta < 0, eta, np.nan)))

    def slopes(self, eta: Any, xi: Any) -> tuple[Any, Any]:
        odds = exp(xi)
        return 1 + odds, odds * (1 + odds)

    def predictor(self, xi: Any) -> Any:
        return special.log_expit(xi)

    def unit(self, eta: Any) -> Any:
        return np.minimum(np.abs(eta) / 2, 1)


LOGIT, LOG, IDENTITY = Link("logit"), Link("log"), Link("identity")
LINEAR, ROOT, INVERSE = Power("identity", 1), Power("sqrt", 0.5), Power("inverse", -1)
INVERSE_SQUARED = Power("inverse_squared", -2)
