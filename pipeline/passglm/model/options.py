"""One typed description of a job, shared by every interface."""

import datetime
import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

from passglm_workers.errors import InputError, suggestion
from passglm_workers.reading.stores import require_no_key

MAX_DRAWS = 1_000_000
#: Characters in a formula or another option.
MAX_TEXT = 250_000
#: Fewer witnesses cannot estimate their own error.
LEAST_WITNESSES = 1_000
#: Beyond this the powers of the linear predictor cancel too many digits.
MAX_CHEBYSHEV_DEGREE = 30
TOLERANCE, DEGREE, RADIUS = 0.05, 2, 4.0
_ERRORS = ("model", "quasi", "robust")
#: Each method, with the options that it alone takes.
METHODS = {"auto": (), "chebyshev": ("degree", "radius"), "isgd": ("step",)}
# Stochastic gradients are an estimator of their own, whose error is of the size of a standard error.
_ISGD_TOLERANCE = 1.0
# The Poisson loss overflows soon after this radius.
_RADII, _STEPS = (0.01, 250), (1e-9, 1e9)

Priors = str | Sequence[str] | Mapping[str, str] | None


@dataclass(frozen=True)
class Options:
    formula: str
    family: str
    link: str | None = None
    offset: str | None = None
    weights: str | None = None
    priors: tuple[str, ...] = ()
    tolerance: float | None = None
    draws: int = 4_000
    witnesses: int | None = None
    seed: int = 0
    method: str = "auto"
    degree: int | None = None
    radius: float | None = None
    step: float | None = None
    trials: str | None = None
    power: float | None = None
    df: float | None = None
    where: str | None = None
    errors: str = "model"
    allow_missing: bool = False
    by: str | None = None

    def __post_init__(self) -> None:
        texts = [
            ("formula", self.formula),
            ("family", self.family),
            ("method", self.method),
            ("errors", self.errors),
            *(("prior", prior) for prior in self.priors),
        ]
        optional = [("link", self.link), ("offset", self.offset), ("weights", self.weights)]
        optional += [("trials", self.trials), ("where", self.where), ("by", self.by)]
        for name, value in [*texts, *(pair for pair in optional if pair[1] is not None)]:
            require_text(name, value)
        if self.tolerance is not None and not (_is_number(self.tolerance) and self.tolerance > 0):
            raise InputError(f"tolerance must be a positive number of posterior sd, not {self.tolerance!r}.")
        _require_whole("draws", self.draws, 1, MAX_DRAWS)
        require_flag("allow_missing", self.allow_missing)
        _require_whole("seed", self.seed, 0)
        if self.witnesses is not None:
            _require_whole("witnesses", self.witnesses, LEAST_WITNESSES)
        for name, number in (("power", self.power), ("df", self.df)):
            if number is not None and not _is_number(number):
                raise InputError(f"{name} must be a number, not {number!r}.")
        if self.errors not in _ERRORS and not self.cluster:
            raise InputError(
                f"There are no errors {self.errors!r}. {suggestion(self.errors, (*_ERRORS, 'cluster:COL'))}"
            )
        self._check_method()

    def _check_method(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"There is no method {self.method!r}. {suggestion(self.method, METHODS)}")
        for method, names in METHODS.items():
            for name in names:
                if method != self.method and getattr(self, name) is not None:
                    raise InputError(
                        f"{name} is an option of the {method} method. Add --method {method}, or remove it."
                    )
        if self.method == "chebyshev" and self.errors != "model":
            raise InputError("The chebyshev method takes one pass, and has model errors alone. Use the default method.")
        if self.by is not None and (self.method != "auto" or self.errors not in ("model", "quasi")):
            raise InputError(
                "--by needs the default method, and model or quasi errors. Or fit one segment with --where."
            )
        if self.degree is not None:
            _require_whole("degree", self.degree, 1, MAX_CHEBYSHEV_DEGREE)
        for name, value, (least, most) in (("radius", self.radius, _RADII), ("step", self.step, _STEPS)):
            if value is not None and not (_is_number(value) and least <= value <= most):
                raise InputError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}.")

    @property
    def text(self) -> str:
        """All that can name a column."""
        return " ".join(
            filter(None, (self.formula, self.offset, self.weights, self.trials, self.where, self.cluster, self.by))
        )

    @property
    def cluster(self) -> str | None:
        kind, _, column = self.errors.partition(":")
        return column.strip() or None if kind == "cluster" else None

    @property
    def allowed_error(self) -> float:
        """How far the method's mode may be from the exact one, in posterior sd."""
        return float(self.tolerance or (_ISGD_TOLERANCE if self.method == "isgd" else TOLERANCE))

    @property
    def summary_tolerance(self) -> float:
        """For the centred summaries, which under another method are the yardstick."""
        return self.allowed_error if self.method == "auto" else min(self.allowed_error / 4, TOLERANCE)


@dataclass(frozen=True)
class Access:
    """Where the lake is, and which state of it is wanted."""

    endpoint: str | None = None
    table_version: int | str | None = None
    require_success: bool = False
    #: What the filter's today() is.
    date: datetime.date | str | None = None
    today: datetime.date = field(init=False)

    def __post_init__(self) -> None:
        if self.endpoint is not None:
            if not (isinstance(self.endpoint, str) and re.match(r"https?://[^/\s]", self.endpoint)):
                raise InputError("endpoint must be a URL that starts with https:// or http://.")
            require_no_key(self.endpoint)
        if isinstance(self.table_version, bool) or not isinstance(self.table_version, Integral | str | None):
            raise InputError(f"table_version must be a number or a name, not {self.table_version!r}.")
        require_flag("require_success", self.require_success)
        try:
            today = (
                datetime.date.today() if self.date is None else datetime.datetime.fromisoformat(str(self.date)).date()
            )
        except ValueError:
            raise InputError(f"date must be written as 2027-01-31, not {self.date!r}.") from None
        object.__setattr__(self, "today", today)


def require_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise InputError(f"{name} must be given as text, not as a {type(value).__name__}.")
    if len(value) > MAX_TEXT:
        raise InputError(f"{name} has {len(value):,} characters, and the limit is {MAX_TEXT:,}. Shorten it.")


def _is_number(value: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def require_flag(name: str, value: bool) -> None:
    if value not in (True, False):
        raise InputError(f"{name} must be true or false, without quotes, not {value!r}.")


def prior_texts(prior: Priors) -> tuple[str, ...]:
    if isinstance(prior, Mapping):
        return tuple(f"{name}={distribution}" for name, distribution in prior.items())
    return () if prior is None else tuple(prior) if isinstance(prior, list | tuple) else (prior,)  # type: ignore[return-value]


def _require_whole(name: str, value: int, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not (isinstance(value, Integral) and least <= value <= most):
        bounds = f"of {least:,} or more" if most == math.inf else f"from {least:,} to {most:,}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}.")
