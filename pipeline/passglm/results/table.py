"""The summary table."""

from collections.abc import Sequence
from html import escape
from typing import Any

from passglm.results.text import aligned, number, paragraphs, printable, titled

_ESTIMATES = ("mode", "se", "mean", "sd", "q05", "q95")
#: What an exponentiated coefficient is, by link.
RATIOS = {"logit": "odds ratio", "log": "ratio", "cloglog": "hazard ratio"}
CAUSES = {
    "missing": "missing",
    "zero_weight": "zero weight",
    "where": "not where",
    "unpredicted": "without a prediction",
}


_MEASURES = {"null_deviance": "null", "aic": "AIC"}
_SETTINGS = ("power", "df", "offset", "weights", "trials", "success")


def render(record: dict[str, Any]) -> str:
    head, foot = facts(record)
    notes = [*foot.items(), *(("Warning", warning) for warning in record["warnings"])]
    table = aligned(_table(record))
    return paragraphs((titled(*item) for item in head.items()), table, _term_table(record), (titled(*n) for n in notes))


def render_segments(record: dict[str, Any], warnings: Sequence[str]) -> str:
    fits, rows, notes = record["segments"], [], list(warnings)
    for label, fit in fits.items():
        titles, *own = _table(fit)
        rows += [[printable(label), f"{fit['rows']:,}", *row[:-1], ""] for row in own]
        notes += [f"In {label!r}: {warning}" for warning in fit["warnings"]]
    first, _ = facts(next(iter(fits.values())))
    done = f"{len(fits):,} fitted and {len(record['failures']):,} failed, in {record['passes']:.2f} passes"
    head = {key: first[key] for key in ("Formula", "Family")} | {
        "Segments": f"{done}; {record['rows_in_no_segment']:,} rows are in none"
    }
    table = aligned([[printable(record["by"]), "rows", *titles[:-1], ""], *rows])
    return paragraphs((titled(*item) for item in head.items()), table, (titled("Warning", note) for note in notes))


def render_html(record: dict[str, Any]) -> str:
    """For a notebook."""
    (head, foot), (titles, *rows) = facts(record), _table(record)
    lines = [f"<b>{title}</b> {escape(text)}<br>" for title, text in (*head.items(), *foot.items())]
    lines += [f"<b>Warning</b> {escape(warning)}<br>" for warning in record["warnings"]]
    cells = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for tag, row in [("th", titles), *(("td", row) for row in rows)]
    )
    table = "".join(f"<tr>{row}</tr>" for row in cells)
    # The classes keep a label with dollar signs from being set as mathematics.
    scrolling = f'<div style="max-height: 32em; overflow: auto"><table>{table}</table></div>'
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(lines)}{scrolling}</div>'


def facts(record: dict[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """About the model and its rows, and about the result's accuracy."""
    sampler, error = record["sampler"], record["error_sd"]
    extras = "".join(f", {role} {record[role]}" for role in _SETTINGS if record.get(role) is not None)
    causes = [
        f"{count:,} {CAUSES[cause]} {column}"
        for cause, columns in record["dropped"].items()
        for column, count in columns.items()
    ]
    dropped = sum(count for columns in record["dropped"].values() for count in columns.values())
    head = {
        "Formula": record["formula"],
        "Family": f"{record['family']} ({record['link']}){extras}",
        **({} if record["method"] == "auto" else {"Method": record["method"]}),
        **({} if record["errors"] == "model" else {"Errors": record["errors"]}),
        **(
            {"Groups": ", ".join(f"{name} ({len(own):,} levels)" for name, own in record["groups"].items())}
            if record["groups"]
            else {}
        ),
        **({"Segment": f"{record['design']['by'][0]['text']} is {record['segment']}"} if "segment" in record else {}),
        **versions(record),
        "Rows": f"{record['rows']:,} used, {dropped:,} dropped" + (f" ({'; '.join(causes)})" if causes else ""),
    }
    foot = {
        "Deviance": f"{record['deviance']:,.10g}"
        + "".join(f", {name} {record[key]:,.10g}" for key, name in _MEASURES.items() if record[key] is not None)
        + f", dispersion {record['dispersion']:.6g}",
        "Accuracy": "error_sd "
        + ("not measured" if error is None else f"{error:.3g} (tolerance {record['tolerance']:g})")
        + f", passes {record['passes']:.2f}",
        **(_chains(record["chains"]) if record["chains"] else {}),
        **(_approximation(record["approximation"]) if "approximation" in record else {}),
        "Sampler": f"{sampler['draws']:,} draws from {sampler['walkers']} walkers, "
        + (f"{sampler['acceptance']:.0%} accepted" if "acceptance" in sampler else "by Gibbs sweeps"),
    }
    return head, foot


def versions(record: dict[str, Any]) -> dict[str, str]:
    tables = "; ".join("{source} ({format} {version})".format_map(table) for table in record["tables"])
    return {title: text for title, text in (("Table", tables), ("Date", record["date"])) if text}


def _chains(chains: dict[str, Any]) -> dict[str, str]:
    last = chains["round_ends"].index(chains["decorrelated_at"] or chains["steps"])
    outcome = "decorrelated after" if chains["decorrelated"] else "not decorrelated in"
    return {
        "Chains": f"{chains['count']} {outcome} {chains['round_ends'][last]:,} steps: "
        f"correlation {chains['correlation'][last]:.2f}, spread {chains['spread'][last]:.2g}; "
        f"halvings {', '.join(str(len(each)) for each in chains['halvings'])} in {chains['steps']:,} steps"
    }


def _approximation(series: dict[str, Any]) -> dict[str, str]:
    outside, bound = series["share_outside"], series["wasserstein"]
    fit = "degree {degree} on [-{radius:g}, {radius:g}], worst error {polynomial_error:.3g}".format_map(series)
    if bound["assumptions_hold"]:
        verdict = "Wasserstein distance at most {bound:.3g} (epsilon {epsilon:.3g}, rho {rho:.3g})".format_map(bound)
    else:
        verdict = f"The Wasserstein bound does not apply: {'; '.join(bound['failures'])}."
    return {"Series": fit if outside is None else f"{fit}, {100 * outside:.3g}% of rows outside", "Bound": verdict}


def _table(record: dict[str, Any]) -> list[list[str]]:
    ratio = [RATIOS[record["link"]]] if record["ratios"] else []
    rows = [["", *_ESTIMATES, *ratio, "ess", "rhat", "prior"]]
    named = [*record["coefficients"].items(), *record["parameters"].items()]
    for (name, values), prior in zip(named, record["priors"].values(), strict=True):
        numbers = estimates(values, _ESTIMATES)
        numbers += [f"{record['ratios'][name]['mode']:.4g}" if "mode" in values else "" for _ in ratio]
        rows.append([printable(name), *numbers, f"{values['ess']:.0f}", f"{values['rhat']:.3f}", prior])
    return rows


def estimates(values: dict[str, float], keys: Sequence[str]) -> list[str]:
    width = (values["q95"] - values["q05"]) / 3.29  # a heavy tail can leave the sd meaningless
    return [number(values[key], width) if key in values else "" for key in keys]


def _term_table(record: dict[str, Any]) -> list[str]:
    """Of the terms with several coefficients. The others' tests show in their intervals."""
    rows = [
        [printable(term), str(test["df"]), f"{test['chi2']:,.1f}", f"{test['p']:.2g}" if test["p"] else "<1e-300", ""]
        for term, test in record["terms"].items()
        if term not in record["coefficients"]
    ]
    return aligned([["Joint tests", "df", "chi2", "p", ""], *rows]) if rows else []
