"""The route of wide models, forced on narrow ones that have an exact answer, and on one that needs it."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from scipy import special

import passglm
from passglm.driver import run
from passglm.wide.estimator import fit_wide
from support import refusal, write, write_job


@pytest.fixture
def forced(monkeypatch):
    return lambda: monkeypatch.setitem(run._METHODS, "auto", fit_wide)


def rows_of(family, rows=20_000):
    """Levels from common to rare, one of them far from the rest, and a factor that nests in another."""
    rng, chances = np.random.default_rng(0), 1 / np.arange(1, 151) ** 1.6
    g = rng.choice(150, rows, p=chances / chances.sum())
    frame = pd.DataFrame({"x": rng.normal(1e4, 3, rows), "g": [f"{k:03d}" for k in g], "h": (g % 4).astype(str)})
    frame["tags"] = [rng.integers(30, size=count) for count in rng.integers(4, size=rows)]
    eta = (frame["x"] - 1e4) / 6 + rng.normal(0, 0.5, 150)[g] + 4 * (g == 20) - 1.5
    draw = {"binomial": lambda: rng.logistic(size=rows) < eta, "poisson": lambda: rng.poisson(np.exp(eta))}
    return frame.assign(y=draw.get(family, lambda: 100 * rng.normal(eta))(), w=rng.integers(1, 3, rows))


@pytest.mark.parametrize(
    ("family", "link"), [("binomial", "logit"), ("binomial", "cloglog"), ("poisson", "log"), ("gaussian", "identity")]
)
def test_it_agrees_with_an_exact_fit(family, link, forced):
    frame, formula = rows_of(family), "y ~ x + g + h + tokens(tags)"
    exact = passglm.fit(formula, frame, family=family, link=link, weights="w")
    forced()
    fit = passglm.fit(formula, frame, family=family, link=link, weights="w")
    ours, theirs = (pd.concat([each.coefficients, each.parameters]) for each in (fit, exact))
    apart = (ours - theirs).abs().div(theirs["sd"], axis=0).max()
    assert max(apart["mode"], fit.error_sd) < 0.05
    assert (ours["se"] / theirs["se"] - 1).abs().max() < 0.02
    assert apart["mean"] < 0.15
    assert (ours["sd"] / theirs["sd"] - 1).abs().max() < 0.1
    assert (fit.deviance, fit.null_deviance, fit.aic) == pytest.approx(
        (exact.deviance, exact.null_deviance, exact.aic), rel=1e-5
    )
    np.testing.assert_allclose(fit.terms["chi2"], exact.terms["chi2"], rtol=0.05)
    assert (fit.draws.shape[1], fit.to_dict()["sampler"]["draws"], fit.covariance) == (126, 4_032, None)
    ours, theirs = (each.predict(frame[:300], scale="link") for each in (fit, exact))
    assert ((ours - theirs).abs().max(axis=1) < 0.15 * (theirs["upper"] - theirs["lower"])).all()


def test_the_mean_is_far_from_the_mode_where_all_levels_are_tiny(rng, forced):
    frame = pd.DataFrame({"a": rng.permutation(2_400) % 400, "b": np.arange(2_400) % 400, "x": rng.normal(size=2_400)})
    frame["y"] = rng.logistic(size=2_400) < frame["x"] / 2 - 1.5
    forced()
    fit = passglm.fit("y ~ x + C(a) + C(b)", frame, family="binomial")
    # The intercept's score averages 0 under the exact posterior, so the expected total is the actual one.
    draws = fit.draws_frame().to_numpy()[::4]
    eta = draws @ formulaic.model_matrix("x + C(a) + C(b)", frame).to_numpy().T
    totals = special.expit(eta).sum(1)
    assert totals.mean() == pytest.approx(frame["y"].sum(), abs=np.sqrt(frame["y"].sum()) / 2)


def test_a_job_with_5_200_levels(rng, tmp_path):
    g = np.arange(52_000) % 5_200
    frame = pd.DataFrame({"g": g, "y": rng.normal(rng.normal(size=5_200)[g])})
    write(frame, tmp_path / "lake" / "rows.parquet")
    passglm.run(write_job(tmp_path, formula="y ~ C(g)", family="gaussian", prior="flat", draws=1))
    fit, means = passglm.load(tmp_path / "job.toml"), frame.groupby("g")["y"].mean()
    se = np.sqrt(frame.groupby("g")["y"].var().mean() / 5)
    np.testing.assert_allclose(fit.coefficients["mode"][1:], (means - means[0])[1:], atol=0.05 * se)
    np.testing.assert_allclose(fit.coefficients["se"][1:], se, rtol=0.02)
    assert fit.effect("g")["effect"][1:].tolist() == pytest.approx(fit.coefficients["mean"][1:].tolist())
    assert "C(g)[T.5199]" in fit.summary()


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ g", {"prior": "flat"}, "Separation"),
        ("y ~ x + I(2 * x)", {"prior": "flat"}, "'I(2 * x)' is collinear"),
        ("y ~ C(x)", {"family": "gaussian"}, "3,000 rows for 3,000 coefficients"),
        ("y ~ 0 + g", {}, "an intercept"),
        ("y ~ g", {"errors": "robust"}, "model errors"),
        ("y ~ g", {"prior": "cauchy(0,1)"}, "normal or flat"),
        ("y ~ g", {"family": "gaussian", "prior": "sigma=normal(3,0.001)"}, "prior on sigma"),
        ("y ~ g", {"family": "negative_binomial"}, "poisson with a log link"),
    ],
)
def test_what_is_not_supported_is_refused(formula, options, cause, forced):
    forced()
    assert cause in refusal(rows_of("binomial", 3_000), formula, **options)
