"""From text to a tree."""

import ast
import datetime
import functools
import itertools
import math
import re
from typing import Any

from passglm_workers.errors import InputError, suggestion
from passglm_workers.expressions.tree import (
    COMPARISONS,
    REAL_FUNCTIONS,
    TIME_PARTS,
    Day,
    Literal,
    Name,
    Node,
    Operation,
)

#: Operations inside one another. A sum of 100 columns is 100 deep.
MAX_DEPTH = 200
#: Python's parser takes 200, of which a few are ours.
MAX_BRACKETS = 190

#: Each function's settings after its first argument, in order.
_SETTINGS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*REAL_FUNCTIONS, "abs", *TIME_PARTS, "center", "scale", "offset", "isnull"), ()),
    "fill": ("value",),
    "cut": ("bins", "right"),
    "pool": ("min_rows",),
    "tokens": ("buckets",),
    "poly": ("degree", "raw"),
    "bs": ("df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound"),
    "cr": ("df", "knots", "lower_bound", "upper_bound", "constraints"),
}
_FLAGS = ("right", "raw", "include_intercept")
_FUNCTIONS = (*_SETTINGS, "I", "C", "Q", "today", "days_ago", "months_ago")
# What R users write.
_INSTEAD = {
    "factor": "C(x)",
    "as.factor": "C(x)",
    "relevel": "C(g, Treatment('b'))",
    "cbind": "--trials",
    "ns": "cr(x, df=4, constraints='center')",
}
_MOST_AGO = {"days_ago": 36_600, "months_ago": 1_201}
_TREATMENT = ("Treatment", "contr.treatment")
_SYMBOLS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.USub: "negative",
    ast.BitAnd: "&", ast.BitOr: "|", ast.Invert: "~", ast.And: "&", ast.Or: "|", ast.Not: "~",
}  # fmt: skip
_MIRRORED = str.maketrans("<>", "><")
STRING_OR_QUOTED_NAME = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`([^`]*)`""")


def parse(text: str, today: datetime.date | None = None) -> tuple[Node, tuple[Literal, ...] | None]:
    """The tree, and for C(...) the levels that it puts first."""
    require_shallow(text)
    source = STRING_OR_QUOTED_NAME.sub(lambda match: match[0] if match[1] is None else f"Q({match[1]!r})", text)
    source = re.sub(
        f"({STRING_OR_QUOTED_NAME.pattern})|\\s", lambda match: match[1] or " ", source
    )  # as a no-break space
    try:
        syntax = ast.parse(f"({source}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(
            f"Cannot read the expression {text!r}. Check its brackets, compare with ==, join with 'and' and 'or', and "
            "put an unusual name in `backticks`."
        ) from None
    _set_days(syntax, today, text)
    match syntax:
        case ast.Call(func=ast.Name(id="C"), args=[inner, *settings], keywords=keywords):
            return _translate(inner, text, 0), _leading_levels([*settings, *(each.value for each in keywords)], text)
    return _translate(syntax, text, 0), None


def require_shallow(text: str) -> None:
    steps = ((mark in "([{") - (mark in ")]}") for mark in STRING_OR_QUOTED_NAME.sub("", text))
    if max(itertools.accumulate(steps), default=0) > MAX_BRACKETS:
        raise InputError(f"An expression nests more than {MAX_BRACKETS} brackets. Store part of it as a column.")


def too_deep() -> InputError:
    return InputError(f"An expression nests more than {MAX_DEPTH} operations. Store part of it as a column.")


def _set_days(syntax: ast.expr, today: datetime.date | None, text: str) -> None:
    """Replaces each relative date by a constant."""

    def settled(node: Any) -> Any:
        match node:
            case ast.Call(func=ast.Name(id="today" | "days_ago" | "months_ago" as name), args=counts):
                return ast.Constant(_day(name, [_literal(count, text) for count in counts], today, text))
        return node

    for parent in ast.walk(syntax):
        for field, value in ast.iter_fields(parent):
            setattr(parent, field, list(map(settled, value)) if isinstance(value, list) else settled(value))


def _day(function: str, counts: list[Literal], today: datetime.date | None, text: str) -> Day:
    import pandas as pd

    if today is None:
        raise InputError(f"In {text!r}, {function}() would change the model every day. It belongs in --where.")
    match function, counts:
        case "today", []:
            return Day(today)
        case "days_ago" | "months_ago", [int() as count] if abs(count) < _MOST_AGO[function]:
            return Day((pd.Timestamp(today) - pd.DateOffset(**{function.removesuffix("_ago"): count})).date())
    raise InputError(f"In {text!r}, write a date as today(), days_ago(90) or months_ago(3), within a century.")


def _leading_levels(settings: list[ast.expr], text: str) -> tuple[Literal, ...]:
    match settings:
        case []:
            return ()
        case [ast.List() as levels]:
            return _setting(levels, text)
        case [
            ast.Call(func=callee, args=[level], keywords=[])
            | ast.Call(func=callee, args=[], keywords=[ast.keyword(value=level)])
        ] if _dotted_name(callee) in _TREATMENT:
            return (_literal(level, text),)
    raise InputError(
        f"{text!r} has contrasts that are not supported. Choose a reference level as in C(g, Treatment('b'))."
    )


def _translate(syntax: ast.expr, text: str, depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise too_deep()

    def inner(operand: ast.expr) -> Node:
        return _translate(operand, text, depth + 1)

    match syntax:
        case ast.Constant(value=str() as label):
            return label
        case ast.Constant(value=int() | float() as number) if abs(number) < 1e308:
            return number
        case ast.Constant(value=int() | float()):
            raise InputError(f"{text!r} has a number that is too large. The limit is 1e308.")
        case ast.Constant(value=None):
            raise InputError(f"{text!r} uses None as a value. Test for a null with 'is None' or 'is not None'.")
        case ast.Tuple(elts=[]) if not depth:
            raise InputError("An expression is empty. Write one, or leave the option out.")
        case ast.Tuple() if not depth:
            raise InputError(f"{text!r} has a comma. Write numbers as 1000 or 1.5, and join conditions with 'and'.")
        case ast.Name() | ast.Attribute() if name := _dotted_name(syntax):
            return Name(name)
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str() as name)], keywords=[]):
            return Name(name)
        case ast.Call(func=ast.Name(id="I"), args=[operand], keywords=[]) | ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return inner(operand)
        case ast.Call(func=callee) if name := _dotted_name(callee):
            function, arguments = _call(syntax, name, text)
            return Operation(function, (inner(syntax.args[0]),), arguments, ast.unparse(syntax))
        case ast.BinOp(op=ast.BitXor()):
            raise InputError(f"{text!r} uses ^. Write a power as **, as in I(x**2).")
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
            return Operation(_SYMBOLS[type(op)], (inner(left), inner(right)))
        case ast.BoolOp(op=joint, values=values):
            return Operation(_SYMBOLS[type(joint)], tuple(map(inner, values)))
        case ast.Compare(left=left, ops=[ast.In() | ast.NotIn() | ast.Is() | ast.IsNot() as test], comparators=[right]):
            if isinstance(test, ast.In | ast.NotIn):
                node = Operation("in", (inner(left),), (("values", _listed(_setting(right, text), text)),))
            elif isinstance(right, ast.Constant) and right.value is None:
                node = Operation("isnull", (inner(left),))
            else:
                raise InputError(f"{text!r} uses 'is'. Compare with ==, or test for a null with 'is None'.")
            return Operation("~", (node,)) if isinstance(test, ast.NotIn | ast.IsNot) else node
        case ast.Compare(left=left, ops=tests, comparators=others) if all(type(test) in _SYMBOLS for test in tests):
            pairs = itertools.pairwise(map(inner, [left, *others]))
            links = tuple(_comparison(_SYMBOLS[type(test)], *pair) for test, pair in zip(tests, pairs, strict=True))
            return Operation("&", links) if len(links) > 1 else links[0]
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _SYMBOLS:
            value = inner(operand)
            is_number = isinstance(sign, ast.USub) and isinstance(value, int | float)
            return -value if is_number else Operation(_SYMBOLS[type(sign)], (value,))  # type: ignore[operator]
    raise InputError(
        f"{text!r} is not allowed: a formula cannot run code. Use columns, numbers, arithmetic, comparisons, "
        f"and, or, not, in, and the functions {', '.join(_FUNCTIONS)}."
    )


def _comparison(symbol: str, left: Node, right: Node) -> Operation:
    """A literal goes on the right."""
    assert symbol in COMPARISONS
    if isinstance(left, Literal):
        return Operation(symbol.translate(_MIRRORED), (right, left))
    return Operation(symbol, (left, right))


def _call(syntax: ast.Call, name: str, text: str) -> tuple[str, tuple[tuple[str, Any], ...]]:
    function = name.removeprefix("np.")
    if function not in _FUNCTIONS:
        advice = f"Use {_INSTEAD[function]}." if function in _INSTEAD else suggestion(function, _FUNCTIONS)
        raise InputError(
            f"{text!r} calls {name!r}, but a formula cannot run code: it has a fixed set of functions. {advice}"
        )
    known = _SETTINGS.get(function, ())
    given = [*zip(known, syntax.args[1:], strict=False), *((str(each.arg), each.value) for each in syntax.keywords)]
    names = [setting for setting, _ in given]
    if (
        function not in _SETTINGS
        or not 1 <= len(syntax.args) <= 1 + len(known)
        or len(set(names) & set(known)) < len(names)
    ):
        form = (
            f"Write {function}({', '.join(['x', *known])})"
            if function in _SETTINGS
            else "Q() takes a column's name in quotes, I() one argument, and C() must be the outermost"
        )
        raise InputError(f"{text!r} uses {function}() in a way that is not supported. {form}.")
    settings = tuple((setting, _setting(value, text)) for setting, value in given)
    for setting, value in settings:
        if setting in _FLAGS and value not in (True, False):
            raise InputError(f"In {text!r}, {setting} must be True or False, without quotes.")
    return function, settings


def _setting(syntax: ast.expr, text: str) -> Any:
    if isinstance(syntax, ast.List | ast.Tuple | ast.Set):
        return tuple(map(functools.partial(_literal, text=text), syntax.elts))
    return _literal(syntax, text)


def _listed(values: Any, text: str) -> tuple[Literal, ...]:
    if values == ():
        raise InputError(f"{text!r} tests against an empty list. Give it a value, or leave the test out.")
    return values if isinstance(values, tuple) else (values,)


def _literal(syntax: ast.expr, text: str) -> Literal:
    match syntax:
        case ast.Constant(value=str() | float() as value):
            return value
        case ast.Constant(value=int() as whole) if abs(whole) < 1 << 64:
            return whole
        case ast.Name() | ast.Attribute() if _dotted_name(syntax) in ("inf", "Inf", "np.inf"):
            return math.inf
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant() | ast.Name() | ast.Attribute() as operand):
            if not isinstance(number := _literal(operand, text), str):
                return -number
    raise InputError(f"In {text!r}, a setting must be a number, a label in quotes, or a list of those.")


def _dotted_name(syntax: ast.expr) -> str | None:
    """R users have columns such as Sepal.Length."""
    parts = []
    while isinstance(syntax, ast.Attribute):
        parts.append(syntax.attr)
        syntax = syntax.value
    return ".".join([syntax.id, *reversed(parts)]) if isinstance(syntax, ast.Name) else None
