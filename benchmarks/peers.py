"""Times the default command beside its peers on the three lakes, and checks it against an exact fit.

python benchmarks/peers.py [--seed N] [--multiple K] [--no-peers] [LAKE...]
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from processes import ROWS, make_lake, median_of, run_passglm, run_peer

#: scikit-learn's Newton solver is much slower than these on the lakes with factors.
PEERS = dict.fromkeys(ROWS, ("sklearn-lbfgs", "glum")) | {"dense": ("sklearn-lbfgs", "glum", "sklearn-newton")}
REPEATS = 3


def speed(lake, peers):
    run_passglm(lake)  # compiles, on a new install
    ours = median_of(REPEATS, lambda: run_passglm(lake))
    lines = {"passglm, with sampling": ours, "Passes": f"{json.loads(ours.output)['passes']:.2f}"}
    scan = median_of(REPEATS, lambda: run_peer("scan", lake)).seconds
    lines["Decoding alone"] = f"{scan:.2f} s"
    if not peers:
        lines["Over decoding"] = f"{ours.seconds / scan:.1f}"
    else:
        lines["Its files ten times over"] = linked(lake, 10)
        runs = {peer: run_peer(peer, lake) for peer in peers}
        fastest = min(runs, key=lambda peer: runs[peer].seconds)
        again = iter([runs[fastest], *(run_peer(fastest, lake) for _ in range(REPEATS - 1))])
        runs[fastest] = median_of(REPEATS, lambda: next(again))
        lines |= runs | {"Fastest peer over passglm": f"{runs[fastest].seconds / ours.seconds:.1f}"}
    return lines


def linked(lake, copies):
    with tempfile.TemporaryDirectory() as folder:
        for number, file in enumerate(sorted(lake.rglob("*.parquet")) * copies):
            os.link(file, f"{folder}/{number}.parquet")
        return run_passglm(lake, source=folder)


def accuracy(lake):
    run_peer("exact", lake, "--out", lake / "_exact.json")
    exact = json.loads((lake / "_exact.json").read_text())
    found = json.loads(run_passglm(lake, "--prior", "flat").output)["coefficients"]
    if sorted(found) != sorted(exact["names"]):
        raise RuntimeError("the two fits name different coefficients")
    triples = list(zip(map(found.get, exact["names"]), exact["estimate"], exact["se"], strict=True))
    return {
        "Worst mode, sd from exact": f"{max(abs(ours['mode'] - estimate) / se for ours, estimate, se in triples):.4f}",
        "Worst standard error": f"{max(abs(ours['se'] / se - 1) for ours, _, se in triples):.2%}",
        "Least ESS": f"{min(ours['ess'] for ours in found.values()):,.0f}",
        "Worst R-hat": f"{max(ours['rhat'] for ours in found.values()):.3f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lakes", nargs="*", metavar="LAKE", default=list(ROWS))
    parser.add_argument("--seed", type=int, default=41)
    parser.add_argument("--multiple", type=float, default=1, help="of the usual number of rows")
    parser.add_argument("--no-peers", action="store_true", help="for lakes that the peers cannot hold")
    arguments, columns = parser.parse_args(), []
    for name in arguments.lakes:
        with tempfile.TemporaryDirectory() as folder:
            lake = make_lake(name, Path(folder), arguments.seed, arguments.multiple)
            columns.append(speed(lake, ()) if arguments.no_peers else speed(lake, PEERS[name]) | accuracy(lake))
            print(name, {line: str(value) for line, value in columns[-1].items()}, file=sys.stderr)
    print("| | " + " | ".join(arguments.lakes) + " |\n" + "| --- " * (1 + len(columns)) + "|")
    for line in columns[0]:
        print(f"| {line} | " + " | ".join(str(column.get(line, "")) for column in columns) + " |")


if __name__ == "__main__":
    main()
