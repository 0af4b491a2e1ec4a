"""What a term adds to the linear predictor over a grid of its values, with intervals from the draws."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse, special

from passglm.model.coding import part_coefficients
from passglm.model.formula import INTERCEPT, Term
from passglm.results.table import RATIOS
from passglm.results.text import rounded
from passglm.scoring.restored import Restored
from passglm.scoring.wanted import require_level
from passglm_workers.errors import InputError, suggestion
from passglm_workers.expressions.expression import Expression
from passglm_workers.expressions.tree import Name, Node, Operation, substituted, walk
from passglm_workers.reading.columns import Batch, Kind
from passglm_workers.runtime import Array
from passglm_workers.scoring.posterior import standard_quantiles

# The most steps for one number, and for each of several.
_POINTS, _FEWER_POINTS = 80, 10
MAX_GRID = 100_000
# Grid points times draws, at a time.
_TILE_VALUES = 4 << 20
_SUMMARY = ("effect", "sd", "lower", "upper", "p_positive", "ratio", "ratio_lower", "ratio_upper")

At = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Variable:
    """What a term is a function of: a factor's levels, a numeric column, or an expression of several or of a time."""

    name: str
    tree: Node
    #: The reference level, or a central value.
    base: Any
    #: The levels, or the ends of a number's usual values if those are known.
    values: tuple[Any, ...]
    is_number: bool


Variables = Mapping[Expression, Variable]


class Effects:
    def __init__(self, fit: Restored) -> None:
        self._fit, self._model, self._design = fit, fit.model, fit.record["design"]
        self._numbers = {name: number for number, name in enumerate(fit.record["coefficients"])}
        factors, levels = (
            {factor: None for term in self._model.terms for factor in term.factors},
            self._design["levels"] | self._design["tokens"],
        )
        self._levels = {each: levels[each.text] for each in factors if each.text in levels}
        self._own = {factor: self._variable(factor) for factor in factors}
        # A step or the bins of x are part of its curve, where the model has one.
        curves = {each.tree: each for each in self._own.values() if each.is_number and each.values}
        self._joined = {
            factor: curves.get(Name(factor.columns[0]), each)
            if len(factor.columns) == 1 and not factor.column
            else each
            for factor, each in self._own.items()
        }

    @property
    def term_of(self) -> dict[str, str]:
        """By coefficient."""
        parts = ((term.name, part) for term in self._model.terms for part in term.parts)
        return {name: term for term, part in parts for name in part_coefficients(part, self._levels).values()}

    @property
    def terms(self) -> list[str]:
        """One term for each set of variables."""
        found: dict[frozenset[str], str] = {}
        for term in self._model.terms:
            if term.factors:
                found.setdefault(frozenset(_of([term], self._joined)), term.name)
        return list(found.values())

    def effect(self, name: str, at: At, level: float) -> pd.DataFrame:
        """Of every term in these variables, with any others at their bases. It is 0 where all are at their bases."""
        variables = self._variables_named(name)
        terms = [term for term in self._model.terms if variables.keys() & _of([term], self._joined)]
        for unknown in at.keys() - variables.keys():
            raise InputError(f"{name!r} has no variable {unknown!r}. {suggestion(unknown, variables)}")
        grid, base = _grid(variables, at), {each.name: each.base for each in _of(terms, self._joined).values()}
        held = grid.assign(**{other: value for other, value in base.items() if other not in variables})
        columns, origin = (self._columns(terms, each, self._joined) for each in (held, pd.DataFrame([base])))
        summary = self._summary(columns, level, origin)
        return pd.concat([grid.rename(columns={each: f"{each} (value)" for each in _SUMMARY}), summary], axis=1)

    def rating_table(self, at: At, level: float) -> pd.DataFrame:
        """A row's linear predictor is the sum of its terms' entries. A plain number's is for each unit of it."""
        parts, known = [], [each.name for each in self._own.values()]
        for unknown in at.keys() - known:
            raise InputError(f"The model has no variable {unknown!r}. {suggestion(unknown, known)}")
        listed = {
            factor: each
            for factor, each in self._own.items()
            if _basis_in(factor.tree) or not each.is_number or each.name in at
        }
        for name, own in itertools.groupby(self._model.terms, lambda term: term.name):
            terms = list(own)
            if (grid := _grid(_of(terms, listed), at)).shape[0] == 0:
                continue
            labels = [
                [f"{value:.12g}" if isinstance(value, float) else str(value) for value in grid[each]] for each in grid
            ]
            labels += [["per unit"] * len(grid)] * any(factor not in listed for factor in terms[0].factors)
            levels = [" : ".join(row) for row in zip(*labels, strict=True)] or ["base"]
            parts.append(self._summary(self._columns(terms, grid, listed), level).assign(term=name, level=levels))
        if rows := [(name, row["level"]) for name, own in self._fit.record["groups"].items() for row in own]:
            effects = pd.concat(
                [described(self._fit.group_draws.T, level), self._without_draws(level)], ignore_index=True
            )
            labels = [[*map(str, own), *["per unit"] * ("|" in name)] for name, own in rows]
            named = {"term": [f"({name})" for name, _ in rows], "level": list(map(" : ".join, labels))}
            parts.append(with_ratios(effects, self._fit.record["link"]).assign(**named))
        table = pd.concat(parts, ignore_index=True)
        return table[["term", "level", *table.columns[:-2]]]

    def _variables_named(self, name: str) -> dict[str, Variable]:
        terms = [term for term in self._model.terms if term.name.replace(" ", "") == name.replace(" ", "")]
        alone = [each for each in self._joined.values() if each.name == name]
        alone += [each for factor, each in self._joined.items() if factor.columns == (name,)]
        if not (found := _of(terms, self._joined) or {each.name: each for each in alone[:1]}):
            if name.strip("()") in self._fit.record["groups"]:
                raise InputError(
                    f"{name!r} is a term of group effects. Its levels are in fit.groups and the rating table."
                )
            known = dict.fromkeys(term.name for term in self._model.terms if term.name != INTERCEPT)
            raise InputError(f"The model has no term {name!r}. {suggestion(name, known)}")
        return found

    def _variable(self, factor: Expression) -> Variable:
        columns, basis = self._model.design.columns, _basis_in(factor.tree)
        if factor in self._levels or factor.kind(columns) is Kind.BOOLEAN:
            levels = tuple(self._levels.get(factor, (False, True)))
            return Variable(factor.text, factor.tree, None if factor.is_tokens else levels[0], levels, False)
        name, tree, usual = factor.text, factor.tree, None
        if basis:
            tree, learned = basis.operands[0], self._design["transforms"][basis.text]
            name = tree.column if isinstance(tree, Name) else getattr(tree, "text", "") or basis.text
            if "lower_bound" in learned:
                usual = np.linspace(learned["lower_bound"], learned["upper_bound"], 3)
            elif "scale" in learned:
                usual = learned["center"] + 2 * learned["scale"] * np.arange(-1, 2)
        elif moments := self._design["moments"].get(factor.text):
            usual = moments[0] + 2 * moments[1] * np.arange(-1, 2)
        if len(factor.columns) == 1 and factor.columns[0] in self._design["ranges"]:
            name, tree = factor.columns[0], Name(factor.columns[0])
            usual = self._design["ranges"][name]
        if usual is None:
            return Variable(name, tree, 0.0, (), True)
        low, middle, high = map(float, usual)
        return Variable(name, tree, rounded(middle, high - low or 1), (low, high), True)

    def _without_draws(self, level: float) -> pd.DataFrame:
        mean, variance, third, fourth = self._fit.level_cumulants
        sd, skewness = np.sqrt(variance), third / variance**1.5
        lower, upper = mean + sd * standard_quantiles(level, skewness, fourth / variance**2)
        positive = special.ndtr(mean / sd + skewness * (np.minimum(mean**2 / variance, 9) - 1) / 6)
        return pd.DataFrame({"effect": mean, "sd": sd, "lower": lower, "upper": upper, "p_positive": positive})

    def _columns(self, terms: Sequence[Term], grid: pd.DataFrame, variables: Variables) -> sparse.csr_array:
        """The grid by the coefficients, of which only the terms' have entries. A factor that has no variable is 1."""

        @functools.cache
        def values(factor: Expression, labelled: bool) -> Any:
            """Its numbers, or the rows of each of its labels."""
            if (variable := variables.get(factor)) is None:
                return None
            found = grid[variable.name].to_numpy()
            if variable.is_number:
                batch = Batch(pa.record_batch({"value": found.astype(float)}))
                own = Expression("", substituted(factor.tree, {variable.tree: Name("value")}))
                found = np.array(own.labels(batch).to_pylist(), object) if labelled else own.evaluate(batch)
            return pd.Series(found).groupby(found, sort=False).indices if labelled else found.astype(float)

        entries, everywhere = [np.empty((3, 0))], np.arange(len(grid))
        with np.errstate(all="ignore"):
            for part in (part for term in terms for part in term.parts):
                for labels, name in part_coefficients(part, self._levels).items():
                    found = [
                        (values(factor, label is not None), label)
                        for (factor, _), label in zip(part, labels, strict=True)
                    ]
                    chosen = [
                        own.get(label, everywhere[:0]) for own, label in found if own is not None and label is not None
                    ]
                    rows = functools.reduce(np.intersect1d, chosen) if chosen else everywhere
                    factors = (own[rows] for own, label in found if own is not None and label is None)
                    column = math.prod(factors, start=np.ones(len(rows)))
                    column[np.abs(column) < 1e-14 * np.abs(column).max(initial=0)] = (
                        0  # a spline's zeros have rounding errors
                    )
                    entries.append(np.array([column, rows, np.full(len(rows), self._numbers[name])]))
        data, *places = np.hstack(entries)
        return sparse.csr_array((data, tuple(each.astype(int) for each in places)), (len(grid), len(self._numbers)))

    def _summary(self, matrix: sparse.csr_array, level: float, origin: sparse.csr_array | None = None) -> pd.DataFrame:
        if origin is not None:
            matrix = matrix - origin[np.zeros(matrix.shape[0], int)]
        used, step = np.unique(matrix.indices), max(_TILE_VALUES // len(self._fit.draws), 1)
        matrix, draws = matrix[:, used], self._fit.draws[:, used].T.copy()
        with np.errstate(invalid="ignore"):
            parts = [
                described(matrix[start : start + step] @ draws, level) for start in range(0, matrix.shape[0], step)
            ]
        return with_ratios(pd.concat(parts, ignore_index=True), self._fit.record["link"])


def _of(terms: Sequence[Term], variables: Variables) -> dict[str, Variable]:
    own = (variables[factor] for term in terms for factor in term.factors if factor in variables)
    return {each.name: each for each in own}


def _grid(variables: Mapping[str, Variable], at: At) -> pd.DataFrame:
    points = _POINTS if sum(each.is_number for each in variables.values()) == 1 else _FEWER_POINTS
    axes = {name: _axis(each, at.get(name), points) for name, each in variables.items()}
    if math.prod(map(len, axes.values())) > MAX_GRID:
        raise InputError(f"That is more than {MAX_GRID:,} combinations of {', '.join(axes)}. Choose some with `at`.")
    return pd.DataFrame(list(itertools.product(*axes.values())), columns=list(axes))


def _axis(variable: Variable, chosen: Any, points: int) -> Sequence[Any]:
    if chosen is None:
        if variable.is_number and not variable.values:
            raise InputError(f"The fit does not know the usual values of {variable.name!r}. Give some with `at`.")
        return _spaced(variable.values, points) if variable.is_number else variable.values
    values = np.atleast_1d(chosen).tolist()
    for value in values or [None]:
        if not (isinstance(value, int | float) if variable.is_number else value in variable.values):
            advice = "Give numbers." if variable.is_number else suggestion(str(value), map(str, variable.values))
            raise InputError(f"{variable.name!r} cannot be {value!r}. {advice}")
    return values


def described(draws: Array, level: float) -> pd.DataFrame:
    """Of quantities by draws."""
    require_level(level)
    lower, upper = np.quantile(draws, [0.5 - level / 2, 0.5 + level / 2], axis=1)
    columns = {"effect": draws.mean(1), "sd": draws.std(1, ddof=1), "lower": lower, "upper": upper}
    return pd.DataFrame(columns | {"p_positive": np.where(draws.any(1), (draws > 0).mean(1), np.nan)})


def with_ratios(table: pd.DataFrame, link: str) -> pd.DataFrame:
    names = {"ratio": "effect", "ratio_lower": "lower", "ratio_upper": "upper"} if link in RATIOS else {}
    with np.errstate(over="ignore"):
        return table.assign(**{name: np.exp(table[own]) for name, own in names.items()})


def _basis_in(tree: Node) -> Operation | None:
    return next((node for node in walk(tree) if isinstance(node, Operation) and node.symbol == "basis"), None)


def _spaced(ends: Sequence[float], most: int) -> list[float]:
    """Round values between the ends."""
    if ends[0] == ends[1]:
        return [ends[0]]
    unit = 10.0 ** np.floor(np.log10((ends[1] - ends[0]) / most))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * most >= ends[1] - ends[0])
    return rounded(np.arange(np.ceil(ends[0] / step), np.floor(ends[1] / step) + 1) * step + 0.0, step)
