"""What a user of glum would write: glum_script.py LAKE FORMULA FAMILY [OFFSET_COLUMN] [ERRORS] [BY]"""

import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from glum import GeneralizedLinearRegressor


def main(lake, formula, family, exposure="", errors="", by=""):
    schema = pq.ParquetDataset(lake, partitioning=None).schema
    names = [name for name in schema.names if name in f"{formula} {exposure} {errors} {by}"]
    text = [name for name in names if schema.field(name).type in ("string", "large_string")]
    frame = pd.read_parquet(lake, columns=names, read_dictionary=text, partitioning=None).dropna()
    for _, rows in frame.groupby(by, observed=True) if by else [(None, frame)]:
        fit(rows, formula, family, exposure, errors)


def fit(frame, formula, family, exposure, errors):
    offset = np.log(frame[exposure].to_numpy()) if exposure else None
    model = GeneralizedLinearRegressor(formula=formula, family=family, alpha=0, drop_first=True)
    model.fit(frame, offset=offset)
    if errors:
        clusters = pd.factorize(frame[errors.partition(":")[2]])[0] if ":" in errors else None
        model.std_errors(frame, frame["y"], offset=offset, robust=True, clusters=clusters)
    print(len(model.coef_) + 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
