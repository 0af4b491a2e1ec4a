"""The families."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from scipy import special

from passglm_workers.elementary import exp, log, log1p
from passglm_workers.families import links
from passglm_workers.families.base import Constant, Family, Parameter
from passglm_workers.families.links import (
    HALF_LOG_TWO_PI,
    IDENTITY,
    INVERSE,
    INVERSE_SQUARED,
    LARGEST_LOG,
    LINEAR,
    LOG,
    LOGIT,
    ROOT,
    Link,
)
from passglm_workers.reading.columns import read_only
from passglm_workers.runtime import Array, kernel

# Stands in for 0 in 0 * log(0), and is the least response of a family that needs positive ones.
_TINY = 1e-300
# Huber's threshold, in units of the scale.
_THRESHOLD = 1.345
_TABULATED_COUNTS = 2_048


class Binomial(Family):
    name = "binomial"
    links = (LOGIT, links.Probit("probit"), links.Cloglog("cloglog"), links.LogOfProbability("log"))
    canonical = chebyshev_link = "logit"
    responses = "0 or 1, a proportion, or a count with --trials"
    lowest, highest = 0.0, 1.0

    def natural_loss(self, y: Array, xi: Any) -> Array:
        return log1p(exp(-np.abs(xi))) + ((xi > 0) - y) * xi

    @staticmethod
    def natural_slopes(y: Any, xi: Any, precision: Any, constant: float) -> tuple[Any, Any]:
        # Working from the less likely outcome keeps both tails to full precision.
        odds = exp(-np.abs(xi))
        likelier = 1 / (1 + odds)
        rarer = odds * likelier
        side = np.copysign(0.5, xi)
        return (y - (0.5 + side)) + 2 * side * rarer, rarer * likelier

    def natural_information(self, xi: Any) -> Any:
        return self.natural_slopes(0.0, xi, 1.0, 0.0)[1]

    def natural_predictor(self, mean: float) -> float:
        return float(special.logit(min(max(mean, 1e-6), 1 - 1e-6)))

    def least_loss(self, y: Array) -> Array:
        if _is_binary(y):  # the usual case needs no logarithms
            return np.zeros_like(y)
        return -y * log(y + _TINY) - (1 - y) * log(1 - y + _TINY)

    def log_constant(self, y: Array, weight: Array) -> Any:
        if _is_binary(y):
            return 0.0
        ways = -log1p(weight) - special.betaln(1 + weight * y, 1 + weight * (1 - y))
        return ways - weight * self.least_loss(y)

    def natural_mean(self, xi: Array) -> Array:
        return 1 / (1 + exp(-xi))

    def natural_of(self, mean: Array) -> Array:
        mean = np.clip(mean, _TINY, 1 - 1e-16)
        return log(mean / (1 - mean))

    def quantile(self, chance: Array, mean: Array, precision: Any, weight: Array) -> Array:
        return _stats().binom.ppf(chance, np.round(weight), mean) / np.round(weight)


class _LogMean(Family):
    responses = "0 or more"
    lowest = 0.0

    def natural_predictor(self, mean: float) -> float:
        return float(log(mean or 1e-6))

    def natural_mean(self, xi: Array) -> Array:
        return exp(xi)

    def natural_of(self, mean: Array) -> Array:
        return log(mean + _TINY)


class Poisson(_LogMean):
    name = "poisson"
    links = (LOG, LINEAR, ROOT)
    canonical = chebyshev_link = "log"

    def natural_loss(self, y: Array, xi: Any) -> Array:
        return exp(np.minimum(xi, LARGEST_LOG)) - y * xi

    @staticmethod
    def natural_slopes(y: Any, xi: Any, precision: Any, constant: float) -> tuple[Any, Any]:
        mean = exp(np.minimum(xi, LARGEST_LOG))
        return y - mean, mean

    def natural_information(self, xi: Any) -> Any:
        return exp(np.minimum(xi, LARGEST_LOG))

    def least_loss(self, y: Array) -> Array:
        return _by_count(lambda count: count - count * log(count + _TINY), y)

    def log_constant(self, y: Array, weight: Array) -> Any:
        return weight * _by_count(lambda count: -special.gammaln(count + 1) - self.least_loss(count), y)

    def quantile(self, chance: Array, mean: Array, precision: Any, weight: Array) -> Array:
        return _stats().poisson.ppf(chance, mean)


class NegativeBinomial(_LogMean):
    """The variance is mean + mean^2 / theta. Near the Poisson limit the loss is smooth in 1 / theta."""

    name = "negative_binomial"
    links = (LOG, LINEAR, ROOT)
    parameter = Parameter("theta", -1, shapes_loss=True, small=0.01)

    def natural_loss(self, y: Array, xi: Any) -> Array:
        theta = 1 / self.precision

        def rising(count: Array) -> Array:
            """log(Gamma(count + theta) / Gamma(theta) / theta^count), in a form that holds for any theta."""
            return (count + theta - 0.5) * log1p(count / theta) - count + _stirling(count + theta) - _stirling(theta)

        spread = log1p(self.precision * exp(np.minimum(xi, LARGEST_LOG)))
        return (y + theta) * spread - y * xi - _by_count(rising, y, np.ndim(theta))

    @staticmethod
    def natural_slopes(y: Any, xi: Any, precision: Any, constant: float) -> tuple[Any, Any]:
        mean = exp(np.minimum(xi, LARGEST_LOG))
        shrink = 1 / (1 + precision * mean)
        return (y - mean) * shrink, mean * shrink * shrink * (1 + precision * y)

    def natural_information(self, xi: Any) -> Any:
        return 1 / (exp(np.minimum(-xi, LARGEST_LOG)) + self.precision)

    def least_loss(self, y: Array) -> Array:
        return _by_count(lambda count: self.natural_loss(count, log(count + _TINY)), y)

    def log_constant(self, y: Array, weight: Array) -> Any:
        return -weight * _by_count(lambda count: special.gammaln(count + 1), y)

    def quantile(self, chance: Array, mean: Array, precision: Any, weight: Array) -> Array:
        return _stats().nbinom.ppf(chance, 1 / precision, 1 / (1 + precision * mean))


class Tweedie(_LogMean):
    """The variance is dispersion * mean^power."""

    name = "tweedie"
    links: ClassVar[tuple[Link, ...]] = (LOG, LINEAR, ROOT, INVERSE)
    parameter = Parameter("dispersion", -1)
    chosen = Constant("power", 1.5, (1, 2))
    has_likelihood = False

    def natural_loss(self, y: Array, xi: Any) -> Array:
        power, xi = self.constant, np.clip(xi, -LARGEST_LOG / 2, LARGEST_LOG / 2)
        return exp((1 - power) * xi) * (y / (power - 1) + exp(xi) / (2 - power))

    @staticmethod
    def natural_slopes(y: Any, xi: Any, precision: Any, power: float) -> tuple[Any, Any]:
        xi = np.minimum(np.maximum(xi, -LARGEST_LOG / 2), LARGEST_LOG / 2)
        mean, factor = exp(xi), exp((1 - power) * xi)
        return factor * (y - mean), factor * ((power - 1) * y + (2 - power) * mean)

    def natural_information(self, xi: Any) -> Any:
        return exp(np.minimum((2 - self.constant) * xi, LARGEST_LOG))

    def least_loss(self, y: Array) -> Array:
        return y ** (2 - self.constant) / ((self.constant - 1) * (2 - self.constant))

    def log_constant(self, y: Array, weight: Array) -> Any:
        return 0.0

    def quantile(self, chance: Array, mean: Array, precision: Any, weight: Array) -> Array:
        """The zeros have their exact share, and the rest is taken to be a gamma with its mean and variance."""
        relative_variance = mean ** (self.constant - 2) / precision
        positive = -np.expm1(-1 / (relative_variance * (2 - self.constant)))
        shape = 1 / (positive * (1 + relative_variance) - 1)
        return special.gammaincinv(shape, np.maximum(1 - (1 - chance) / positive, 0)) * mean / (positive * shape)


class Gamma(_LogMean):
    name = "gamma"
    links = (INVERSE, LOG, LINEAR)
    canonical = "inverse"
    responses = "above 0 (the tweedie family allows zeros)"
    lowest = _TINY
    parameter = Parameter("shape", 1)

    def natural_loss(self, y: Array, xi: Any) -> Array:
        return y * exp(np.minimum(-xi, LARGEST_LOG)) + xi

    @staticmethod
    def natural_slopes(y: Any, xi: Any, precision: Any, constant: float) -> tuple[Any, Any]:
        ratio = y * exp(np.minimum(-xi, LARGEST_LOG))
        return ratio - 1, ratio

    def natural_information(self, xi: Any) -> Any:
        return 0 * xi + 1

    def least_loss(self, y: Array) -> Array:
        return 1 + log(y)

    def log_constant(self, y: Array, weight: Array) -> Any:
        return -log(y) - HALF_LOG_TWO_PI

    def normalizer(self, precision: Array) -> Array:
        return 0.5 * log(precision) - _stirling(precision)

    def quantile(self, chance: Array, mean: Array, precision: Any, weight: Array) -> Array:
        return special.gammaincinv(precision, chance) * mean / precision


class InverseGaussian(Tweedie):
    name = "inverse_gaussian"
    links = (INVERSE_SQUARED, INVERSE, LOG, LINEAR)
    canonical = "inverse_squared"
    responses, lowest = Gamma.responses, _TINY
    chosen = Constant("", 3, (2, 4))
    has_likelihood = True

    def log_constant(self, y: Array, weight: Array) -> Any:
        return -1.5 * log(y) - HALF_LOG_TWO_PI

    def quantile(self, chance: Array, mean: Array, precision: Any, weight: Array) -> Array:
        return _stats().invgauss.ppf(chance, mean / precision, scale=precision)


class _Residual(Family):
    of_residual = True

    def natural_predictor(self, mean: float) -> float:
        return mean

    def least_loss(self, y: Array) -> Array:
        return self.natural_loss(y, y)

    def natural_mean(self, xi: Array) -> Array:
        return xi

    def natural_of(self, mean: Array) -> Array:
        return mean


class Gaussian(_Residual):
    name = "gaussian"
    links = (IDENTITY, links.LogOfMean("log"), links.InverseOfMean("inverse"))
    canonical = "identity"
    parameter = Parameter("sigma", -0.5)

    @property
    def quadratic(self) -> bool:
        return self.link.is_natural

    def natural_loss(self, y: Array, xi: Any) -> Array:
        return 0.5 * (y - xi) ** 2

    @staticmethod
    def natural_slopes(y: Any, xi: Any, precision: Any, constant: float) -> tuple[Any, Any]:
        return y - xi, 0 * xi + 1

    def natural_information(self, xi: Any) -> Any:
        return 0 * xi + 1

    def log_constant(self, y: Array, weight: Array) -> Any:
        return -HALF_LOG_TWO_PI

    def unit(self, eta: Any) -> Any:
        return np.inf if self.quadratic else self.link.unit(eta)

    def quantile(self, chance: Array, mean: Array, precision: Any, weight: Array) -> Array:
        return mean + special.ndtri(chance) / np.sqrt(precision)


class _Robust(_Residual):
    links = (IDENTITY,)
    canonical = "identity"  # R's glm has no such family, so the errors use the observed information
    parameter = Parameter("sigma", -1, shapes_loss=True)

    def natural_information(self, xi: Any) -> Any:
        """Roughly. It only guides steps."""
        return 0 * xi + 0.6 * self.precision**2

    def unit(self, eta: Any) -> Any:
        return 0.5 / self.precision


class Huber(_Robust):
    """The smoothed loss k^2 (sqrt(1 + (r/k)^2) - 1), which is that of a hyperbolic distribution."""

    name = "huber"
    chebyshev_link = "identity"

    def natural_loss(self, y: Array, xi: Any) -> Array:
        square = ((y - xi) * self.precision) ** 2
        return square / (1 + np.sqrt(1 + square / _THRESHOLD**2)) - log(self.precision)

    @staticmethod
    def natural_slopes(y: Any, xi: Any, precision: Any, constant: float) -> tuple[Any, Any]:
        residual = (y - xi) * precision
        shrink = 1 / np.sqrt(1 + (residual / _THRESHOLD) ** 2)
        return precision * residual * shrink, precision**2 * shrink * shrink * shrink

    def log_constant(self, y: Array, weight: Array) -> Any:
        return -weight * log(2 * _THRESHOLD * special.k1e(_THRESHOLD**2))

    def quantile(self, chance: Array, mean: Array, precision: Any, weight: Array) -> Array:
        residuals = np.linspace(-25, 25, 10_001)
        density = exp(-self.at(1.0).natural_loss(residuals, 0.0))
        return mean + np.interp(chance, (density.cumsum() - density / 2) / density.sum(), residuals) / precision


class StudentT(_Robust):
    name = "student_t"
    chosen = Constant("df", 4, (0.5, 1e6))

    def natural_loss(self, y: Array, xi: Any) -> Array:
        df = self.constant
        return (df + 1) / 2 * log1p(((y - xi) * self.precision) ** 2 / df) - log(self.precision)

    @staticmethod
    def natural_slopes(y: Any, xi: Any, precision: Any, df: float) -> tuple[Any, Any]:
        residual = (y - xi) * precision
        shrink = 1 / (df + residual * residual)
        return (df + 1) * precision * residual * shrink, (df + 1) * precision**2 * shrink * (2 * df * shrink - 1)

    def log_constant(self, y: Array, weight: Array) -> Any:
        return -weight * (special.betaln(0.5, self.constant / 2) + 0.5 * log(self.constant))

    def quantile(self, chance: Array, mean: Array, precision: Any, weight: Array) -> Array:
        return mean + special.stdtrit(self.constant, chance) / precision


class Cauchy(StudentT):
    name = "cauchy"
    chosen = Constant("", 1, (0, 2))


def _stats() -> Any:
    from scipy import stats  # slow to import

    return stats


def _is_binary(y: Array) -> bool:
    return _largest_count(read_only(np.asarray(y, float).ravel())) >= 0


def _by_count(function: Callable[[Array], Array], y: Array, is_widened: int = False) -> Array:
    """Small counts repeat, so a costly function of them is looked up. It may widen a column of them to a table."""
    if is_widened:
        if y.shape[1:] != (1,):
            return function(y)
        counts, places = np.unique(y[:, 0], return_inverse=True)
        return function(counts[:, None])[places]
    if y.size > _TABULATED_COUNTS and (most := _largest_count(flat := read_only(np.asarray(y, float).ravel()))) >= 0:
        return _looked_up(function(np.arange(most + 1.0)), flat).reshape(y.shape)
    return function(y)


@kernel
def _largest_count(y: Array) -> int:
    """Or -1, unless all are small counts."""
    most, fits = np.int32(0), True
    for i in range(len(y)):
        count = np.int32(min(max(y[i], 0.0), _TABULATED_COUNTS))
        most, fits = max(most, count), fits & (count == y[i])
    return int(most) if fits else -1


@kernel
def _looked_up(table: Array, y: Array) -> Array:
    out = np.empty(len(y))
    for i in range(len(y)):
        out[i] = table[np.uint32(y[i])]
    return out


def _stirling(x: Any) -> Any:
    """What Stirling's formula leaves out of log Gamma(x). For large x the difference would be all rounding."""
    inverse_square = 1 / np.maximum(x, 1) ** 2
    series = (1 / 12 - inverse_square * (1 / 360 - inverse_square * (1 / 1260 - inverse_square / 1680))) / x
    return np.where(x > 20, series, special.gammaln(x) - (x - 0.5) * log(x) + x - HALF_LOG_TWO_PI)
