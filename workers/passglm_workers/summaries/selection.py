"""Which rows of a batch are held exactly, and which become witnesses."""

import math
from dataclasses import dataclass

import numpy as np

from passglm_workers.runtime import Array, kernel

# Shares of a batch's witnesses. The even share keeps the sample fair at any centre, the leverage share covers
# rare levels and outliers, and the last covers rows that carry much information, such as rare events.
_EVEN, _BY_LEVERAGE, _BY_INFORMATION = 0.15, 0.45, 0.4
#: The centre is certain of a row with less curvature than this. If it is wrong as well, the row may be all that
#: stands between the model and separation, so it is held and not left to chance.
CERTAIN = 1e-5
_WRONG = 1e-3
# At this rate nearly every row is drawn.
_MOST_RATE = 4.0
# Rows whose chances are summed at once. Most such stretches have no witness.
_STRETCH = 64


@dataclass(frozen=True)
class Quota:
    #: Witnesses for each row read.
    witness_rate: float
    #: The most rows held for each row read.
    held_rate: float
    #: A row with more leverage is held.
    held_leverage: float

    @classmethod
    def of(cls, witness_rate: float, budget: int, rows: int, width: int) -> "Quota":
        """Leverages add up to the number of columns, so the threshold holds half the budget at most."""
        return cls(witness_rate, budget / rows, 2 * width / budget if budget else np.inf)

    def times(self, factor: float) -> "Quota":
        return Quota(min(self.witness_rate * factor, _MOST_RATE), self.held_rate * factor, self.held_leverage)


def choose(
    leverage: Array, score: Array, curvature: Array, weight: Array, quota: Quota, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """The held rows, the witnesses, and each witness's chance of being drawn."""
    need = np.empty(len(leverage))
    by_leverage, by_information, needy = _rate_rows(leverage, score, curvature, weight, quota.held_leverage, need)
    held = np.flatnonzero(need > 1) if needy else np.empty(0, np.intp)
    allowance = math.ceil(quota.held_rate * len(leverage))
    if len(held) > allowance:
        ranked = held[np.argsort(-need[held], kind="stable")]
        held, over = np.sort(ranked[:allowance]), ranked[allowance:]
        need[over] = 1  # they compete to be witnesses, so their claims count in the totals
        by_leverage += len(over)
        by_information += float(np.sum(curvature[over] + np.abs(score[over])))
    # Points of a Poisson process fall on rows laid end to end, so each row is drawn independently of the others.
    expected = quota.witness_rate * len(leverage)
    points = np.sort(rng.uniform(0, expected, rng.poisson(expected)))
    drawn, lengths = np.empty(len(points), np.intp), np.empty(len(points))
    shares = (
        quota.witness_rate * _EVEN,
        expected * _BY_LEVERAGE / max(by_leverage, 1e-300),
        expected * _BY_INFORMATION / max(by_information, 1e-300),
    )
    count = _draw(need, score, curvature, shares, points, drawn, lengths)
    return held, drawn[:count], -np.expm1(-lengths[:count])


@kernel
def _rate_rows(
    leverage: Array, score: Array, curvature: Array, weight: Array, limit: float, need: Array
) -> tuple[float, float, int]:
    """Fills `need`, which exceeds 1 for a row to hold, and totals the others' claims to be witnesses."""
    by_leverage, by_information, needy = 0.0, 0.0, 0
    for i in range(len(need)):
        value = leverage[i] / limit
        if (curvature[i] < CERTAIN * weight[i]) & (abs(score[i]) > _WRONG * weight[i]):
            value += 2
        need[i] = value
        needy += value > 1
        value = value if value <= 1 else 0.0
        by_leverage += value * math.sqrt(value)
        by_information += value * (curvature[i] + abs(score[i]))
    return by_leverage, by_information, needy


@kernel
def _draw(
    need: Array, score: Array, curvature: Array, shares: tuple[float, ...], points: Array, drawn: Array, lengths: Array
) -> int:
    even, by_leverage, by_information = shares
    reached, point, count, own = 0.0, 0, 0, np.zeros(_STRETCH)
    for start in range(0, len(need), _STRETCH):
        needs, scores, curvatures, total = need[start : start + _STRETCH], score[start:], curvature[start:], 0.0
        for i in range(len(needs)):
            value = needs[i]
            length = even + value * (by_leverage * math.sqrt(value) + by_information * (curvatures[i] + abs(scores[i])))
            own[i] = 0.0 if value > 1 else length
            total += own[i]
        if point == len(points) or points[point] >= reached + total:
            reached += total
            continue
        for i in range(len(needs)):
            reached += own[i]
            if point < len(points) and points[point] < reached:
                drawn[count], lengths[count] = start + i, own[i]
                count += 1
                while point < len(points) and points[point] < reached:
                    point += 1
    return count
