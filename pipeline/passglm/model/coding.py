"""The user's coefficients, and the linear maps that tie them to the design's columns.

The reducer works on coefficients of standardized columns, which are well conditioned. `basis` takes those to the
design's columns, and `to_user` to the data's own units.
"""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from passglm.model.formula import INTERCEPT, Model, Term
from passglm_workers.design.layout import Design, Label, Layout
from passglm_workers.errors import InputError
from passglm_workers.expressions.expression import Expression
from passglm_workers.expressions.tree import Operation
from passglm_workers.reading.columns import Kind
from passglm_workers.runtime import Array, kernel
from passglm_workers.summaries.summary import Tally

Levels = dict[Expression, list[Label]]
Part = tuple[tuple[Expression, bool], ...]

# A column whose spread is below this share of its size is a constant with rounding errors.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Coding:
    names: list[str]
    terms: list[str]
    levels: Levels
    #: Which coefficients belong to columns of zeros and ones, by construction.
    indicator: Array
    basis: sparse.csr_array
    to_user: sparse.csr_array
    #: What standardizing took from each coefficient's column. The intercept's column is all shift.
    shift: Array
    #: The coefficients whose columns add up to 1, if any do: the intercept, or else the first factor's.
    constant: range | None
    #: For each term of group effects, their numbers, which follow all others, and their labels.
    groups: dict[str, tuple[range, list[tuple[Label, ...]]]]
    #: The name of the term whose effects are integrated out, and are no coefficients.
    integrated: str | None

    @property
    def pooled(self) -> list[str]:
        """Every term of group effects."""
        return [*self.groups, self.integrated] if self.integrated else [*self.groups]

    @property
    def fixed(self) -> int:
        """The number of coefficients that are not group effects."""
        return len(self.names) - sum(len(numbers) for numbers, _ in self.groups.values())

    def __len__(self) -> int:
        return len(self.names)

    def project(self, matrix: Array) -> Array:
        """A matrix over the design's columns, as one over the working coefficients."""
        basis, out = self._by_coefficient, np.empty((len(self), len(self)))
        _project(
            np.ascontiguousarray(matrix),
            basis.indptr.astype(np.uint32),
            basis.indices.astype(np.uint32),
            basis.data,
            out,
        )
        return out

    @cached_property
    def _by_coefficient(self) -> sparse.csc_array:
        return self.basis.tocsc()

    def moments(self, tally: Tally) -> tuple[Array, Array]:
        """The mean and sd of each coefficient's column, in the data's units."""
        coded = self.basis.T[:, 1:]  # without the constant, which only shifts a column
        mean = coded @ tally.sums[1:] / tally.rows
        variance = np.maximum(coded @ tally.squares[1:] / tally.rows - mean**2, 0)
        scale = 1 / self.to_user.diagonal()
        return self.shift + scale * mean, scale * np.sqrt(variance * tally.rows / max(tally.rows - 1, 1))


@kernel
def _project(matrix: Array, starts: Array, columns: Array, values: Array, out: Array) -> None:
    """With no square in between, which at 20,000 columns would be 3 GB."""
    row = np.empty(len(matrix))
    for a in range(len(out)):
        row[:] = 0
        for entry in range(starts[a], starts[a + 1]):
            for j in range(len(row)):
                row[j] += values[entry] * matrix[columns[entry], j]
        for b in range(len(out)):
            out[a, b] = 0
            for entry in range(starts[b], starts[b + 1]):
                out[a, b] += values[entry] * row[columns[entry]]


def spread_or_size(mean: Array, sd: Array) -> Array:
    """The sd, or a stand-in for it where a column is constant."""
    return np.where(sd > _ROUNDING * np.abs(mean), sd, np.where(mean == 0, 1.0, np.abs(mean)))


def build_coding(model: Model, layout: Layout) -> Coding:
    design, levels = model.design, _levels(model, layout)
    _require_few_coefficients(model, levels)
    names: list[str] = []
    terms: list[Term] = []
    entries: list[tuple[int, int]] = []
    constant: range | None = None  # coefficients whose columns add up to 1
    for term in model.terms:
        for part in term.parts:
            labels = part_coefficients(part, levels)
            numbers = range(len(names), len(names) + len(labels))
            entries += _entries(term, part, dict(zip(labels, numbers, strict=True)), design, layout)
            names += labels.values()
            terms += [term] * len(labels)
            if constant is None and all(
                factor in levels and not (reduced or factor.is_tokens) for factor, reduced in part
            ):
                constant = numbers
    _require_distinct(names)
    groups = {}
    for number, block in enumerate(design.blocks):
        if block.pooled:
            cells = sorted(cell for cell in layout.cells if cell[0] == number)
            groups[block.name] = range(len(names), len(names) + len(cells)), [labels for _, labels in cells]
            entries += zip(map(layout.positions.__getitem__, cells), groups[block.name][0], strict=True)
            names += [f"({block.name})[{':'.join(map(str, labels))}]" for _, labels in cells]
            terms += [Term(f"({block.name})", block.values + block.factors, (), number, None)] * len(cells)
    if len(names) > design.most_coefficients:
        raise layout.too_wide(design, len(names))

    count = len(names)
    dense = np.array([term.column or 0 for term in terms])
    shift, scale = layout.shift[dense], layout.scale[dense]
    basis = sparse.csr_array((np.ones(len(entries)), tuple(zip(*entries, strict=True))), (layout.width, count))
    to_user = sparse.diags_array(1 / scale, format="csr")
    shifts = sparse.csr_array((shift / scale)[None, :])
    if constant is None:  # nothing can absorb the shifts, so the working columns keep them
        basis = basis + sparse.eye_array(layout.width, 1) @ shifts
    else:
        to_user = to_user - sparse.csr_array(np.isin(np.arange(count), constant)[:, None] * 1.0) @ shifts
    indicator = [
        all(factor in levels or factor.kind(design.columns) is Kind.BOOLEAN for factor in term.factors)
        for term in terms
    ]
    shift = np.where([not term.factors for term in terms], 1.0, shift)
    term_names, integrated = [term.name for term in terms], design.integrated.name if design.integrated else None
    return Coding(names, term_names, levels, np.array(indicator), basis, to_user, shift, constant, groups, integrated)


def _levels(model: Model, layout: Layout) -> Levels:
    seen: dict[Expression, set[Label]] = defaultdict(set)
    for number, block in enumerate(model.design.blocks):
        cells = [labels for owner, labels in layout.cells if owner == number]
        for place, factor in enumerate(() if block.pooled else block.factors):
            seen[factor].update(labels[place] for labels in cells)
    return {factor: _ordered(factor, labels, model.references.get(factor.text, [])) for factor, labels in seen.items()}


def _ordered(factor: Expression, labels: set[Label], earlier: list[Label]) -> list[Label]:
    """The levels that the user, an earlier run or a transform put first, then the others in sorted order."""
    own = dict(factor.tree.arguments).get("labels", ()) if isinstance(factor.tree, Operation) else ()
    rank = {label: number for number, label in enumerate(dict.fromkeys([*factor.leading, *earlier, *own]))}
    return sorted(labels, key=lambda label: (rank.get(label, len(rank)), label))


def part_coefficients(part: Part, levels: Levels) -> dict[tuple[Label | None, ...], str]:
    """Each coefficient's labels and name, in formulaic's order: the first factor varies fastest."""
    choices: list[list[tuple[Label | None, str]]] = [
        [(label, f"{factor.text}[{'T.' * reduced}{label}]") for label in levels[factor][reduced:]]
        if factor in levels
        else [(None, factor.text)]
        for factor, reduced in part
    ]
    combinations = (combination[::-1] for combination in itertools.product(*reversed(choices)))
    return {
        tuple(label for label, _ in combination): ":".join(name for _, name in combination) or INTERCEPT
        for combination in combinations
    }


def _entries(
    term: Term, part: Part, numbers: dict[tuple[Label | None, ...], int], design: Design, layout: Layout
) -> list[tuple[int, int]]:
    """Pairs of a design column and a coefficient that it adds to."""
    if term.block is None:
        return [(term.column or 0, number) for number in numbers.values()]
    factors = design.blocks[term.block].factors
    places = [factors.index(factor) if factor in factors else None for factor, _ in part]
    entries = []
    for column in np.flatnonzero(layout.block_of == term.block).tolist():
        labels = layout.cells[column - layout.dense][1]
        key = tuple(None if place is None else labels[place] for place in places)
        if key in numbers:
            entries.append((column, numbers[key]))
    return entries


def _require_few_coefficients(model: Model, levels: Levels) -> None:
    """Before they are listed: an interaction has a coefficient for each combination, met or not."""
    sizes = [
        sum(math.prod(len(levels[each]) - reduced for each, reduced in part if each in levels) for part in term.parts)
        for term in model.terms
    ]
    if sum(sizes) > model.design.most_coefficients:
        largest = max(
            (pair for pair in zip(sizes, model.terms, strict=True) if pair[1].block is not None),
            key=lambda pair: pair[0],
        )
        raise model.design.too_many_levels(model.design.blocks[largest[1].block or 0], largest[0], sum(sizes))


def _require_distinct(names: list[str]) -> None:
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise InputError(f"Two coefficients would both be named {twice!r}. Wrap the column in Q('...') or rename it.")
