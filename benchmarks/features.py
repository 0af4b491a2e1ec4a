"""Every feature and shape of lake, beside its fastest peer: features.py [CASE...] [--no-peers]

Each runs on a large lake and on a few of its rows, as a whole command and as a call in a warm Python process.
"""

import contextlib
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import s3_server
from families import GLUM as GLUM_FAMILIES
from families import MODELS
from processes import Run, flags, make_lake, model_of, run, run_command, run_passglm, run_peer
from scoring import GLUM as GLUM_SCORING
from shapes import CLAIMS, DENSE, ROWS

HERE = Path(__file__).parent
USES = ("job", "job_again", "s3", "cluster", "predict", "evaluate")
#: scikit-learn has these too. No peer has a job's state, and all read local files on one machine.
PLAIN = (*DENSE, "zstd", "long_labels", "tiny_row_groups", "many_draws", *USES[:4])


def calls(case, lake, services):
    """The words of the command, and then the name and the arguments of the Python function."""
    model, fit, out = model_of(lake), str(lake.parent / "fit"), str(lake.parent / f"{case}_{lake.name}")
    if case.startswith("job"):
        job, afresh = model | {"source": lake.name, "out": out, "state": f"{out}_state"}, case == "job"
        (file := Path(f"{out}.toml")).write_text("".join(f"{key} = {json.dumps(own)}\n" for key, own in job.items()))
        return ["run", file, "--json", *["--relearn"] * afresh], "run", {"job": str(file), "relearn": afresh}
    if case in ("predict", "evaluate"):
        run_passglm(lake.parent / "large", "--out", fit)
        more = {"out": out} if case == "predict" else {}
        return [case, fit, lake, *flags(more)], case, {"fit" if more else "fits": fit, "source": str(lake), **more}
    source = str(lake)
    if case == "s3":
        (folder := Path(out)).mkdir()
        server = services.enter_context(s3_server.running(folder))
        source, model["endpoint"] = server.upload(lake, "s3://lake/rows"), server.endpoint
    elif case == "cluster":
        model["scheduler"] = services.enter_context(cluster(lake.parent))
    return ["fit", source, *flags(model), "--json"], "fit", model | {"source": source}


@contextlib.contextmanager
def cluster(folder):
    from own_cluster import OwnCluster

    with OwnCluster(folder, 2, settings={}) as running:
        yield running.address


def usual(measure):
    """The median of three, or one long run."""
    first = measure()
    return first if first.seconds > 15 else sorted([first, measure(), measure()], key=lambda each: each.seconds)[1]


def warm(name, arguments):
    """Prints the seconds of a call that follows a first."""
    import passglm

    def call():
        start = time.perf_counter()
        getattr(passglm, name)(**json.loads(arguments))
        return Run(time.perf_counter() - start, 0, "")

    call()
    print(usual(call).seconds)


def peers(case, lake):
    model = model_of(lake)
    if case.startswith("500"):  # the others are slower and larger, and at 5 million rows this one needs 30 GiB
        fits = case.endswith("half") or lake.name == "small"
        return {"sklearn-lbfgs": partial(run_peer, "sklearn-lbfgs", lake)} if fits else {}
    if case in PLAIN:
        names = "glum", "sklearn-lbfgs", *["sklearn-newton"] * (case in DENSE)
        return {name: partial(run_peer, name, lake) for name in names}
    if case in USES:
        command = "-c", GLUM_SCORING, lake, *[lake.parent / "means.parquet"] * (case == "predict")
    elif case in GLUM_FAMILIES:
        command = HERE / "families.py", "--glum", lake, *case.split(":")
    elif case in MODELS or "|" in model["formula"]:
        return {}
    else:
        options = "exposure", model.get("errors", ""), model.get("by", "")
        command = HERE / "glum_script.py", lake, model["formula"], model["family"], *options
    return {"glum": partial(run, sys.executable, *command)}


def fastest(runs):
    """A few rows can be separated, which some peers cannot fit."""
    done = {}
    for name, measure in runs.items():
        with contextlib.suppress(RuntimeError):
            done[name] = measure()
    return min(done.items(), key=lambda pair: pair[1].seconds, default=None)


def cells(case, lake, with_peers):
    with contextlib.ExitStack() as services:
        words, name, arguments = calls(case, lake, services)
        ours = usual(lambda: run_command(*words))
        seconds = float(run(sys.executable, __file__, "--warm", name, json.dumps(arguments)).output)
    peer = fastest(peers(case, lake) if with_peers else {})
    if lake.name == "small":
        return f"{ours.seconds:.1f} s | {seconds:.2f} s | " + (f"{peer[1].seconds:.1f} s" if peer else "")
    beside = f"{peer[0]}, {peer[1]} | {peer[1].seconds / ours.seconds:.1f}" if peer else " | "
    return f"{ours} | {seconds:.1f} s | {beside}"


def main(*arguments):
    head = "Case", "Command", "Python", "Fastest peer", "Ratio", "Few rows: command", "Python", "Peer"
    print("| " + " | ".join(head) + " |\n" + "| --- " * len(head) + "|")
    with tempfile.TemporaryDirectory() as folder:
        claims = make_lake("claims", Path(folder), 7, ROWS / 20_000_000)
        for case in [each for each in arguments if each[0] != "-"] or [*DENSE, *CLAIMS, *MODELS, *USES]:
            with tempfile.TemporaryDirectory() as name:
                run(sys.executable, HERE / "shapes.py", case, name, claims)
                found = (cells(case, Path(name, size), "--no-peers" not in arguments) for size in ("large", "small"))
                print(f"| {case} | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    warm(*sys.argv[2:]) if sys.argv[1:2] == ["--warm"] else main(*sys.argv[1:])
