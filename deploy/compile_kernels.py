"""Fits a small model of each kind, so that numba caches its kernels. The cache holds for this machine's processor."""

import tempfile

import numpy as np
import pandas as pd

import passglm
from passglm_workers.families import FAMILIES

rng, rows = np.random.default_rng(0), 3_000
frame = pd.DataFrame({"x": rng.normal(size=rows), "g": rng.choice([*"abc"], rows), "k": rng.integers(50, size=rows)})
frame = frame.assign(binary=rng.integers(2, size=rows), positive=1 + rng.poisson(3, rows))
types = ("float32", "float64", "int8", "int16", "int32", "int64")
frame = frame.assign(**{kind: rng.integers(9, size=rows).astype(kind) for kind in types})
frame = frame.assign(shop=rng.integers(500, size=rows), tags=list(rng.integers(9, size=(rows, 2))))

with tempfile.TemporaryDirectory() as lake:
    frame.to_parquet(f"{lake}/rows.parquet")
    for name, family in FAMILIES.items():
        passglm.fit(f"{'binary' if family.highest == 1 else 'positive'} ~ x + g", lake, family=name, witnesses=1_000)
    formula = f"binary ~ bs(x, df=4) + g + x:g + C(k) + {' + '.join(types)}"
    passglm.fit(formula, lake, family="binomial", errors="cluster:k", witnesses=1_000)
    passglm.fit("binary ~ x + tokens(tags) + (1 | shop)", lake, family="binomial")
    passglm.fit("binary ~ x + (1 + x || shop:g)", lake, family="binomial", draws=1)
