"""What can be asked of a model only once every row has been read."""

from passglm.model.coding import Coding
from passglm.model.formula import Model
from passglm.model.options import Options
from passglm.model.priors import parse_priors, require_known_names, subjects_of
from passglm_workers.design.encoding import Dropped
from passglm_workers.design.layout import Design
from passglm_workers.errors import InputError, suggestion
from passglm_workers.summaries.summary import Tally


def require_fitting(options: Options, model: Model, coding: Coding, tally: Tally, parameter: str | None) -> None:
    if not model.design.by:  # another segment may have what this one lacks
        require_known_names(parse_priors(options.priors), subjects_of(coding), parameter)
    if not model.references:  # they were there in an earlier run
        _require_chosen_levels(coding)
    if not options.allow_missing:
        _refuse_mostly_missing(model.design, tally)


def no_rows_left(dropped: Dropped) -> InputError:
    causes = ", ".join(
        "by the filter" if cause == "where" else f"{count:,} for {cause} {name!r}"
        for (cause, name), count in dropped.most_common()
    )
    return InputError(
        f"No row is left to fit: all were dropped ({causes.replace('zero_weight', 'zero weight')}). "
        "Check any filter, and leave out or fill() the columns that are missing."
    )


def _refuse_mostly_missing(design: Design, tally: Tally) -> None:
    roles = (design.response, design.weights, design.trials)
    others = {column for role in roles if role for column in role.columns}
    counts = {
        name: rows for (cause, name), rows in tally.dropped.most_common() if cause == "missing" and name not in others
    }
    if sum(counts.values()) > tally.rows:
        worst, lost = next(iter(counts)), sum(counts.values())
        raise InputError(
            f"Null predictors would drop {lost:,} of {lost + tally.rows:,} rows, most of them for {worst!r}. Leave "
            f"that column out, write fill({worst}, VALUE), or pass --allow-missing to fit the rows that are left."
        )


def _require_chosen_levels(coding: Coding) -> None:
    for factor, labels in coding.levels.items():
        for label in factor.leading:
            if label not in labels:
                alike = [each for each in labels if str(each) == str(label)]
                advice = f"Write it as {alike[0]!r}." if alike else suggestion(str(label), map(str, labels))
                raise InputError(f"{factor.text!r} names the level {label!r}, which no row that is used has. {advice}")
