"""Where overheads count: the flights beside a glum script, the first run after installing, and draws a second.

small.py {flights,first_run,nuts}; the last needs NumPyro
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from processes import BENCH, make_lake, median_of, run, run_for, run_passglm

FLIGHTS = Path(__file__).parents[1] / "pipeline" / "passglm" / "data" / "flights.parquet"
FORMULA = "late ~ carrier + origin + C(month) + hour + np.log(distance)"
NUTS_LIMIT = 1_200


def fit_flights():
    return run(sys.executable, "-m", "passglm", "fit", FLIGHTS, "--formula", FORMULA, "--family", "binomial")


def flights():
    script = sys.executable, Path(__file__).with_name("glum_script.py"), FLIGHTS, FORMULA, "binomial"
    print(f"passglm {median_of(3, fit_flights)}; glum {median_of(3, lambda: run(*script))}")


def first_run():
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        print(f"first {fit_flights()}; then {fit_flights()}")


def nuts(limit=NUTS_LIMIT):
    with tempfile.TemporaryDirectory() as folder:
        lake = make_lake("dense", Path(folder), 7, 1 / 50)
        ours = median_of(3, lambda: run_passglm(lake))
        ess = min(each["ess"] for each in json.loads(ours.output)["coefficients"].values())
        print(f"passglm {ours}, least ESS {ess:,.0f}: {ess / ours.seconds:,.0f} a second", flush=True)
        peer = run_for(limit, sys.executable, BENCH / "peer.py", "numpyro", lake, "--out", lake / "_nuts.json")
        if not peer:
            return print(f"NUTS did not finish its 1,000 draws in {limit} s")
        ess = json.loads((lake / "_nuts.json").read_text())["min_ess"]
        print(f"NUTS {peer}, least ESS {ess:,.0f}: {ess / peer.seconds:.2f} a second")


if __name__ == "__main__":
    {each.__name__: each for each in (flights, first_run, nuts)}[sys.argv[1]](*sys.argv[2:])
