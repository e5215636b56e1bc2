"""Writing rows as they come, to standard output or to a new CSV or JSONL file."""

import csv
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from fedsyn.utils.errors import InputError, RunError
from fedsyn.utils.spreadsheets import csv_cells

Rows = Sequence[Mapping[str, Any]]


@contextmanager
def new_file(path: Path) -> Iterator[Callable[[Rows], None]]:
    """Yield a function that adds rows. After a failure they stay, but an empty file does not."""
    if (suffix := path.suffix.lower()) not in (".csv", ".jsonl"):
        raise InputError(f"Cannot tell the format of {path}; end its name in .csv or .jsonl.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8", newline="")
    except OSError as error:
        cause = "it exists, and is not overwritten" if os.path.lexists(path) else error.strerror
        raise InputError(f"Cannot write {path}: {cause}. Name another file.") from None
    try:
        with file:
            yield CsvWriter(file) if suffix == ".csv" else partial(_add_json, file)
    except OSError as error:
        raise RunError(f"{path} is incomplete ({error}).") from error
    finally:
        if path.is_file() and not path.stat().st_size:
            path.unlink()


class CsvWriter:
    """The first row's keys are the header."""

    def __init__(self, file: TextIO | None = None) -> None:
        self._file, self._has_header = file or sys.stdout, False

    def __call__(self, rows: Rows) -> None:
        header = [] if self._has_header else [list(row) for row in rows[:1]]
        lines = header + [list(row.values()) for row in rows]
        csv.writer(self._file, lineterminator="\n").writerows(map(csv_cells, lines))
        self._file.flush()
        self._has_header |= bool(rows)


def _add_json(file: TextIO, rows: Rows) -> None:
    file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    file.flush()
