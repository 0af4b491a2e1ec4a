"""The sampler against distributions known in closed form, and its diagnostics against ArviZ."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import passglm
from passglm.executor import threads
from passglm.sampling.diagnostics import describe
from passglm.sampling.move import Density
from passglm.sampling.sampler import sample

DRAWS = 40_000


def assert_follows(row, exact):
    """The contract: 0.05 sd, plus 4.5 Monte Carlo standard errors."""
    sd, quantiles = exact.std(), exact.ppf([0.05, 0.95])
    spreads = [sd, sd * np.sqrt(exact.stats(moments="k") + 2) / 2, *(np.sqrt(0.05 * 0.95) / exact.pdf(quantiles))]
    errors = np.abs(row[["mean", "sd", "q05", "q95"]].to_numpy() - [exact.mean(), sd, *quantiles])
    np.testing.assert_array_less(errors, 0.05 * sd + 4.5 * np.array(spreads) / np.sqrt(row["ess"]))


@pytest.mark.parametrize("witnesses", [None, 4_000], ids=["held", "compressed"])
def test_poisson_rates_are_log_gamma_from_one_event_to_thousands(witnesses, rng):
    events, sizes = [1, 2, 5, 20, 60, 70, 300, 5_000], [30_000, 10, 5_000, 200, 20_000, 70, 10_000, 30_000]
    parts = [pd.DataFrame({"g": k, "y": np.arange(size) < k}) for k, size in zip(events, sizes, strict=True)]
    frame = pd.concat(parts).sample(frac=1, random_state=rng)
    fit = passglm.fit("y ~ 0 + C(g)", frame, family="poisson", prior="flat", draws=DRAWS, witnesses=witnesses)
    for k, size in zip(events, sizes, strict=True):
        assert_follows(fit.coefficients.loc[f"C(g)[{k}]"], stats.loggamma(k, -np.log(size)))


def test_a_linear_model_has_student_coefficients_and_an_inverse_chi_sigma(frame):
    frame = frame.head(14)
    fit = passglm.fit("b ~ a", frame, family="gaussian", prior=["flat", "sigma=flat"], draws=DRAWS)
    outside, freedom = stats.linregress(frame["a"], frame["b"]), len(frame) - 3
    assert_follows(fit.coefficients.loc["a"], stats.t(freedom, outside.slope, outside.stderr * np.sqrt(12 / freedom)))
    assert_follows(fit.parameters.loc["sigma"], stats.gengamma(freedom / 2, -2, scale=np.sqrt(fit.deviance / 2)))


def test_a_prior_far_from_the_noise_moves_sigma(frame):
    fit = passglm.fit("b ~ a", frame, family="gaussian", prior=["flat", "sigma=half_normal(1e-9)"])
    assert fit.parameters["mean"].item() == pytest.approx((fit.deviance * 1e-18) ** 0.25, rel=1e-3)


def on_a_grid(edges, log_density):
    masses = special.softmax(log_density((edges[1:] + edges[:-1]) / 2) + np.log(np.diff(edges)))
    return stats.rv_histogram((masses, edges), density=False)


@pytest.mark.parametrize("family", ["gaussian", "inverse_gaussian"])
@pytest.mark.parametrize(("rows", "level"), [(10, "b"), (10, "0"), (70, "b")])
def test_a_small_level_whose_likelihood_flattens_out(family, rows, level):
    law = stats.norm(1) if family == "gaussian" else stats.invgauss(1)
    many, few = (law.ppf((np.arange(count) + 0.5) / count) for count in (5_000, rows))
    frame = pd.DataFrame({"y": np.r_[many, few], "g": np.repeat(["a", level], [5_000, rows])})
    name, priors = "g[T.b]" if level == "b" else "Intercept", ["normal(0, 3)", "Intercept=normal(0, 3)"]
    fit = passglm.fit("y ~ g", frame, family=family, link="log", prior=priors, draws=16_000)

    def log_density(eta):
        mean = np.exp(eta)[:, None]
        deviance = np.square(few - mean) / (1 if family == "gaussian" else few * mean**2)
        return -deviance.sum(1) / 2 - eta**2 / 18 * (1 if level == "b" else 2)  # the reference has both priors

    assert_follows(fit.coefficients.loc[name], on_a_grid(np.linspace(-15, 15, 3_001), log_density))


@pytest.mark.parametrize("z", [3.5, 4.5])
def test_a_narrow_heavy_prior_keeps_its_own_peak(z):
    x, noise = np.tile([1.0, -1], 100), np.repeat([1.0, -1], 100)
    frame = pd.DataFrame({"x": x, "y": z / np.sqrt(200) * x + noise})
    fit = passglm.fit("y ~ 0 + x", frame, family="gaussian", prior=["cauchy(0, 0.001)", "sigma=flat"])

    def log_density(slope):
        return -np.log1p((slope / 0.001) ** 2) - 199 / 2 * np.log1p((slope - z / np.sqrt(200)) ** 2)

    assert_follows(fit.coefficients.loc["x"], on_a_grid(0.001 * np.sinh(np.linspace(-8, 8, 4_001)), log_density))


def test_draws_far_out_in_a_tail_do_not_slow_the_rest(rng):
    frame = pd.DataFrame({"g": np.repeat([*"abcd"], [295, 2, 2, 1]), "y": np.r_[rng.normal(3, 1, 295), [2.5] * 5]})
    fit = passglm.fit("y ~ g", frame, family="gaussian", link="log", prior="cauchy(0, 2.5)")
    assert fit.to_dict()["sampler"]["thin"] == 1


def test_counts_that_could_be_poisson_leave_theta_unbounded(rng):
    fit = passglm.fit("y ~ 1", pd.DataFrame({"y": rng.binomial(20, 0.1, 1_000)}), family="negative_binomial")
    assert ["quantiles" in each for each in fit.warnings] == [True]


class Target(Density):
    is_gaussian, dimension, start = False, 2, np.zeros(2)

    def __init__(self, density):
        self.density = density

    def __call__(self, z):
        return self.density(z)

    def values(self, z):
        return z


def sampled(density, draws, rng):
    with threads() as local:
        return sample(Target(density), draws, rng, local, ["first", "second"])


def test_the_move_leaves_a_skewed_target_invariant(rng):
    draws = sampled(lambda z: ((z - np.exp(z)).sum(1), 1 - np.exp(z)), DRAWS, rng)
    assert stats.kstest(draws.values[:, ::10].ravel(), stats.loggamma(1).cdf).pvalue > 0.01


def test_walkers_that_never_mix_fail_the_job(rng, monkeypatch):
    monkeypatch.setattr("passglm.sampling.sampler.MAX_DOUBLINGS", 1)
    with pytest.raises(passglm.ConvergenceError, match="did not mix"):
        sampled(lambda z: (np.zeros(len(z)), np.zeros_like(z)), 100, rng)


@pytest.mark.parametrize("correlation", [-0.5, 0, 0.6, 0.95])
def test_diagnostics_are_those_of_arviz(correlation, rng):
    with warnings.catch_warnings(action="ignore"):
        import arviz

    draws = rng.standard_t(5, (8, 300))
    for step in range(1, 300):
        draws[:, step] += correlation * draws[:, step - 1]
    draws[0] *= 1.5
    draws[:, 1::7] = draws[:, :-1:7]  # a rejected move makes ties
    mean, sd, q05, q95, ess, rhat = describe(draws[None])[:, 0]
    np.testing.assert_allclose(
        [mean, sd, q05, q95], [draws.mean(), draws.std(ddof=1), *np.quantile(draws, [0.05, 0.95])]
    )
    assert ess == pytest.approx(arviz.ess(draws, method="bulk"), rel=0.01)
    assert rhat == pytest.approx(arviz.rhat(draws), rel=1e-4)
