"""Formulas against formulaic's own matrices, and offsets and weights against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import passglm
from exact import Exact, exact_fit
from support import assert_agrees, assert_same_estimates, logistic, refusal

ROWS = 12_000


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(
        {
            "a": rng.normal(3, 2, ROWS),
            "b": rng.gamma(3, 2, ROWS).astype(np.float32),
            "n": rng.choice([2, 10, 100], ROWS).astype(np.int8),
            "flag": rng.random(ROWS) < 0.3,
            "g": rng.choice(["west", "East", "north-1", "süd"], ROWS),
            "h": pd.Categorical(rng.choice(["p", "q", "r"], ROWS)),
            "unit price": rng.random(ROWS),
        }
    )
    return frame.assign(y=(rng.random(ROWS) < expit(0.3 * frame["a"] - 1)).astype(int))


@pytest.mark.parametrize("witnesses", [None, 2_000], ids=["held", "compressed"])
@pytest.mark.parametrize(
    "right",
    [
        "1",
        "a + b + n + flag + g + h",
        "C(n) + C(flag) + C(g)",
        "log(b) + exp(a/10) + sqrt(b) + I(a**2) + np.log(n)",
        "a*g",
        "a:g",
        "a + a:g",
        "g*h",
        "g:h",
        "g + g:h",
        "a*b*h",
        "a:g:h",
        "n:n + n:flag + I(n*1.0*n)",
        "(a + b + h)**2",
        "h/a",
        "0 + a + b",
        "0 + a + g + h",
        "0 + a:g",
        "g + h - 1",
        "`unit price` + log(`unit price`) + `unit price`:h",
        "I(a > 3) + I(g == 'west') + I((a > 2) & (b < 5))",
        ".",
        ". - g - `unit price`",
    ],
)
def test_names_and_estimates_are_those_of_formulaics_matrix(frame, right, witnesses):
    formula = f"y ~ {right}"
    assert_agrees(logistic(frame, formula, prior="flat", witnesses=witnesses), exact_fit(formula, frame, "binomial"))


def test_a_transformed_response(frame):
    fit = passglm.fit("log(b) ~ a + g", frame, family="gaussian", prior="flat")
    assert max(exact_fit("log(b) ~ a + g", frame.astype({"b": float}), "gaussian").errors(fit.coefficients)) < 1e-8
    assert list(fit.parameters.index) == ["sigma"]


def test_small_integers_do_not_overflow(frame):
    squared = logistic(frame.assign(c=frame["n"].astype(float) ** 2), "y ~ c").coefficients
    np.testing.assert_allclose(logistic(frame, "y ~ I(n*n)").coefficients["mode"], squared["mode"])


def test_the_reference_is_the_first_sorted_level_among_rows_used(frame):
    frame["h"] = frame["h"].cat.set_categories(["r", "unused", "q", "p"])
    frame.loc[frame["g"] == "East", "a"] = np.nan
    assert logistic(frame, "y ~ a + g + h").names == ["Intercept", "a", "g[T.süd]", "g[T.west]", "h[T.q]", "h[T.r]"]


def test_dot_leaves_out_the_offset_and_the_weights(frame):
    fit = passglm.fit("y ~ .", frame[["y", "a", "b", "n"]], family="poisson", offset="log(b)", weights="n")
    assert fit.names == ["Intercept", "a"]


@pytest.mark.parametrize("witnesses", [None, 2_000], ids=["held", "compressed"])
@pytest.mark.parametrize("family", ["Binomial", "Poisson", "Gaussian"])
def test_offsets_and_weights_have_rs_meaning(frame, family, witnesses, rng):
    frame["w"] = rng.integers(1, 30, ROWS)
    frame["y"] = rng.binomial(frame["w"], expit(0.2 * frame["a"] - frame["unit price"])) / frame["w"]
    x = sm.add_constant(frame[["a", "b"]].astype(float)).rename(columns={"const": "Intercept"})
    outside = sm.GLM(
        frame["y"], x, getattr(sm.families, family)(), offset=-frame["unit price"], var_weights=frame["w"]
    ).fit(tol=1e-12)
    options = {"offset": "-`unit price`", "weights": "w", "prior": "flat", "witnesses": witnesses}
    fit = passglm.fit("y ~ a + b", frame, family=family.lower(), **options)
    assert_agrees(fit, Exact(outside.params, outside.bse))
    assert fit.deviance == pytest.approx(outside.deviance, rel=1e-5)
    assert fit.dispersion == pytest.approx(outside.scale, rel=1e-8)


def test_rows_of_weight_zero_are_dropped_with_their_levels(frame):
    frame["w"] = (frame["g"] != "East") * 1.0
    fit = passglm.fit("b ~ a + g", frame, family="gaussian", weights="w")
    assert_same_estimates(fit, passglm.fit("b ~ a + g", frame[frame["w"] > 0], family="gaussian"))
    assert fit.dropped == {"zero_weight": {"w": (frame["w"] == 0).sum()}}


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y ~ agee + regoin", "There is no column 'agee'"),
        ("y ~ Flag", "Did you mean 'flag'?"),
        ("y ~ lg(a)", "Did you mean 'log'?"),
        ("a + b", "needs one response"),
        ("y + a ~ b", "needs one response"),
        ("y ~ a +* b", "Cannot read the formula"),
        ("y ~ (a", "Cannot read the formula"),
        ("", "needs one response"),
        ("y ~ 0", "needs an intercept"),
        ("y ~ y + a", "also a predictor"),
        ("y ~ log(g)", "treats text as a number"),
        ("g ~ a", "exactly two labels"),
        ("y ~ a + a^2", "would change nothing"),
        ("y ~ (a:b)**2", "would change nothing"),
        ("y ~ log(b)**2", "would change nothing"),
        ("y ~ I(a^2)", "Write a power as **"),
        ("y ~ a | g", "Put a group effect in brackets"),
        ("y ~ unit price", "Cannot read the formula"),
    ],
)
def test_a_bad_formula_names_its_cause(frame, formula, cause):
    assert cause in refusal(frame, formula)


@pytest.mark.parametrize(
    "code",
    [
        "open('{marker}', 'w')",
        "I(__import__('pathlib').Path('{marker}').touch())",
        "{{open('{marker}', 'w').close() or a}}",
        "I([open('{marker}', 'w') for _ in (1,)])",
        "I((lambda: open('{marker}', 'w'))())",
        "a.to_csv('{marker}')",
        "C(g, open('{marker}', 'w'))",
    ],
)
def test_a_formula_cannot_run_code(frame, code, tmp_path):
    marker = tmp_path / "ran"
    code = code.format(marker=marker)
    assert refusal(frame, f"y ~ {code}")
    assert refusal(frame, "y ~ a", offset=code)
    assert not marker.exists()
