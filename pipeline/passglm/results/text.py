"""Text for a terminal."""

import json
import math
import textwrap
from collections.abc import Iterable
from typing import Any

_WIDTH = 110
_MOST_INDENTED = 2_000_000


class Text(str):
    """Shows as itself at a prompt."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def printable(text: str) -> str:
    """Labels come from the data, and must not reach a terminal as control codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def paragraphs(*parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, parts)))


def titled(title: str, text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH, initial_indent=title.ljust(10), subsequent_indent=" " * 10)


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), last]).rstrip()
        for name, *numbers, last in rows
    ]


def number(value: float, sd: float) -> str:
    """To the third digit of the sd, which is as far as the value is known."""
    place = math.floor(math.log10(sd := sd or 1.0)) - 2
    if -8 <= place <= 6:
        return f"{value:.{max(-place, 0)}f}"
    return f"{value:.{min(max(math.floor(math.log10(abs(value) or sd)) - place, 1), 15)}e}"


def rounded(value: Any, spread: float) -> Any:
    """A number or an array, to a hundredth of the spread's leading digit."""
    import numpy as np

    return np.round(value, 2 - math.floor(math.log10(spread))).tolist()


def as_json(value: Any) -> str:
    """Indented, unless it is too long to be read: indenting takes five times as long."""
    text = json.dumps(value, allow_nan=False)
    return json.dumps(value, indent=2) if len(text) < _MOST_INDENTED else text
