"""From the user's formula to a design. formulaic parses it and chooses the contrasts; it evaluates none of it."""

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import formulaic
import pandas as pd

from passglm.lake.lake import Lake
from passglm.model.family import build_family
from passglm.model.groups import group_blocks, require_supported, split_groups
from passglm.model.options import Options
from passglm.model.parsing import bare_names, parse_formula
from passglm.model.transforms import RESPONSE, Surveyor, Transforms
from passglm_workers.design.layout import MAX_COEFFICIENTS, NARROW_COEFFICIENTS, Block, Design, Label, Product
from passglm_workers.errors import InputError
from passglm_workers.expressions.expression import Expression
from passglm_workers.expressions.tree import Operation, columns_of
from passglm_workers.families import Family
from passglm_workers.reading.columns import NUMERIC, Column, Kind

INTERCEPT = "Intercept"


@dataclass(frozen=True)
class Term:
    name: str
    factors: Product
    #: The term's coefficients come in these parts. Each lists its factors, and whether each omits its reference.
    parts: tuple[tuple[tuple[Expression, bool], ...], ...]
    #: Its block in the design if it has a categorical factor, and else its dense column.
    block: int | None
    column: int | None


@dataclass(frozen=True)
class Written:
    """The model as it was parsed, before any transform has learned."""

    #: The response and any offset, weights and trials. Each is the sum of its parts.
    roles: dict[str, list[Expression]]
    terms: list[Product]
    groups: list[Block]
    #: What splits the rows into segments, if anything does.
    by: list[Expression]

    @property
    def factors(self) -> list[Expression]:
        products = (*self.terms, *(block.values + block.factors for block in self.groups))
        return list(dict.fromkeys(factor for product in products for factor in product))


@dataclass(frozen=True)
class Model:
    design: Design
    terms: tuple[Term, ...]
    #: The label that a text response counts as 1.
    success: str | None
    #: What each transform learned, by its text.
    learned: dict[str, dict[str, Any]]
    #: The reference levels that each factor has had in earlier runs, the first one first.
    references: dict[str, list[Label]]
    written: Written

    def holding(self, integrated: str | None, most_coefficients: int = NARROW_COEFFICIENTS) -> "Model":
        """With that term of group effects, and no other, out of the columns."""
        design = self.design
        chosen = next((each for each in design.terms_with_factors if each.name == integrated and each.pooled), None)
        order = {each.name: number for number, each in enumerate(self.written.groups, 1)}
        blocks = [each for each in design.terms_with_factors if each is not chosen]
        blocks.sort(key=lambda each: (*_place(each), each.pooled and order[each.name]))
        terms = tuple(
            term if term.block is None else replace(term, block=blocks.index(design.blocks[term.block]))
            for term in self.terms
        )
        design = replace(design, blocks=tuple(blocks), integrated=chosen, most_coefficients=most_coefficients)
        return replace(self, design=design, terms=terms)


def require_known_columns(formula: str, lake: Lake) -> None:
    """A name after a minus sign is gone once the formula is parsed, so a mistake in it would pass."""
    formula, _ = split_groups(formula)
    parse_formula(formula, lake.dot_columns)
    for name in bare_names(formula):
        lake.require_column(name)


def build_model(
    options: Options,
    lake: Lake,
    surveyor: Surveyor,
    learned: dict[str, dict[str, Any]] | None = None,
    references: dict[str, list[Label]] | None = None,
) -> Model:
    family, written = build_family(options), _written(options, lake)
    if written.groups:
        require_supported(options, family)
    cluster = [Expression.of_column(options.cluster)] if options.cluster else []
    roles = (part for parts in written.roles.values() for part in parts)
    used = [*roles, *cluster, *written.factors]
    columns = {name: lake.column(name) for each in (*used, *written.by, lake.where) if each for name in each.columns}
    for each in (*cluster, *written.by):
        each.kind(columns)
    model, required = (
        model_from(family, written, columns, surveyor, learned or {}, references or {}),
        required_columns(used),
    )
    _require_room_for_tokens(model.design, options)
    return replace(model, design=replace(model.design, required=required, where=lake.where, cluster=options.cluster))


def model_from(
    family: Family,
    written: Written,
    columns: dict[str, Column],
    surveyor: Surveyor,
    learned: dict[str, dict[str, Any]],
    references: dict[str, list[Label]],
) -> Model:
    """Its design drops no row yet."""
    roles, factors = {role: reduce(_sum, parts) for role, parts in written.roles.items()}, written.factors
    response = roles["response"]
    labelled = family.highest == 1 and "trials" not in roles and response.kind(columns) is Kind.TEXT
    _require_usable({**roles, "response": None} if labelled else dict(roles), factors, columns)
    _require_tokens_alone(written)
    if not response.columns:
        raise InputError(f"The response {response.text!r} names no column. Write the formula as 'y ~ x'.")
    if any(product == (response,) for product in written.terms):
        raise InputError(f"The response {response.text!r} is also a predictor. Remove it from the right of the ~.")

    transforms = Transforms([*roles.values(), *factors, *written.by], response if labelled else None, surveyor, learned)
    roles = {role: transforms.single(expression) for role, expression in roles.items()}
    outcomes = transforms.learned[RESPONSE] if labelled else {}
    if labelled:
        success = Operation("success", (roles["response"].tree,), (*outcomes.items(),))
        roles["response"] = Expression(response.text, success)
    terms, numerics, blocks = _terms(
        written.terms, [_resolved(each, transforms, columns) for each in written.groups], transforms, columns
    )
    offset, weights, trials = map(roles.get, ("offset", "weights", "trials"))
    by = next(map(transforms.single, written.by), None)
    design = Design(family, roles["response"], offset, weights, numerics, blocks, columns, (), trials, by=by)
    return Model(design, terms, outcomes.get("success"), transforms.learned, references, written)


def _require_tokens_alone(written: Written) -> None:
    joined = [product for product in written.terms if len(product) > 1] + [
        each.factors + each.values for each in written.groups
    ]
    for factor in (factor for product in joined for factor in product if factor.is_tokens):
        raise InputError(f"{factor.text!r} must be a term of its own, in no interaction or group effect.")


def _require_room_for_tokens(design: Design, options: Options) -> None:
    lists = design.blocks[design.coded_blocks :]
    if lists and options.method != "auto":
        raise InputError("tokens() needs the default method. Remove --method.")
    buckets = [block.factors[0].buckets or 0 for block in lists]
    if (columns := 1 + len(design.numerics) + sum(buckets)) > MAX_COEFFICIENTS:
        largest = lists[buckets.index(max(buckets))]
        raise InputError(
            replace(design, most_coefficients=MAX_COEFFICIENTS).too_many_levels(largest, max(buckets), columns)
        )


def required_columns(expressions: Iterable[Expression]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for each in expressions for name in columns_of(each.tree, required=True)))


def _resolved(group: Block, transforms: Transforms, columns: dict[str, Column]) -> Block:
    for slope in group.values:
        if slope.is_categorical(columns):
            raise InputError(f"The slope {slope.text!r} is a factor. For an effect in each pair, write (1 | a:b).")
    factors, values = (tuple(map(transforms.single, each)) for each in (group.factors, group.values))
    return replace(group, factors=factors, values=values)


def _sum(left: Expression, right: Expression) -> Expression:
    return Expression(f"{left.text} + {right.text}", Operation("+", (left.tree, right.tree)))


def _written(options: Options, lake: Lake) -> Written:
    def is_offset(product: Product) -> bool:
        return len(product) == 1 and isinstance(product[0].tree, Operation) and product[0].tree.symbol == "offset"

    formula, groups = (
        split_groups(options.formula)[0],
        group_blocks(options.formula, lambda side: parse_formula(f"y ~ {side}", [])[1]),
    )
    response, products = parse_formula(formula, lake.dot_columns)
    given = {role: getattr(options, role) for role in ("trials", "weights", "offset")}
    roles = {"response": [response]} | {
        role: [lake.expression(text)] for role, text in given.items() if text is not None
    }
    for (term,) in filter(is_offset, products):
        roles.setdefault("offset", []).append(Expression.parse(term.text.removeprefix("offset(").removesuffix(")")))
    taken = {options.cluster, *(column for parts in roles.values() for part in parts for column in part.columns)}
    by = [] if options.by is None else [_split(options.by, lake)]
    taken |= {column for each in by for column in each.columns}
    taken |= {column for group in groups for factor in group.factors for column in factor.columns}
    _, products = parse_formula(formula, [column for column in lake.dot_columns if column not in taken])
    products = [product for product in products if not is_offset(product)]
    if not products:
        raise InputError("The formula has an offset and no term. Give it an intercept.")
    return Written(roles, products, groups, by)


def _split(text: str, lake: Lake) -> Expression:
    names = {name.strip() for name in re.split("[,:]", text)}
    if text not in lake.column_names and len(names) > 1 and names <= set(lake.column_names):
        raise InputError(f"--by takes one column, and {text!r} has several. Join them into one in the lake.")
    if not text.strip() or not (by := lake.expression(text)).columns:
        raise InputError(f"--by needs a column, and {text!r} names none.")
    return by


def _require_usable(roles: dict[str, Expression | None], factors: list[Expression], columns: dict[str, Column]) -> None:
    for role, expression in roles.items():
        if expression and (expression.kind(columns) not in NUMERIC or expression.as_factor):
            advice = (
                "compare it with a label, as in I(status == 'paid') ~ x" if role == "response" else "store it as one"
            )
            raise InputError(
                f"{expression.text!r} is text, a time or a factor, but the {role} must be a number: {advice}."
            )
    for factor in factors:
        if isinstance(factor.tree, str):
            raise InputError(f"{factor.text!r} is a label and not a column. Put a column's name in `backticks`.")
        if factor.kind(columns) is Kind.TIME:
            raise InputError(
                f"{factor.text!r} is a time, of the type {columns[factor.columns[0]].type_name}. "
                f"Use C(month({factor.text})), "
                f"weekday(), hour() or year(), or leave it out (after a '.', write '- `{factor.text}`')."
            )


def _terms(
    written: list[Product], groups: list[Block], transforms: Transforms, columns: dict[str, Column]
) -> tuple[tuple[Term, ...], tuple[Product, ...], tuple[Block, ...]]:
    """The terms, and the design's numeric columns and blocks. A spline gives a term of its name for each column."""
    coded_terms = (product for product in written if not any(factor.is_tokens for factor in product))
    with_factors = {product: block for product in coded_terms if (block := _block(product, columns)).factors}
    choices = {factor: transforms.columns(factor) for product in written for factor in product}
    if sum(math.prod(len(choices[factor]) for factor in product) for product in written) > NARROW_COEFFICIENTS:
        raise InputError(f"The formula's splines give more than {NARROW_COEFFICIENTS:,} coefficients. Use fewer.")
    expanded = []
    for product, parts in zip(written, _contrasts(written, with_factors, columns), strict=True):
        for chosen in itertools.product(*(choices[factor] for factor in reversed(product))):
            column = dict(zip(product, reversed(chosen), strict=True))
            own_parts = tuple(tuple((column[factor], reduced) for factor, reduced in part) for part in parts)
            expanded.append((_name(product), chosen[::-1], own_parts))
    products = [product for _, product, _ in expanded]
    blocks = {product: block for product in products if (block := _block(product, columns)).factors}
    coded = sorted([*blocks.values(), *groups], key=_place)
    numerics = tuple(product for product in products if product and product not in blocks)
    block_of = {product: coded.index(block) for product, block in blocks.items()}
    column_of = {product: number for number, product in enumerate(((), *numerics))}
    terms = (Term(name, each, parts, block_of.get(each), column_of.get(each)) for name, each, parts in expanded)
    return tuple(terms), numerics, tuple(coded)


def _place(block: Block) -> tuple[bool, bool]:
    return block.is_listed, not block.values


def _name(product: Product) -> str:
    return ":".join(factor.text for factor in product) or INTERCEPT


def _block(product: Product, columns: dict[str, Column]) -> Block:
    factors = tuple(factor for factor in product if factor.is_categorical(columns))
    return Block(_name(product), factors, tuple(factor for factor in product if factor not in factors))


def _contrasts(
    products: list[Product], blocks: dict[Product, Block], columns: dict[str, Column]
) -> list[tuple[tuple[tuple[Expression, bool], ...], ...]]:
    """formulaic codes an empty frame whose columns have made-up names, so none of the user's text reaches it."""
    parts: dict[Product, tuple[tuple[tuple[Expression, bool], ...], ...]]
    parts = {product: (tuple((factor, False) for factor in product),) for product in products}
    margins = {frozenset(block.values) for block in blocks.values()}
    relevant = [product for product in products if product in blocks or frozenset(product) in margins]
    if blocks:
        factors = dict.fromkeys(factor for product in relevant for factor in product)
        alias = {factor: f"f{number}" for number, factor in enumerate(factors)}
        original = {name: factor for factor, name in alias.items()}
        levels, numbers = pd.Categorical([], categories=["a", "b"]), pd.array([], dtype=float)
        frame = pd.DataFrame({alias[factor]: levels if factor.is_categorical(columns) else numbers for factor in alias})
        terms = [":".join(alias[factor] for factor in product) or "1" for product in relevant]
        matrix = formulaic.Formula(terms, _ordering="none").get_model_matrix(frame, output="numpy")
        for product, coded in zip(relevant, matrix.model_spec.structure, strict=True):
            parts[product] = tuple(
                tuple((original[scoped.factor.expr], scoped.reduced) for scoped in part.factors)
                for part in coded.scoped_terms
            )
    return [parts[product] for product in products]
