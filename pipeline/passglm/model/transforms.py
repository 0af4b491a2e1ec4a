"""Replaces each transform that depends on the data by what it learns from the whole lake."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd

from passglm.model.bases import BASES, MAX_KNOTS
from passglm_workers.design.layout import MAX_POOLED
from passglm_workers.errors import InputError, listed, one_line
from passglm_workers.expressions.expression import Expression
from passglm_workers.expressions.tree import LEARNING, Basis, Node, Operation, substituted, walk
from passglm_workers.survey import UNSEEN, Findings, Labels, Sketch

#: Reads the lake for some expressions, each with whether its labels are wanted.
Surveyor = Callable[[Sequence[tuple[Expression, bool]]], Findings]

#: The key of a text response's two labels.
RESPONSE = "response"


class Transforms:
    """Learns all of a model's transforms in one read, or in one for each level at which they nest."""

    def __init__(
        self,
        expressions: Sequence[Expression],
        text_response: Expression | None,
        surveyor: Surveyor,
        learned: dict[str, dict[str, Any]],
    ) -> None:
        #: What each transform learned, by its text. Nothing that is there already is learned again.
        self.learned = dict(learned)
        self._columns: dict[Node, dict[int, Node]] = {}
        self._resolved = {expression: expression.tree for expression in expressions}
        while (waiting := self._innermost()) or (text_response and RESPONSE not in self.learned):
            needs = {node: _need(node) for node in waiting if node.text not in self.learned}
            response = [(text_response, True)] if text_response and RESPONSE not in self.learned else []
            subjects = list(dict.fromkeys([*filter(None, needs.values()), *response]))
            found: dict[Any, Any] = dict(zip(subjects, surveyor(subjects), strict=True)) if subjects else {}
            if response:
                self.learned[RESPONSE] = _outcomes(found[response[0]])
            self.learned |= {node.text: _learn(node, found.get(need)) for node, need in needs.items()}
            fixed: dict[Node, Node] = {node: self._fixed(node, self.learned[node.text]) for node in waiting}
            self._resolved = {expression: substituted(node, fixed) for expression, node in self._resolved.items()}

    def columns(self, expression: Expression) -> list[Expression]:
        """A spline or a polynomial gives several."""
        node = self._resolved[expression]
        if node in self._columns and not expression.as_factor:
            return [Expression(f"{expression.text}[{name}]", each) for name, each in self._columns[node].items()]
        if any(part in self._columns for part in walk(node)):
            raise InputError(
                f"In {expression.text!r}, a spline or polynomial has several columns, so it must stand alone."
            )
        return [replace(expression, tree=node)]

    def single(self, expression: Expression) -> Expression:
        if self._resolved[expression] in self._columns:
            raise InputError(f"{expression.text!r} has several columns, so it can only be a predictor.")
        return self.columns(expression)[0]

    def _innermost(self) -> list[Operation]:
        def is_waiting(node: Node) -> bool:
            return isinstance(node, Operation) and node.symbol in LEARNING and not _is_learned(node)

        nodes = dict.fromkeys(node for tree in self._resolved.values() for node in walk(tree) if is_waiting(node))
        return [
            node for node in nodes if isinstance(node, Operation) and not any(map(is_waiting, walk(node.operands[0])))
        ]

    def _fixed(self, node: Operation, state: dict[str, Any]) -> Node:
        if node.symbol == "pool":
            return replace(node, arguments=(("labels", tuple(state["labels"])),))
        if node.symbol == "cut":
            edges, labels = tuple(map(float, state["edges"])), tuple(state["labels"])
            if not isinstance(dict(node.arguments)["bins"], tuple):  # later rows can lie beyond the learned ends
                edges = (-math.inf, *edges[1:-1], math.inf)
            return replace(node, arguments=(("edges", edges), ("right", state["right"]), ("labels", labels)))
        basis = Basis(*(np.array(state[field.name], float) for field in fields(Basis)))
        columns: list[Node] = [
            Operation("basis", node.operands, (("basis", basis), ("number", number)), node.text)
            for number in range(basis.coefficients.shape[1])
        ]
        if state["names"] is not None:
            self._columns[columns[0]] = dict(zip(state["names"], columns, strict=True))
        return columns[0]


def learned_alone(expression: Expression, surveyor: Surveyor) -> Expression:
    """For one that groups the rows, and is no part of a model."""
    return Transforms([expression], None, surveyor, {}).single(expression)


def _learn(node: Operation, found: Any) -> dict[str, Any]:
    """As JSON can hold it."""
    settings = dict(node.arguments)
    try:
        found = _made_up(settings) if found is UNSEEN else found
        if isinstance(found, Sketch) and not len(found.points):
            raise ValueError("no row has a finite value for it")
        if node.symbol not in BASES:
            return (_cut if node.symbol == "cut" else _pool)(found, **settings)
        basis, names, state = BASES[node.symbol](found, **settings)
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot build {node.text!r}: {one_line(error)}. Change its settings.") from None
    return state | {"names": names} | {key: value.tolist() for key, value in vars(basis).items()}


def _made_up(settings: dict[str, Any]) -> Sketch:
    """For a dry run, which needs the model's size and not its knots."""
    written = np.hstack([0, *(settings.get(name, ()) for name in ("knots", "lower_bound", "upper_bound"))]).astype(
        float
    )
    low, high = settings.get("lower_bound", written.min() - 1), settings.get("upper_bound", written.max() + 1)
    return Sketch.of(np.linspace(low, high, 1_000))


def _is_learned(node: Operation) -> bool:
    return "labels" in dict(node.arguments)


def _need(node: Operation) -> tuple[Expression, bool] | None:
    if node.symbol == "cut" and isinstance(dict(node.arguments).get("bins"), tuple):
        return None
    return Expression(node.text if node.symbol == "pool" else "", node.operands[0]), node.symbol == "pool"


def _cut(sketch: Sketch, bins: Any = None, right: bool = True) -> dict[str, Any]:
    """As pandas has it: a number of bins of equal width, or their edges."""
    if not 0 < (len(bins) - 1 if isinstance(bins, tuple) else bins or 0) <= MAX_KNOTS:
        raise ValueError(f"it needs from 1 to {MAX_KNOTS} bins, as a number or as a list of edges")
    ends = np.empty(0) if isinstance(bins, tuple) else sketch.points[[0, -1]]
    cut, edges = pd.cut(ends, list(bins) if isinstance(bins, tuple) else bins, right=right, retbins=True)
    return {
        "edges": [repr(float(edge)) for edge in edges],
        "right": bool(right),
        "labels": tuple(map(str, cut.categories)),
    }


def _pool(found: Labels, min_rows: int = 100) -> dict[str, Any]:
    if not isinstance(min_rows, int | float):
        raise ValueError("min_rows must be a number")
    kept = found.table.filter(found.table["rows"].to_numpy() >= min_rows)["label"]
    if len(kept) > MAX_POOLED:
        raise ValueError(f"{len(kept):,} levels have {min_rows} rows or more, and a model can have {MAX_POOLED:,}")
    return {"labels": tuple(sorted(kept.to_pylist()))}


def _outcomes(found: Labels) -> dict[str, Any]:
    rows = found.table.sort_by([("rows", "descending")]).slice(0, 9).to_pylist()
    labels = [row["label"] for row in rows]
    if len(labels) != 2:
        third = f", of which {labels[2]!r} is in {rows[2]['file']}" if len(labels) > 2 else ""
        raise InputError(
            f"A text response needs exactly two labels, and {found.name!r} has {listed(labels) or 'none'}{third}. "
            f"Recode it, or name the success, as in I({found.name} == {next(itertools.chain(labels, ['yes']))!r}) ~ x."
        )
    return {"failure": min(labels), "success": max(labels)}
