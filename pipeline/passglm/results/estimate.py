"""What any method finds, over the user's coefficients, and the tables that follow from it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from passglm.model.coding import Coding
from passglm.model.priors import Prior
from passglm.reducer.errors import Errors
from passglm.reducer.objective import Point
from passglm.reducer.reducer import Answer
from passglm_workers.families import Family
from passglm_workers.runtime import Array
from passglm_workers.summaries.summary import Tally


@dataclass(frozen=True)
class Estimate:
    coding: Coding
    prior: Prior
    tally: Tally
    mode: Array
    covariance: Array
    deviance: float
    dispersion: float
    error_sd: float | None
    null_deviance: float | None = None
    aic: float | None = None

    @classmethod
    def of(cls, answer: Answer, errors: Errors, point: Point, error_sd: float) -> "Estimate":
        to_user, family = answer.coding.to_user[: answer.coding.fixed], point.objective.family
        mode, covariance = to_user @ point.position, to_user @ (to_user @ errors.covariance).T
        # At the full model's scale, a robust loss has no null model to speak of.
        has_null = np.isfinite(answer.null_deviance) and not (family.is_shaped and family.of_residual)
        deviance = (answer.integrated.given if answer.integrated else point).deviance
        found = (mode, covariance, deviance, float(errors.dispersion), error_sd)
        tables = (
            answer.null_deviance if has_null else None,
            _aic(point, answer.tally) if family.has_likelihood and not answer.coding.pooled else None,
        )
        return cls(answer.coding, answer.prior, answer.tally, *found, *tables)

    @cached_property
    def se(self) -> Array:
        return np.sqrt(np.maximum(self.covariance.diagonal(), 0))

    def covariance_of(self, numbers: Sequence[int]) -> Array | None:
        return self.covariance[np.ix_(numbers, numbers)]

    def term_tests(self) -> dict[str, dict[str, float]]:
        """Wald's test that all of a term's coefficients are 0. A few clusters leave it fewer degrees of freedom."""
        numbers, se, tests = defaultdict(list), np.maximum(self.se, 1e-150), {}
        for number, term in enumerate(self.coding.terms[: self.coding.fixed]):
            numbers[term].append(number)
        for term, own in numbers.items():
            if (covariance := self.covariance_of(own)) is None:
                continue
            values, vectors = np.linalg.eigh(covariance / np.outer(se[own], se[own]))
            kept = values > 1e-12 * values[-1]
            statistic = float(min(np.sum(((self.mode / se)[own] @ vectors)[kept] ** 2 / values[kept]), 1e300))
            freedom = max(int(kept.sum()), 1)
            tests[term] = {"df": freedom, "chi2": statistic, "p": float(special.chdtrc(freedom, statistic))}
        return tests


def _aic(point: Point, tally: Tally) -> float | None:
    objective, evidence, family = point.objective, point.objective.evidence, point.objective.family
    own = np.broadcast_to(family.log_constant(evidence.rows.response, evidence.rows.weight), len(evidence.rows))
    constant = sum(part.further.log_constant for part in objective.parts) + own[evidence.witnesses.held].sum()
    return akaike(family, constant, point.loss, point.deviance, len(point.position), tally)


def akaike(family: Family, constant: float, loss: float, deviance: float, count: int, tally: Tally) -> float | None:
    """As in R, a dispersion is taken to be the mean deviance."""
    if family.has_dispersion:
        weights, counts = tally.weights.quadrature
        loss = tally.rows / 2 - counts @ family.normalizer(weights * tally.rows / np.float64(deviance))
    aic = float(2 * (count + bool(family.parameter) + loss - constant))
    return aic if np.isfinite(aic) else None
