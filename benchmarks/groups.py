"""Group effects against long NUTS runs, which need NumPyro, and on large lakes.

groups.py nuts FILE [CASE...]  adds the exact posteriors' moments to a file
groups.py compare FILE         fits each case on the compressed path, and compares
groups.py shops [RSCRIPT] [SECONDS]  2 million rows, beside lme4 and glmmTMB if R has them and nanoparquet
groups.py {postcodes,visits}         20 million Poisson or logistic rows, with 100,000 levels
groups.py several                    1 and 10 million rows, with two large terms
"""

import json
import sys
import tempfile
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd

from processes import make_lake, median_of, model_of, run, run_for

DATA = Path(__file__).parents[2] / "shared" / "reference" / "data"
PRIOR_SD = 5


def tiny_groups():
    rng = np.random.default_rng(0)
    shop = np.repeat(np.arange(1_000), [*rng.integers(1, 5, 950), *[60] * 50])
    frame = pd.DataFrame({"shop": shop, "x": rng.normal(size=len(shop))}).sample(frac=1, random_state=0)
    return frame.assign(
        y=(rng.logistic(size=len(frame)) < frame["x"] - 0.5 + rng.normal(size=1_000)[frame["shop"]]) * 1
    )


def flights(rows):
    frame = pd.read_parquet(DATA / "flights.parquet").dropna().sample(rows, random_state=0)
    return frame.assign(x=(frame["hour"] - 13) / 5)


def policies():
    frame = pd.read_parquet(DATA / "bemtpl97.parquet").sample(12_000, random_state=0)
    return frame.assign(x=(frame["ageph"] - 47) / 15)


def simulated(rows, family, levels, scales, *, sizes=0.0, intercept=-1, strays=None):
    """`levels` are those of g and h, and `scales` those of g, x|g and h. At `sizes` of 1 they follow Zipf's law.

    With `strays`, g nests in h but for that share of the rows.
    """
    rng = np.random.default_rng(0)
    g, h = (zipf(rng, count, rows, sizes) for count in levels)
    if strays is not None:
        h = np.where(rng.random(rows) < strays, h, g * levels[1] // levels[0])
    x, w = rng.normal(size=(2, rows))
    a, b, c = (scale * rng.normal(size=count) for scale, count in zip(scales, (levels[0], *levels), strict=True))
    eta = 0.5 * x - 0.3 * w + intercept + a[g] + b[g] * x + c[h]
    y = rng.poisson(np.exp(eta)) if family == "poisson" else 1 * (rng.logistic(size=rows) < eta)
    return pd.DataFrame({"y": y, "x": x, "w": w, "g": g, "h": h, "area": g // 4, "one": 1.0})


def sparse_case(rows, family, levels, scales, terms, change=lambda frame: frame, **options):
    return (
        lambda: change(simulated(rows, family, levels, scales, **options)),
        family,
        "y",
        "one" * (family == "poisson"),
        terms,
    )


SLOPES, CROSSED = [(None, "g"), ("x", "g")], [(None, "g"), (None, "h")]
#: The rows, the family, the response, any offset, and each term's slope and grouping column.
CASES = {
    "tiny groups": (tiny_groups, "binomial", "y", None, [(None, "shop")]),
    "flights, crossed": (lambda: flights(8_000), "binomial", "late", None, [(None, "dest"), (None, "carrier")]),
    "policies": (policies, "poisson", "nclaims", "expo", [(None, "postcode")]),
    "flights, slopes": (lambda: flights(4_000), "gaussian", "arr_delay", None, [(None, "dest"), ("x", "dest")]),
    "policies, slopes": (policies, "poisson", "nclaims", "expo", [(None, "postcode"), ("x", "postcode")]),
    "tiny logistic slopes": sparse_case(6_000, "binomial", (2_000, 1), (1, 0.7, 0), SLOPES),
    "tiny Poisson slopes": sparse_case(6_000, "poisson", (2_000, 1), (0.8, 0.4, 0), SLOPES),
    "tiny Poisson, crossed": sparse_case(6_000, "poisson", (1_500, 1_000), (1, 0, 0.6), CROSSED),
    "tiny Poisson, nested": sparse_case(6_000, "poisson", (1_500, 1), (0.6, 0, 0), [(None, "g"), (None, "area")]),
    "Zipf logistic, crossed": sparse_case(12_000, "binomial", (1_500, 600), (1.5, 0, 0.5), CROSSED, sizes=1),
    "a scale of 3": sparse_case(5_000, "binomial", (1_200, 200), (3, 0, 1), CROSSED),
    "a slope on outliers": sparse_case(
        5_000, "binomial", (600, 1), (0.6, 0.4, 0), SLOPES, lambda rows: rows.assign(x=np.exp(1.5 * rows["x"]))
    ),
    "rare events": sparse_case(100_000, "binomial", (1_500, 300), (0.8, 0, 0.5), CROSSED, intercept=-5.5),
    "many tiny levels": sparse_case(60_000, "binomial", (20_000, 10_000), (1.5, 0, 0.8), CROSSED),
    "levels of 50 rows": sparse_case(100_000, "poisson", (2_000, 1), (0.8, 0.3, 0), SLOPES),
    "nearly nested": sparse_case(8_000, "poisson", (1_000, 250), (0.5, 0, 0.5), CROSSED, intercept=3, strays=0.002),
    "nearly nested, no effect": sparse_case(
        6_000, "poisson", (1_000, 250), (0.7, 0, 0), CROSSED, intercept=1, strays=0.05
    ),
    "nearly the same": sparse_case(6_000, "binomial", (700, 700), (1.5, 0, 1), CROSSED, strays=0.03),
}


def term_name(slope, group):
    return f"{slope}|{group}" if slope else group


def nuts(name):
    import jax
    import numpyro
    from numpyro import distributions

    rows, family, response, exposure, terms = CASES[name]
    frame, unit = rows(), 30 if family == "gaussian" else 1
    x, y = formulaic.model_matrix("x", frame).to_numpy(), frame[response].to_numpy(float)

    def model():
        eta = x @ numpyro.sample("fixed", distributions.Normal(0, PRIOR_SD * unit).expand([2]))
        for slope, group in terms:
            codes, levels = pd.factorize(frame[group], sort=True)
            own = term_name(slope, group)
            scale = numpyro.sample(f"sd({own})", distributions.Exponential(1 / unit))
            effects = numpyro.deterministic(
                own, scale * numpyro.sample(f"_{own}", distributions.Normal().expand([len(levels)]))
            )
            eta += effects[codes] * (frame[slope].to_numpy() if slope else 1)
        if family == "gaussian":
            law = distributions.Normal(eta, numpyro.sample("sigma", distributions.Exponential(1 / unit)))
        elif family == "poisson":
            law = distributions.Poisson(jax.numpy.exp(eta) * frame[exposure].to_numpy())
        else:
            law = distributions.BernoulliLogits(eta)
        numpyro.sample("y", law, obs=y)

    run = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=500, num_samples=6_000, progress_bar=False)
    run.run(jax.random.key(0))
    draws = {key: np.asarray(value, float) for key, value in run.get_samples().items() if key[0] != "_"}
    ess = numpyro.diagnostics.effective_sample_size
    return {
        key: np.array([own.mean(0), own.std(0), ess(own[None])]).reshape(3, -1).tolist() for key, own in draws.items()
    }


def fit_case(name, witnesses=1_000):
    import passglm

    rows, family, response, exposure, terms = CASES[name]
    unit, names = 30 if family == "gaussian" else 1, [f"sd({term_name(*term)})" for term in terms]
    formula = f"{response} ~ x + " + " + ".join(
        f"({'0 + ' + slope if slope else 1} | {group})" for slope, group in terms
    )
    priors = [f"{each}=exponential({1 / unit})" for each in names + ["sigma"] * (family == "gaussian")]
    options = {"prior": [f"normal(0,{PRIOR_SD * unit})", *priors], "offset": f"log({exposure})" if exposure else None}
    return passglm.fit(formula, rows(), family=family, witnesses=witnesses, **options)


def errors(fit, exact):
    """For each part, the worst error of a mean in sd and of an sd as a share, less 4.5 Monte Carlo errors."""
    ours, found = (
        {"fixed": fit.coefficients, **fit.groups} | {key: fit.parameters.loc[[key]] for key in fit.parameters.index},
        {},
    )
    for key, (mean, sd, ess) in exact.items():
        noise = 4.5 * np.sqrt(1 / np.abs(ess) + 1 / ours[key]["ess"].fillna(np.inf).to_numpy())
        apart, ratio = np.abs(ours[key]["mean"].to_numpy() - mean) / sd, np.abs(ours[key]["sd"].to_numpy() / sd - 1)
        found[key] = {
            "mean": apart.max(),
            "beyond noise": (apart - noise).max(),
            "sd": ratio.max(),
            "sd beyond noise": (ratio - noise / 2**0.5).max(),
            "ess": ours[key]["ess"].min(),
        }
    return pd.DataFrame(found).T


GLMER = "rows <- nanoparquet::read_parquet(commandArgs(TRUE)[1]); cat(%s)"
PEERS = {
    "lme4": "sqrt(lme4::VarCorr(lme4::glmer(y ~ x + (1 | shop), rows, binomial))$shop[1])",
    "glmmTMB": "sqrt(glmmTMB::VarCorr(glmmTMB::glmmTMB(y ~ x + (1 | shop), rows, binomial))$cond$shop[1])",
}


def zipf(rng, levels, rows, exponent=1.0):
    chances = np.arange(1, levels + 1) ** -float(exponent)
    return rng.choice(levels, rows, p=chances / chances.sum())


def write_shops(file):
    rng = np.random.default_rng(0)
    shop, x, effects = zipf(rng, 800, 2_000_000), rng.normal(size=2_000_000), rng.normal(0, 0.5, 800)
    frame = pd.DataFrame({"shop": shop, "x": x, "y": rng.logistic(size=len(x)) < 0.5 * x - 1 + effects[shop]})
    frame.to_parquet(file, row_group_size=125_000)
    return effects.std()


def timed_fit(source, formula, *options, repeats=3):
    command = sys.executable, "-m", "passglm", "fit", source, "--formula", formula, *options, "--json"
    done = median_of(repeats, lambda: run(*command))
    fit = json.loads(done.output)
    scales = {name: round(own["mean"], 4) for name, own in fit["parameters"].items()}
    print(f"{formula[-20:]}: {done}, {fit['passes']:.2f} passes, {scales}", flush=True)


def shops(rscript=None, limit=1_200):
    with tempfile.TemporaryDirectory() as lake:
        print(f"The effects' spread is {write_shops(f'{lake}/rows.parquet'):.4f}")
        timed_fit(lake, "y ~ x + (1 | shop)", "--family", "binomial")
        for name, code in PEERS.items() if rscript else ():
            done = run_for(limit, rscript, "-e", GLMER % code, f"{lake}/rows.parquet")
            print(f"{name}: {done}, sd(shop) {done.output}" if done else f"{name}: stopped after {limit} s", flush=True)


def write_postcodes(lake):
    """Gives `claims` 100,000 Zipf-sized postcodes, and moves each one's effect out of the exposure."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    effects, names = rng.normal(0, 0.3, 100_000), pa.array([f"P{k:06d}" for k in rng.permutation(100_000)])
    for file in sorted(Path(lake).rglob("*.parquet")):
        table = pq.ParquetFile(file).read()
        codes = zipf(rng, len(names), len(table))
        exposure = pa.array(table["exposure"].to_numpy() * np.exp(-effects[codes]))
        table = table.set_column(table.column_names.index("exposure"), "exposure", exposure)
        pq.write_table(table.append_column("postcode", names.take(codes)), file, row_group_size=125_000)
    print(f"The effects' spread is {effects.std():.4f}")


def write_visits(file):
    rng, rows = np.random.default_rng(0), 20_000_000
    shop, x = zipf(rng, 100_000, rows), rng.standard_normal((5, rows), np.float32)
    eta = x.sum(0) / 4 - 1 + rng.normal(0, 0.5, 100_000)[shop]
    frame = pd.DataFrame(dict(zip("abcde", x, strict=True)) | {"shop": shop, "y": rng.logistic(size=rows) < eta})
    frame.to_parquet(file, row_group_size=125_000, use_dictionary=["shop"])


def visits():
    with tempfile.TemporaryDirectory() as lake:
        run(sys.executable, __file__, "write_visits", f"{lake}/rows.parquet")
        for term in ("", " + (1 | shop)"):
            timed_fit(lake, f"y ~ a + b + c + d + e{term}", "--family", "binomial")


#: Rows, family, levels, scales and terms.
SEVERAL = [
    (1_000_000, "binomial", (800, 1), (0.5, 0.3, 0), "(1 + x || g)"),
    (1_000_000, "binomial", (2_000, 1_000), (0.5, 0, 0.4), "(1 | g) + (1 | h)"),
    (10_000_000, "poisson", (100_000, 1), (0.5, 0.3, 0), "(1 + x || g)"),
    (10_000_000, "binomial", (100_000, 20_000), (0.5, 0, 0.4), "(1 | g) + (1 | h)"),
]


def write_several(number, file):
    simulated(*SEVERAL[int(number)][:4], sizes=1).to_parquet(file, row_group_size=125_000)


def several():
    for number, (_, family, *_, terms) in enumerate(SEVERAL):
        with tempfile.TemporaryDirectory() as lake:
            run(sys.executable, __file__, "write_several", number, f"{lake}/rows.parquet")
            timed_fit(lake, f"y ~ x + w + {terms}", "--family", family, repeats=1)


def postcodes():
    with tempfile.TemporaryDirectory() as folder:
        lake = make_lake("claims", Path(folder), 0)
        print(run(sys.executable, __file__, "write_postcodes", lake).output, end="")
        model = model_of(lake)
        for term in ("", " + (1 | postcode)"):
            timed_fit(lake, model["formula"] + term, "--family", model["family"], "--offset", model["offset"])


if __name__ == "__main__":
    if sys.argv[1] == "nuts":
        known = json.loads(file.read_text()) if (file := Path(sys.argv[2])).exists() else {}
        file.write_text(json.dumps(known | {name: nuts(name) for name in sys.argv[3:] or CASES}))
    elif sys.argv[1] == "compare":
        for case, moments in json.loads(Path(sys.argv[2]).read_text()).items():
            result = fit_case(case)
            print(f"{case}: {result.passes:.2f} passes\n{errors(result, moments).round(3)}", flush=True)
    else:
        studies = shops, postcodes, visits, several, write_postcodes, write_visits, write_several
        {each.__name__: each for each in studies}[sys.argv[1]](*sys.argv[2:])
