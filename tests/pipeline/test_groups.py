"""Group effects, against quadrature and closed forms. benchmarks/groups.py compares them with NUTS."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import passglm
from support import assert_matches, logistic, moments, refusal, write, write_job


def test_tiny_logistic_groups_on_the_compressed_path(rng):
    sizes = np.array([*rng.integers(1, 5, 140), *[400] * 10])
    shop = np.repeat(np.arange(len(sizes)), sizes)
    frame = pd.DataFrame({"shop": shop, "y": rng.logistic(size=len(shop)) < rng.normal(-0.5, 1.2, len(sizes))[shop]})
    fit = logistic(frame, "y ~ (1 | shop)", prior="flat", witnesses=1_000)
    level, scale, z = np.meshgrid(
        np.linspace(-2, 1, 41), np.linspace(0.3, 2.8, 41), np.linspace(-5, 5, 401), indexing="ij"
    )
    eta, events = level + scale * z, frame.groupby("shop")["y"].sum()
    joints = {
        pair: pair[0] * eta - pair[1] * np.logaddexp(0, eta) - z**2 / 2 for pair in set(zip(events, sizes, strict=True))
    }
    marginals = {pair: special.logsumexp(joint, axis=2, keepdims=True) for pair, joint in joints.items()}
    density = sum(marginals[pair] for pair in zip(events, sizes, strict=True)) - scale[..., :1]
    assert_matches(fit.coefficients.loc["Intercept"], *moments(level[..., :1], density))
    assert_matches(fit.parameters.loc["sd(shop)"], *moments(scale[..., :1], density))
    for number in (0, 1, 145):
        pair = events[number], sizes[number]
        assert_matches(fit.groups["shop"].loc[number], *moments(scale * z, density + joints[pair] - marginals[pair]))


def test_gaussian_intercepts_and_slopes(rng):
    frame = pd.DataFrame({"g": rng.integers(12, size=90), "x": rng.normal(size=90)})
    frame["y"] = rng.normal(size=12)[frame["g"]] + rng.normal(0, 0.5, 12)[frame["g"]] * frame["x"] + rng.normal(size=90)
    priors = ["normal(0,3)", "sd(g)=half_normal(2)", "sd(x|g)=half_normal(1)", "sigma=exponential(1)"]
    fit = passglm.fit("y ~ x + (1 + x || g)", frame, family="gaussian", prior=priors)
    same, x = np.equal.outer(*[frame["g"].to_numpy()] * 2), frame["x"].to_numpy()
    a, b, sigma = np.meshgrid(np.linspace(0.05, 2.8, 20), np.linspace(0.04, 1.6, 20), np.linspace(0.65, 1.5, 12))
    covariances = (
        9 * (1 + np.outer(x, x)) + same * (u**2 + v**2 * np.outer(x, x)) + s**2 * np.eye(90)
        for u, v, s in zip(a.flat, b.flat, sigma.flat, strict=True)
    )
    density = np.reshape(
        [-(np.linalg.slogdet(each)[1] + frame["y"] @ np.linalg.solve(each, frame["y"])) / 2 for each in covariances],
        a.shape,
    )
    for name, grid in (("sd(g)", a), ("sd(x|g)", b), ("sigma", sigma)):
        assert_matches(fit.parameters.loc[name], *moments(grid, density - a**2 / 8 - b**2 / 2 - sigma))


@pytest.fixture(scope="module")
def shops():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.normal(size=12_000), "area": rng.choice([*"abcdef"], 12_000), "shop": rng.integers(5, size=12_000)}
    )
    effects = rng.normal(0, 0.5, 30)[frame.groupby(["area", "shop"]).ngroup()]
    return frame.assign(y=rng.poisson(np.exp(0.3 * frame["x"] + effects)))


def test_nested_groups_are_predicted_stored_and_explained(shops, tmp_path):
    passglm.fit("y ~ . + (1 | area/shop)", shops, family="poisson", out=tmp_path / "fit")
    fit = passglm.load(tmp_path / "fit")
    assert (fit.names, fit.warnings) == (["Intercept", "x", "sd(area)", "sd(area:shop)"], [])
    found = fit.predict({"x": 0, "area": ["a", "a", "new"], "shop": [1, 99, 1]}, scale="link")
    draws, table = fit.draws_frame(), fit.rating_table().set_index(["term", "level"])["effect"]
    assert found["mean"][0] == pytest.approx(
        table["Intercept", "base"] + table["(area)", "a"] + table["(area:shop)", "a : 1"]
    )
    assert fit.groups["area:shop"].loc["a:1", "mean"] == pytest.approx(table["(area:shop)", "a : 1"])
    population = draws["Intercept"] + np.hypot(draws["sd(area)"], draws["sd(area:shop)"]) * stats.norm.rvs(
        size=len(draws), random_state=0
    )
    assert found.loc[2, ["lower", "upper"]].tolist() == pytest.approx(population.quantile([0.05, 0.95]), abs=0.1)
    assert np.all(np.diff(found["upper"] - found["lower"]) > 0)
    assert passglm.evaluate(fit, shops).metrics["ratio"].item() == pytest.approx(1, abs=0.01)
    assert fit.to_arviz().posterior["group_effects"].shape[2] == 36
    passglm.report(fit, shops, out=tmp_path / "report.html")
    assert "Group effects of area:shop" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("seed", [0, 3])
def test_a_new_group_beside_two_known_ones_has_a_finite_mean(shops, seed):
    fit = passglm.fit("y ~ x + (1 | area)", shops[:2_000], family="poisson", where="area < 'c'", seed=seed)
    new = fit.predict({"x": 0, "area": "new"}).iloc[0]
    assert new["lower"] < new["mean"] < new["upper"]


def test_a_job_takes_new_groups(shops, tmp_path):
    job = write_job(tmp_path, formula="y ~ x + (1 | area:shop)", family="poisson", witnesses=2_000)
    for area, own in shops.groupby("area"):
        write(own, tmp_path / "lake" / f"{area}.parquet")
        if area >= "e":
            fit = passglm.run(job)
    assert fit.passes < 1
    assert passglm.run(job).passes == 0
    exact = passglm.fit("y ~ x + (1 | area:shop)", shops, family="poisson")
    assert_matches(fit.parameters.iloc[0], *exact.parameters.iloc[0][["mean", "sd"]])
    assert_matches(fit.groups["area:shop"].loc["f:3"], *exact.groups["area:shop"].loc["f:3", ["mean", "sd"]])


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ (1 + a | g)", {}, "correlated"),
        ("y ~ a * (1 | g)", {}, "term of its own"),
        ("y ~ (0 + g | y)", {}, "is a factor"),
        ("y ~ (1 | 1)", {}, "needs an effect and a column"),
        ("y ~ (1 | gg)", {}, "Did you mean 'g'"),
        ("y ~ (1 | g)", {"errors": "robust"}, "model errors"),
        ("y ~ (1 | g)", {"family": "negative_binomial"}, "Group effects need"),
        ("y ~ (1 | g)", {"prior": "sd(g)=flat"}, "proper"),
        ("y ~ a + (1 | g)", {"prior": "a=cauchy(0,1)"}, "normal or flat"),
    ],
)
def test_what_is_not_supported_is_refused(frame, formula, options, cause):
    assert cause in refusal(frame, formula, **options)
