"""Turns a shard into `Rows`: drops rows with missing values, refuses bad ones, and learns levels as they appear."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from passglm_workers.design import kernels
from passglm_workers.design.factors import NO_LEVELS, Factors, NotFinite
from passglm_workers.design.layout import Design, Layout, Product
from passglm_workers.design.rows import Rows
from passglm_workers.errors import InputError, Outgrown, listed
from passglm_workers.expressions.expression import Expression
from passglm_workers.expressions.tree import Operation
from passglm_workers.reading.columns import Batch, Kind, read_only
from passglm_workers.reading.shards import Part, Shard, read_shard
from passglm_workers.runtime import Array

# Each batch costs a few calls for each column, for which threads queue. That outweighs its leaving the cache.
_BATCH_BYTES = 64 << 20
_BATCH_ROWS = (4_096, 131_072)
_GUESSED_TOKENS = 24

_ONE, _ZERO = Expression("1", 1), Expression("0", 0)

#: Counts of rows by cause and column.
Dropped = Counter[tuple[str, str]]
#: The key of the rows that the filter drops. Its text changes as a window moves.
FILTERED = ("where", "")


def row_bytes(design: Design) -> int:
    codes = design.coded_blocks + _GUESSED_TOKENS * (len(design.blocks) - design.coded_blocks)
    return 8 * (4 + len(design.numerics) + design.valued_blocks) + 4 * codes


def batch_rows(design: Design) -> int:
    return int(np.clip(_BATCH_BYTES // row_bytes(design), *_BATCH_ROWS))


def selected(batch: Batch, where: Expression | None) -> Batch:
    if where is None or (holds := where.holds(batch)).all():
        return batch
    return batch.take(np.flatnonzero(holds))


class Encoder(Factors):
    """`layout` grows as levels appear, and `dropped` counts each row left out under the first column to blame."""

    def __init__(
        self, design: Design, layout: Layout, levels: pa.Array = NO_LEVELS, precision: type = np.float64
    ) -> None:
        """The dense columns come in `precision`, once they are standardized."""
        super().__init__(design, layout, levels)
        self._precision = precision
        self.dropped: Dropped = Counter()
        #: The rows of the last usable batch, before any were dropped.
        self.last_read = 0

    def usable_batches(self, shard: Shard) -> Iterator[Batch]:
        for arrow, parts in read_shard(shard, self.design.columns, batch_rows(self.design)):
            if len(usable := self.usable(arrow, parts)):
                self.last_read = arrow.num_rows
                yield usable

    def usable(self, arrow: pa.RecordBatch, parts: Sequence[Part]) -> Batch:
        self._parts = parts
        with self._naming_the_file():
            return self._usable(arrow)

    def encode(self, batch: Batch) -> Rows:
        with self._naming_the_file():
            return self._encode(batch)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        """A bad value in a batch of several files is looked for again in each."""
        try:
            yield
        except InputError:
            for part in self._parts:
                self._parts = [part]
                if len(usable := self._usable(part[1])):
                    self._encode(usable)
            raise

    def _usable(self, arrow: pa.RecordBatch) -> Batch:
        usable = selected(Batch(arrow), self.design.where)
        if self.design.where:
            self.dropped += Counter({FILTERED: arrow.num_rows - len(usable)})
        return self._without_zero_weights(self._without_missing(usable))

    def _encode(self, batch: Batch) -> Rows:
        design = self.design
        valued = [block.values for block in design.blocks if block.values]
        roles = [(design.response or _ZERO,), (design.weights or _ONE,), (design.offset or _ZERO,)]
        dense = self._numbers([(_ONE,), *design.numerics], batch, self.layout, self._precision)
        table = self._numbers([*valued, *roles], batch)
        response, weight, offset = table[-len(roles) :]
        if design.trials:
            trials = self._values(design.trials, batch)
            response /= trials
            weight *= trials
        if design.response:
            self._require_in_range(design.response, response)
        try:
            codes, more = self.codes(batch), self.tokens(batch)
            more |= {"level": self.level_numbers(batch)} if design.integrated else {}
        except NotFinite as error:
            raise self._not_finite(error.args, error.args[0].evaluate(batch), batch) from None
        return Rows(dense, codes, table[: len(valued)], response, weight, offset, **more)

    def _without_missing(self, batch: Batch) -> Batch:
        # NaN is not null to Arrow.
        real = [name for name in self.design.required if self.design.columns[name].kind is Kind.REAL]
        found = np.zeros(len(real), bool)
        for bundle, places in kernels.bundles([batch.numbers(name) for name in real]):
            kernels.find_nan(bundle, places, found)
        with_nan, keep = set(itertools.compress(real, found)), None
        for name in self.design.required:
            array = batch[name]
            if isinstance(array, pa.DictionaryArray) and (name in with_nan or array.dictionary.null_count):
                array = array.dictionary_decode()
            if array.null_count or name in with_nan:
                missing = array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
                keep = np.ones(len(batch), bool) if keep is None else keep
                self.dropped += Counter({("missing", name): int(np.count_nonzero(missing & keep))})
                keep &= ~missing
        return batch if keep is None else batch.take(np.flatnonzero(keep))

    def _without_zero_weights(self, batch: Batch) -> Batch:
        if self.design.response and self.design.trials and len(batch):
            self._require_counts(self.design.response, self.design.trials, batch)
        return self._without_zeros(self.design.trials, self._without_zeros(self.design.weights, batch))

    def _require_counts(self, response: Expression, trials: Expression, batch: Batch) -> None:
        successes, most = self._values(response, batch), self._values(trials, batch)
        for row in np.flatnonzero((successes < 0) | (successes > most) | (successes != np.floor(successes)))[:1]:
            raise InputError(
                f"The response {response.text!r} is {successes[row]:g} in {self.source}, where the trials "
                f"{trials.text!r} are {most[row]:g}. Successes must be a whole number from 0 to the trials: correct "
                "those rows, or give a proportion its trials with --weights."
            )

    def _without_zeros(self, weights: Expression | None, batch: Batch) -> Batch:
        if weights is None or not len(batch):
            return batch
        values = self._values(weights, batch)
        least = values.min()
        if least < 0:
            raise InputError(
                f"The weight {weights.text!r} is negative ({least:g}) in {self.source}. "
                "Weights must be 0 or more: correct or remove those rows."
            )
        if least > 0:
            return batch
        self.dropped["zero_weight", weights.text] += int(np.count_nonzero(values == 0))
        return batch.take(np.flatnonzero(values))

    def _require_in_range(self, response: Expression, values: Array) -> None:
        family = self.design.family
        for extreme in (values.min(), values.max()):
            if not family.lowest <= extreme <= family.highest:
                raise InputError(
                    f"The response {response.text!r} is {extreme:g} in {self.source}, but a "
                    f"{family.name} response must be {family.responses}. Recode it, filter with --where, or choose "
                    "another family."
                )

    def _values(self, expression: Expression, batch: Batch) -> Array:
        return self._numbers([(expression,)], batch)[0]

    def _numbers(
        self, products: list[Product], batch: Batch, by: Layout | None = None, precision: type = np.float64
    ) -> Array:
        """Products by rows, shifted and scaled `by` a layout."""
        sources, sizes = [_evaluate(product, batch) for product in products], np.empty(len(products))
        shift, scale = (by.shift, by.scale) if by else (np.zeros(len(products)), np.ones(len(products)))
        table: Array = np.empty((len(products), len(batch)), precision)
        for bundle, places in kernels.bundles(sources):
            kernels.standardize(bundle, places, shift, scale, table, sizes)
        for place in np.flatnonzero(~np.isfinite(sizes)):
            raise self._not_finite(products[place], sources[place], batch)
        return table

    def _not_finite(self, product: Product, values: Array, batch: Batch) -> InputError:
        term = ":".join(expression.text for expression in product)
        row = int(np.abs(values).argmax())  # the first NaN, if there is one
        if isinstance(node := product[0].tree, Operation) and node.symbol == "success":
            label = Expression(term, node.operands[0]).labels(batch)[row].as_py()
            return Outgrown(
                f"The response {term!r} has a third label, {label!r}, in {self.source}, besides "
                f"{listed([known for _, known in node.arguments])}. Recode it, or leave those rows out with --where."
            )
        problem = "undefined (NaN)" if np.isnan(values[row]) else "infinite" if np.isinf(values[row]) else "too large"
        inputs = dict.fromkeys(column for expression in product for column in expression.columns)
        where = " and ".join(f"{column} is {batch[column][row].as_py()}" for column in inputs)
        return InputError(
            f"{term!r} is {problem} in {self.source}{f', where {where}' if where else ''}. "
            "Correct those rows, change the expression, or leave them out with --where"
            + (f" '{next(iter(inputs))} > 0'." if "log" in term and len(inputs) == 1 else ".")
        )


def _evaluate(product: Product, batch: Batch) -> Array:
    values = product[0].evaluate(batch)
    for factor in product[1:]:
        values = read_only(np.multiply(values, factor.evaluate(batch), dtype=np.float64))  # integers could overflow
    return values
