"""The two ways a command fails, and help for wording them."""

from collections.abc import Iterable
from difflib import get_close_matches

BAD_INPUT = "Bad input: "  # marks an InputError, of which only the words reach a submitter


class InputError(Exception):
    """Something the user gave is wrong. The message names the cause and the fix."""


class Unavailable(InputError):
    """The config may be right, but this machine lacks something that it names."""


class RunError(Exception):
    """A run started and could not finish."""


class NotStored(RunError):
    """A result could not be written, and so went nowhere."""


class BudgetUsedUp(RunError):
    """Work that was lost and done again has left a client too little ε for a sum."""


class ForServer(Exception):
    """A site tells the server these `words`, and of any other error only its type.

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
    """Text that cannot steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence offering the nearest of `choices`, or all of them if none is near."""
    options = list(choices)
    if nearest := get_close_matches(word, options, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {listing(options, most=20)}."


def listing(items: Iterable[object], most: int = 8) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def cause_of(error: BaseException) -> str:
    """Our own errors speak for themselves; any other needs its type to be understood."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return f"{type(error).__name__}: {error}"
