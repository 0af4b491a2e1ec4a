"""The distributions that a prior can have, as users write them."""

import math
import re
from dataclasses import dataclass

import numpy as np

from passglm_workers.errors import InputError, suggestion
from passglm_workers.runtime import Array

_ARGUMENTS = {
    "flat": (),
    "normal": ("loc", "scale"),
    "student_t": ("df", "loc", "scale"),
    "cauchy": ("loc", "scale"),
    "half_normal": ("scale",),
    "half_cauchy": ("scale",),
    "exponential": ("rate",),
}
_CALL = re.compile(r"(\w+)\s*(?:\((.*)\))?", re.DOTALL)
# Beyond these a scale's square leaves the range of a float.
_SMALLEST, _LARGEST = 1e-100, 1e100


@dataclass(frozen=True)
class Distribution:
    name: str
    arguments: tuple[float, ...] = ()

    @classmethod
    def parse(cls, written: str, text: str) -> "Distribution":
        match = _CALL.fullmatch(written.strip())
        if not match:
            raise InputError(f"Cannot read the prior {text!r}. Write it as flat, normal(0,1) or NAME=normal(0,1).")
        name = match[1]
        if name not in _ARGUMENTS:
            raise InputError(f"The prior {text!r} has an unknown distribution. {suggestion(name, _ARGUMENTS)}")
        expected = _ARGUMENTS[name]
        try:
            values = tuple(map(float, match[2].split(","))) if match[2] else ()
        except ValueError:
            values = (math.nan,)
        least = [-_LARGEST if argument == "loc" else _SMALLEST for argument in expected]
        if len(values) != len(expected) or not all(a <= b <= _LARGEST for a, b in zip(least, values, strict=True)):
            positive = " and ".join(argument for argument in expected if argument != "loc")
            bounds = f"finite numbers up to {_LARGEST:g} and a positive {positive} of {_SMALLEST:g} or more"
            form = f"{name}({','.join(expected)}), with {bounds}" if expected else name
            raise InputError(f"Cannot read the prior {text!r}. Write it as {form}.")
        return cls(name, values)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{value:.4g}' for value in self.arguments)})" if self.arguments else self.name

    def _argument(self, name: str, default: float) -> float:
        return dict(zip(_ARGUMENTS[self.name], self.arguments, strict=True)).get(name, default)

    @property
    def loc(self) -> float:
        return self._argument("loc", 0.0)

    @property
    def scale(self) -> float:
        return self._argument("scale", 1 / self._argument("rate", 1.0))

    @property
    def df(self) -> float:
        return self._argument("df", 1.0)

    @property
    def is_normal(self) -> bool:
        return self.name.endswith("normal")

    @property
    def is_heavy(self) -> bool:
        return self.name.endswith(("cauchy", "student_t"))

    @property
    def is_positive(self) -> bool:
        return self.name.startswith(("half_", "exponential"))

    def log_density(self, value: Array) -> Array:
        """Up to a constant, and without regard to the support."""
        z = (value - self.loc) / self.scale
        if self.is_heavy:
            return -(self.df + 1) / 2 * np.log1p(z * z / self.df)
        return -0.5 * z * z if self.is_normal else -z * (self.name == "exponential")

    def slopes(self, value: Array) -> tuple[Array, Array, Array]:
        """The log-density's slope, minus its second derivative, and a stand-in for that which is always positive."""
        z, unit = (value - self.loc) / self.scale, np.ones_like(value) / self.scale**2
        if self.is_heavy:
            weight = (self.df + 1) / (self.df + z * z)
            return -weight * z / self.scale, unit * weight * (self.df - z * z) / (self.df + z * z), unit * weight
        if self.is_normal:
            return -z / self.scale, unit, unit
        return -unit * self.scale * (self.name == "exponential"), 0 * unit, unit
