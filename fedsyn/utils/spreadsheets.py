"""Writing CSV files whose cells a spreadsheet will not run as formulas."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedsyn.utils.files import write_text

# A spreadsheet would run a cell that starts like this, unless all of it is a plain value.
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = r"(\d+([.,' \u00a0\u202f]\d+)*[.,]?|[.,]\d+)([eE][+-]?\d+)?"
_AMOUNT = rf"[+-]?[$€£¥₹]?{_NUMBER}[ \u00a0\u202f]?([%‰$€£¥₹]|°?[A-Za-z]{{0,3}})"
_PHONE = r"\+\(?\d([ ()./-]{0,3}\d){6,16}( ?(x|ext\.?) ?\d{1,6})?"
VALUE = re.compile(rf"{_AMOUNT}|{_PHONE}|[+-]+")


def as_text(cell: str) -> str:
    return f"'{cell}" if FORMULA.match(cell) and not VALUE.fullmatch(cell.strip()) else cell


def as_written(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if as_text(cell[1:]) == cell else cell


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write a column for every key of any row. Missing values and None become empty cells."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    write_rows(path, [columns, *([row.get(key) for key in columns] for row in rows)])


def write_rows(path: Path, lines: Sequence[Sequence[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(csv_cells, lines))
    write_text(path, text.getvalue())


def csv_cells(values: Iterable[Any]) -> list[str]:
    return ["" if value is None else as_text(str(value)) for value in values]
