"""The truncated Chebyshev series that stands in for a family's loss.

Each loss is g(s) - y s with s the linear predictor, or else g(s) with s the predictor less the response. In both
forms g is the loss at a response of 0, and only g is approximated.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Chebyshev

from passglm.model.options import MAX_CHEBYSHEV_DEGREE
from passglm_workers.errors import InputError
from passglm_workers.families import Family
from passglm_workers.runtime import Array

# Quadrature on this many nodes gives the series' own coefficients to rounding. On degree + 1 it would interpolate.
_NODES = 8_192
# Of the largest coefficient. Below this even a coefficient's sign is rounding.
_ROUNDING = 1e-13


@dataclass(frozen=True)
class Series:
    family: Family
    radius: float
    polynomial: Chebyshev

    @property
    def degree(self) -> int:
        return self.polynomial.degree()

    def worst_error(self, derivative: int = 0) -> float:
        """The largest distance from g, or from its first derivative, on the interval."""
        s = self.radius * np.cos(np.linspace(0, np.pi, _NODES + 1))
        exact = -self.family.slopes(0.0, s)[0] if derivative else self.family.loss(np.zeros_like(s), s)
        return float(np.abs(self.polynomial.deriv(derivative)(s) - exact).max())


def chebyshev_series(family: Family, degree: int, radius: float) -> Series:
    """Refuses a degree whose loss falls without bound, since the posterior is then improper under any normal prior."""
    angles = np.pi * (np.arange(_NODES) + 0.5) / _NODES
    values = family.loss(np.zeros(_NODES), radius * np.cos(angles))
    coefficients = 2 / _NODES * np.cos(np.outer(np.arange(MAX_CHEBYSHEV_DEGREE + 1), angles)) @ values
    coefficients[0] /= 2
    coefficients[np.abs(coefficients) < _ROUNDING * np.abs(coefficients).max()] = 0
    kept = np.trim_zeros(coefficients[: degree + 1], "b")
    proper = [each for each in range(2, MAX_CHEBYSHEV_DEGREE + 1, 2) if coefficients[each] > 0]
    if len(kept) - 1 not in proper:
        raise _improper(family, degree, radius, proper, coefficients)
    return Series(family, radius, Chebyshev(kept, (-radius, radius)))


def _improper(family: Family, degree: int, radius: float, proper: list[int], coefficients: Array) -> InputError:
    if not proper:
        return InputError(f"On a radius of {radius:g} the {family.name} loss is a straight line. Use a larger radius.")
    gap = min(abs(each - degree) for each in proper)
    nearest = " or ".join(str(each) for each in proper if abs(each - degree) == gap)
    cause = "falls without bound" if coefficients[degree:].any() else "has last terms that are lost in rounding"
    return InputError(
        f"At degree {degree} the polynomial for the {family.name} loss {cause}, so the posterior would be improper. "
        f"The nearest degree that works is {nearest}."
    )
