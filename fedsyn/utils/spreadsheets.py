"""Writing CSV files whose cells a spreadsheet will not run as formulas."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedsyn.utils.files import write_text

# A spreadsheet would run a cell that starts like this, unless all of it is a number.
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"\s*[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?\s*")


def as_text(cell: str) -> str:
    return f"'{cell}" if FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write a column for every key of any row. Missing values and None become empty cells."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    write_rows(path, [columns, *([row.get(key) for key in columns] for row in rows)])


def write_rows(path: Path, lines: Sequence[Sequence[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(
        ["" if cell is None else as_text(str(cell)) for cell in cells] for cells in lines
    )
    write_text(path, text.getvalue())
