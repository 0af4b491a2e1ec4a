"""The covariance behind `se`: the model's own, with Pearson's dispersion, or a sandwich."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from passglm.model.coding import Coding
from passglm.model.options import Options
from passglm.reducer.identifiability import HINT, checked_curvature, collinear_names
from passglm.reducer.parameter import pearson_dispersion
from passglm.reducer.reducer import Answer
from passglm_workers.errors import InputError, listed
from passglm_workers.families import Family
from passglm_workers.runtime import Array
from passglm_workers.summaries.summary import Tally
from passglm_workers.summaries.terms import uses_observed_information

_FEW_CLUSTERS, _COLLAPSED = 30, 0.5
# Pearson's dispersion above this makes the model's errors too small by a sixth.
_OVERDISPERSED = 1.4

#: Reads the lake once more. Gives the sum of the scores' outer products, and the number of clusters if it is known.
Products = Callable[[], tuple[Array, int | None]]


@dataclass(frozen=True)
class Errors:
    #: Of the working coefficients.
    covariance: Array
    dispersion: float
    warnings: tuple[str, ...] = ()


def find_errors(answer: Answer, options: Options, products: Products) -> Errors:
    """As R's `glm` and `sandwich` have them, from the expected information and with no small-sample factor."""
    mode, family, curvature = answer.laplace.mode, answer.laplace.mode.point.objective.family, answer.laplace.curvature
    if options.errors != "model" and answer.prior.positive.shape[0]:
        raise InputError(
            f"{options.errors} errors would rescale the draws past a positive prior's bound. Drop one of the two."
        )
    if options.errors == "quasi" and not family.has_dispersion:
        mode = replace(mode, dispersion=pearson_dispersion(mode, answer.tally))
    if mode is not answer.laplace.mode or not uses_observed_information(family):
        curvature = checked_curvature(partial(mode.precision, _information(answer)), answer.coding)
    warnings = collinearity(answer.coding.project(mode.point.information), answer.coding)
    if options.errors == "model":
        warnings += overdispersion(family, mode.point.pearson, answer.tally, answer.coding)
    if options.errors in ("model", "quasi"):
        return Errors(curvature.inverse, mode.dispersion, warnings)

    filling, clusters = products()
    if clusters is not None and clusters < 2:
        raise InputError(
            f"All rows are in one cluster of {options.cluster!r}. Choose another column, or robust errors."
        )
    # The prior's share keeps its spread, which no row's score shows.
    filling = answer.coding.project(filling) / mode.dispersion**2
    filling += mode.prior.curvature(mode.point.position, convex=True)
    sandwich = curvature.inverse @ filling @ curvature.inverse
    return Errors(sandwich, mode.dispersion, warnings + _doubts(answer, curvature.inverse, sandwich, clusters))


def collinearity(information: Array, coding: Coding) -> tuple[str, ...]:
    """`information` is over the working coefficients."""
    if names := collinear_names(information[: coding.fixed, : coding.fixed], coding):
        return (f"These columns are collinear, so only their prior tells them apart: {listed(names)}. {HINT}",)
    return ()


def dispersion_misfit(answer: Answer, se: Array, sd: Array) -> tuple[str, ...]:
    """`se` has Pearson's dispersion and the posterior the likelihood's, and heavy tails part the two."""
    family, factor = answer.laplace.mode.point.objective.family, float(np.median(se / sd))
    if not family.has_dispersion or factor**2 < _OVERDISPERSED:
        return ()
    return (
        f"The data show overdispersion: their tails are heavier than the {family.name} family's, so the intervals are "
        f"too narrow by a factor of about {factor:.2g}. Use --errors quasi or --errors robust.",
    )


def _doubts(answer: Answer, model: Array, sandwich: Array, clusters: int | None) -> tuple[str, ...]:
    doubts, to_user = [], answer.coding.to_user
    if clusters is not None and clusters < _FEW_CLUSTERS:
        doubts.append(f"With {clusters} clusters, the errors are noisy and tend to be too small.")
    ours, theirs = (to_user.multiply(to_user @ covariance).sum(1) for covariance in (sandwich, model))
    if thin := [answer.coding.names[number] for number in np.flatnonzero(ours < _COLLAPSED**2 * theirs)]:
        doubts.append(
            f"The sandwich errors of {listed(thin)} are under half of the model's. They collapse when a level has few "
            "rows or lies in few clusters: use the model's errors for these, or pool() them."
        )
    return tuple(doubts)


def _information(answer: Answer) -> Array:
    point = answer.laplace.mode.point
    expected = [part.further.information for part in point.objective.parts if part.further.information is not None]
    if not expected:
        return point.information
    return sum(expected, point.objective.evidence.rows.gram(point.missed("information"), len(point.theta)))


def overdispersion(family: Family, pearson: float, tally: Tally, coding: Coding) -> tuple[str, ...]:
    # Zeros and ones cannot be overdispersed.
    binary = family.highest == 1 and np.isclose(
        tally.response_scatter, tally.rows * tally.response_mean * (1 - tally.response_mean)
    )
    if family.has_dispersion or family.of_residual or binary:
        return ()
    freedom = max(tally.rows - coding.fixed, 1)  # group effects are shrunk, and can be as many as the rows
    dispersion = pearson / freedom
    if dispersion < max(_OVERDISPERSED, 1 + 3 * np.sqrt(2 / freedom)):
        return ()
    advice = "Use --errors quasi or --errors robust" + ", or --family negative_binomial" * (family.name == "poisson")
    return (
        f"The data show overdispersion: Pearson's dispersion is {dispersion:.3g}, so the errors are too small by a "
        f"factor of about {np.sqrt(dispersion):.2g}. "
        + ("A further term of group effects may absorb it." if coding.pooled else f"{advice}."),
    )
