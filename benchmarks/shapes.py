"""Writes the lakes of `features.py`, and a few rows of each: shapes.py CASE FOLDER CLAIMS"""

import json
import sys
from pathlib import Path

from processes import model_of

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
    "small_groups": ({"formula": f"y ~ {NUMBERS} + (1 | region) + (1 | brand)"}, {}),
    "one_large_group": ({"formula": f"y ~ {NUMBERS} + (1 | postcode)"}, {}),
    "two_large_groups": ({"formula": f"y ~ {NUMBERS} + (1 | postcode) + (1 | dealer)"}, {}),
    "segments": ({"formula": f"y ~ {NUMBERS} + fuel", "by": "area"}, {}),
}
#: Columns and rows.
DENSE = {"5_columns": (5, ROWS), "500_columns": (500, ROWS), "500_columns_half": (500, ROWS // 2)}


def write(case, folder, claims):
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    from families import respond
    from groups import zipf

    rng, few, folder, claims = np.random.default_rng(0), Path(folder, "small"), Path(folder, "large"), Path(claims)
    few.mkdir(), folder.mkdir()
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
        changes, options = CLAIMS.get(case, ({}, {}))
        model, options = model_of(claims) | changes, {"row_group_size": 125_000} | options
        effects = {"postcode": rng.normal(0, 0.3, 5_000), "dealer": rng.normal(0, 0.3, 1_000)}
        for number, file in enumerate(sorted(claims.rglob("*.parquet"))):
            columns = dict(zip((table := pq.ParquetFile(file).read()).column_names, table.columns, strict=True))
            for name in ("age", "log_density", "brand") if case == "nulls" else ():
                columns[name] = pc.if_else(rng.random(len(table)) < 0.03, None, columns[name])
            for name in FACTORS.split(" + ") if case == "long_labels" else ():
                columns[name] = pc.utf8_lpad(columns[name], 200, "_")
            for name, own in effects.items() if "large_group" in case else ():
                columns[name] = zipf(rng, len(own), len(table))
                if name in model["formula"]:
                    columns["exposure"] = columns["exposure"] * np.exp(-own[columns[name]])
            pq.write_table(pa.table(columns), folder / f"{number}.parquet", **options)
    (folder / "_model.json").write_text(json.dumps(model))
    if ":" in case:
        respond(folder, *case.split(":"))
    # With 500 columns, 1,000 rows would be separated.
    rows = pq.read_table(folder / "0.parquet")
    pq.write_table(
        rows.take(rng.choice(len(rows), 20_000 if case.startswith("500") else 1_000, False)), few / "0.parquet"
    )
    (few / "_model.json").write_text(json.dumps(model_of(folder)))


if __name__ == "__main__":
    write(*sys.argv[1:])
