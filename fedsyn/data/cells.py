"""From the cells of a spreadsheet or a delimited file to a table: its header, and its rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from fedsyn.data.limits import check_shape
from fedsyn.data.table import Stream, Table, fold, missing_column
from fedsyn.utils.errors import InputError

MAX_LINES_ABOVE_HEADER = 20
SAMPLE_LINES = 200  # enough to detect a file's layout
TEXT_NAMES = (
    *("text", "sentence", "message", "review", "comment", "content", "body", "note", "tweet"),
)
LABEL_NAMES = ("label", "class", "target", "category", "sentiment", "topic", "intent", "rating")

Cells = list[str]


def by_position(wanted: Sequence[str]) -> bool:
    """Columns named #1, #2 and so on are those of a file without a header."""
    return bool(wanted) and all(re.fullmatch(r"#[1-9]\d{0,3}", name) for name in wanted)


def positions(width: int) -> Cells:
    return [f"#{number}" for number in range(1, width + 1)]


def width_of(cells: Cells) -> int:
    """Count a row's cells, without the empty ones at its end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def usual_width(rows: Iterable[Cells]) -> tuple[int, int]:
    """Return the most common width above one, and how many rows have it."""
    counts = Counter(width for width in map(width_of, rows) if width > 1)
    return counts.most_common(1)[0] if counts else (1, 0)


def likely_top(rows: Sequence[Cells]) -> int:
    """Guess the header: the first row with a usual column name, or else of the usual width."""
    width = usual_width(rows)[0]
    above = list(enumerate(rows[: MAX_LINES_ABOVE_HEADER + 1]))
    wide = [top for top, row in above if width_of(row) >= width] or [0]
    # A label may be "review" too, but a column name occurs only once.
    counts = Counter(fold(cell) for row in set(map(tuple, rows)) for cell in row)
    usual = {name for name in TEXT_NAMES + LABEL_NAMES if counts[name] == 1}
    named = [top for top, row in above if width_of(row) > 1 and usual.intersection(map(fold, row))]
    return next((top for top in named if top <= wide[0] + 5), wide[0])


def absent_from(cells: Cells, wanted: Sequence[str]) -> list[str]:
    return [name for name in wanted if fold(name) not in map(fold, cells)]


def no_header(source: str, candidates: Iterable[Cells], wanted: Sequence[str]) -> InputError:
    """Build the error for a missing column, showing the row that looks most like a header."""
    nearest = min(
        candidates, key=lambda cells: (len(absent_from(cells, wanted)), len(cells) < 2), default=[]
    )
    return missing_column(source, absent_from(nearest, wanted)[0], nearest)


def stream_of(
    source: str,
    header: Cells,
    top: int,
    lines: Iterable[tuple[int, Cells]],
    advice: str,
    spilled: Callable[[], str] | None = None,
) -> Stream:
    """Fit rows to a header. `top` lines were above it, and `advice` is for malformed rows.

    `spilled` gives the whole text of a row that runs on into the header's unnamed columns.
    """
    named = width_of(header)
    check_shape(source, 1, named)
    header = [name.strip() for name in header]
    notes = [f"{source}: skipped {top} line(s) above the header."] if top else []

    def rows() -> Iterator[tuple[int, Cells]]:
        repeats = joined = blanks = 0
        for line, cells in lines:
            if not (width := width_of(cells)):
                # With one column, a blank line is an empty cell; with more, it is no row at all.
                blanks += len(header) == 1
                continue
            if blanks:
                yield from ((own, [""]) for own in range(line - blanks, line))
                blanks = 0
            if spilled and named < width <= len(header):
                cells, joined = [*cells[: named - 1], spilled()], joined + 1
            elif len(cells) < named or width > named:
                unnamed = " Or give that column a name." * (named < len(cells) <= len(header))
                raise InputError(
                    f"{source}, line {line}: {len(cells)} fields under a header of {named}. "
                    + advice
                    + unnamed
                )
            row = cells[:named]
            if named > 1 and row[0].strip() == header[0] and [*map(str.strip, row)] == columns:
                repeats += 1
            else:
                yield line, row
        if repeats:
            notes.append(f"{source}: skipped {repeats:,} repeat(s) of the header.")
        if joined:
            notes.append(
                f"{source}: {joined:,} text(s) spilled into unnamed columns, and were joined again."
            )

    columns = header[:named]
    return Stream(Table(source, columns, [], [], notes=notes), rows())
