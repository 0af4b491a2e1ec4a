"""Group effects in a formula: (1 | shop), (0 + x | shop), (1 + x || shop) and (1 | region/shop)."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from passglm.model.options import Options
from passglm_workers.design.layout import Block, Design, Product
from passglm_workers.errors import InputError
from passglm_workers.expressions.expression import Expression
from passglm_workers.expressions.syntax import STRING_OR_QUOTED_NAME
from passglm_workers.families import Family

PLAIN_FAMILIES = (
    "the binomial family with a logit, probit or cloglog link, poisson with a log link, or gaussian with the identity"
)
_LARGEST_EFFECT = {True: 1e5, False: 20.0}


def split_groups(formula: str) -> tuple[str, list[tuple[str, str, str]]]:
    """The formula without them, and each one's left side, bar and right side. formulaic has no grammar for them."""
    plain = STRING_OR_QUOTED_NAME.sub(lambda match: "_" * len(match[0]), formula)
    found, kept, done = [], "", 0
    for start, bar, end in _bracketed_bars(plain):
        before, after = plain[:start].rstrip(), plain[end + 1 :].lstrip()
        if re.search(r"[\w.]$", before) or "~" not in before:  # a function's argument
            continue
        if before[-1] not in "+~" or after[:1] not in ("", "+", "-"):
            raise InputError(f"In {formula!r}, a group effect must be a term of its own, as in 'y ~ x + (1 | shop)'.")
        double = plain[bar + 1] == "|"
        found.append((formula[start + 1 : bar], "|" * (1 + double), formula[bar + 1 + double : end]))
        kept, done = kept + formula[done : len(before) - 1] + "~ 1" * (before[-1] == "~"), end + 1
    return kept + formula[done:], found


def _bracketed_bars(plain: str) -> Iterator[tuple[int, int, int]]:
    depth, start, bar = 0, 0, None
    for match in re.finditer(r"[()|]", plain):
        depth += {"(": 1, ")": -1, "|": 0}[match[0]]
        if (match[0], depth) == ("(", 1):
            start, bar = match.start(), None
        elif (match[0], depth) == ("|", 1):
            bar = bar or match.start()
        elif (match[0], depth) == (")", 0) and bar:
            yield start, bar, match.start()


def group_blocks(formula: str, products: Callable[[str], list[Product]]) -> list[Block]:
    """Each is named as its scale is: shop for intercepts, and x|shop for slopes."""
    blocks: dict[tuple[frozenset[Expression], ...], Block] = {}
    for left, bar, right in split_groups(formula)[1]:
        if left.strip() in ("", "0", "-1") or not re.search(r"[^\s\d+]", right):
            raise InputError(f"({left}{bar}{right}) needs an effect and a column, as in (1 | shop) or (0 + x | shop).")
        slopes = products(left)
        if len(slopes) > 1 and bar == "|":
            raise InputError(
                f"({left}|{right}) asks for correlated effects, which are not supported. For independent ones write "
                f"({left}||{right}), or a slope alone as (0 + x |{right})."
            )
        for grouping in products(f"0 + {right}"):
            for values in slopes:
                name = "|".join(":".join(each.text for each in side) for side in (values, grouping) if side)
                block = Block(name, tuple(replace(each, as_factor=True) for each in grouping), values, True)
                blocks.setdefault((frozenset(values), frozenset(grouping)), block)
    return list(blocks.values())


def require_supported(options: Options, family: Family) -> None:
    if options.method != "auto" or options.errors != "model":
        raise InputError("Group effects need the default method and model errors. Remove --method and --errors.")
    if not is_plain(family):
        raise InputError(f"Group effects need {PLAIN_FAMILIES}.")


def is_plain(family: Family) -> bool:
    return (not family.parameter or family.quadratic) and not family.link.is_restricted


def refuse_lone_rows(design: Design, term: Block, levels: int, rows: int) -> None:
    if design.family.has_dispersion and levels == rows and not term.values:
        raise InputError(f"Each level of {term.name!r} has one row, so its effects are the noise. Remove the term.")


def refuse_giveaway(design: Design, term: str, typical_effect: float) -> None:
    """The effect is on the linear predictor, and over the noise if there is a dispersion."""
    if typical_effect > _LARGEST_EFFECT[design.family.quadratic]:
        raise InputError(
            f"The levels of {term!r} give {design.response_text!r} away: it hardly varies within them, so their scale "
            "has no bound. Remove the term, or fit one row for each level."
        )
