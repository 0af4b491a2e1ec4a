"""Predicting and evaluating the claims lake, beside glum, a copy by pyarrow and the fit; and one row from Python.

scoring.py [--lake DIR] [--repeats N]
"""

import argparse
import sys
import tempfile
import timeit
from pathlib import Path

from processes import make_lake, median_of, run, run_passglm

COPY = """
import sys, pathlib, concurrent.futures, pyarrow as pa, pyarrow.compute as pc, pyarrow.parquet as pq
def copy(path):
    table = pq.ParquetFile(path).read()
    base = pc.multiply(pc.add(table["exposure"], table["age"]), table["log_density"])
    columns = {name: pc.multiply(base, factor) for name, factor in (("mean", 1.1), ("lower", 0.9), ("upper", 1.3))}
    pq.write_table(pa.table(columns), f"{sys.argv[2]}/{path.parent.name}.parquet")
list(concurrent.futures.ThreadPoolExecutor(2).map(copy, pathlib.Path(sys.argv[1]).rglob("*.parquet")))
"""
#: It fits a few rows, and then gives means alone.
GLUM = """
import sys, pathlib, numpy as np, pandas as pd, glum
lake = pathlib.Path(sys.argv[1])
rows = pd.read_parquet(lake, partitioning=None, read_dictionary=["region", "brand", "body", "area", "fuel"])
x, y, offset = rows.drop(columns=["y", "exposure"]), rows["y"], np.log(rows["exposure"].to_numpy())
x = x.astype(dict.fromkeys(x.select_dtypes("number"), float))
model = glum.GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True)
few = slice(None, None, len(x) // 50_000 + 1)
mean = model.fit(x[few], y[few], offset=offset[few]).predict(x, offset=offset)
if sys.argv[2:]:
    pd.DataFrame({"mean": mean}).to_parquet(sys.argv[2])
else:
    print(model.family_instance.deviance(y.to_numpy(float), mean))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lake", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        lake, fit = arguments.lake or make_lake("claims", Path(name) / "claims", 0), f"{name}/fit"
        passglm = sys.executable, "-m", "passglm"
        for title, measure in {
            "fit": lambda: run_passglm(lake, "--out", fit),
            "pyarrow, reading and writing three columns": lambda: run(sys.executable, "-c", COPY, lake, name),
            "predict": lambda: run(*passglm, "predict", fit, lake, "--out", f"{name}/scores"),
            "glum, predicting": lambda: run(sys.executable, "-c", GLUM, lake, f"{name}/means.parquet"),
            "glum, a deviance": lambda: run(sys.executable, "-c", GLUM, lake),
            "evaluate": lambda: run(*passglm, "evaluate", fit, lake),
            "evaluate, by two columns": lambda: run(*passglm, "evaluate", fit, lake, "--by", "region", "--by", "age"),
            "report": lambda: run(*passglm, "report", fit, "--out", f"{name}/report.html"),
        }.items():
            print(f"{title}: {median_of(arguments.repeats, measure)}", flush=True)
        one_row(fit, lake)


def one_row(folder, lake):
    import pandas as pd

    import passglm

    fit, row = passglm.load(folder), pd.read_parquet(next(lake.rglob("*.parquet")))[:1]
    for kind, data in (("frame", row), ("dict", row.iloc[0].to_dict())):
        seconds = sorted(timeit.repeat(lambda data=data: fit.predict(data), number=1, repeat=501))[250]
        print(f"one row, as a {kind}: {1e3 * seconds:.2f} ms")


if __name__ == "__main__":
    main()
