"""The commands and their options."""

import argparse
from collections.abc import Callable
from typing import Any

import passglm
from passglm.cli import commands as handlers
from passglm.model.options import DEGREE, RADIUS, Options

_FAMILIES = "binomial, poisson, negative_binomial, gaussian, gamma, inverse_gaussian, tweedie, huber, student_t, cauchy"
_FIT = "a saved fit, or a job's out or file"
_SOURCE = "a Parquet file, folder or glob, or a table; a path or URI"

Add = Callable[..., Any]


class _Once(argparse.Action):
    """argparse would let a second --where replace the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if getattr(namespace, self.dest, self.default) not in (self.default, values):
            raise argparse.ArgumentError(self, "takes one value, and was given two")
        setattr(namespace, self.dest, values)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="passglm", description=passglm.__doc__)
    parser.add_argument("--version", action="version", version=f"passglm {passglm.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(handler: Callable[..., None], purpose: str, example: str, *groups: Callable[[Add], None]) -> Add:
        """An option that is not given is left out, and keeps the default that Python and job files have."""
        name = handler.__name__
        own = commands.add_parser(
            name, help=purpose, description=purpose, epilog=f"example: passglm {name} {example}",
            argument_default=argparse.SUPPRESS,
        )  # fmt: skip
        own.register("action", None, _Once)
        own.set_defaults(handler=handler, as_json=False)
        own.add_argument("--json", dest="as_json", action="store_true", help="print JSON in place of the table")
        for group in groups:
            group(own.add_argument)
        return own.add_argument

    fitting = _fitting, _lake, _date, _scheduler
    example = "lake/ --formula 'claims ~ age + region' --family poisson --offset 'log(exposure)'"
    add = command(handlers.fit, "fit a model to a lake", example, _model, *fitting, _dry_run)
    add("--by", metavar="COL", help="fit a model for each value of this column, in the same reads")
    add("source", nargs="+", metavar="SOURCE", help=_SOURCE)

    command(handlers.demo, "fit the bundled flights data", "--out fit/", *fitting, _dry_run)

    purpose = "run a job file, reading only what changed"
    add = command(handlers.run, purpose, "nightly.toml", _date, _scheduler, _dry_run, _relearn)
    add("job", metavar="JOB.toml", help="its keys are the options of fit, with source and state")

    add = command(handlers.history, "show a job's runs, and what moved", "nightly.toml", _endpoint)
    add("folder", metavar="OUT", help="the job's out, or its file")
    add("--last", type=int, default=30, metavar="N", help="the runs to show (default %(default)s)")

    scoring = _lake, _date, _scheduler, _unseen
    add = command(handlers.predict, "score a lake into Parquet files", "fit/ lake/ --out scores/ --keep id", *scoring)
    add("fit", metavar="FIT", help=_FIT)
    add("source", nargs="+", metavar="SOURCE", help=_SOURCE)
    add("--out", required=True, metavar="DIR", help="a new or empty folder, or one with earlier predictions")
    add("--keep", action="append", metavar="COL", help="a column to copy beside the predictions; repeatable")
    add("--level", type=float, metavar="SHARE", help="what the interval holds (default 0.9)")
    add("--scale", metavar="KIND", help="response, or link for the linear predictor")
    add("--interval", metavar="KIND", help="mean, or observation for a new response")

    purpose, example = "measure fits on a lake, side by side", "fit/ lake/ --against other/ --by region"
    add = command(handlers.evaluate, purpose, example, *scoring)
    add("fit", metavar="FIT", help=_FIT)
    add("source", nargs="+", metavar="SOURCE", help=f"{_SOURCE}; further fits may come first")
    add("--against", action="append", metavar="FIT", help="another fit, for the same rows; repeatable")
    add("--by", action="append", metavar="COL", help="actual against expected by a column or expression; repeatable")

    add = command(handlers.report, "write one HTML page about a fit", "fit/ --out report.html", *scoring, _segment)
    add("fit", metavar="FIT", help=_FIT)
    add("source", nargs="*", metavar="SOURCE", help="the rows for calibration; by default the fit's own lake")
    add("--out", default="report.html", metavar="FILE", help="(default %(default)s)")

    purpose = "write the rating table as .csv or .parquet, or the draws as .nc for ArviZ"
    add = command(handlers.export, purpose, "fit/ rates.csv", _endpoint, _segment)
    add("fit", metavar="FIT", help=_FIT)
    add("file", metavar="FILE")
    add("--level", type=float, metavar="SHARE", help="what the intervals hold (default 0.9)")

    command(handlers.show, "print a saved fit", "fit/", _endpoint, _segment)("fit", metavar="FIT", help=_FIT)
    add = command(handlers.sample, "write a lake to try things on", "policies lake/", _endpoint)
    add("name", metavar="NAME", help="flights, or the simulated policies or clicks")
    add("out", metavar="DIR")

    purpose, example = "hand a job to a cluster, and print its id", "nightly.toml --scheduler tcp://head:8786"
    add = command(handlers.submit, purpose, example, _model, *fitting, _relearn)
    add(
        "source", nargs="+", metavar="JOB.toml|SOURCE", help="a job file, or sources with --formula, --family and --out"
    )
    add("--state", metavar="DIR", help="keep summaries here, so that the job can resume")
    add("--wait", dest="waits", action="store_true", help="then wait for the result")

    add = command(handlers.status, "show one submitted job, or all", "--scheduler tcp://head:8786", _scheduler)
    add("job", nargs="?", default=None, metavar="ID")
    add = command(handlers.wait, "wait for a submitted job, and print its fit", "3f9a1c2e", _scheduler)
    add("job", metavar="ID")
    add("--timeout", type=float, metavar="SECONDS", help="then exit with status 75, while the job goes on")
    command(handlers.cancel, "stop a submitted job", "3f9a1c2e", _scheduler)("job", metavar="ID")
    return parser


def _model(add: Add) -> None:
    add("--formula", metavar="F", help="such as 'y ~ x + log(z) + g'")
    add("--family", metavar="NAME", help=_FAMILIES)
    add("--link", metavar="NAME", help="by default R's; also probit, cloglog, log, sqrt and others")
    add("--offset", metavar="EXPR", help="added to the linear predictor, such as 'log(exposure)'")
    add("--weights", metavar="COL", help="prior weights, as in R's glm")
    add("--trials", metavar="COL", help="binomial: the trials of which the response counts the successes")
    add("--power", type=float, metavar="P", help="tweedie: the variance power (default 1.5)")
    add("--df", type=float, metavar="N", help="student_t: the degrees of freedom (default 4)")
    add("--allow-missing", action="store_true", help="fit even if null predictors drop most rows")


def _fitting(add: Add) -> None:
    add("--prior", action="append", metavar="[NAME=]DIST", help="such as flat or 'x=cauchy(0,2.5)'; repeatable")
    add("--errors", metavar="KIND", help="model, quasi, robust or cluster:COL")
    add("--method", metavar="NAME", help="auto, or one paper's method: chebyshev or isgd")
    add("--degree", type=int, metavar="M", help=f"of the chebyshev polynomial (default {DEGREE})")
    add("--radius", type=float, metavar="R", help=f"the chebyshev interval is [-R, R] (default {RADIUS:g})")
    add("--step", type=float, metavar="SIZE", help="the starting step of the isgd chains (default 1 / columns)")
    add(
        "--tolerance", type=float, metavar="SD", help="the most error in a mode, in posterior sd (default 0.05; isgd 1)"
    )
    add("--draws", type=int, metavar="N", help=f"the least draws (default {Options.draws})")
    add("--witnesses", type=int, metavar="N", help="rows kept to check the approximation (default up to 200000)")
    add("--seed", type=int, metavar="N", help=f"seeds every random step (default {Options.seed})")
    add("--out", metavar="DIR", help="save the fit in this folder, or at this URI")


def _lake(add: Add) -> None:
    add("--where", metavar="EXPR", help="keep the rows for which this holds, such as 'exposure > 0'")
    add("--table-version", metavar="V", help="a Delta version, or an Iceberg snapshot, tag or branch")
    add("--require-success", action="store_true", help="take only the partitions that have a _SUCCESS file")
    _endpoint(add)


def _endpoint(add: Add) -> None:
    add("--endpoint", metavar="URL", help="an S3-compatible server, such as http://localhost:8333")


def _date(add: Add) -> None:
    add("--date", metavar="DAY", help="what today() is in the filter, such as 2027-01-31")


def _scheduler(add: Add) -> None:
    add("--scheduler", metavar="ADDRESS", help="a Dask scheduler; by default PASSGLM_SCHEDULER, or local threads")


def _unseen(add: Add) -> None:
    add("--unseen", metavar="KIND", help="a level that the fit has not seen: error (default), null or reference")


def _segment(add: Add) -> None:
    add("--segment", metavar="LABEL", help="of fits made with --by, the one to take")


def _dry_run(add: Add) -> None:
    add("--dry-run", action="store_true", help="print the plan, and read no rows")


def _relearn(add: Add) -> None:
    add("--relearn", action="store_true", help="start afresh, with new reference levels, knots and cuts")
