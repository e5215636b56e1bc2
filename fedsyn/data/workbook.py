"""Excel's .xlsx files."""

import io
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, time
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from fedsyn.data.cells import (
    MAX_LINES_ABOVE_HEADER,
    SAMPLE_LINES,
    Cells,
    absent_from,
    by_position,
    likely_top,
    no_header,
    positions,
    table_of,
    usual_width,
    width_of,
)
from fedsyn.data.table import Table, as_cell
from fedsyn.utils.errors import InputError, listing

MAX_UNPACKED_BYTES = 512 * 2**20
MAX_ROWS, MAX_COLUMNS = 2**20, 1000  # the row limit is Excel's own


def read_workbook(source: str, raw: bytes, wanted: Sequence[str]) -> Table:
    """Read the one visible sheet with the `wanted` columns. Formulas give their last value."""
    sheets = _sheets(source, raw)
    tops = {name: top for name, rows in sheets.items() if (top := _top(rows, wanted)) is not None}
    if not tops and (by_position(wanted) or not wanted):
        raise InputError(f"{source} has no sheet with rows and columns.")
    if not tops:
        first_rows = (row for rows in sheets.values() for row in rows[: MAX_LINES_ABOVE_HEADER + 1])
        raise no_header(source, (row[: width_of(row)] for row in first_rows), wanted)
    if len(tops) > 1 and wanted:
        raise InputError(
            f"{source} has those columns on the sheets {listing(tops)}. Hide all but one, or save "
            "that one as a file of its own."
        )
    name = max(tops, key=lambda name: sum(len(c) for row in sheets[name] for c in row))
    width = max(map(len, sheets[name]))
    padded = [row + [""] * (width - len(row)) for row in sheets[name]]
    rows = list(enumerate(padded, start=1))[tops[name] :]
    header = positions(width) if by_position(wanted) else rows.pop(0)[1]
    table = table_of(source, header, tops[name], rows, advice="Clear the cell.")
    others = [f"{source}: read the sheet {name!r}, and no other."] * (len(sheets) > 1)
    return replace(table, notes=others + table.notes)


def _top(rows: list[Cells], wanted: Sequence[str]) -> int | None:
    """Count the rows above the header, or return None if the sheet has no suitable one."""
    if by_position(wanted):
        return 0
    if not wanted:
        sample = rows[:SAMPLE_LINES]
        return likely_top(sample) if usual_width(sample)[1] else None
    first_rows = enumerate(rows[: MAX_LINES_ABOVE_HEADER + 1])
    return next((top for top, row in first_rows if not absent_from(row, wanted)), None)


def _sheets(source: str, raw: bytes) -> dict[str, list[Cells]]:
    try:
        if sum(m.file_size for m in zipfile.ZipFile(io.BytesIO(raw)).filelist) > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{source} unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB; save it as CSV."
            )
        with warnings.catch_warnings(action="ignore"):  # they concern styles, which are unused
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
            shown = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            return {sheet.title: rows for sheet in shown if (rows := _rows(source, sheet))}
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise InputError(
            f"{source} is not a whole .xlsx file ({error}). Save it again, without a password."
        ) from None


def _rows(source: str, sheet: Any) -> list[Cells]:
    sheet.reset_dimensions()  # some programs declare too few rows
    rows = []
    for cells in islice(sheet.iter_rows(), MAX_ROWS):
        row = list(map(_text, cells))
        rows.append(row[: width_of(row)])
        if len(rows[-1]) > MAX_COLUMNS:
            raise InputError(
                f"{source}, line {len(rows)}: over {MAX_COLUMNS:,} columns; keep fewer."
            )
    while rows and not rows[-1]:
        rows.pop()
    return rows


def _text(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":  # an error such as #N/A counts as empty
        return ""
    if isinstance(value, str):
        value = unescape(value).replace("\r\n", "\n").replace("\r", "\n")
    is_date = isinstance(value, datetime) and value.time() == time()
    return as_cell(value.date() if is_date else value)
