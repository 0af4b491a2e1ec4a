"""Several large terms of group effects, against dense algebra and against the same model with its levels as columns."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import groups as benchmark
import passglm
from passglm.driver import routes
from passglm.pooled import estimator, surrogate
from passglm.pooled.clusters import independent_sets
from passglm.pooled.forest import forests_of
from passglm_workers.design.rows import Rows
from passglm_workers.families import FAMILIES
from passglm_workers.pooled import smoothing, sums, witnesses
from passglm_workers.summaries.terms import Terms
from support import assert_same_groups, logistic, refusal, shops, write, write_job

SLOPES = "y ~ x + (1 + x || shop)"


def is_sparse(fit):
    return "level_root" in fit._arrays


@pytest.fixture
def sparse_route(monkeypatch):
    monkeypatch.setattr(routes, "_MANY_LEVELS", np.inf)
    monkeypatch.setattr(routes, "_MOST_SAMPLED", 0)


@given(seed=st.integers(0, 99), divisors=st.permutations([1, 1, 2, 6]))
def test_a_forest_solves_as_dense_algebra_does(seed, divisors):
    rng, finest = np.random.default_rng(seed), np.arange(60) % 12
    codes = [finest // each for each in divisors] + [np.arange(60) % 5]
    ends = np.cumsum([0, *(each.max() + 1 for each in codes)])
    spans, x, partners = list(map(slice, ends, ends[1:])), np.zeros((60, ends[-1])), np.full((2, 5, ends[-1]), -99)
    for code, start in zip(codes, ends, strict=False):
        x[np.arange(60), start + code] = rng.normal(size=60) * (rng.random(60) < 0.7)
        others = np.array(codes) + ends[:-1, None]
        np.maximum.at(partners.T, start + code, np.array([others, -others]).T)
    gram = x.T @ x
    nested, crossed = forests_of(spans, gram.diagonal(), sparse.csr_array(gram - np.diag(gram.diagonal())), partners)
    assert (sorted(nested.terms), crossed.terms) == ([0, 1, 2, 3], [4])

    own, precisions = np.r_[tuple(nested.spans)], rng.uniform(0.1, 3, (4, 1))
    prior = np.concatenate(
        [np.full(span.stop - span.start, each) for span, each in zip(nested.spans, precisions, strict=True)]
    )
    score, matrix, factored = (
        rng.normal(size=ends[-1]),
        gram[np.ix_(own, own)] + np.diag(prior),
        nested.factored(precisions),
    )
    parts, mean = [score[None, span] for span in nested.spans], np.linalg.solve(matrix, score[own])
    np.testing.assert_allclose(np.hstack(factored.solve(parts))[0], mean, atol=1e-9)
    evidence = (mean @ score[own] - np.linalg.slogdet(matrix)[1] + np.log(prior).sum()) / 2
    assert factored.log_evidence(parts, np.ones(1)) == pytest.approx(evidence)
    distances = np.hstack(factored.spread(parts))[0]
    assert distances @ matrix @ distances == pytest.approx(score[own] @ score[own])
    np.testing.assert_allclose(np.hstack(factored.standardized(factored.spread(parts)))[0], score[own], atol=1e-9)


@pytest.mark.parametrize(("name", "response"), [("binomial", 1), ("poisson", 0), ("poisson", 3)])
@pytest.mark.parametrize("spread", [0.1, 1, 3])
def test_a_lone_row_gives_its_level_the_exact_moments(name, response, spread):
    family, eta = FAMILIES[name](FAMILIES[name].links[0]), -1 + spread * np.linspace(-12, 12, 5_001)
    weights = np.exp(-(((eta + 1) / spread) ** 2) / 2 - family.loss(np.full(len(eta), 1.0 * response), eta))
    mean = np.average(eta, weights=weights)
    sd = np.sqrt(np.average((eta - mean) ** 2, weights=weights))
    score, curvature = smoothing.parabolas(family, *np.array([[response], [1], [mean], [sd]]))
    assert (score - (mean + 1) / spread**2) * sd == pytest.approx(0, abs=0.02)
    assert (curvature + spread**-2) * sd**2 == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("family", "link", "terms"),
    [
        ("binomial", "probit", "(1 | shop) + (1 | week)"),
        ("poisson", "log", "(1 | area/shop) + (0 + x | shop)"),
        ("gaussian", "identity", "(1 + x || shop) + (1 | week)"),
    ],
)
def test_it_agrees_with_the_levels_as_columns(family, link, terms, monkeypatch):
    frame, formula = shops(family, 4_000, 0.7).query("shop < 120"), f"y ~ x + size + g + {terms}"
    exact = passglm.fit(formula, frame, family=family, link=link)
    monkeypatch.setattr(routes, "_MOST_SAMPLED", 0)
    fit = passglm.fit(formula, frame, family=family, link=link)
    assert (is_sparse(fit), is_sparse(exact)) == (True, False)
    assert_same_groups(fit, exact, frame)
    assert (fit.deviance, fit.null_deviance) == pytest.approx((exact.deviance, exact.null_deviance), rel=0.02)


# The means and sd of 6,000 draws from `benchmarks/groups.py nuts`: the intercept, x, and the two scales.
NUTS = {
    "a scale of 3": ([-1.0804, 0.4896, 2.9564, 1.0741], [0.1361, 0.0521, 0.1471, 0.0886]),
    "a slope on outliers": ([-1.1408, 0.0917, 0.4305, 0.1134], [0.0476, 0.0118, 0.0666, 0.0182]),
    "rare events": ([-5.4588, 0.5152, 0.7813, 0.5092], [0.0743, 0.0373, 0.061, 0.0557]),
    "nearly nested": ([2.9921, 0.4996, 0.5294, 0.4935], [0.0355, 0.0022, 0.0141, 0.0289]),
}


@pytest.mark.parametrize("case", NUTS)
def test_it_agrees_with_nuts_where_parabolas_do_not(case):
    fit, (mean, sd) = benchmark.fit_case(case), NUTS[case]
    table = pd.concat([fit.coefficients, fit.parameters.sort_index()])
    assert is_sparse(fit)
    assert ((table["mean"] - mean) / sd).abs().max() < 0.2  # 0.15, and one Monte Carlo error
    assert table["sd"].tolist() == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize("design", ["strays", "blocks", "crossed"])
def test_precise_rows_mix_at_once_and_agree_with_dense_algebra(design, rng, sparse_route):
    g, anywhere = np.arange(1_200) % 200, rng.integers(50, size=1_200)
    strays, blocks = np.where(rng.random(1_200) < 0.01, anywhere, g // 4), g // 40 * 10 + anywhere % 10
    h = {"strays": strays, "blocks": blocks, "crossed": anywhere}[design]
    x = np.column_stack([np.ones(1_200), np.eye(200)[g], np.eye(50)[h]])
    y = rng.normal(x @ rng.normal(size=251), 0.01)
    frame = pd.DataFrame({"g": g, "h": h, "y": y})
    fit = passglm.fit("y ~ (1 | g) + (1 | h)", frame, family="gaussian", prior="normal(0, 5)")
    assert fit.to_dict()["sampler"]["draws"] <= 8_000

    means, variances, gram = [], [], x.T @ x
    for fine, coarse, noise in fit.draws_frame()[["sd(g)", "sd(h)", "sigma"]].to_numpy()[::80]:
        covariance = np.linalg.inv(gram / noise**2 + np.diag(np.repeat([5, fine, coarse], [1, 200, 50]) ** -2.0))
        means.append(covariance @ (x.T @ y) / noise**2)
        variances.append(covariance.diagonal())
    table, sd = (
        pd.concat([fit.coefficients, fit.groups["g"], fit.groups["h"]]),
        np.sqrt(np.mean(variances, axis=0) + np.var(means, axis=0)),
    )
    assert np.abs((table["mean"] - np.mean(means, axis=0)) / sd).max() < 0.15
    assert table["sd"].tolist() == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize(
    "terms", ["x + (1 | g) + (1 + x || h)", "0 + x + (1 | g) + (1 | crossed)"], ids=["a pupil's slope", "no intercept"]
)
def test_designs_that_trade_in_other_ways_mix_at_once(terms, rng, sparse_route):
    g, crossed = np.arange(2_400) // 8, rng.integers(30, size=2_400)
    x, h = rng.normal(size=300)[g], np.r_[20, g[1:] // 10]
    effects = rng.normal(size=(2, 30))
    y = rng.normal(size=300)[g] + (effects[0, h] + effects[1, h] * x if "||" in terms else effects[0, crossed])
    frame = pd.DataFrame({"g": g, "h": h, "crossed": crossed, "x": x, "y": rng.normal(y, 0.1)})
    assert passglm.fit(f"y ~ {terms}", frame, family="gaussian").to_dict()["sampler"]["draws"] <= 8_000


def test_a_strong_predictor_leaves_the_scales_as_they_are(rng, sparse_route):
    g, x = np.arange(3_000) // 5, rng.normal(size=3_000)
    y = rng.normal(rng.normal(0, 0.5, 600)[g] + rng.normal(0, 0.5, 75)[g // 8], 0.1)
    weak, strong = (
        passglm.fit(
            "y ~ x + (1 | h/g)", pd.DataFrame({"g": g, "h": g // 8, "x": x, "y": y + slope * x}), family="gaussian"
        ).parameters
        for slope in (0, 1e6)
    )
    assert ((strong["mean"] - weak["mean"]) / weak["sd"]).abs().max() < 0.2
    assert strong["sd"].tolist() == pytest.approx(weak["sd"].tolist(), rel=0.1)


@given(seed=st.integers(0, 99), density=st.floats(0, 1))
def test_clusters_that_move_together_share_no_link(seed, density):
    half = sparse.random_array((20, 20), density=density, random_state=seed, format="csr")
    links = half + half.T
    sets = independent_sets(links)
    assert sorted(np.concatenate(sets)) == list(range(20))
    assert not any(np.triu(links.toarray()[np.ix_(each, each)], 1).any() for each in sets)


def test_witnesses_estimate_the_remainder_and_do_not_multiply_with_the_rows(rng):
    family, counts, levels = FAMILIES["poisson"](FAMILIES["poisson"].links[0]), [], np.zeros((1, 100_000), np.uint32)
    for count in (10_000, 100_000):
        # Each of 100 levels expects one event.
        eta, sd = rng.normal(np.log(100 / count), 0.3, count), np.full(count, 0.7)
        rows = Rows.of_dense(np.ones((1, count)), np.array([rng.poisson(np.exp(eta)), np.ones(count), 0 * eta]))
        slopes = np.array(smoothing.parabolas(family, rows.response, rows.weight, eta, sd))
        kept = witnesses.Witnesses.among(
            rows, levels, Terms(family, rows.response, eta, 0.0), slopes, sd, (10**9, 1), rng
        )
        weight, loss, score, curvature = kept.parabolas
        whole = family.loss(rows.response, eta + 2) - family.loss(rows.response, eta) + 2 * (slopes[0] - slopes[1])
        found = weight * family.loss(kept.response, kept.eta + 2) - loss + 2 * (score - curvature)
        assert found.sum() == pytest.approx(whole.sum(), rel=0.05)
        counts.append(len(weight))
    assert counts[1] == pytest.approx(counts[0], rel=0.15)


def test_rows_where_a_slope_is_0_count_against_nesting(rng, monkeypatch):
    user, treated, found = np.tile(np.arange(600), 2), np.repeat([0.0, 1.0], 600), []
    frame = pd.DataFrame({"g": user, "x": treated, "h": np.where(treated, user, rng.permutation(user)) % 500})
    monkeypatch.setattr(surrogate, "forests_of", lambda *sums: found.append(forests_of(*sums)) or found[-1])
    passglm.fit("y ~ (1 | g) + (0 + x | h)", frame.assign(y=rng.normal(size=1_200)), family="gaussian", draws=1)
    assert [len(forest.terms) for forest in found[-1]] == [1, 1]


def test_a_level_for_each_row_absorbs_overdispersion(rng):
    frame = pd.DataFrame({"id": range(1_000), "h": rng.integers(150, size=1_000)})
    frame["y"] = rng.poisson(np.exp(rng.normal(1, 1, 1_000) + rng.normal(0, 0.5, 150)[frame["h"]]))
    fit = passglm.fit("y ~ (1 | id) + (1 | h)", frame, family="poisson", draws=1)
    assert fit.parameters["mean"].tolist() == pytest.approx([1, 0.5], abs=0.15)
    assert fit.warnings == []


def test_two_terms_past_the_limit_of_columns(rng):
    effects, frame = (
        rng.normal(0, [[2], [1]], (2, 6_000)),
        pd.DataFrame(rng.integers(6_000, size=(40_000, 2)), columns=[*"ab"]),
    )
    frame["y"] = rng.normal(1e6, 0.5, 40_000) + effects[0, frame["a"]] + effects[1, frame["b"]]
    fit = passglm.fit("y ~ (1 | a) + (1 | b)", frame, family="gaussian", draws=1)
    assert fit.parameters["mean"].tolist() == pytest.approx([*effects.std(1), 0.5], rel=0.02)
    row = fit.predict({"a": 1, "b": 2})
    assert row["mean"].item() - 1e6 == pytest.approx(effects[0, 1] + effects[1, 2], abs=1)
    table = fit.groups["b"]
    assert np.mean(
        (table["q05"] < effects[1, table.index]) & (effects[1, table.index] < table["q95"])
    ) == pytest.approx(0.9, abs=0.02)


def test_large_counts_on_a_heavy_tailed_slope(rng, sparse_route):
    effects, frame = rng.normal(0, [[1], [0.1]], (2, 100)), pd.DataFrame({"shop": rng.integers(100, size=800)})
    frame["x"] = rng.lognormal(size=800)
    frame["y"] = rng.poisson(np.exp(10 + effects[0, frame["shop"]] + effects[1, frame["shop"]] * frame["x"]))
    fit = passglm.fit(SLOPES, frame, family="poisson", draws=1)
    truth = np.exp(10 + effects[0, frame["shop"]] + effects[1, frame["shop"]] * frame["x"])
    assert np.quantile(np.abs(fit.predict(frame)["mean"] / truth - 1), 0.9) < 0.01
    assert fit.warnings == []


def test_terms_that_emcee_cannot_tell_apart_take_this_route():
    frame = shops("binomial", 2_000).query("shop < 100")
    fit = logistic(frame.assign(x=2_020 + frame["x"]), SLOPES, draws=1)
    assert is_sparse(fit)
    assert abs(fit.coefficients["mean"]["x"] - 0.6) < 3 * fit.coefficients["sd"]["x"]


def test_the_scales_of_rival_terms_and_of_two_levels_mix_at_once(rng):
    frame = pd.DataFrame(
        {"s": rng.integers(700, size=9_000), "year": rng.integers(2_015, 2_025, 9_000), "flag": [0, 1] * 4_500}
    )
    frame["y"] = rng.normal(rng.normal(size=700)[frame["s"]] + frame["flag"])
    fit = passglm.fit("y ~ year + (1 + year || s) + (1 | flag)", frame, family="gaussian")
    assert fit.to_dict()["sampler"]["draws"] <= 8_000
    draws = fit.draws_frame()
    assert np.hypot(draws["sd(s)"], 2_020 * draws["sd(year|s)"]).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("terms", ["(1 | a)", "(1 | a) + (1 | b)"])
def test_rare_events_are_not_overpredicted(terms, rng):
    frame = pd.DataFrame({"a": rng.integers(1_000, size=10_000), "b": rng.integers(150, size=10_000)})
    frame["y"] = rng.poisson(np.exp(rng.normal(-3, 1.3, 1_000)[frame["a"]]))
    fit = passglm.fit(f"y ~ {terms}", frame, family="poisson", draws=1)
    assert fit.predict(frame)["mean"].sum() == pytest.approx(frame["y"].sum(), rel=0.015)


def test_a_lone_term_with_few_events_is_integrated_as_it_is_sampled(request):
    frame = benchmark.simulated(4_000, "poisson", (500, 1), (1, 0, 0), intercept=-5)
    fit = passglm.fit("y ~ x + (1 | g)", frame, family="poisson")
    request.getfixturevalue("sparse_route")
    exact = passglm.fit("y ~ x + (1 | g)", frame, family="poisson")
    assert (is_sparse(fit), is_sparse(exact)) == (False, True)
    ours, theirs = (pd.concat([each.coefficients, each.parameters]) for each in (fit, exact))
    assert ((ours["mean"] - theirs["mean"]) / theirs["sd"]).abs().max() < 0.2
    assert ours["sd"].tolist() == pytest.approx(theirs["sd"].tolist(), rel=0.15)


def test_a_job_is_stored_evaluated_and_explained(tmp_path, sparse_route):
    frame = shops("poisson").assign(shop=lambda rows: "s" + rows["shop"].astype(str))
    write(frame, tmp_path / "lake" / "rows.parquet", row_group_size=1_000)
    passglm.run(write_job(tmp_path, formula=SLOPES, family="poisson", draws=1))
    fit = passglm.load(tmp_path / "out")
    row, table = fit.groups["shop"].loc["s6"], fit.rating_table().set_index(["term", "level"])
    assert table.loc["(shop)", "s6"][["effect", "sd", "lower", "upper"]].tolist() == pytest.approx(row[:4].tolist())
    found = fit.predict({"x": 0, "shop": ["s6", "new"]}, scale="link")
    assert found["mean"].tolist() == pytest.approx(fit.coefficients["mean"]["Intercept"] + np.array([row["mean"], 0]))
    assert found["upper"][1] - found["mean"][1] == pytest.approx(1.645 * fit.parameters["mean"]["sd(shop)"], rel=0.05)
    assert passglm.evaluate(fit, frame).metrics["ratio"].item() == pytest.approx(1, abs=0.01)
    assert "sd(x|shop)" in fit.to_arviz().posterior
    passglm.report(fit, frame, out=tmp_path / "report.html")
    assert "Group effects of x|shop" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("I(0 * y) ~ x + (1 + x || shop)", {"family": "poisson"}, "no close bound"),
        ("I(shop + x) ~ x + (1 | shop) + (1 | g)", {"family": "gaussian"}, "hardly varies"),
        ("x ~ (1 | id) + (1 | g)", {"family": "gaussian"}, "one row"),
        ("y ~ x + I(2 * x) + (1 + x || shop)", {"prior": "flat"}, "collinear"),
    ],
)
def test_a_model_with_no_posterior_is_refused(formula, options, cause, sparse_route):
    assert cause in refusal(shops("binomial", 1_000).assign(id=range(1_000)), formula, **options)


@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [(sums, "MAX_PAIRS", "pairs"), (estimator, "MAX_CROSS", "beside"), (witnesses, "MAX_BYTES", "held")],
)
def test_its_limits(module, limit, cause, monkeypatch, sparse_route):
    monkeypatch.setattr(module, limit, 300)
    assert cause in refusal(shops("binomial"), SLOPES)
