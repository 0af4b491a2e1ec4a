"""The task that sums what the metrics need, for several fits on the same rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa

from passglm_workers.design.encoding import Dropped
from passglm_workers.design.layout import Design
from passglm_workers.design.rows import Rows
from passglm_workers.errors import InputError
from passglm_workers.expressions.expression import Expression
from passglm_workers.reading.columns import Batch, Column, numbers
from passglm_workers.reading.labels import text_labels
from passglm_workers.reading.shards import Part, Shard, read_shard
from passglm_workers.runtime import Array, kernel, numerics
from passglm_workers.scoring.posterior import Prediction
from passglm_workers.scoring.predictor import KnownLevels, Predictor
from passglm_workers.scoring.routing import UNPREDICTED, Router, Routing

#: What is summed in each bin. The exposure is the weight, times the exponential of any offset under a log link.
SUMS = ("rows", "exposure", "actual", "expected")
MAX_GROUPS = 100_000
# So few values in a batch are codes, and stay as they are.
_FEW_VALUES = 64
# A rank's bin is the leading bits of its distance from the fit's typical predictor: 11 of the mantissa, for
# distances from 2^-20 to 2^12. The bins therefore suit any spread, with no read to find it.
_DROPPED_BITS, _LEAST_EXPONENT, _HALF = 12, 107, 32 << 11
# A number to group by keeps 8 bits of its mantissa. A whole one keeps 12, which leaves those up to 8,192 apart.
_REAL_MASK, _WHOLE_MASK = np.uint64(2**64 - 2**44), np.uint64(2**64 - 2**40)


@dataclass(frozen=True)
class Scores:
    """Of one fit."""

    #: The weight, the deviance, the log-likelihood and the number of negative responses.
    totals: Array
    #: The bins of predicted rate that have rows, in rising order, and their SUMS.
    bins: Array
    ranked: Array
    #: For each column to group by: its `key`, the `low` and `high` value of a number, and SUMS.
    groups: list[pa.Table]
    dropped: Dropped


@dataclass(frozen=True)
class Scoring:
    #: Those that have segments have the same ones.
    routers: Sequence[Router]
    #: Each with whether its values are labels.
    by: Sequence[tuple[Expression, bool]]
    columns: dict[str, Column]


@numerics()
def score(shard: Shard, scoring: Scoring) -> list[Scores]:
    routings = list(map(Routing, scoring.routers))
    splitter = next((each for each in routings if each.router.by), routings[0])
    totals, ranked = np.zeros((len(routings), 4)), np.zeros((len(routings), 2 * _HALF, len(SUMS)))
    groups: list[list[list[pa.Table]]] = [[[] for _ in scoring.by] for _ in routings]
    dropped: Dropped = Counter()
    # Rates compare only over one exposure.
    exposed = next((number for number, each in enumerate(scoring.routers) if _has_exposure(each.first.design)), None)
    batches = read_shard(shard, scoring.columns, splitter.router.batch_rows)
    for label, arrow, parts, _ in (segment for each in batches for segment in splitter.segments(*each)):
        encoders = [routing.encoder(label) for routing in routings]
        batch, encoded, means = _predicted(arrow, parts, encoders, dropped)
        for number, encoder in enumerate(encoders if len(batch) else ()):
            offset = None if exposed is None else encoded[exposed].offset
            sums = _add(encoder.predictor, encoded[number], means[number], offset, totals[number])
            _rank(scoring.routers[number].first, means[number], offset, sums, ranked[number])
            for tables, (by, labelled) in zip(groups[number], scoring.by, strict=True):
                tables.append(_grouped(batch, by, labelled, sums))
                tables[:] = [_joined(tables)] if len(tables) > 8 else tables
    dropped = sum((each.dropped for own in routings for each in own.encoders.values()), dropped + splitter.dropped)
    used = [np.flatnonzero(each[:, 0]) for each in ranked]
    return [
        Scores(totals[k], used[k], ranked[k, used[k]], [_joined(tables) for tables in groups[k]], dropped)
        for k in range(len(routings))
    ]


def _predicted(
    arrow: pa.RecordBatch, parts: Sequence[Part], encoders: Sequence[KnownLevels], dropped: Dropped
) -> tuple[Batch, list[Rows], list[Array]]:
    """The rows that every fit can predict, and each one's encoding and means of them."""
    batch = Batch(arrow)
    for encoder in encoders:
        batch = encoder.usable(batch.arrow, parts)
    if not len(batch):
        return batch, [], []
    encoded = [encoder.encode(batch) for encoder in encoders]
    means = [Prediction(each.predictor.posterior, rows, 0.9).mean for each, rows in zip(encoders, encoded, strict=True)]
    if len(kept := np.flatnonzero(np.isfinite(sum(means)))) == len(batch):
        return batch, encoded, means
    dropped[UNPREDICTED] += len(batch) - len(kept)
    return batch.take(kept), [rows.take(kept) for rows in encoded], [each[kept] for each in means]


def _has_exposure(design: Design) -> bool:
    return design.offset is not None and design.family.link.name == "log" and design.family.highest != 1


def _add(predictor: Predictor, rows: Rows, mean: Array, offset: Array | None, totals: Array) -> list[Array]:
    """Returns each row's SUMS after the first."""
    posterior, y, weight = predictor.posterior, rows.response, rows.weight
    family, xi = posterior.family, posterior.family.natural_of(mean)
    loss, least = family.natural_loss(y, xi), family.least_loss(y)
    excess = float(weight @ (loss - least))
    likelihood = np.sum(np.broadcast_to(family.log_constant(y, weight), len(y)))
    if family.has_dispersion:
        likelihood += family.normalizer(weight * posterior.precision).sum() - posterior.precision * excess
    else:
        likelihood -= float(weight @ loss) if family.is_shaped else excess
    totals += weight.sum(), 2 * excess, likelihood, np.count_nonzero(y < 0)
    return [weight if offset is None else weight * np.exp(offset), weight * y, weight * mean]


def _rank(predictor: Predictor, mean: Array, offset: Array | None, sums: list[Array], ranked: Array) -> None:
    """The predictor gives the bins their centre."""
    family = predictor.posterior.family
    rate = family.natural_of(mean) if offset is None else np.log(np.maximum(mean, 1e-300)) - offset
    typical = np.nan_to_num(family.link.natural(predictor.posterior.mean[0]))
    _add_ranked((rate - typical).astype(np.float32).view(np.uint32), sums[0], sums[1], sums[2], ranked)


@kernel
def _add_ranked(bits: Array, exposure: Array, actual: Array, expected: Array, ranked: Array) -> None:
    for i in range(len(bits)):
        size: int = min(max(((bits[i] & 0x7FFFFFFF) >> _DROPPED_BITS) - (_LEAST_EXPONENT << 11), 0), _HALF - 1)
        sums = ranked[_HALF - 1 - size if bits[i] >> 31 else _HALF + size]
        sums[0] += 1
        sums[1] += exposure[i]
        sums[2] += actual[i]
        sums[3] += expected[i]


def _grouped(batch: Batch, by: Expression, labelled: bool, sums: list[Array]) -> pa.Table:
    if labelled:
        encoded = text_labels(by.labels(batch))
        keys = pa.concat_arrays([encoded.dictionary, pa.nulls(1, encoded.dictionary.type)])
        places, ends = numbers(encoded.indices.cast(pa.int32()).fill_null(len(keys) - 1)), [np.zeros(len(keys))] * 2
    else:
        values = by.evaluate(batch).astype(np.float64) + 0.0
        mask = np.where(values == np.floor(values), _WHOLE_MASK, _REAL_MASK)
        if len(pa.array(values).unique()) <= _FEW_VALUES:
            mask[:] = ~np.uint64(0)
        encoded = pa.array((values.view(np.uint64) & mask).view(np.float64), from_pandas=True)
        encoded = encoded.dictionary_encode(null_encoding="encode")
        keys, places = encoded.dictionary, numbers(encoded.indices)
        ends = [np.full(len(keys), np.inf), np.full(len(keys), -np.inf)]
        np.fmin.at(ends[0], places, values)
        np.fmax.at(ends[1], places, values)
    totals = [np.bincount(places, each, len(keys)).astype(float) for each in (None, *sums)]
    return pa.table([keys, *ends, *totals], ["key", "low", "high", *SUMS]).filter(totals[0] > 0)


def _joined(tables: Sequence[pa.Table]) -> pa.Table:
    if not (tables := [table for table in tables if len(table)]):
        return pa.table({})
    wanted = [("low", "min"), ("high", "max"), *((name, "sum") for name in SUMS)]
    table = pa.concat_tables(tables).group_by("key", use_threads=False).aggregate(wanted)
    if len(table) > MAX_GROUPS:
        raise InputError(f"A column to group by has more than {MAX_GROUPS:,} values. Choose a coarser one.")
    return table.rename_columns({f"{name}_{how}": name for name, how in wanted}).select(tables[0].column_names)


def add_scores(_: None, *parts: Sequence[Scores]) -> list[Scores]:
    def plus(left: Scores, right: Scores) -> Scores:
        bins, places = np.unique(np.concatenate([left.bins, right.bins]), return_inverse=True)
        ranked = np.column_stack(
            [np.bincount(places, each, len(bins)) for each in np.vstack([left.ranked, right.ranked]).T]
        )
        groups = list(map(_joined, zip(left.groups, right.groups, strict=True)))
        return Scores(left.totals + right.totals, bins, ranked, groups, left.dropped + right.dropped)

    return [reduce(plus, own) for own in zip(*parts, strict=True)]
