"""Cuts the lake into shards, groups and waves. Nothing here depends on the number of workers."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from passglm_workers.reading.files import File
from passglm_workers.reading.shards import Piece, Shard

#: Neighbouring shards that share one stored summary, and are read again together.
Group = tuple[Shard, ...]

_SHARDS, LEAST_SHARD_ROWS, _MOST_SHARD_ROWS = 96, 32_768, 1_000_000
# A scheduler spends a millisecond or two on each task, so past this many a shard grows beyond its usual most.
_MOST_SHARDS = 4_096
_FEW_SHARDS, _LONG_SHARD_ROWS = 8, 4_000_000
_MOST_GROUPS, _LEAST_GROUPS, _SUMMARY_BYTES = 24, 3, 136 << 20
#: The share of the groups read by the end of each wave. Each centre rests on several times the rows of the last.
_WAVES = (1 / 12, 1 / 3, 1.0)
# The chains' rows come from the heads of many row groups: a sorted lake looks different in each.
_SAMPLED_PLACES, _LEAST_HEAD = 32, 4_096
_SAMPLED_SHARE, _MOST_SAMPLED = 1 / 20, 1_000_000


def rows_in(shards: Sequence[Shard]) -> int:
    return sum(piece.rows for shard in shards for piece in shard)


def runs(row_groups: Sequence[Piece], rows: float) -> list[Shard]:
    """Runs of neighbouring row groups, each as near to `rows` as their sizes allow."""
    shards: list[list[Piece]] = []
    filled = math.inf
    for piece in row_groups:
        if filled + piece.rows / 2 > rows:
            shards.append([])
            filled = 0
        filled += piece.rows
        shard = shards[-1]
        if shard and isinstance(piece.source, File) and shard[-1].source is piece.source:
            shard[-1] = Piece(piece.source, shard[-1].row_groups + piece.row_groups, shard[-1].rows + piece.rows)
        else:
            shard.append(piece)
    return list(map(tuple, shards))


def sampled_shards(row_groups: Sequence[Piece], wanted: int, rng: np.random.Generator) -> list[Shard]:
    """Heads of row groups from all over the lake, with `wanted` rows or more where the lake allows."""
    rows = max(wanted, min(int(rows_in([tuple(row_groups)]) * _SAMPLED_SHARE), _MOST_SAMPLED))
    # Each place costs a file's footer, so tiny row groups are taken several at a time.
    row_groups = [piece for shard in runs(row_groups, rows / (2 * _SAMPLED_PLACES)) for piece in shard]
    sizes = np.array([piece.rows for piece in row_groups])
    head = max(math.ceil(rows / min(_SAMPLED_PLACES, len(sizes))), min(_LEAST_HEAD, wanted))
    places = math.ceil(rows / np.average(np.minimum(sizes, head), weights=sizes))
    marks = (np.arange(places) + rng.random(places)) / places * sizes.sum()
    chosen = np.unique(np.searchsorted(sizes.cumsum(), marks, side="right"))
    heads = [replace(row_groups[number], rows=min(row_groups[number].rows, head)) for number in chosen]
    size = math.ceil(len(heads) / _SAMPLED_PLACES)
    return [tuple(heads[start : start + size]) for start in range(0, len(heads), size)]


def shard_rows(lake_rows: int, entries: int) -> float:
    """A shard needs enough rows to be worth the `entries` of its summary."""
    usual = np.clip(lake_rows / _SHARDS, LEAST_SHARD_ROWS, _MOST_SHARD_ROWS)
    return max(usual, min(entries / 4, lake_rows / _MOST_GROUPS), lake_rows / _MOST_SHARDS)


def plan_shards(row_groups: Sequence[Piece], entries: int) -> list[Shard]:
    return runs(row_groups, shard_rows(sum(piece.rows for piece in row_groups), entries))


def group_count(width: int, most: int = _MOST_GROUPS) -> int:
    """For a design of `width` columns, whose summaries have width^2 entries."""
    return int(np.clip(_SUMMARY_BYTES // (8 * width**2), _LEAST_GROUPS, most))


def plan_groups(row_groups: Sequence[Piece], width: int) -> list[Group]:
    shards = plan_shards(row_groups, width**2)
    return [tuple(shards[part]) for part in even_parts(len(shards), group_count(width))]


def whole_group(row_groups: Sequence[Piece]) -> Group:
    """For summaries that are large, and all read again together."""
    rows = sum(piece.rows for piece in row_groups)
    return tuple(
        runs(row_groups, max(min(rows / _FEW_SHARDS, _LONG_SHARD_ROWS), LEAST_SHARD_ROWS, rows / _MOST_SHARDS))
    )


def even_parts(count: int, most: int) -> list[slice]:
    return [slice(part[0], part[-1] + 1) for part in np.array_split(range(count), min(count, most))]


def plan_waves(unread: Sequence[int], groups: int, rng: np.random.Generator) -> list[list[int]]:
    ends = sorted({max(math.ceil(share * groups) - groups + len(unread), 0) for share in _WAVES})
    return [sorted(wave.tolist()) for wave in np.split(rng.permutation(unread), ends[:-1]) if len(wave)]
