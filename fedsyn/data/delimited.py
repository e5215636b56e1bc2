"""CSV and TSV as spreadsheets and scripts write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from statistics import mode
from typing import Any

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
from fedsyn.data.decoding import TextFile
from fedsyn.data.table import Stream, Table
from fedsyn.utils.errors import InputError

DELIMITERS = ",\t;|"
QUOTED = re.compile('"(?:[^"]|"")*+"')
_SINGLE_QUOTED = re.compile(r"(?:^|[,\t;|] ?)'(?:[^']|'')*+'(?:$|[,\t;|])")


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    quote: str | None
    top: int = 0  # the number of lines above the header
    header: Cells | None = None  # for a file that has none

    def reader(self, lines: Any, **options: Any) -> Any:
        quoting = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
        options = {"skipinitialspace": self.delimiter != "\t", "quoting": quoting} | options
        return csv.reader(lines, delimiter=self.delimiter, quotechar=self.quote, **options)

    def sample(self, lines: list[str], most: int = SAMPLE_LINES) -> dict[int, Cells]:
        """Return the first rows, by the number of lines above each."""
        reader, rows, top = self.reader(lines), {}, 0
        with suppress(csv.Error):  # `_parse` reports it later
            for cells in islice(reader, most):
                rows[top], top = cells[: limits.MAX_COLUMNS + 1], reader.line_num
        return rows or {0: [""]}


def read_delimited(file: TextFile, wanted: Sequence[str], likely: str) -> Stream:
    """Read a table whose header is the first row that has the `wanted` columns.

    That row also decides the delimiter. If no column is wanted, both are guessed.
    """
    csv.field_size_limit(limits.MAX_CELL_CHARACTERS)
    layout = _layout(file, wanted, likely)
    if layout.delimiter != "\t" or layout.quote == "'":
        return _parse(file, layout)
    if not any('"' in piece for piece in file.pieces()):
        return _parse(file, layout)

    # Spreadsheets quote fields in a TSV. GLUE does not, and its texts open quotes that never close.
    counts, errors = [], []
    for own in (layout, replace(layout, quote=None)):
        try:
            stream = _parse(file, own)
            rows = islice(stream.rows, limits.MAX_ROWS + 1 if file.bounded else None)
            counts.append((sum(1 for _ in rows), own))
            if len(stream.table.columns) == 1:
                break  # any line fits one column, so only the quotes can tell
        except InputError as error:
            errors.append(error)
    if not counts:
        raise errors[-1]
    # If both fit but quoting gives fewer rows, a stray quote has swallowed whole lines.
    count, layout = max(counts, key=lambda pair: pair[0])
    stream = _parse(file, layout)
    if extra := count - counts[0][0]:
        stream.table.notes.append(
            f"{file.path}: quotes are read as text, which gives {extra:,} more row(s). If they "
            "enclose line breaks, save it as CSV."
        )
    return stream


def unquoted(table: Table) -> Table:
    """Strip a TSV's quotes, so that one stray quote cannot change how other private rows read."""

    def cell(text: str) -> str:
        return text[1:-1].replace('""', '"') if QUOTED.fullmatch(text) else text

    if not table.keeps_quotes:
        return table
    return replace(table, rows=[list(map(cell, row)) for row in table.rows])


def _layout(file: TextFile, wanted: Sequence[str], likely: str) -> _Layout:
    lines = file.head
    layouts = [_Layout(own, _quote(lines, own)) for own in dict.fromkeys(likely + DELIMITERS)]
    if wanted and not by_position(wanted):
        candidates = [
            (replace(layout, top=top), layout.sample(lines[top:], most=1)[0])
            for top in range(min(len(lines), MAX_LINES_ABOVE_HEADER + 1))
            for layout in layouts
        ]
        for layout, cells in candidates:
            if not absent_from(cells, wanted):
                return layout
        raise no_header(str(file.path), (cells for _, cells in candidates), wanted)
    layout = max(layouts, key=lambda own: usual_width(own.sample(lines).values())[1])
    rows = layout.sample(lines)
    if wanted:
        return replace(layout, header=positions(mode(len(row) for row in rows.values() if row)))
    return replace(layout, top=list(rows)[likely_top(list(rows.values()))])


def _quote(lines: list[str], delimiter: str) -> str:
    """Choose single quotes if nearly every line has them, or if only they give rows one width."""

    def is_regular(quote: str) -> bool:
        rows = list(_Layout(delimiter, quote).sample(lines).values())
        return len({len(row) for row in rows if row}) == 1

    filled = [line for line in lines[:SAMPLE_LINES] if line.strip()]
    quoted = sum(bool(_SINGLE_QUOTED.search(line)) for line in filled)
    is_usual = quoted > 1 and quoted >= 0.9 * (len(filled) - 1) and '"' not in filled[0]
    is_needed = quoted and delimiter != "\t" and is_regular("'") and not is_regular('"')
    return "'" if is_needed or (is_usual and (is_regular("'") or not is_regular('"'))) else '"'


def _parse(file: TextFile, layout: _Layout) -> Stream:
    source = str(file.path)
    record: list[str] = []  # the lines of the row that is being read

    def lines() -> Iterator[str]:
        size = 0
        for number, line in islice(file.lines(), layout.top, None):
            if (size := len(line) + (size if record else 0)) > limits.MAX_ROW_CHARACTERS:
                raise limits.too_long(source, number)
            record.append(line)
            yield line

    def numbered() -> Iterator[tuple[int, Cells]]:
        line = layout.top + 1
        try:
            for cells in layout.reader(lines(), strict=True):
                yield line, cells
                line += len(record)
                record.clear()
        except csv.Error as error:
            if "field limit" in str(error):
                error = csv.Error(f"a field has over {limits.MAX_CELL_CHARACTERS:,} characters")
            raise InputError(
                f"{source}, line {line}: {error}. Close every quoted field, and write a quote "
                f"inside one as {(layout.quote or chr(34)) * 2}."
            ) from None

    def spilled() -> str:
        cells = next(layout.reader(record, skipinitialspace=False))  # the spaces are the text's
        return layout.delimiter.join(cells[width_of(header) - 1 : width_of(cells)])

    rows = numbered()
    header = layout.header or next(rows)[1]
    advice = (
        f"Put quotes around a text that holds {layout.delimiter!r} or a line break, and give every "
        "row all its fields."
    )
    join = spilled if _ends_in_text(header, layout.sample(file.head[layout.top :])) else None
    table, cells = stream_of(source, header, layout.top, rows, advice, join)
    is_shown = not layout.header and _SINGLE_QUOTED.search(file.head[layout.top])
    guessed = layout.quote == "'" and not is_shown
    return Stream(replace(table, keeps_quotes=not layout.quote, guessed_quotes=guessed), cells)


def _ends_in_text(header: Cells, sample: dict[int, Cells]) -> bool:
    """Whether the last named column is the text, of which unnamed columns can hold the rest."""
    named, rows = width_of(header), list(sample.values())[1:]
    whole = [row for row in rows if width_of(row) == named]
    if not 0 < named < len(header) or not whole or 2 * len(whole) < len(rows):
        return False
    sizes = [sum(len(row[place]) for row in whole) for place in range(named)]
    return sizes[-1] == max(sizes)
