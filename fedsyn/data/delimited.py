"""CSV and TSV as spreadsheets and scripts write them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from statistics import mode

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
)
from fedsyn.data.table import MAX_CELL_CHARACTERS, Table
from fedsyn.utils.errors import InputError

DELIMITERS = ",\t;|"
QUOTED = re.compile('"(?:[^"]|"")*+"')


def read_delimited(source: str, content: str, wanted: Sequence[str], likely: str) -> Table:
    """Read a table whose header is the first line that has the `wanted` columns.

    That line also decides the delimiter. If no column is wanted, both are guessed.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines, header = io.StringIO(content.rstrip("\n")).readlines(), None
    if by_position(wanted):
        delimiter, sample = _likeliest_split(lines, likely)
        top, header = 0, positions(mode(len(row) for row in sample.values() if row))
    elif wanted:
        top, delimiter = _find_header(source, lines, wanted, likely)
    else:
        delimiter, sample = _likeliest_split(lines, likely)
        top = list(sample)[likely_top(list(sample.values()))]
    if delimiter != "\t":
        return _parse(source, lines, top, header, delimiter, quoted=True)

    # Spreadsheets quote fields in a TSV. GLUE does not, and its texts open quotes that never close.
    readings, errors = [], []
    for quoted in (True, False):
        try:
            readings.append(_parse(source, lines, top, header, delimiter, quoted))
        except InputError as error:
            errors.append(error)
    if not readings:
        raise errors[-1]
    if len(readings[0].columns) == 1:
        return readings[0]  # any line fits one column, so only the quotes can tell
    # If both fit but quoting gives fewer rows, a stray quote has swallowed whole lines.
    table = max(readings, key=lambda table: len(table.rows))
    if extra := len(table.rows) - len(readings[0].rows):
        table.notes.append(
            f"{source}: quotes are read as text, which gives {extra:,} more row(s). If they "
            "enclose line breaks, save it as CSV."
        )
    return table


def unquoted(table: Table) -> Table:
    """Strip a TSV's quotes, so that one stray quote cannot change how other private rows read."""

    def cell(text: str) -> str:
        return text[1:-1].replace('""', '"') if QUOTED.fullmatch(text) else text

    if not table.keeps_quotes:
        return table
    return replace(table, rows=[list(map(cell, row)) for row in table.rows])


def _likeliest_split(lines: list[str], likely: str) -> tuple[str, dict[int, Cells]]:
    """Find the delimiter that gives most rows one width, and the first rows by line number."""

    def sample(delimiter: str) -> dict[int, Cells]:
        reader, rows, top = csv.reader(lines, delimiter=delimiter), {}, 0
        with suppress(csv.Error):  # `_parse` reports it later
            for cells in islice(reader, SAMPLE_LINES):
                rows[top], top = cells, reader.line_num
        return rows or {0: [""]}

    samples = {delimiter: sample(delimiter) for delimiter in likely + DELIMITERS}
    return max(samples.items(), key=lambda pair: usual_width(pair[1].values())[1])


def _find_header(
    source: str, lines: list[str], wanted: Sequence[str], likely: str
) -> tuple[int, str]:
    candidates = {
        (top, delimiter): next(csv.reader([line[:MAX_CELL_CHARACTERS]], delimiter=delimiter), [])
        for top, line in enumerate(lines[: MAX_LINES_ABOVE_HEADER + 1])
        for delimiter in likely + DELIMITERS
    }
    for place, cells in candidates.items():
        if not absent_from(cells, wanted):
            return place
    raise no_header(source, candidates.values(), wanted)


def _parse(
    source: str, lines: list[str], top: int, header: Cells | None, delimiter: str, quoted: bool
) -> Table:
    reader = csv.reader(
        lines[top:],
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=delimiter != "\t",
        strict=True,
    )

    def numbered() -> Iterator[tuple[int, Cells]]:
        line = top + 1
        try:
            for cells in reader:
                yield line, cells
                line = top + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                error = csv.Error(f"a field has over {MAX_CELL_CHARACTERS:,} characters")
            raise InputError(
                f"{source}, line {line}: {error}. Close every quoted field, and write a quote "
                'inside one as "".'
            ) from None

    rows = numbered()
    advice = (
        f"Put quotes around a text that holds {delimiter!r} or a line break, and give every row "
        "all its fields."
    )
    table = table_of(source, header or next(rows)[1], top, rows, advice)
    return replace(table, keeps_quotes=not quoted)
