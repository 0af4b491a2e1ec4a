"""Fits each family to 5 million rows with the columns of `claims`, and compares with an exact fit.

python benchmarks/families.py [FAMILY[:LINK]...]
"""

import json
import sys
import tempfile
from pathlib import Path

from processes import ROWS, make_lake

MODELS = (
    "binomial:probit", "binomial:cloglog", "poisson:log", "negative_binomial:log", "gaussian:identity", "gamma:log",
    "gamma:inverse", "inverse_gaussian:log", "tweedie:log", "huber:identity", "student_t:identity",
    "cauchy:identity",
)  # fmt: skip
#: glum has no probit link or robust loss. It is given the true theta, which it cannot estimate.
GLUM = {
    "binomial:cloglog": "binomial", "poisson:log": "poisson", "negative_binomial:log": "negative.binomial(0.6667)",
    "gaussian:identity": "normal", "gamma:log": "gamma", "inverse_gaussian:log": "inverse.gaussian",
    "tweedie:log": "tweedie(1.5)",
}  # fmt: skip
SEED = 47


def respond(lake, family, link):
    import numpy as np
    import pyarrow.parquet as pq

    import family_models

    for number, path in enumerate(sorted(lake.rglob("*.parquet"))):
        table, truth = pq.ParquetFile(path).read(), np.random.default_rng(SEED)
        signal = (table["age"].to_numpy() - 45) / 60 + (table["log_density"].to_numpy() - 6) / 10
        for name in ("region", "brand", "body", "area", "fuel"):
            encoded = table[name].combine_chunks().dictionary_encode()
            levels = [int(label[1:]) for label in encoded.dictionary.to_pylist()]
            signal = signal + truth.normal(0, 0.2, 50)[levels][encoded.indices]
        y = family_models.respond(family, link, signal, np.random.default_rng([SEED, number]))
        pq.write_table(table.set_column(0, "y", [y]), path, row_group_size=125_000)
    model = {"formula": json.loads((lake / "_model.json").read_text())["formula"], "family": family, "link": link}
    (lake / "_model.json").write_text(json.dumps(model))


def glum(lake, family, link):
    from glum import GeneralizedLinearRegressor

    from processes import BENCH

    sys.path.append(str(BENCH))
    from peer import Lake

    source = Lake(lake)
    x, y, _ = source.load()
    x = x.astype({name: float for name in source.features if name not in source.text})
    GeneralizedLinearRegressor(family=GLUM[f"{family}:{link}"], link=link, alpha=0, drop_first=True).fit(x, y)


def exact(lake, family, link):
    import pandas as pd

    import passglm
    from family_models import exact_glm

    formula = json.loads((lake / "_model.json").read_text())["formula"]
    fit = passglm.fit(formula, lake, family=family, link=link, prior="flat")
    table = fit.coefficients
    frame = pd.read_parquet(lake, read_dictionary=["region", "brand", "body", "area", "fuel"])
    frame = frame.apply(lambda c: c.cat.reorder_categories(sorted(c.cat.categories)) if c.dtype == "category" else c)
    mode, se = exact_glm(formula, frame, family, link, table["mode"]).errors(table)
    return f"{fit.passes:.2f} | {mode:.4f} | {se:.2%} | {table['ess'].min():,.0f} | {table['rhat'].max():.3f}"


def main(models):
    head = ["Family, link", "Passes", "Worst mode, sd", "Worst se", "ESS", "R-hat"]
    print("| " + " | ".join(head) + " |\n" + "| --- " * len(head) + "|")
    with tempfile.TemporaryDirectory() as folder:
        lake = make_lake("claims", Path(folder), SEED, 5_000_000 / ROWS["claims"])
        for model in models:
            respond(lake, *model.split(":"))
            print(f"| {model.replace(':', ', ')} | {exact(lake, *model.split(':'))} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--glum"]:
        glum(Path(sys.argv[2]), *sys.argv[3:])
    else:
        main(sys.argv[1:] or MODELS)
