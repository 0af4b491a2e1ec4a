"""What the columns of a design are.

The design has more columns than the model has coefficients: a constant, each numeric term shifted and scaled,
and a column for every level. Workers therefore need no reference level, and the reducer maps to the user's
coefficients at the end.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from passglm_workers.caching import cached_property
from passglm_workers.errors import InputError
from passglm_workers.expressions.expression import Expression
from passglm_workers.families import Family
from passglm_workers.reading.columns import Column
from passglm_workers.runtime import Array

#: A dense curvature of the first size takes 200 MB, and of the second 3.4 GB. Models between them are wide.
NARROW_COEFFICIENTS, MAX_COEFFICIENTS = 5_000, 20_500
#: With several large terms of group effects, of their levels and the coefficients together.
MAX_POOLED = 1_000_000
# Reference levels have columns and no coefficients.
_SPARE_COLUMNS = 1_000
# Levels are unknown before the first read, which is planned for this many in each block.
_GUESSED_LEVELS = 16

Label = str | int | float | bool
Product = tuple[Expression, ...]
#: The number of a block, and a label for each of its factors.
Cell = tuple[int, tuple[Label, ...]]


@dataclass(frozen=True)
class Block:
    """A term with factors. Each row has one cell of it, which holds the product of `values`, or else 1."""

    name: str
    factors: tuple[Expression, ...]
    values: Product
    #: Its cells are group effects, which share a prior whose scale is learned.
    pooled: bool = False

    @property
    def is_listed(self) -> bool:
        """Its factor is a list of tokens, so a row has any number of its cells."""
        return self.factors[0].is_tokens

    @property
    def can_be_integrated(self) -> bool:
        return self.pooled and not self.values


class TooManyLevels(InputError):
    """Another route may have room for the term."""

    def __init__(self, message: str, block: Block) -> None:
        super().__init__(message, block)
        self.block = block

    def __str__(self) -> str:
        return self.args[0]


@dataclass(frozen=True)
class Design:
    family: Family
    #: Rows to predict for have none.
    response: Expression | None
    offset: Expression | None
    weights: Expression | None
    numerics: tuple[Product, ...]
    #: Blocks with values come first, and lists of tokens last.
    blocks: tuple[Block, ...]
    #: The columns to read.
    columns: dict[str, Column]
    #: Those whose null drops a row, in the order in which they are blamed for it.
    required: tuple[str, ...]
    trials: Expression | None = None
    where: Expression | None = None
    cluster: str | None = None
    #: Each of its values has a model of its own.
    by: Expression | None = None
    #: A term of group intercepts with many levels. They are no columns, and are integrated out one by one.
    integrated: Block | None = None
    most_coefficients: int = NARROW_COEFFICIENTS

    @property
    def terms_with_factors(self) -> tuple[Block, ...]:
        return (*self.blocks, self.integrated) if self.integrated else self.blocks

    @property
    def predictor_columns(self) -> list[str]:
        """Those of the terms' numbers."""
        products = (*self.numerics, *(block.values for block in self.blocks))
        return list(dict.fromkeys(name for product in products for each in product for name in each.columns))

    @property
    def response_text(self) -> str:
        return self.response.text if self.response else ""

    @property
    def valued_blocks(self) -> int:
        return sum(bool(block.values) for block in self.blocks)

    @property
    def coded_blocks(self) -> int:
        return sum(not block.is_listed for block in self.blocks)

    @property
    def most_columns(self) -> int:
        return self.most_coefficients + _SPARE_COLUMNS

    @property
    def guessed_width(self) -> int:
        return 1 + len(self.numerics) + _GUESSED_LEVELS * len(self.blocks)

    def cell_name(self, cell: Cell) -> str:
        return f"{self.blocks[cell[0]].name} = {':'.join(map(str, cell[1]))}"

    def too_many_levels(self, block: Block, count: int, columns: int) -> TooManyLevels:
        advice = "pool() its levels, or make it a group effect; if it holds numbers, store it as a numeric column"
        if block.is_listed:
            advice = f"hash its tokens into fewer columns, as in tokens({block.factors[0].columns[0]}, buckets=4096)"
        elif self.by:
            advice = "pool() its levels, or fit each segment alone with --where"
        elif block.pooled:
            advice = "pool() its levels"
        columns, is_dense = max(count, columns), self.most_coefficients < MAX_POOLED
        size = f" and one curvature would take {8e-9 * columns**2:,.1f} GB" * is_dense
        unit = ("coefficients" if is_dense else "levels") + " in a segment" * bool(self.by)
        return TooManyLevels(
            f"The term {block.name!r} has too many levels: {count:,} or more, so the model has {columns:,} columns or "
            f"more{size}. The limit is {self.most_coefficients:,} {unit}. Leave the term out, or {advice}.",
            block,
        )


@dataclass(frozen=True)
class Layout:
    """Dense columns, the constant first, then cells in the order in which they were met."""

    shift: Array
    scale: Array
    cells: tuple[Cell, ...] = ()

    @classmethod
    def unscaled(cls, design: Design) -> "Layout":
        dense = 1 + len(design.numerics)
        return cls(np.zeros(dense), np.ones(dense))

    @property
    def dense(self) -> int:
        return len(self.shift)

    @property
    def width(self) -> int:
        return self.dense + len(self.cells)

    @cached_property
    def positions(self) -> dict[Cell, int]:
        return {cell: position for position, cell in enumerate(self.cells, self.dense)}

    @cached_property
    def block_of(self) -> Array:
        """The block of each column, and -1 for a dense one."""
        return np.array([-1] * self.dense + [block for block, _ in self.cells])

    @cached_property
    def labels(self) -> dict[int, tuple[pa.Array, Array]]:
        """With their columns, for each block of one factor of text or integers, so that no task meets them anew."""
        found: dict[int, dict[Label, int]] = {}
        for (block, labels), position in self.positions.items():
            if len(labels) == 1 and (type(label := labels[0]) is str or (type(label) is int and abs(label) < 2**63)):
                found.setdefault(block, {})[label] = position
        return {block: (pa.array([*own]), np.array([*own.values()], np.uint32)) for block, own in found.items()}

    def including(self, cells: Iterable[Cell], design: Design) -> "Layout":
        new = [cell for cell in dict.fromkeys(cells) if cell not in self.positions]
        if not new:
            return self
        grown = replace(self, cells=(*self.cells, *new))
        vars(grown)["positions"] = self.positions | dict(zip(new, itertools.count(self.width)))
        if grown.width > design.most_columns:
            raise grown.too_wide(design, grown.width)
        return grown

    def too_wide(self, design: Design, columns: int) -> TooManyLevels:
        """It blames the term with the most cells."""
        sizes = np.bincount(self.block_of[self.dense :])
        return design.too_many_levels(design.blocks[sizes.argmax()], int(sizes.max()), columns)

    def only(self, used: Array) -> "Layout":
        return replace(self, cells=tuple(itertools.compress(self.cells, used[self.dense :])))

    def within(self, wider: "Layout") -> Array:
        """Where each column of this layout lies in one that includes it."""
        return np.array([*range(self.dense), *(wider.positions[cell] for cell in self.cells)], np.uint32)


def padded(vector: Array, width: int) -> Array:
    """A vector over a layout's columns, with zeros for those that were added since."""
    if len(vector) == width:
        return vector
    return np.concatenate([vector, np.zeros(width - len(vector))])
