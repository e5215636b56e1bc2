"""CSV and TSV as spreadsheets and scripts write them."""

import csv
import io
from collections.abc import Sequence

from fedsyn.data.table import Table, fold, missing_column
from fedsyn.errors import InputError

DELIMITERS = ",\t;|"
MAX_LINES_ABOVE_HEADER = 20
MAX_FIELD_CHARACTERS = 1_000_000


def read_delimited(source: str, content: str, wanted: Sequence[str], likely: str) -> Table:
    """The header is the first line that holds the `wanted` columns; it also tells the delimiter."""
    csv.field_size_limit(MAX_FIELD_CHARACTERS)
    lines = io.StringIO(content.rstrip("\n")).readlines()
    top, delimiter = _find_header(source, lines, wanted, likely)
    if delimiter != "\t":
        return _parse(source, lines, top, delimiter, quoted=True)

    # Spreadsheets quote fields in a TSV. GLUE does not, and its texts open quotes that never close.
    readings, complaints = [], []
    for quoted in (True, False):
        try:
            readings.append(_parse(source, lines, top, delimiter, quoted))
        except InputError as complaint:
            complaints.append(complaint)
    if not readings:
        raise complaints[-1]
    if len(readings[0].columns) == 1:
        return readings[0]  # any line fits one column, so only the quotes can tell
    # If both fit but quoting gives fewer rows, a stray quote has swallowed whole lines.
    return max(readings, key=lambda table: len(table.rows))


def _find_header(
    source: str, lines: list[str], wanted: Sequence[str], likely: str
) -> tuple[int, str]:
    candidates = [
        (top, delimiter, next(csv.reader([line[:MAX_FIELD_CHARACTERS]], delimiter=delimiter), []))
        for top, line in enumerate(lines[: MAX_LINES_ABOVE_HEADER + 1])
        for delimiter in likely + DELIMITERS
    ]

    def absent(cells: list[str]) -> list[str]:
        return [name for name in wanted if fold(name) not in map(fold, cells)]

    for top, delimiter, cells in candidates:
        if not absent(cells):
            return top, delimiter
    # Show the likeliest header: one with some wanted column, else the first line that splits.
    nearest = min(
        (c[2] for c in candidates), key=lambda cells: (len(absent(cells)), len(cells) < 2)
    )
    raise missing_column(source, absent(nearest)[0], nearest)


def _parse(source: str, lines: list[str], top: int, delimiter: str, quoted: bool) -> Table:
    reader = csv.reader(
        lines[top:],
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=delimiter != "\t",
        strict=True,
    )
    rows, numbers = [], []
    line = top + 1
    try:
        header = [name.strip() for name in next(reader)]
        line = top + reader.line_num + 1
        named = max(i for i, name in enumerate(header) if name) + 1
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                # With one column, a blank line is an empty cell; with more, it is no row at all.
                cells = [""] if len(header) == 1 else []
            if cells:
                if len(cells) < named or any(cell.strip() for cell in cells[named:]):
                    raise InputError(
                        f"{source}, line {line}: {len(cells)} fields under a header of "
                        f"{named}. Put quotes around a text that holds {delimiter!r} or a "
                        "line break, and give every row all its fields."
                    )
                rows.append((cells + [""] * len(header))[: len(header)])
                numbers.append(line)
            line = top + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}: {error}. Close every quoted field, and write a quote "
            'inside one as "".'
        ) from None
    notes = [f"{source}: skipped {top} line(s) above the header."] if top else []
    return Table(source, header, rows, numbers, notes=notes)
