"""The priors that the user asked for, the default ones, and their sum over the working coefficients."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from passglm.model.coding import Coding, spread_or_size
from passglm.model.distributions import Distribution
from passglm_workers.errors import InputError, suggestion
from passglm_workers.families import Family
from passglm_workers.runtime import Array
from passglm_workers.summaries.summary import Tally

_SLOPE_SCALE, _INTERCEPT_SCALE = 2.5, 10.0
# For theta and shape. It is nearly flat over their usual values, and its tail reaches the Poisson or normal limit.
_UNITLESS_SCALE = 10.0

_CHUNK = 256

_PLAIN = str.maketrans('"', "'", " `")

#: What the user asked for, by name. The unnamed prior is under None.
Requests = dict[str | None, Distribution]


@dataclass(frozen=True)
class Scale:
    """The sd of one term's group effects."""

    name: str
    numbers: range
    distribution: Distribution
    #: At which the effects' prior is part of `Prior.precision`.
    value: float


@dataclass(frozen=True)
class Prior:
    """Each sparse matrix has a row for each combination of working coefficients that it concerns."""

    #: As printed, for each coefficient and parameter.
    descriptions: dict[str, str]
    proper: sparse.csr_array
    #: The normal priors' log-density is pull.x - |root x|^2 / 2.
    root: sparse.csr_array
    pull: Array
    #: The other priors.
    curved: dict[Distribution, sparse.csr_array]
    positive: sparse.csr_array
    parameter: Distribution | None
    #: Whether the user gave the parameter's prior.
    parameter_given: bool
    scales: tuple[Scale, ...] = ()
    #: That of the integrated term, whose effects are no coefficients.
    integrated: Scale | None = None
    #: A further precision, which steadies a centre.
    ridge: Array | None = None

    @cached_property
    def precision(self) -> Array:
        precision = np.zeros((len(self.pull),) * 2) if self.ridge is None else self.ridge.copy()
        self.add_precision(precision)
        return precision

    def add_precision(self, matrix: Array) -> None:
        """In place, and with no second square. Most rows of the root have one entry, and an intercept's has all."""
        is_single = np.diff(self.root.indptr) == 1
        joint, diagonal = (
            self.root[np.flatnonzero(~is_single)].toarray(),
            self.root[np.flatnonzero(is_single)].power(2).sum(0),
        )
        for start in range(0, len(matrix), _CHUNK):
            matrix[start : start + _CHUNK] += np.dot(joint[:, start : start + _CHUNK].T, joint)
        for scale in self.scales:
            diagonal[scale.numbers] += scale.value**-2
        matrix[np.diag_indices_from(matrix)] += diagonal

    def at_scales(self, values: Sequence[float]) -> "Prior":
        scales = tuple(replace(scale, value=value) for scale, value in zip(self.scales, values, strict=True))
        return replace(self, scales=scales)

    @property
    def all_scales(self) -> tuple[Scale, ...]:
        return (*self.scales, self.integrated) if self.integrated else self.scales

    @property
    def is_proper(self) -> bool:
        return self.proper.shape[0] == len(self.pull)

    def slope(self, position: Array) -> Array:
        curved = (rows.T @ each.slopes(rows @ position)[0] for each, rows in self.curved.items())
        return sum(curved, self.pull - self.precision @ position)

    def curvature(self, position: Array, *, convex: bool = False) -> Array:
        weights = ((rows, each.slopes(rows @ position)[1 + convex]) for each, rows in self.curved.items())
        return sum((rows.T @ (sparse.diags_array(by) @ rows) for rows, by in weights), self.precision)

    def gain(self, start: Array, end: Array) -> float:
        """How much higher the log-density is at `end`."""
        gain = (end - start) @ (self.pull - self.precision @ (start + end) / 2)
        for each, rows in self.curved.items():
            gain += np.sum(each.log_density(rows @ end) - each.log_density(rows @ start))
        return float(gain)


def parse_priors(texts: Sequence[str]) -> Requests:
    parts = ((text, *text.rpartition("=")) for text in texts)  # a name can hold a =, and a distribution cannot
    return _once_each(
        (name.strip() if equals else None, Distribution.parse(own, text)) for text, name, equals, own in parts
    )


def _once_each(pairs: Iterable[tuple[str | None, Distribution]]) -> Requests:
    requests: Requests = {}
    for name, distribution in pairs:
        if requests.setdefault(name, distribution) != distribution:
            raise InputError(f"There are two priors for {repr(name) if name else 'all coefficients'}. Give only one.")
    return requests


def subjects_of(coding: Coding) -> list[str]:
    """What a prior can name, besides the family's parameter."""
    return [*coding.names[: coding.fixed], *coding.terms[: coding.fixed], *map(scale_name, coding.pooled)]


def _resolved(requests: Requests, subjects: Iterable[str]) -> Requests:
    """formulaic respaces an expression, and drops the backticks of a name. A prior may have it as it was typed."""
    names = set(subjects)
    by_plain_name = {name.translate(_PLAIN): name for name in sorted(names)} if set(requests) - {None, *names} else {}
    return _once_each(
        (name if name is None or name in names else by_plain_name.get(name.translate(_PLAIN), name), own)
        for name, own in requests.items()
    )


def require_known_names(requests: Requests, subjects: Iterable[str], parameter: str | None) -> None:
    names = dict.fromkeys(subjects)
    for name in _resolved(requests, names):
        if name is not None and name not in names and name != parameter:
            raise InputError(
                f"A prior names {name!r}, which is no coefficient, term or parameter of this model. "
                + suggestion(name, [*names, parameter] if parameter else names)
            )
        if name == parameter and name in names:
            raise InputError(
                f"A prior names {name!r}, which is both a column and a parameter. Write I({name}) for the column."
            )


def response_sd(tally: Tally) -> float:
    return math.sqrt(tally.response_scatter / max(tally.rows - 1, 1))


def predictor_scale(family: Family, tally: Tally) -> tuple[float, float]:
    """The level and the unit of the linear predictor, where those depend on the response's units."""
    if family.link.name == "identity":
        return tally.null_level(family), response_sd(tally) or 1.0
    if family.link.name in ("inverse", "inverse_squared", "sqrt"):
        return tally.null_level(family), abs(family.predictor(tally.response_mean))
    return 0.0, 1.0


def build_prior(requests: Requests, coding: Coding, tally: Tally, family: Family, parameter: str | None) -> Prior:
    (mean, sd), (level, unit) = coding.moments(tally), predictor_scale(family, tally)
    default_scales = unit * _SLOPE_SCALE / np.where(coding.indicator, 1.0, spread_or_size(mean, sd))

    requests = _resolved(requests, subjects_of(coding))
    distributions, descriptions, centred = [], {}, np.zeros((len(coding), 1))
    constant = np.isin(np.arange(len(coding)), coding.constant or ())
    for number, (name, term) in enumerate(zip(coding.names[: coding.fixed], coding.terms, strict=False)):
        chosen, note = requests.get(name) or requests.get(term) or requests.get(None), ""
        if chosen is None and constant[number]:  # the intercept, or a group's own in a model without one
            chosen, note = Distribution("normal", (level, unit * _INTERCEPT_SCALE)), " at the column means"
            centred[number] = 1
        distributions.append(chosen or Distribution("normal", (0.0, float(default_scales[number]))))
        descriptions[name] = f"{distributions[-1]}{note}"

    scales = tuple(
        _scale(requests, name, numbers, (mean**2 + sd**2)[numbers].sum(), unit)
        for name, (numbers, _) in coding.groups.items()
    )
    integrated = _scale(requests, coding.integrated, range(0), 1.0, unit) if coding.integrated else None
    if coding.pooled and any(each.name not in ("normal", "flat") for each in distributions):
        raise InputError("Beside group effects, a coefficient's prior must be normal or flat.")
    distributions += [Distribution("normal", (0.0, each.value)) for each in scales for _ in each.numbers]
    descriptions |= {each.name: str(each.distribution) for each in (*scales, integrated) if each}
    mean[coding.fixed :] = 0  # the intercept is that of a typical group

    subjects = coding.to_user + sparse.csr_array(centred) @ sparse.csr_array(
        (mean * ~constant @ coding.to_user)[None, :]
    )
    own = None
    if parameter:
        own = requests.get(parameter) or _default_for(parameter, family, tally)
        descriptions[parameter if parameter not in descriptions else f"{parameter} (parameter)"] = str(own)
    normal, curved = np.flatnonzero([each.is_normal for each in distributions[: coding.fixed]]), defaultdict(list)
    for number, each in enumerate(distributions):
        if not each.is_normal and each.name != "flat":
            curved[each].append(number)
    loc, scale = np.array([(distributions[k].loc, distributions[k].scale) for k in normal]).reshape(-1, 2).T
    scaled = sparse.diags_array(1 / scale, shape=(len(normal),) * 2) @ subjects[normal]
    return Prior(
        descriptions,
        subjects[np.flatnonzero([each.name != "flat" for each in distributions])],
        scaled,
        scaled.T @ (loc / scale),
        {each: subjects[numbers] for each, numbers in curved.items()},
        subjects[np.flatnonzero([each.is_positive for each in distributions])],
        own,
        parameter is not None and parameter in requests,
        scales,
        integrated,
    )


def scale_name(group: str) -> str:
    return f"sd({group})"


def _scale(requests: Requests, group: str, numbers: range, mean_square: float, unit: float) -> Scale:
    """By default, a term is expected to move the linear predictor by about its unit."""
    name, size = scale_name(group), unit / (math.sqrt(mean_square) or 1.0)
    distribution = requests.get(name) or Distribution("exponential", (1 / size,))
    if distribution.name == "flat":
        raise InputError(f"Under a flat prior {name} may have no posterior. Give it a proper one, such as the default.")
    return Scale(name, numbers, distribution, size / 2)


def _default_for(parameter: str, family: Family, tally: Tally) -> Distribution:
    weights, counts = tally.weights.quadrature
    # A dispersion is that of a row of weight 1, so it grows with the weights.
    sd = (response_sd(tally) or 1.0) * (math.sqrt(weights @ counts / tally.rows) if family.has_dispersion else 1)
    if parameter == "sigma":
        return Distribution("exponential", (1 / sd,))
    if parameter == "dispersion":  # that of the model with an intercept alone
        return Distribution("half_cauchy", (sd**2 / (tally.response_mean or 1.0) ** family.constant,))
    return Distribution("half_cauchy", (_UNITLESS_SCALE,))
