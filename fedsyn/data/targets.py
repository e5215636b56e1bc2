"""From the cells of a file's label column, or columns, to each row's labels or value."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress

from fedsyn.config.schema import DataConfig
from fedsyn.data.labels import label_key
from fedsyn.data.table import Table
from fedsyn.utils.errors import InputError

Labels = tuple[str, ...]  # a row's labels as the file spells them; in regression, its one value

YES, NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}
# Python and NumPy print lists like these, and so they end up in CSV files.
_QUOTED = r"""'([^']*)'|"([^"]*)\""""
_QUOTED_LIST = re.compile(rf"[\[({{](\s*({_QUOTED})\s*,?)+\s*[\])}}]")
_NUMBER_LIST = re.compile(r"\[[-\d.\s]*\]")
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")


def labels_by_row(table: Table, data: DataConfig) -> list[Labels | None]:
    """Return None for a row that is unlabelled. Each row is read by itself, whatever the others."""
    markers = set(map(label_key, data.unlabelled))
    if isinstance(data.label, list):
        return _indicated(table, data.label, markers)
    stored = stored_names(table, data) or []
    name_of = {str(index): name for index, name in enumerate(stored)}

    def read(cell: str) -> Labels | None:
        if label_key(cell) in markers:
            return None
        if data.problem == "regression":
            return (cell,) if cell else None
        is_declared = data.labels and cell in data.labels
        own = [cell] if is_declared else split_labels(cell, data.label_separator)
        if not own and (data.problem == "single-label" or "" in markers):
            return None
        return tuple(dict.fromkeys(name_of.get(label, label) for label in own))

    cells = table.column(data.label_columns[0])
    known = {cell: read(cell) for cell in set(cells)}
    return [known[cell] for cell in cells]


def stored_names(table: Table, data: DataConfig) -> list[str] | None:
    """Return the label names that the file itself lists, if it does."""
    if isinstance(data.label, list):
        return data.label
    return table.class_names.get(table.columns[table.position(data.label_columns[0])])


def split_labels(cell: str, separator: str | None = None) -> list[str]:
    """List the labels in a cell, which holds a list, or joins them by `separator`, or holds one."""
    parts = listed_in(cell)
    if parts is None:
        parts = cell.split(separator) if separator else [cell]
    elif len(parts) > 2 and set(map(label_key, parts)) <= {"0", "1"}:  # one 0 or 1 for each label
        parts = [str(place) for place, own in enumerate(parts) if label_key(own) == "1"]
    return [label for part in parts if (label := part.strip())]


def listed_in(cell: str) -> list[str] | None:
    """Return the items of a list as JSON, Python or NumPy writes it, or None for any other cell."""
    if cell.startswith("["):
        with suppress(ValueError, RecursionError):
            items = json.loads(cell)
            return [own if isinstance(own, str) else json.dumps(own) for own in items]
    if _QUOTED_LIST.fullmatch(cell):
        return [single or double for single, double in re.findall(_QUOTED, cell)]
    return [own.rstrip(".") for own in cell[1:-1].split()] if _NUMBER_LIST.fullmatch(cell) else None


def number_in(cell: str) -> float | None:
    """Read a finite number. `3,5` is one, but `3,500` could mean two things, and so is none."""
    try:
        value = float(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _indicated(table: Table, columns: Sequence[str], markers: set[str]) -> list[Labels | None]:
    """Read one 0/1 column for each label."""
    rows: list[Labels | None] = []
    by_row = zip(*map(table.column, columns), strict=True)
    for line, cells in zip(table.lines, by_row, strict=True):
        keys = dict(zip(columns, map(label_key, cells), strict=True))
        if markers.intersection(keys.values()):
            rows.append(None)
        elif wrong := next((name for name, key in keys.items() if key not in YES | NO), None):
            raise InputError(
                f"{table.source}, line {line}: {wrong!r} is {keys[wrong][:40]!r}, and a label's "
                "column holds 0 or 1. Correct it or, if it marks an unlabelled row, list it in "
                "data.unlabelled."
            )
        else:
            rows.append(tuple(name for name, key in keys.items() if key in YES))
    return rows
