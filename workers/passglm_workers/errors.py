"""Errors whose message is meant for the user: one paragraph that names the cause and what to do."""

import difflib
import os
import re
from collections.abc import Iterable, Sequence

_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL")
# A store's reply and a signed URL can quote the key that made the request.
_QUOTED_KEY = re.compile(r"<\?xml.*|<Error>.*|(?<=[?&])(sig|X-Amz-[\w-]+)=[^&\s]*", re.DOTALL)
_SHORTEST_SECRET, _SHOWN = 8, 1_000


class PassglmError(Exception):
    """A job that could not give an answer."""

    def __str__(self) -> str:
        """The middle of a long one is some input that it quotes."""
        text = super().__str__()
        return text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} ... {text[-_SHOWN:]}"


class InputError(PassglmError, ValueError):
    """The data, the model or an option cannot be used as given."""


class Outgrown(InputError):
    """It may be that the data no longer suits what a transform learned."""


class ConvergenceError(PassglmError, RuntimeError):
    """The job could not reach the accuracy that it promises."""


class TransientError(PassglmError, RuntimeError):
    """A store, a cluster or the lake was not ready. The same job may succeed later."""


def listed(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them when none is near."""
    choices = list(choices)
    folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    return f"Did you mean {folded[nearest[0]]!r}?" if nearest else f"Choose from {listed(choices, 20)}."


def one_line(error: BaseException) -> str:
    """A library's message, made to fit inside a paragraph, and with no credential in it."""
    text = _QUOTED_KEY.sub("", re.sub(r"\x1b\[[\d;]*m", "", str(error)))
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name):
            text = text.replace(value, f"${name}")
    return " ".join(text.split("\n\n")[0].split()).rstrip(".: ")
