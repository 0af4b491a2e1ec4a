"""From a formula's text to its terms. formulaic parses it, and evaluates none of it."""

import functools
from collections.abc import Sequence

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import ASTNode, Factor, Token

from passglm_workers.design.layout import NARROW_COEFFICIENTS, Product
from passglm_workers.errors import InputError, one_line
from passglm_workers.expressions.expression import Expression
from passglm_workers.expressions.syntax import STRING_OR_QUOTED_NAME, require_shallow, too_deep

#: Products that expanding a formula may form, repeats included: (a + b + c)**3 forms 27.
MAX_PRODUCTS = 100_000
# formulaic counts the brackets inside a label too, so others stand in for them while it parses.
_BRACKETS = "()[]{}", "\u27ec\u27ed\u27e6\u27e7\u2983\u2984"
_MASK, _UNMASK = str.maketrans(*_BRACKETS), str.maketrans(*reversed(_BRACKETS))
# On stray brackets and operators, formulaic raises more than its own errors.
_UNREADABLE = (
    FormulaicError,
    SyntaxError,
    ValueError,
    MemoryError,
    StopIteration,
    AttributeError,
    LookupError,
    TypeError,
)
_STRAY_BAR = "The formula {!r} has a | outside I(). Put a group effect in brackets, as in '+ (1 | shop)'."


def parse_formula(text: str, dot_columns: Sequence[str]) -> tuple[Expression, list[Product]]:
    """The response, and the factors of each term. The intercept has none."""
    response, products = _parse(text, tuple(dot_columns))
    return response, list(products)


def bare_names(formula: str) -> list[str]:
    return [each.token for each in tokenize(_masked(formula)) if each.kind is Token.Kind.NAME and each.token != "."]


@functools.lru_cache(4)
def _parse(text: str, dot_columns: tuple[str, ...]) -> tuple[Expression, list[Product]]:
    _require_small(text, len(dot_columns))
    try:
        formula = formulaic.Formula.from_spec(_masked(text), context={"__formulaic_variables_available__": dot_columns})
    except RecursionError:
        raise too_deep() from None
    except _UNREADABLE as error:
        if "`|`" in str(error):
            raise InputError(_STRAY_BAR.format(text)) from None
        raise InputError(
            f"Cannot read the formula {text!r}: {one_line(error)}. Write it as 'y ~ x + g', with any unusual name "
            "in `backticks`."
        ) from None
    left, right = getattr(formula, "lhs", None), getattr(formula, "rhs", None)
    if not (isinstance(left, formulaic.SimpleFormula) and len(left) == 1 and len(left[0].factors) == 1):
        raise InputError(f"The formula {text!r} needs one response on the left of a ~, as in 'y ~ x + g'.")
    if not isinstance(right, formulaic.SimpleFormula):
        raise InputError(_STRAY_BAR.format(text))
    if not len(right):
        raise InputError("The formula needs an intercept or a term that is no group effect. Remove its 0 or -1.")
    _require_few_terms(len(right))
    products = [() if term == "1" else tuple(map(_expression, term.factors)) for term in right]
    return _expression(left[0].factors[0]), products


def _masked(formula: str) -> str:
    return STRING_OR_QUOTED_NAME.sub(lambda match: match[0].translate(_MASK) if match[1] is None else match[0], formula)


def _expression(factor: Factor) -> Expression:
    if factor.eval_method is Factor.EvalMethod.LITERAL:
        raise InputError(f"The number {factor.expr} cannot be a term. Put arithmetic inside I(), as in I(2 * x).")
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        return Expression.of_column(factor.expr)
    return Expression.parse(factor.expr.translate(_UNMASK))


def _require_small(text: str, dot_columns: int) -> None:
    """Before formulaic expands it: 30 factors joined by * are a billion terms."""
    require_shallow(text)
    try:
        nodes = [DefaultFormulaParser().get_ast(_masked(text))]
    except (*_UNREADABLE, RecursionError):
        return  # the parse itself says why
    for node in nodes:
        nodes += node.args if isinstance(node, ASTNode) else ()
    # formulaic takes the square of their number to add them up.
    _require_few_terms(1 + sum(isinstance(node, ASTNode) and node.operator.symbol == "+" for node in nodes))
    sizes: dict[int, float] = {}
    for node in reversed(nodes):
        sizes[id(node)] = (
            _size(node, [sizes[id(each)] for each in node.args], dot_columns) if isinstance(node, ASTNode) else 1
        )
        if sizes[id(node)] > MAX_PRODUCTS:
            raise InputError(
                f"The formula multiplies out to more than {MAX_PRODUCTS:,} products, and can have "
                f"{NARROW_COEFFICIENTS:,} terms. Write fewer interactions."
            )
        if isinstance(node, ASTNode) and node.operator.symbol in ("**", "^") and _is_one_term(node.args[0]):
            raise InputError(
                "In a formula a power crosses terms, so that of a single term would change nothing. Put arithmetic "
                "inside I(), as in I(x**2)."
            )


def _is_one_term(node: object) -> bool:
    return not isinstance(node, ASTNode) or (node.operator.symbol == ":" and all(map(_is_one_term, node.args)))


def _require_few_terms(count: int) -> None:
    if count > NARROW_COEFFICIENTS:
        raise InputError(f"The formula has {count:,} terms, and the limit is {NARROW_COEFFICIENTS:,}.")


def _size(node: ASTNode, sizes: list[float], dot_columns: int) -> float:
    match node.operator.symbol, sizes:
        case ".", _:
            return dot_columns
        case ":", [left, right]:
            return left * right
        case "*", [left, right]:
            return left * right + left + right
        case "**" | "^", [left, _]:
            written = str(getattr(node.args[1], "token", ""))
            power = int(written[:9]) if written.isdecimal() else 1
            return max(left ** min(power, 20), power)
    return sum(sizes)
