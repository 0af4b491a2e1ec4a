"""Writes one of everything that passglm stores, with the answers that it gave, for later versions to open.

python tests/stored/write_archive.py NAME    adds NAME.tar.xz here. An archive is never written again.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import passglm
from passglm.driver import routes, run
from passglm.wide.estimator import fit_wide

# A state knows its files by path and time. Under this path they can lie in any folder.
LAKE = "/proc/self/cwd/lake"
SMALL = {"draws": 1_000, "witnesses": 1_000}
FITS = {
    "transforms": {"formula": "n ~ bs(x, df=4) + pool(g, 10)", "family": "negative_binomial", "offset": "log(w)"},
    "tokens": {"formula": "z ~ tokens(tags)", "family": "gaussian", "weights": "w", "errors": "cluster:shop"},
    "groups": {"formula": "y ~ x + (1 | g)", "family": "binomial"},
    "integrated": {"formula": "n ~ x + (1 | shop)", "family": "poisson"},
    "sparse": {"formula": "y ~ x + (1 + x || g)", "family": "binomial"},
    "wide": {"formula": "y ~ x + g", "family": "binomial"},
    "chebyshev": {"formula": "y ~ x", "family": "binomial", "method": "chebyshev"},
    "segments": {"formula": "y ~ x", "family": "binomial", "by": "cut(w, 2)"},
}
FORCED = {
    "sparse": mock.patch.object(routes, "_MOST_SAMPLED", 0),
    "wide": mock.patch.dict(run._METHODS, auto=fit_wide),
}
JOBS = {
    "robust": {"formula": "y ~ scale(x) + g", "family": "binomial", "errors": "robust"},
    "integrated": FITS["integrated"],
}


def write_lake(rows=3_000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=rows).round(2), "g": rng.choice([*"abc"], rows)})
    frame = frame.assign(shop=np.arange(rows) % 300, w=rng.integers(1, 5, rows))
    eta = frame["x"] / 2 + frame["g"].map(ord) % 3 / 3 + rng.normal(0, 0.4, 300)[frame["shop"]]
    frame = frame.assign(y=rng.logistic(size=rows) < eta, n=rng.poisson(np.exp(eta)), z=rng.normal(eta).round(2))
    frame["tags"] = [rng.integers(3, size=count) for count in rng.integers(3, size=rows)]
    os.mkdir("lake")
    for number in range(3):
        frame[number::3].to_parquet(file := f"lake/{number}.parquet", index=False)
        os.utime(file, (0, 0))
    return frame


def answers(result, rows):
    return {"record": result.to_dict(), "predictions": result.predict(rows).to_dict("list")}


def write_all():
    frame, found = write_lake(), {}
    frame[:20].to_parquet("rows.parquet")
    for name, options in FITS.items():
        with FORCED.get(name, contextlib.nullcontext()):
            found[f"fits/{name}"] = passglm.fit(source=LAKE, out=f"fits/{name}", **options, **SMALL)
    for name, options in JOBS.items():
        settings = options | SMALL | {"source": LAKE, "out": f"runs/{name}", "state": f"states/{name}"}
        Path(f"{name}.toml").write_text("".join(f"{key} = {json.dumps(own)}\n" for key, own in settings.items()))
        found[f"runs/{name}"] = passglm.run(f"{name}.toml")
    stream = passglm.Stream("y ~ x + g", family="binomial", degree=6, radius=4)
    stream.update(frame)
    stream.save("stream")
    recorded = {name: answers(result, frame[:20]) for name, result in found.items()}
    Path("answers.json").write_text(json.dumps(recorded | {"stream": answers(stream.posterior(), frame[:20])}))


if __name__ == "__main__":
    archive = Path(__file__).absolute().with_name(sys.argv[1])
    if os.path.exists(f"{archive}.tar.xz"):
        sys.exit(f"{archive}.tar.xz exists. Choose a new name.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_all()
        shutil.make_archive(str(archive), "xztar")
