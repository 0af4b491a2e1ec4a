"""Collinear columns and separation: where a flat prior leaves no posterior."""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import add

import numpy as np

from passglm.model.coding import Coding, spread_or_size
from passglm.model.priors import Prior
from passglm.reducer.linear import Curvature
from passglm.reducer.objective import Evidence
from passglm_workers.design.layout import Design
from passglm_workers.errors import InputError, Outgrown, listed
from passglm_workers.families import Family
from passglm_workers.runtime import Array
from passglm_workers.summaries.selection import CERTAIN
from passglm_workers.summaries.summary import Summary, Tally

#: With 1 - R^2 below this, rounding in float64 sums would show in the standard errors.
COLLINEAR = 1e-11
HINT = (
    "Powers of a column with a large mean need center() or poly(), cr() needs constraints='center', and a spline on "
    "many tied values needs its own knots."
)
# Of the largest entry of a direction: smaller ones are rounding, or the drift of other coefficients.
_NEGLIGIBLE = 1e-4


def spanning_gram(evidence: Evidence) -> Array:
    """Singular where the lake's columns are. The witnesses hold at any centre, and the polynomials cover the rest."""
    width = evidence.layout.width
    grams = [evidence.rows.gram(np.ones(len(evidence.rows)), width)]
    grams.append(reduce(add, map(_definite, evidence.summaries)))
    return np.sum([gram / gram[0, 0] for gram in grams if gram[0, 0] > 0], axis=0)


def _definite(summary: Summary) -> Array:
    return summary.polynomial.curvature if summary.further.information is None else summary.further.information


def refuse_collinear_flat_columns(gram: Array, coding: Coding, prior: Prior) -> None:
    matrix, scale = _unit_diagonal(coding.project(gram))
    constraints = prior.proper.toarray() / scale
    constraints /= np.linalg.norm(constraints, axis=1, keepdims=True)
    matrix += constraints.T @ constraints
    if not _has_full_rank(matrix):
        raise flat_collinearity_error(matrix, coding)


def flat_collinearity_error(matrix: Array, coding: Coding) -> InputError:
    advice = "Under a flat prior they have no posterior: remove one, or give them a proper prior such as the default. "
    return _collinearity_error(_unit_diagonal(matrix)[0], coding, advice + HINT)


def refuse_flat_parameter(prior: Prior, tally: Tally, family: Family) -> None:
    """A scale's posterior falls as sigma^-(rows - flat coefficients), and theta's does not fall at all."""
    if not (family.parameter and prior.parameter and prior.parameter.name == "flat"):
        return
    name, flat = family.parameter.name, len(prior.pull) - prior.proper.shape[0]
    needed = flat + (3 if name == "dispersion" else 2)
    if family.parameter.small or tally.rows < needed:
        cause = (
            "however many rows there are" if family.parameter.small else f"with {tally.rows} rows: it needs {needed}"
        )
        raise InputError(
            f"Under a flat prior {name} has no posterior {cause}. Give it a proper one, such as the default."
        )


def range_error(design: Design) -> InputError:
    family = design.family
    return InputError(
        f"The {family.link.name} link leaves the {family.name} family's range: the best fit would give some rows a "
        f"mean {'of 1 or more' if family.highest == 1 else 'that is not a positive number'}. Use --link "
        f"{family.natural_link.name}, which cannot."
    )


def checked_curvature(precision_of: Callable[..., Array], coding: Coding) -> Curvature:
    """The exact curvature, or where a prior's own leaves that singular, the one with its `convex` stand-in."""
    for convex in (False, True):
        precision = precision_of(convex=convex)
        with suppress(np.linalg.LinAlgError):
            curvature = Curvature(precision)
            if curvature.least_pivot > COLLINEAR / 100:
                return curvature
    advice = "Their prior is too wide to tell them apart: remove one, or give them a narrower prior."
    raise _collinearity_error(_unit_diagonal(precision)[0], coding, advice)


def _unit_diagonal(matrix: Array) -> tuple[Array, Array]:
    scale = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    scaled = matrix * (1 / scale)
    scaled *= 1 / scale[:, None]
    return scaled, scale


def collinear_names(information: Array, coding: Coding) -> list[str]:
    """Among the columns that have rows."""
    matrix = _unit_diagonal(information)[0]
    np.fill_diagonal(matrix, 1)
    return [] if _has_full_rank(matrix) else [coding.names[number] for number in _involved(matrix)]


def _has_full_rank(matrix: Array) -> bool:
    with suppress(np.linalg.LinAlgError):
        return Curvature(matrix).least_pivot > COLLINEAR
    return False


def _involved(matrix: Array) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    shares = np.linalg.norm(vectors[:, values <= max(COLLINEAR, values[0])], axis=1)
    return np.flatnonzero(shares > _NEGLIGIBLE * shares.max())


def _collinearity_error(matrix: Array, coding: Coding, advice: str) -> InputError:
    involved = _involved(matrix)
    names = listed([coding.names[number] for number in involved], 12)
    if not matrix.diagonal()[involved].any():
        return Outgrown(f"These columns are constant or have no rows, so they are collinear: {names}. {advice}")
    return Outgrown(f"These columns are collinear: {names}. {advice}")


def separates(direction: Array, moves: Array, evidence: Evidence, prior: Prior) -> bool:
    """Whether the prior is flat along a direction, and each row that it moves goes towards its own response."""
    family, response = evidence.family, evidence.rows.response
    if prior.is_proper or not family.can_separate:
        return False
    moves = moves if family.is_rising else -moves
    limit = _NEGLIGIBLE * np.abs(moves).max()
    if np.any((moves > limit) & (response < family.highest) | (moves < -limit) & (response > family.lowest)):
        return False
    sizes = np.sqrt(prior.proper.power(2).sum(axis=1)) * np.linalg.norm(direction)
    return bool(np.all(np.abs(prior.proper @ direction) <= _NEGLIGIBLE * sizes))


def is_proven(direction: Array, evidence: Evidence, coding: Coding) -> bool:
    """Whether separation of the witnesses holds for the whole lake.

    It does if the centres were certain of every other row that the direction moves, and right about each: one
    that they got wrong would pull against the direction.
    """
    theta = coding.basis @ direction
    theta /= np.abs(evidence.rows.times(theta)).max()
    polynomials = [summary.polynomial for summary in evidence.summaries]
    curvature = sum(float(theta @ polynomial.curvature @ theta) for polynomial in polynomials)
    pull = sum(abs(float(theta @ polynomial.score)) for polynomial in polynomials)
    return max(curvature, pull / 10) < CERTAIN * evidence.rows.weight.min()


def separation_error(direction: Array, evidence: Evidence, coding: Coding, tally: Tally, design: Design) -> InputError:
    sizes = np.abs(coding.to_user @ direction) * np.where(coding.indicator, 1, spread_or_size(*coding.moments(tally)))
    names = [coding.names[number] for number in np.flatnonzero(sizes > 10 * _NEGLIGIBLE * sizes.max())]
    moves = np.abs(evidence.rows.times(coding.basis @ direction))
    still, layout = moves <= _NEGLIGIBLE * moves.max(), evidence.layout
    whole = np.setdiff1d(evidence.rows.codes, evidence.rows.codes[:, still]).tolist() if still.any() else []
    levels = [design.cell_name(layout.cells[column - layout.dense]) for column in whole]
    where = f"every row with {listed(levels)}" if levels else "some or all rows"
    return InputError(
        f"Separation: the model can predict {design.response_text!r} perfectly for {where}, so under a flat prior "
        f"there is no finite estimate for {listed(names, 12)}. Use the default prior, or a proper one for these, "
        f"such as --prior '{names[-1]}=normal(0,2.5)'."
    )
