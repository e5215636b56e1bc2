"""Excel's .xlsx files."""

import io
import warnings
import zipfile
from collections.abc import Sequence
from datetime import datetime, time
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from fedsyn.data import limits
from fedsyn.data.cells import (
    MAX_LINES_ABOVE_HEADER,
    SAMPLE_LINES,
    Cells,
    absent_from,
    by_position,
    likely_top,
    no_header,
    positions,
    stream_of,
    usual_width,
    width_of,
)
from fedsyn.data.decoding import opened
from fedsyn.data.table import Stream, as_cell
from fedsyn.utils.errors import InputError, listing

MAX_UNPACKED_BYTES, MAX_ELEMENTS = 200 * 2**20, 6_000_000
UNREAD_PARTS = ("/media/", "/pivotCache/", "/calcChain")
BLOCK_BYTES = 8 * 2**20  # a row or a part such as the styles is parsed whole, and must fit in this


def read_workbook(path: Path, wanted: Sequence[str]) -> Stream:
    """Read the one visible sheet with the `wanted` columns. Formulas give their last value."""
    with opened(path) as file:
        sheets = _sheets(source := str(path), file.read(MAX_UNPACKED_BYTES + 1))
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
    padded = (row + [""] * (width - len(row)) for row in sheets[name][tops[name] :])
    rows = enumerate(padded, start=tops[name] + 1)
    header = positions(width) if by_position(wanted) else next(rows)[1]
    stream = stream_of(source, header, tops[name], rows, advice="Clear the cell.")
    if len(sheets) > 1:
        stream.table.notes.insert(0, f"{source}: read the sheet {name!r}, and no other.")
    return stream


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
        if len(raw) > MAX_UNPACKED_BYTES or not _fits(zipfile.ZipFile(io.BytesIO(raw))):
            raise _too_large(source)
        tally = limits.Tally(source)
        with warnings.catch_warnings(action="ignore"):  # they concern styles, which are unused
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
            shown = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            return {sheet.title: rows for sheet in shown if (rows := _rows(source, sheet, tally))}
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise InputError(
            f"{source} is not a whole .xlsx file ({error}). Save it again, without a password."
        ) from None


def _fits(archive: zipfile.ZipFile) -> bool:
    """Measure the XML before openpyxl builds an object for each of its elements."""
    if sum(member.file_size for member in archive.filelist) > MAX_UNPACKED_BYTES:
        return False
    elements = 0
    for member in archive.filelist:
        if not any(unread in member.filename for unread in UNREAD_PARTS):
            with archive.open(member) as file:
                while block := file.read(BLOCK_BYTES):
                    elements += block.count(b"<") - block.count(b"</")
                    if len(block) == BLOCK_BYTES and not (b"row>" in block or b"si>" in block):
                        return False
    return elements <= MAX_ELEMENTS


def _too_large(source: str) -> InputError:
    return InputError(
        f"{source} unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB, or has too many cells or "
        "styles; save it as CSV."
    )


def _rows(source: str, sheet: Any, tally: limits.Tally) -> list[Cells]:
    sheet.reset_dimensions()  # some programs declare too few rows
    rows, seen = [], 0
    for cells in sheet.iter_rows():
        row = list(map(_text, cells))
        rows.append(row[: width_of(row)])
        if rows[-1]:
            tally.add(rows[-1])
        # Empty cells take no memory, but a formatted one in the last column takes time.
        if (seen := seen + len(row)) > limits.MAX_CELLS or len(rows) > 2**20:
            raise _too_large(source)
    while rows and not rows[-1]:
        rows.pop()
    return rows


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error such as #N/A counts as empty
        return ""
    if isinstance(value, str):
        value = unescape(value).replace("\r\n", "\n").replace("\r", "\n")
    is_date = isinstance(value, datetime) and value.time() == time()
    return as_cell(value.date() if is_date else value)
