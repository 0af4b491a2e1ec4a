"""Collects a job's outcome into the record that is printed and stored. No row of the data goes into it."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

import passglm
from passglm.lake.lake import Lake
from passglm.levels.table import LevelTable
from passglm.model.coding import spread_or_size
from passglm.model.formula import Model
from passglm.model.options import Options
from passglm.results.estimate import Estimate
from passglm.results.fit import Fit
from passglm.results.table import RATIOS
from passglm.sampling.diagnostics import STATISTICS
from passglm.sampling.sampler import Draws
from passglm_workers.design.encoding import FILTERED
from passglm_workers.expressions.expression import Expression
from passglm_workers.runtime import Array

# JSON has no infinity.
_LARGEST_LOG = 709
_MOST_WARNINGS = 10


def assemble(
    options: Options,
    lake: Lake,
    model: Model,
    estimate: Estimate,
    draws: Draws,
    details: dict[str, Any],
    warnings: Sequence[str],
    levels: LevelTable | None = None,
    arrays: dict[str, Array] | None = None,
) -> Fit:
    """`details`, `warnings` and `arrays` are the method's own."""
    tally, family = estimate.tally, model.design.family
    statistics = [dict(zip(STATISTICS, column, strict=True)) for column in draws.statistics.T.tolist()]
    fixed, parameters = estimate.coding.fixed, [scale.name for scale in estimate.prior.all_scales]
    parameters += [family.parameter.name] if family.parameter and estimate.prior.parameter else []
    by_parameter = dict(zip(parameters, statistics[fixed:], strict=False))
    modes = zip(estimate.coding.names[:fixed], estimate.mode.tolist(), estimate.se.tolist(), strict=True)
    dropped: dict[str, dict[str, int]] = {}
    for (cause, column), count in sorted((tally.dropped + Counter({FILTERED: lake.skipped_rows})).items()):
        dropped.setdefault(cause, {})[options.where or "" if (cause, column) == FILTERED else column] = count
    record = {
        "formula": options.formula,
        "family": family.name,
        "link": family.link.name,
        **({family.chosen.option: family.constant} if family.chosen and family.chosen.option else {}),
        "method": options.method,
        "offset": model.design.offset and model.design.offset.text,
        "weights": options.weights,
        "trials": options.trials,
        "where": options.where,
        "errors": options.errors,
        "success": model.success,
        "rows": tally.rows,
        "dropped": dropped,
        **{key: value for key, value in details.items() if key != "ranges"},
        "error_sd": estimate.error_sd,
        "coefficients": {
            name: {"mode": mode, "se": se, **statistics[number]} for number, (name, mode, se) in enumerate(modes)
        },
        "parameters": by_parameter,
        "groups": {
            name: [{"level": own, **statistics[len(parameters) + k]} for k, own in zip(numbers, labels, strict=True)]
            for name, (numbers, labels) in estimate.coding.groups.items()
        },
        "terms": estimate.term_tests(),
        "priors": estimate.prior.descriptions,
        "deviance": estimate.deviance,
        "null_deviance": estimate.null_deviance,
        "aic": None if options.trials and options.weights else estimate.aic,
        "dispersion": estimate.dispersion,
        "sampler": draws.report,
        "warnings": [*_warnings(estimate), *warnings, *_unbounded(by_parameter)],
        "tolerance": options.allowed_error,
        "seed": int(options.seed),
        "sources": lake.sources,
        "tables": lake.tables,
        "date": lake.date,
        "design": _design(lake, model, estimate) | {"ranges": details.get("ranges", {})},
        "passglm": passglm.__version__,
    }
    record["ratios"] = _ratios(record["coefficients"]) if family.link.name in RATIOS else {}
    record = json.loads(json.dumps(record))  # as it is once saved, with lists for tuples
    own, effects = np.split(draws.values, [fixed + len(parameters)], axis=2)
    arrays = {"draws": own, "covariance": estimate.covariance, "group_draws": effects, **(arrays or {})}
    if levels:
        record["groups"][estimate.coding.integrated], arrays = levels.rows, arrays | levels.arrays
    return Fit(record, {name: array for name, array in arrays.items() if array.size})


def _unbounded(parameters: dict[str, dict[str, float]]) -> list[str]:
    if (theta := parameters.get("theta")) and theta["sd"] > theta["mean"]:
        return ["The counts could be Poisson, so only its prior bounds theta. Read its quantiles, not its mean and sd."]
    return []


def _ratios(coefficients: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    return {
        name: {key: math.exp(min(values[key], _LARGEST_LOG)) for key in ("mode", "q05", "q95")}
        for name, values in coefficients.items()
    }


def _written(expressions: Sequence[Expression]) -> list[dict[str, Any]]:
    return [{"text": each.text, "column": each.column} for each in expressions]


def _design(lake: Lake, model: Model, estimate: Estimate) -> dict[str, Any]:
    """All that is needed to build the same columns from other data."""
    moments, columns = np.transpose(estimate.coding.moments(estimate.tally)).tolist(), model.design.columns
    return {
        "columns": {name: str(column.kind) for name, column in columns.items()},
        "types": {name: column.type_name for name, column in columns.items()},
        "factors": [name for name, column in columns.items() if column.categorical],
        "partitions": {name: str(kind) for name, kind in lake.partitions.items()},
        "roles": {role: _written(parts) for role, parts in model.written.roles.items()},
        "terms": list(map(_written, model.written.terms)),
        "groups": {each.name: [_written(each.factors), _written(each.values)] for each in model.written.groups},
        "by": _written(model.written.by),
        "moments": dict(zip(estimate.coding.names[: estimate.coding.fixed], moments, strict=False)),
        "transforms": model.learned,
        "levels": {factor.text: labels for factor, labels in estimate.coding.levels.items() if not factor.is_tokens},
        "tokens": {factor.text: labels for factor, labels in estimate.coding.levels.items() if factor.is_tokens},
        "integrated": estimate.coding.integrated,
    }


def _warnings(estimate: Estimate) -> list[str]:
    tally, warnings = estimate.tally, []
    if (dropped := sum(count for (cause, _), count in tally.dropped.items() if cause != "where")) > tally.rows:
        warnings.append(f"Most rows were dropped: {dropped:,} of {dropped + tally.rows:,}.")
    if tally.response_scatter == 0:
        warnings.append(f"The response is {tally.response_mean:g} in every row used.")
    for factor, labels in estimate.coding.levels.items():
        if factor.is_tokens and not labels:
            warnings.append(f"Every list in {factor.text!r} is empty, so it explains nothing.")
        elif len(labels) == 1 and not factor.is_tokens:
            warnings.append(f"{factor.text!r} has one level, {labels[0]!r}, so it explains nothing.")
    for name, (numbers, _) in estimate.coding.groups.items():
        if len(numbers) == 1 or name in estimate.coding.terms:
            cause = "has one level" if len(numbers) == 1 else "is an ordinary term too"
            warnings.append(f"{name!r} {cause}, so only the priors inform sd({name}).")
    coding, (mean, sd) = estimate.coding, estimate.coding.moments(tally)
    for number in np.flatnonzero(spread_or_size(mean, sd) != sd).tolist():
        if number not in (coding.constant or ()) and number < coding.fixed:
            warnings.append(f"{coding.names[number]!r} is {mean[number]:g} in every row used, so it explains nothing.")
    if estimate.prior.parameter and tally.rows <= len(estimate.coding):
        warnings.append("There are no more rows than coefficients, so the noise and the errors rest on the priors.")
    return (
        warnings if len(warnings) <= _MOST_WARNINGS else [*warnings[:_MOST_WARNINGS], "There are more such warnings."]
    )
