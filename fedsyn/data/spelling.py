"""How one cell spells a list of labels or a number."""

import json
import math
import re
from contextlib import suppress

from fedsyn.data.labels import label_key

YES, NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")
# Python and NumPy print lists like these, and so they end up in CSV files.
_QUOTED = r"""'([^']*)'|"([^"]*)\""""
_QUOTED_LIST = re.compile(rf"[\[({{](?:\s*+(?:{_QUOTED})\s*+,?)++\s*[\])}}]")
_NUMBER_LIST = re.compile(r"\[\s*+(?:-?\d++\.?\d*+\s*+)++\]")
_BRACKETED = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")


def number_in(cell: str) -> float | None:
    """Read a finite number. `3,5` is one, but `3,500` could mean two things, and so is none."""
    try:
        value = float(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in cell else None


def split_labels(cell: str, separator: str | None = None, shortest_vector: int = 3) -> list[str]:
    """List the labels in a cell, which holds a list, or joins them by `separator`, or holds one.

    A list of only 0s and 1s is a vector with a place for each label, and the labels are then the
    places' numbers. `[0, 1]` could also list two labels, so the caller must say if it is a vector.
    """
    parts = listed_in(cell)
    if parts is None:
        parts = separated(cell, separator) if separator else [cell]
    elif len(parts) >= shortest_vector and is_binary(parts):
        parts = [str(place) for place, own in enumerate(parts) if label_key(own) in YES]
    return [label for part in parts if (label := part.strip())]


def separated(cell: str, separator: str) -> list[str]:
    """Split a cell, without the brackets that Spark and PostgreSQL put around a list."""
    inside = match[1] if (match := _BRACKETED.fullmatch(cell)) else cell
    return [label for part in inside.split(separator) if (label := part.strip())]


def listed_in(cell: str) -> list[str] | None:
    """Return the items of a list as JSON, Python or NumPy writes it, or None for any other cell."""
    if cell.startswith("["):
        with suppress(ValueError, RecursionError):
            items = (own for own in json.loads(cell) if own is not None)
            return [own if isinstance(own, str) else json.dumps(own) for own in items]
    if _QUOTED_LIST.fullmatch(cell):
        return [single or double for single, double in re.findall(_QUOTED, cell)]
    return [own.rstrip(".") for own in cell[1:-1].split()] if _NUMBER_LIST.fullmatch(cell) else None


def is_binary(items: list[str]) -> bool:
    return set(map(label_key, items)) <= {"0", "1", "false", "true"}
