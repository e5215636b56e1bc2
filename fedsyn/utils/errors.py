"""The errors that fedsyn reports to users, and helpers for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches

BAD_INPUT = "Bad input: "  # It marks an InputError, since only the message reaches a submitter.


class InputError(Exception):
    """Something the user gave is wrong. The message names the cause and the fix."""


class Unavailable(InputError):
    """The config may be right, but this machine lacks something that it names."""


class RunError(Exception):
    """A run started and could not finish."""


class NotStored(RunError):
    """A result could not be written to disk, so it was not released."""


class BudgetUsedUp(RunError):
    """Repeating lost work has left a client too little ε for a noisy sum."""


class ForServer(Exception):
    """An error whose `words` a site tells the server. Of other errors it tells only the type.

    A `detail`, such as a path, a label or its budget, stays at the site.
    """

    def __init__(self, words: str, detail: str = "") -> None:
        super().__init__(f"{words} {detail}".strip())
        self.words = words


class Declined(ForServer, RunError):
    """A site's own rules forbid what it was asked."""


class Misconfigured(ForServer, InputError):
    """A site's settings or files do not fit the run."""


def printable(text: str) -> str:
    """Replace control characters, which could manipulate a terminal, by spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Suggest the nearest of `choices`, or all of them if none is near."""
    options = list(choices)
    if nearest := get_close_matches(word, options, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {listing(options, most=20)}."


def listing(items: Iterable[object], most: int = 8) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def cause_of(error: BaseException) -> str:
    """Return the error's message, with its type unless it is one of fedsyn's own."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return f"{type(error).__name__}: {error}"
