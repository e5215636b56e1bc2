"""How large a table may be. It is held in memory, where these limits keep it near 1 GiB."""

import sys
from collections.abc import Sequence

from fedsyn.utils.errors import InputError

MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 1_000_000, 2_000, 10_000_000
MAX_TEXT_BYTES = 400 * 2**20  # unpacked
MAX_CELL_CHARACTERS, MAX_ROW_CHARACTERS = 1_000_000, 8_000_000


def too_large(source: object, amount: str) -> InputError:
    return InputError(f"{source} holds over {amount}; give a sample of it.")


def too_much_text(source: object) -> InputError:
    return too_large(source, f"{MAX_TEXT_BYTES >> 20} MiB of text when unpacked")


def too_long(source: object, line: int) -> InputError:
    return InputError(
        f"{source}, line {line}: the row is too long. A text may have {MAX_CELL_CHARACTERS:,} "
        f"characters, and a row {MAX_ROW_CHARACTERS:,}; shorten it."
    )


def check_shape(source: object, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has over {MAX_COLUMNS:,} columns or keys; keep fewer.")
    if rows > MAX_ROWS:
        raise too_large(source, f"{MAX_ROWS:,} rows")
    if rows * columns > MAX_CELLS:
        raise too_large(source, f"{MAX_CELLS:,} cells (rows times columns)")


class Tally:
    """Counts rows as they are read, and refuses the first that is beyond a limit."""

    def __init__(self, source: object) -> None:
        self._source, self._rows, self._columns, self._bytes = source, 0, 0, 0

    def add(self, cells: Sequence[str]) -> None:
        self._rows, self._columns = self._rows + 1, max(self._columns, len(cells))
        check_shape(self._source, self._rows, self._columns)
        # One emoji makes Python store every character of its text in four bytes.
        self._bytes += sum([len(c) if c.isascii() else sys.getsizeof(c) - 48 for c in cells])
        if self._bytes > MAX_TEXT_BYTES:
            raise too_much_text(self._source)
