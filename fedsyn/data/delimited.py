"""CSV and TSV as spreadsheets and scripts write them."""

import csv
import io
from collections.abc import Iterator, Sequence

from fedsyn.data.cells import (
    MAX_LINES_ABOVE_HEADER,
    SAMPLE_LINES,
    Cells,
    absent_from,
    by_position,
    likely_header,
    no_header,
    positions,
    table_of,
    usual_width,
    width_of,
)
from fedsyn.data.table import MAX_CELL_CHARACTERS, Table
from fedsyn.errors import InputError

DELIMITERS = ",\t;|"


def read_delimited(source: str, content: str, wanted: Sequence[str], likely: str) -> Table:
    """The header is the first line that holds the `wanted` columns; it also tells the delimiter.

    If none is wanted, it is the first line that is as wide as most.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines, header = io.StringIO(content.rstrip("\n")).readlines(), None
    if by_position(wanted):
        delimiter, sample = _likeliest_split(lines, likely)
        top, header = 0, positions(usual_width(sample)[0])
    elif wanted:
        top, delimiter = _find_header(source, lines, wanted, likely)
    else:
        delimiter, sample = _likeliest_split(lines, likely)
        top = sample.index(likely_header(sample)) if any(map(width_of, sample)) else 0
    if delimiter != "\t":
        return _parse(source, lines, top, header, delimiter, quoted=True)

    # Spreadsheets quote fields in a TSV. GLUE does not, and its texts open quotes that never close.
    readings, complaints = [], []
    for quoted in (True, False):
        try:
            readings.append(_parse(source, lines, top, header, delimiter, quoted))
        except InputError as complaint:
            complaints.append(complaint)
    if not readings:
        raise complaints[-1]
    if len(readings[0].columns) == 1:
        return readings[0]  # any line fits one column, so only the quotes can tell
    # If both fit but quoting gives fewer rows, a stray quote has swallowed whole lines.
    return max(readings, key=lambda table: len(table.rows))


def _split(line: str, delimiter: str) -> Cells:
    return next(csv.reader([line[:MAX_CELL_CHARACTERS]], delimiter=delimiter), [])


def _likeliest_split(lines: list[str], likely: str) -> tuple[str, list[Cells]]:
    """The delimiter that gives the most lines one width, and the first lines as it splits them."""
    samples = {d: [_split(line, d) for line in lines[:SAMPLE_LINES]] for d in likely + DELIMITERS}
    return max(samples.items(), key=lambda pair: usual_width(pair[1])[1])


def _find_header(
    source: str, lines: list[str], wanted: Sequence[str], likely: str
) -> tuple[int, str]:
    candidates = {
        (top, delimiter): _split(line, delimiter)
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
    return table_of(source, header or next(rows)[1], top, rows, advice)
