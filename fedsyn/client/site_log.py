"""A site's own log, which never leaves it."""

import sys

from fedsyn.utils.errors import printable


def log(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
