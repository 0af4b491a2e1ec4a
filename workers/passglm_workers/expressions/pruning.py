"""What a filter does in each row group, as far as its statistics and its Hive labels tell."""

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from passglm_workers.expressions.tree import LOGIC, Name, Node, Operation, columns_of, is_date
from passglm_workers.expressions.values import compare, literals_of, numbers_of
from passglm_workers.reading.columns import Batch
from passglm_workers.reading.files import File, for_each, opened, read_metadata, schema_of
from passglm_workers.reading.shards import leaf_numbers
from passglm_workers.runtime import numerics

#: A column's least and greatest value, or None if they are not known. NaN is outside them, and no test holds for it.
Ranges = Callable[[str], pa.Array | None]
#: The truth values that a test can have in some row, besides unknown.
Outcomes = Callable[[Node], set[bool]]
#: For each test against a date: its result if that is the same in every row, and else the dates. Two filters that
#: differ in their dates alone select the same rows where these are equal.
Selection = tuple[bool | tuple[str, ...], ...]

_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">", "in": "not in"}


@numerics()
def selections(files: Sequence[File], condition: Node, labels_only: bool) -> list[list[Selection | None]]:
    """For each file's row groups, with None where the filter cannot hold.

    With `labels_only`, no file stores a column of the filter, and one answer stands for all of a file's row groups.
    """

    def of_file(file: File) -> list[Selection | None]:
        if labels_only:
            return [_selection(condition, file.constants, lambda _: None)]
        with opened(file) as handle:
            metadata = read_metadata(handle)
        leaves, schema = leaf_numbers(file, metadata), schema_of(metadata).to_arrow_schema()
        constants = {name: value for name, value in file.constants.items() if name not in leaves}
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        return [_selection(condition, constants, _ranges(group, leaves, schema)) for group in groups]

    return for_each(files, of_file)


def _selection(condition: Node, constants: dict[str, object], ranges: Ranges) -> Selection | None:
    def outcomes(test: Node) -> set[bool]:
        if not set(columns := columns_of(test)) <= constants.keys():
            return {truth for truth in (False, True) if _within(test, truth, ranges)}
        value = numbers_of(test, Batch(pa.record_batch({name: [constants[name]] for name in columns})))
        return {truth for truth in (False, True) if value == truth}

    if not may_be(condition, True, outcomes):
        return None
    dated = ((outcomes(test), dates) for test in _tests(condition) if (dates := dates_in(test)))
    return tuple(found.pop() if len(found) == 1 else dates if found else () for found, dates in dated)


def dates_in(node: Node) -> tuple[str, ...]:
    if not isinstance(node, Operation):
        return ()
    own = (str(literal) for literal in literals_of(node) if is_date(literal))
    return (*own, *(date for operand in node.operands for date in dates_in(operand)))


def _tests(node: Node) -> Iterator[Node]:
    if isinstance(node, Operation) and node.symbol in LOGIC:
        for operand in node.operands:
            yield from _tests(operand)
    else:
        yield node


def _ranges(group: pq.RowGroupMetaData, leaves: dict[str, int], schema: pa.Schema) -> Ranges:
    def of(name: str) -> pa.Array | None:
        if name not in leaves:
            return None
        chunk = group.column(leaves[name])
        statistics, kind = chunk.statistics, schema.field(chunk.path_in_schema).type
        if statistics is None or not statistics.has_min_max:
            return None
        try:
            ends = pa.array([statistics.min, statistics.max], getattr(kind, "value_type", kind))
        except (ValueError, TypeError, OverflowError):  # a bound that was cut short, or that Python cannot hold
            return None
        return None if ends.is_null(nan_is_null=True).true_count else ends

    return of


def may_be(node: Node, truth: bool, outcomes: Outcomes) -> bool:
    """Whether the node can have this truth value in some row."""
    if not (isinstance(node, Operation) and node.symbol in LOGIC):
        return truth in outcomes(node)
    if node.symbol == "~":
        return may_be(node.operands[0], not truth, outcomes)
    return (all if (node.symbol == "&") == truth else any)(may_be(each, truth, outcomes) for each in node.operands)


def _within(test: Node, truth: bool, ranges: Ranges) -> bool:
    if not isinstance(test, Operation):
        return not isinstance(test, Name) or _within(Operation("==", (test, True)), truth, ranges)
    subject, literals = test.operands[0], literals_of(test)
    if not (literals and isinstance(subject, Name)) or (ends := ranges(subject.column)) is None:
        return True
    symbol = test.symbol if truth else _OPPOSITE[test.symbol]

    def holds(symbol: str, *values: object) -> list[bool | None]:
        return compare(ends, symbol, values).to_pylist()  # type: ignore[arg-type]

    if symbol in ("==", "in"):
        return any(holds("<=", value)[0] and holds(">=", value)[1] for value in literals)
    if symbol in ("!=", "not in"):
        return ends[0] != ends[1] or holds("in", *literals)[0] is False
    return any(holds(symbol, *literals))
