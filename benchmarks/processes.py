"""Writes the benchmark lakes, and times whole processes on them."""

import compileall
import functools
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

BENCH = Path(__file__).parents[2] / "shared" / "bench"
ROWS = {"dense": 10_000_000, "claims": 20_000_000, "clicks": 6_000_000}


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float
    output: str

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.peak_mib:,.0f} MiB"


def run(*command):
    """The child's peak starts from this process's own, so import nothing large before calling this."""
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command[:4]} failed with status {status}")
    return Run(time.perf_counter() - start, usage.ru_maxrss / 1024, output)


def run_for(seconds, *command):
    """None if it had to be stopped."""
    start = time.perf_counter()
    try:
        return run("timeout", seconds, *command)
    except RuntimeError:
        if time.perf_counter() - start < float(seconds):
            raise
    return None


def median_of(repeats, measure):
    return sorted((measure() for _ in range(repeats)), key=lambda each: each.seconds)[repeats // 2]


def make_lake(name, folder, seed, multiple=1):
    rows = int(ROWS[name] * multiple)
    run(sys.executable, BENCH / "make_lake.py", name, folder, "--rows", rows, "--seed", seed)
    os.sync()  # or the write-back would be timed
    return folder


def model_of(lake):
    return json.loads((lake / "_model.json").read_text())


@functools.cache
def compile_bytecode():
    """As an install does. An editable one under PYTHONDONTWRITEBYTECODE would compile at each start."""
    for package in ("pipeline", "workers"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)


def flags(options):
    return [part for option, value in options.items() for part in (f"--{option}", value)]


def run_command(*words):
    compile_bytecode()
    return run(sys.executable, "-m", "passglm", *words)


def run_passglm(lake, *options, source=None):
    return run_command("fit", source or lake, *flags(model_of(lake)), "--json", *options)


def run_peer(peer, lake, *options):
    return run(sys.executable, BENCH / "peer.py", peer, lake, *options)
