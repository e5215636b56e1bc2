"""A file's rows as text, whatever its format."""

import json
import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedsyn.data.limits import MAX_CELL_CHARACTERS
from fedsyn.utils.errors import InputError, suggest


def fold(name: str) -> str:
    """Normalize a header or a label by removing stray spaces, case and Unicode variants."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def as_cell(value: Any) -> str:
    if isinstance(value, str):
        # JSON can hold a lone surrogate, which tokenizers reject.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bool):
        return as_cell(json.dumps(value, ensure_ascii=False, default=str))
    return str(value)


@dataclass(frozen=True)
class Table:
    source: str
    columns: list[str]
    rows: list[list[str]]
    lines: Sequence[int]  # where each row stands in the source, for messages
    class_names: dict[str, list[str]] = field(default_factory=dict)  # for columns of label ids
    notes: list[str] = field(default_factory=list)
    keeps_quotes: bool = False  # a TSV whose quotes were read as text
    guessed_quotes: bool = False  # the rows, and not the header, showed single quotes
    encoding: str | None = None  # a binary format has none

    def position(self, name: str) -> int:
        exact = [i for i, column in enumerate(self.columns) if column == name]
        similar = [i for i, column in enumerate(self.columns) if fold(column) == fold(name)]
        if not (matches := exact or similar):
            raise missing_column(self.source, name, self.columns)
        if len(matches) > 1:
            raise InputError(
                f"{self.source} has {len(matches)} columns named {name!r}; rename one."
            )
        return matches[0]

    def column(self, name: str) -> list[str]:
        position = self.position(name)
        cells = [row[position].strip() for row in self.rows]
        for line, cell in zip(self.lines, cells, strict=True):
            if len(cell) > MAX_CELL_CHARACTERS:
                raise InputError(
                    f"{self.source}, line {line}: {name!r} has over {MAX_CELL_CHARACTERS:,} "
                    "characters; shorten it."
                )
        return cells


class Stream(NamedTuple):
    """A table whose rows are yet to be read. Its notes are complete once they have been."""

    table: Table
    rows: Iterator[tuple[int, list[str]]]  # each with its line


class MissingColumn(InputError):
    column = ""


def missing_column(source: str, name: str, columns: Sequence[str]) -> InputError:
    error = MissingColumn(
        f"{source} has no column {name!r}. {suggest(name, (column[:40] for column in columns))} "
        "Name the columns with the command's option, such as --text, or in a config's [data]; "
        'without a header row, call them "#1", "#2" and so on.'
    )
    error.column = name
    return error
