"""Past each limit the command refuses, within a cap on its memory and its processor time."""

import resource
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from passglm.cli import main
from passglm.lake import listing
from support import refusal, write

CAPPED = """
import sys, passglm
for line in sys.stdin:
    formula, _, draws = line.rstrip("\\n").partition("\\t")
    try:
        passglm.fit(formula, sys.argv[1], family="gaussian", draws=int(draws or 1))
    except passglm.InputError as error:
        print(str(error)[-400:])
"""
CAUSES = {
    "y ~ " + " * ".join(f"I(x + {k})" for k in range(40)): "100,000 products",
    "y ~ (x + id + wide + long)**30": "100,000 products",
    "y ~ x**999999999": "100,000 products",
    "y ~ " + "(" * 5_000 + "x" + ")" * 5_000: "190 brackets",
    "y ~ I(" + "x + " * 900 + "x)": "200 operations",
    "y ~ x" + " + x" * 100_000: "250,000",
    "y ~ C(id)": "The limit is 20,500 coefficients",
    "y ~ C(id // 300) * C(id % 300)": "The limit is 20,500 coefficients",
    "y ~ tokens(wide, buckets=1000000)": "The limit is 20,500 coefficients",
    "y ~ long": "the limit is 10,000",
    "y ~ x\t2000000": "1,000,000",
}


def test_each_is_refused_under_caps(tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (120,) * 2)

    ids = np.arange(90_000)
    frame = pd.DataFrame({"y": np.sin(ids), "x": np.cos(ids), "id": ids, "wide": [[1]] * len(ids)})
    lake = write(frame.assign(long=pd.Categorical.from_codes(ids % 2, ["a", "b" * 10_001])), tmp_path / "rows.parquet")
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, lake], input="\n".join(CAUSES), capture_output=True, text=True, preexec_fn=cap
    )
    assert done.stderr == ""
    for cause, message in zip(CAUSES.values(), done.stdout.splitlines(), strict=True):
        assert cause in message


def test_too_many_files(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FILES", 2)
    for number in range(3):
        write(frame, tmp_path / f"{number}.parquet")
    assert "3 files, and the limit is 2" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ I(a * 2)", {"prior": ["I(a * 2)=normal(0,1)", "I(a*2)=normal(5,1)"]}, "two priors"),
        ("y ~ poly(a, 2, raw='False')", {}, "True or False"),
        ("y ~ a", {"tolerance": 10**400}, "tolerance"),
        ("y ~ a", {"tolerance": True}, "tolerance"),
        ("y ~ a", {"where": "(" * 191 + "a > 0" + ")" * 191}, "190 brackets"),
        ("y ~ a", {"where": "g not in []"}, "empty list"),
        ("y ~ I(a ** 1e999)", {}, "too large"),
        ("y ~ a", {"where": "a b" * 50_000}, "Cannot read"),
    ],
    ids=range(8),
)
def test_an_odd_setting_is_named_briefly(frame, formula, options, cause):
    message = refusal(frame, formula, **options)
    assert cause in message
    assert len(message) < 2_100


def test_a_dry_run_takes_any_knots(frame, tmp_path, capsys):
    path, formula = write(frame, tmp_path / "rows.parquet"), "y ~ bs(a, knots=[-1, 1.5], upper_bound=99)"
    assert main(["fit", str(path), "--formula", formula, "--family", "binomial", "--dry-run"]) == 0
