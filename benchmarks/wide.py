"""40 million logistic rows by 20,000 sparse columns, checked by one exact gradient pass: wide.py [ROWS] [FOLDER]

Each row has two numbers, a factor of 2,000 levels, and about 16 of 18,000 Zipf-sized tokens.
"""

import json
import sys
import tempfile
from pathlib import Path

from processes import run

LEVELS, TOKENS, FILE_ROWS = 2_000, 17_998, 1_000_000
FORMULA = "y ~ a + b + site + tokens(words)"


def design(table):
    """Each level and token has a column, in the order of their numbers."""
    import numpy as np
    import pyarrow.compute as pc
    from scipy import sparse

    words, rows = table["words"].combine_chunks(), len(table)
    tokens = sparse.csr_array(
        (np.ones(len(words.values)), words.values.to_numpy().copy(), words.offsets.to_numpy().copy()), (rows, TOKENS)
    )
    tokens.sum_duplicates()
    tokens.data[:] = 1
    site = pc.utf8_slice_codeunits(table["site"], 1).cast("int32").to_numpy()
    levels = sparse.csr_array((np.ones(rows), site, np.arange(rows + 1)), (rows, LEVELS))
    return np.array([np.ones(rows), table["a"], table["b"]]).T, levels, tokens


def write(folder, rows):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    truth = [-1.5, 0.4, -0.2], rng.normal(0, 0.3, LEVELS), rng.normal(0, 0.2, TOKENS)
    names = pa.array([f"s{number:04d}" for number in range(LEVELS)])

    def zipf(count, size):
        return ((count + 1) ** rng.random(size) - 1).astype(np.int32)

    for number in range(int(rows) // FILE_ROWS):
        ends = np.r_[0, rng.poisson(16, FILE_ROWS).cumsum()].astype(np.int32)
        table = pa.table({name: rng.standard_normal(FILE_ROWS, np.float32) for name in "ab"})
        table = table.append_column("site", names.take(zipf(LEVELS, FILE_ROWS)))
        table = table.append_column("words", pa.ListArray.from_arrays(ends, zipf(TOKENS, ends[-1])))
        eta = sum(part @ own for part, own in zip(design(table), truth, strict=True))
        table = table.append_column("y", pa.array(rng.logistic(size=FILE_ROWS) < eta))
        pq.write_table(table, f"{folder}/{number:03d}.parquet", row_group_size=125_000)


def check(folder, fit):
    """Under a flat prior. The step that the gradient calls for is taken with the draws' own covariance."""
    import numpy as np
    import pyarrow.parquet as pq
    from scipy import special

    names = [
        "Intercept",
        "a",
        "b",
        *(f"site[T.s{k:04d}]" for k in range(LEVELS)),
        *(f"tokens(words)[{k}]" for k in range(TOKENS)),
    ]
    table, gradient = fit.coefficients.reindex(names), np.zeros(len(names))
    mode = np.split(table["mode"].fillna(0).to_numpy(), [3, 3 + LEVELS])
    for file in sorted(Path(folder).glob("*.parquet")):
        parts = design(rows := pq.read_table(file))
        left = rows["y"].to_numpy() - special.expit(sum(part @ own for part, own in zip(parts, mode, strict=True)))
        gradient += np.concatenate([left @ part for part in parts])
    draws = fit.draws_frame()
    pulls = draws.to_numpy() @ gradient[table.index.get_indexer(draws.columns)]
    print(f"The root of Newton's decrement, which bounds every mode's error in sd, is {pulls.std():.2g}")


def main(rows="40000000", kept=None):
    with tempfile.TemporaryDirectory() as folder:
        lake = kept or f"{folder}/lake"
        if not Path(lake).exists():
            Path(lake).mkdir()
            run(sys.executable, __file__, "write", lake, rows)
        options = "--formula", FORMULA, "--family", "binomial", "--prior", "flat", "--out", f"{folder}/fit", "--json"
        done = run(sys.executable, "-m", "passglm", "fit", lake, *options)
        found = json.loads(done.output)
        print(f"{len(found['coefficients']):,} coefficients: {done}, {found['passes']:.1f} passes")
        print(f"Its own last pass gives an error_sd of {found['error_sd']:.2g}")
        import passglm

        check(lake, passglm.load(f"{folder}/fit"))


if __name__ == "__main__":
    write(*sys.argv[2:]) if sys.argv[1:2] == ["write"] else main(*sys.argv[1:])
