"""One HTML file about a fit, which needs nothing else."""

import base64
import itertools
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import jinja2

from passglm.explain import plots
from passglm.explain.effects import Effects
from passglm.results.table import RATIOS, estimates, facts
from passglm_workers.errors import InputError

if TYPE_CHECKING:
    from passglm.results.fit import Fit

# Terms that are plotted, and the coefficients up to which a term's table starts open.
_MOST_PLOTS, _OPEN = 40, 30
# Of one term of group effects, in its table.
_MOST_LEVELS = 5_000
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("passglm.explain", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters["figure"] = lambda value, form=".4g": "" if value is None else format(value, form)


def render_report(
    fit: "Fit", effects: Effects, evaluation: dict[str, Any] | None, basis: str, runs: Sequence[dict[str, Any]]
) -> str:
    """`basis` says which rows were evaluated, or why none were."""
    record, table = fit.to_dict(), fit.coefficients
    everything, (head, foot) = [*record["coefficients"].values(), *record["parameters"].values()], facts(record)
    slowest = min(range(len(everything)), key=lambda place: everything[place]["ess"])
    terms = sorted(effects.terms, key=lambda term: -record["terms"].get(term, {"chi2": 0})["chi2"])
    return _TEMPLATES.get_template("report.html").render(
        record=record,
        head=head,
        foot=foot,
        ratio=RATIOS.get(record["link"]),
        terms=list(_terms(record, effects)),
        effects=list(_effect_plots(terms[:_MOST_PLOTS], effects, record["link"])),
        unplotted=max(len(terms) - _MOST_PLOTS, 0),
        coefficient_plot=_image(plots.coefficients(table, plots.MOST_ROWS)),
        groups=[
            (name, own, _image(plots.coefficients(own, plots.MOST_ROWS, f"Group effects of {name}")))
            for name, own in fit.groups.items()
        ],
        most_levels=_MOST_LEVELS,
        is_wide=fit.covariance is None,
        basis=basis,
        evaluation=evaluation and next(iter(evaluation["fits"].values())),
        calibration_plot=evaluation and _image(plots.calibration(evaluation["fits"])),
        chain_plot=record["chains"] and _image(plots.chains(record["chains"])),
        least_ess=everything[slowest]["ess"],
        most_rhat=max(each["rhat"] for each in everything),
        trace_plot=_image(plots.trace(fit.names[slowest], fit.draws[:, :, slowest])),
        runs=runs,
        history_plot=len(runs) > 1 and _image(plots.history(runs, table["se"])),
    )


def _effect_plots(terms: Sequence[str], effects: Effects, link: str) -> Any:
    for term in terms:
        with suppress(InputError):  # too many combinations, or no known values
            yield term, _image(plots.effect(term, effects.effect(term, {}, 0.9), link))


def _terms(record: dict[str, Any], effects: Effects) -> Any:
    """Single coefficients share a table."""
    term_of = effects.term_of
    named = [(term_of[name], name, values) for name, values in record["coefficients"].items()]
    named += [("", name, values) for name, values in record["parameters"].items()]
    rows = [
        (term if record["terms"].get(term, {"df": 1})["df"] > 1 else "", _row(name, values, prior, record))
        for (term, name, values), prior in zip(named, record["priors"].values(), strict=True)
    ]
    for term, own in itertools.groupby(sorted(rows, key=lambda row: bool(row[0])), lambda row: row[0]):
        table = [row for _, row in own]
        yield {"name": term, "rows": table, "open": len(table) <= _OPEN, "test": record["terms"].get(term)}


def _row(name: str, values: dict[str, float], prior: str, record: dict[str, Any]) -> dict[str, Any]:
    ratio = record["ratios"].get(name, {}).get("mode") if "mode" in values else None
    return {
        "name": name,
        "numbers": estimates(values, ("mean", "sd", "q05", "q95")),
        "ratio": ratio,
        "ess": values["ess"],
        "rhat": values["rhat"],
        "prior": prior,
    }


def _image(figure: plots.Plot) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the reader's browser has the fonts
        return f"data:image/svg+xml;base64,{base64.b64encode(figure.rendered('svg')).decode()}"
