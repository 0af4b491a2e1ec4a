"""A stored fit's model, built again for the columns of other data."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import spsolve

from passglm.model.coding import Coding, build_coding
from passglm.model.family import build_family
from passglm.model.formula import Model, Written, model_from, required_columns
from passglm.model.options import Options
from passglm.scoring.wanted import Wanted
from passglm_workers.design.factors import keys_of
from passglm_workers.design.layout import MAX_POOLED, Block, Cell, Design, Layout
from passglm_workers.errors import InputError
from passglm_workers.expressions.expression import Expression
from passglm_workers.families import Family
from passglm_workers.reading.columns import NUMERIC, Column, Kind
from passglm_workers.runtime import Array
from passglm_workers.scoring.posterior import LevelEffects, Posterior, normal_scores
from passglm_workers.scoring.predictor import Predictor

# Draws within these are as good as Gaussian: a 5% quantile is then off by under 0.06 sd. Noise stays below them.
_SKEWNESS, _KURTOSIS = 0.2, 0.8
_SCALE_CAP = 0.9
# A wide model's variances come from so many draws, which leaves a noise of 3% in an interval's width.
_WIDE_DRAWS = 500


class Restored:
    def __init__(self, record: dict[str, Any], arrays: dict[str, Array]) -> None:
        self.record, self._design, self._arrays = record, record["design"], arrays
        self.draws = arrays["draws"].reshape(-1, arrays["draws"].shape[2])
        self.group_draws = arrays.get("group_draws", self.draws[:, :0]).reshape(len(self.draws), -1)
        self.columns = {
            name: Column(Kind(kind), name in self._design["factors"], self._design["types"][name])
            for name, kind in self._design["columns"].items()
        }

    @cached_property
    def family(self) -> Family:
        record = self.record
        return build_family(
            Options("", record["family"], record["link"], power=record.get("power"), df=record.get("df"))
        )

    @cached_property
    def model(self) -> Model:
        design = self._design
        roles = {role: list(map(_expression, parts)) for role, parts in design["roles"].items()}
        groups = [
            Block(
                name,
                tuple(replace(_expression(each), as_factor=True) for each in factors),
                tuple(map(_expression, values)),
                True,
            )
            for name, (factors, values) in design["groups"].items()
        ]
        terms = [tuple(map(_expression, factors)) for factors in design["terms"]]
        written = Written(roles, terms, groups, list(map(_expression, design["by"])))
        model = model_from(self.family, written, self.columns, _learns_nothing, design["transforms"], design["levels"])
        return model.holding(design["integrated"], MAX_POOLED)

    @cached_property
    def _levels(self) -> tuple[tuple[tuple[Any, ...], ...], ...]:
        blocks, levels = self.model.design.blocks, self._design["levels"] | self._design["tokens"]
        return tuple(
            tuple(tuple(levels[factor.text]) for factor in block.factors if not block.pooled) for block in blocks
        )

    @cached_property
    def _coded(self) -> tuple[Layout, Coding]:
        """Columns are shifted by their means, or a large one would cancel in x'Vx."""
        cells: list[Cell] = []
        for number, (block, own) in enumerate(zip(self.model.design.blocks, self._levels, strict=True)):
            seen = (tuple(row["level"]) for row in self.record["groups"].get(block.name, ()))
            cells += [(number, labels) for labels in (seen if block.pooled else itertools.product(*own))]
        layout = replace(Layout.unscaled(self.model.design), cells=tuple(cells))
        for term in self.model.terms:
            if term.column:
                layout.shift[term.column] = self._design["moments"][":".join(each.text for each in term.factors)][0]
        coding = build_coding(self.model, layout)
        assert coding.names[: coding.fixed] == list(self.record["coefficients"])
        # A cell with no labels stands for any group that the fit has not seen.
        new = [(number, ()) for number, block in enumerate(self.model.design.blocks) if block.pooled]
        return replace(layout, cells=(*cells, *new)), coding

    @cached_property
    def posterior(self) -> Posterior:
        (layout, coding), scales = self._coded, self.draws[:, self._coded[1].fixed :].T
        # Under the far tail of a scale that few groups inform, the mean of a new group's rate would be infinite.
        scales = np.minimum(scales, np.quantile(scales, _SCALE_CAP, axis=1, keepdims=True))
        if "level_root" in self._arrays:
            return self._from_roots(scales)
        own = np.hstack([self.draws[:, : coding.fixed], self.group_draws])
        working = spsolve(coding.to_user.tocsc(), own.T).reshape(len(coding), -1)
        unseen = (scales[k] * normal_scores(len(own), 1 + k) for k in range(len(coding.groups)))
        draws = np.vstack([coding.basis @ working, *unseen, np.full(len(own), np.nan)])  # the last is for unseen levels
        self._centre_blocks(draws, layout)
        mean = draws.mean(1)
        deviations = np.nan_to_num(draws - mean[:, None], copy=False)
        levels = self._level_effects(working, deviations, scales[len(coding.groups)]) if coding.integrated else None
        sd = np.sqrt(np.einsum("ij,ij->i", deviations, deviations) / (len(own) - 1))[:, None]
        standard = deviations / (sd + 1e-300)
        skewness, kurtosis = (
            np.einsum("ij,ij,ij->i", standard, standard, standard) / len(own),
            np.square(standard, out=standard),
        )
        kurtosis = np.einsum("ij,ij->i", kurtosis, kurtosis) / len(own) - 3
        skewed, shapes = (np.abs(skewness) > _SKEWNESS) | (kurtosis > _KURTOSIS), None
        if "covariance" in self._arrays:
            covariance = deviations @ deviations.T / (len(own) - 1)
        else:
            root = deviations[:, :: len(own) // min(_WIDE_DRAWS, len(draws) - 1) + 1]
            covariance = root * (sd / (np.linalg.norm(root, axis=1, keepdims=True) + 1e-300))
            skewed[:-1] &= layout.block_of >= self.model.design.valued_blocks
            shapes, skewed = np.array([skewness, kurtosis]) * sd.T ** [[3], [4]] * skewed, skewed & False
        draws = draws if skewed.any() else np.empty((len(draws), 0))
        return replace(self._gaussian(mean, covariance), skewed=skewed, draws=draws, levels=levels, shapes=shapes)

    def _gaussian(self, mean: Array, covariance: Array) -> Posterior:
        family, logs = self.family, np.zeros(1)
        if family.parameter and self.record["parameters"]:
            logs = np.log(self.draws[:, -1]) / family.parameter.power
        precision = float(np.exp(np.median(logs)))
        family, draws = family.at(precision) if family.is_shaped else family, np.empty((len(mean), 0))
        return Posterior(family, mean, covariance, np.zeros(len(mean), bool), draws, precision, float(logs.std()))

    def _from_roots(self, scales: Array) -> Posterior:
        """Of a fit with several large terms, which keeps a root of the covariance and no draws of the levels."""
        coding, root = self._coded[1], self._arrays["level_root"]
        own = np.column_stack([self.draws[:, : coding.fixed].mean(0), self._arrays["coefficient_root"]])
        own = np.linalg.solve(coding.to_user[: coding.fixed, : coding.fixed].toarray(), own)
        both = coding.basis @ np.vstack([own, np.column_stack([self.level_cumulants[0], root])])
        (layout, _), unseen = self._coded, np.sqrt(np.mean(scales[: len(coding.groups)] ** 2, axis=1))
        mean = np.r_[both[:, 0], 0 * unseen, np.nan]  # the last is for the unseen levels of factors
        shapes = np.zeros((2, len(mean)))
        shapes[:, : len(both)] = (coding.basis[:, coding.fixed :] @ self.level_cumulants[2:].T).T
        shapes[:, :-1] *= layout.block_of >= self.model.design.valued_blocks  # a slope's would need powers of its x
        root = linalg.block_diag(both[:, 1:], np.diag(unseen), np.empty((1, 0)))
        return replace(self._gaussian(mean, root), shapes=shapes)

    @cached_property
    def level_cumulants(self) -> Array:
        """The first four, of the levels that have no draws. They come after any that have."""
        if "level_cumulants" in self._arrays:
            means = [row["mean"] for rows in self.record["groups"].values() for row in rows]
            return np.vstack([means, self._arrays["level_cumulants"]])
        return self.posterior.levels.cumulants[:, :-1] if self.posterior.levels else np.empty((4, 0))

    def _level_effects(self, working: Array, deviations: Array, scale: Array) -> LevelEffects:
        term, coding = self.model.design.integrated, self._coded[1]
        assert term
        rows, (rest, *shape) = self.record["groups"][term.name], self._arrays["level_rest"]
        loadings = np.vstack([self._arrays["level_loadings"] @ coding.to_user.toarray(), np.zeros(len(coding))])
        working = (working - working.mean(1, keepdims=True)) / (working.shape[1] - 1)
        own = working @ working.T * (working.shape[1] - 1)
        known = np.array([[row["mean"] for row in rows], rest, *shape])
        cumulants = np.column_stack([known, [0, np.mean(scale**2), 0, 0]])
        cumulants[1] += np.einsum("ij,ij->i", loadings @ own, loadings)
        keys = keys_of([row["level"] for row in rows], [factor.kind(self.columns) for factor in term.factors])
        return LevelEffects(keys, cumulants, loadings @ (working @ deviations.T))

    def _centre_blocks(self, draws: Array, layout: Layout) -> None:
        """Around its best known level, so that a rare reference level does not make every column skewed."""
        for block in range(self.model.design.valued_blocks, self.model.design.coded_blocks):
            cells = np.flatnonzero(layout.block_of == block)  # a row has one of them, so the shift changes nothing
            own = draws[cells] + draws[0]
            common = draws[cells[own.var(1).argmin()]].copy()
            draws[cells] -= common
            draws[0] += common

    def design_for(self, column: Callable[[str], Column], *, response: bool, weights: bool) -> Design:
        """`column` gives the data's own type. Only the roles that are asked for need their columns."""
        design = self.model.design
        if not response:
            design = replace(design, response=None)
        if not weights:
            design = replace(design, weights=None, trials=None)
        roles = filter(None, (design.response, design.offset, design.weights, design.trials))
        products = (*design.numerics, *(block.values + block.factors for block in design.terms_with_factors))
        used = [*roles, *(factor for product in products for factor in product)]
        names, required = dict.fromkeys(name for each in used for name in each.columns), required_columns(used)
        return replace(
            design,
            columns={name: matched(name, self.columns[name], column(name)) for name in names},
            required=required,
        )

    def predictor(self, design: Design, wanted: Wanted) -> Predictor:
        of = "link" if wanted.scale == "link" else wanted.interval
        return Predictor(design, self._coded[0], self._levels, self.posterior, wanted.unseen, wanted.level, of)

    def uses_weights(self, wanted: Wanted) -> bool:
        """The noise of an observation depends on its trials, or on its weight if that divides a dispersion."""
        family, record = self.family, self.record
        if wanted.interval != "observation" or family.has_dispersion:
            return wanted.interval == "observation"
        if record["errors"] == "quasi":
            raise InputError(
                "Quasi errors give no distribution for a new observation. Fit a negative_binomial instead."
            )
        if record["weights"] and not family.of_residual:
            raise InputError(
                f"Under the {family.name} family, weights do not say what one new observation is. Fit its counts with "
                "--trials or --offset instead."
            )
        return bool(record["trials"])


def _expression(stored: dict[str, Any]) -> Expression:
    return (
        Expression.of_column(stored["text"]) if stored["text"] == stored["column"] else Expression.parse(stored["text"])
    )


def _learns_nothing(_: object) -> NoReturn:
    raise InputError("The fit is damaged: it lacks what a transform learned. Make it again.")


def matched(name: str, then: Column, now: Column) -> Column:
    if now.kind is Kind.EMPTY:
        return then
    if {then.kind, now.kind} <= set(NUMERIC):
        return replace(then, kind=max(then.kind, now.kind, key=NUMERIC.index))
    if now.kind is not then.kind or not then.has_zone_of(now):
        raise InputError(
            f"The column {name!r} is {now.type_name} here, and the fit has it as {then.type_name}. Convert it."
        )
    return then
