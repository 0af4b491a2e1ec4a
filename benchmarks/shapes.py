"""Features and shapes of lake that the three main lakes lack, each beside its peers: shapes.py [CASE...] [--no-peers]

Each runs on a large lake through the command line and through Python, and on 1,000 of its rows in a warm process.
With 500 columns it takes 20,000, since fewer would be separated.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from processes import make_lake, median_of, model_of, run, run_passglm, run_peer

ROWS = 5_000_000
NUMBERS, FACTORS = "age + car_age + power + bonus + log_density", "region + brand + body + area + fuel"
#: What differs from `claims`: in its model, and in how its files are written.
CLAIMS = {
    "splines": ({"formula": f"y ~ bs(age, df=6) + bs(bonus, df=5) + car_age + power + log_density + {FACTORS}"}, {}),
    "interactions": ({"formula": f"y ~ {NUMBERS} + brand + region * fuel + body * area + area:age + body:power"}, {}),
    "robust": ({"errors": "robust"}, {}),
    "clustered": ({"errors": "cluster:bonus"}, {}),
    "many_draws": ({"draws": 40_000}, {}),
    "nulls": ({}, {}),
    "zstd": ({}, {"compression": "zstd"}),
    "long_labels": ({}, {}),
    "tiny_row_groups": ({}, {"row_group_size": 500}),
}
#: Columns and rows.
DENSE = {"5_columns": (5, ROWS), "500_columns": (500, 1_000_000)}
#: scikit-learn has these too.
PLAIN = (*DENSE, "zstd", "long_labels", "tiny_row_groups", "many_draws")


def write(case, folder, claims):
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    rng, folder, claims = np.random.default_rng(0), Path(folder), Path(claims)
    if case in DENSE:
        width, rows = DENSE[case]
        model = {"formula": "y ~ " + " + ".join(f"x{j}" for j in range(width)), "family": "binomial"}
        beta = rng.normal(0, width**-0.5, width)
        for number in range(8):
            x = rng.standard_normal((width, rows // 8), np.float32) + rng.standard_normal(rows // 8, np.float32) / 2
            columns = {"y": (rng.logistic(size=rows // 8) < beta @ x - 1).astype("i1")} | {
                f"x{j}": own for j, own in enumerate(x)
            }
            pq.write_table(
                pa.table(columns), folder / f"{number}.parquet", row_group_size=125_000, use_dictionary=False
            )
    else:
        model, options = model_of(claims) | CLAIMS[case][0], {"row_group_size": 125_000} | CLAIMS[case][1]
        for number, file in enumerate(sorted(claims.rglob("*.parquet"))):
            columns = dict(zip((table := pq.ParquetFile(file).read()).column_names, table.columns, strict=True))
            for name in ("age", "log_density", "brand") if case == "nulls" else ():
                columns[name] = pc.if_else(rng.random(len(table)) < 0.03, None, columns[name])
            for name in FACTORS.split(" + ") if case == "long_labels" else ():
                columns[name] = pc.utf8_lpad(columns[name], 200, "_")
            pq.write_table(pa.table(columns), folder / f"{number}.parquet", **options)
    (folder / "_model.json").write_text(json.dumps(model))


def from_python(lake):
    """Prints the seconds of a warm call, on the lake and on 1,000 rows."""
    import pandas as pd

    import passglm

    model, found = model_of(Path(lake)), []
    few = pd.read_parquet(next(Path(lake).glob("*.parquet"))).sample(20_000, random_state=0)
    few = few[:1_000] if len(few.columns) < 100 else few
    for source in (few, lake, few):
        start = time.perf_counter()
        passglm.fit(source=source, **model)
        found.append(time.perf_counter() - start)
    print(f"{found[1]:.1f} s | {found[2]:.2f} s")


def peers(case, lake):
    model, script = model_of(lake), Path(__file__).with_name("glum_script.py")
    exposure = "exposure" * ("offset" in model)
    if case in PLAIN:
        return {peer: run_peer(peer, lake) for peer in ("glum", "sklearn-lbfgs", *["sklearn-newton"] * (case in DENSE))}
    return {
        "glum": run(sys.executable, script, lake, model["formula"], model["family"], exposure, model.get("errors", ""))
    }


def main(*arguments):
    print("| Case | Command | Passes | Python, warm | 1,000 rows | Fastest peer | Ratio |\n" + "| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        claims = make_lake("claims", Path(folder), 7, ROWS / 20_000_000)
        for case in [each for each in arguments if each[0] != "-"] or [*DENSE, *CLAIMS]:
            with tempfile.TemporaryDirectory() as name:
                run(sys.executable, __file__, "write", case, lake := Path(name), claims)
                ours = median_of(3, lambda: run_passglm(lake))
                line = f"| {case} | {ours} | {json.loads(ours.output)['passes']:.2f} | "
                line += run(sys.executable, __file__, "from_python", lake).output.strip()
                if "--no-peers" not in arguments:
                    peer, best = min(peers(case, lake).items(), key=lambda pair: pair[1].seconds)
                    line += f" | {peer}, {best} | {best.seconds / ours.seconds:.1f}"
                print(f"{line} |", flush=True)


if __name__ == "__main__":
    task = {"write": write, "from_python": from_python}.get(sys.argv[1] if sys.argv[1:] else "")
    task(*sys.argv[2:]) if task else main(*sys.argv[1:])
