"""The model with the offset and an intercept alone, for the null deviance."""

from functools import cached_property

import numpy as np

from passglm.reducer.objective import Point
from passglm_workers.runtime import Array
from passglm_workers.summaries.terms import Terms

_SETTLED, _MAX_STEPS = 1e-4, 60


class NullModel:
    """Its polynomials, corrected by the witnesses of the full model, at that model's precision."""

    def __init__(self, point: Point) -> None:
        self._point, self._objective, self._evidence = point, point.objective, point.objective.evidence

    @cached_property
    def _at_centres(self) -> list[Array]:
        evidence = self._evidence
        terms = (
            evidence.by_group(lambda summary, span: summary.further.null.centre[0] + evidence.rows.offset[span], name)
            for name in ("loss", "score", "curvature")
        )
        return [np.where(self._objective.expanded, each, 0) for each in terms]

    def _at(self, level: float) -> tuple[float, float, float]:
        """The loss, the score and a positive curvature."""
        evidence, family, (loss, score, curvature) = self._evidence, self._objective.family, self._at_centres
        exact = Terms(family, evidence.rows.response, level + evidence.rows.offset, evidence.baseline)
        shift = level - np.array([summary.further.null.centre[0] for summary in evidence.summaries])[evidence.group]
        parts = [part.further.null.at(np.array([level])) for part in self._objective.parts]
        missed_loss = exact.loss - loss + shift * (score - 0.5 * curvature * shift)
        bend = sum(part.curvature[0, 0] for part in parts) + evidence.weight @ (exact.curvature - curvature)
        return (
            float(sum(part.loss for part in parts) + evidence.weight @ missed_loss),
            float(sum(part.score[0] for part in parts) + evidence.weight @ (exact.score - score + curvature * shift)),
            float(max(bend, evidence.weight @ family.information(exact.eta) / 2)),
        )

    def best_level(self, level: float) -> float:
        for _ in range(_MAX_STEPS):
            _, score, curvature = self._at(level)
            unit = self._objective.family.unit(level)
            step = float(np.nan_to_num(np.clip(np.divide(score, curvature), -unit, unit)))
            level += step
            if not abs(step) > _SETTLED * min(unit, abs(level) + 1):
                break
        return level

    def deviance(self, level: float) -> float:
        return 2 * (self._at(level)[0] - self._point.total("least_loss"))
