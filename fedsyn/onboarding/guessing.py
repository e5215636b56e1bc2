"""Guessing which of a file's columns hold the text, the label and the clients.

The guesses go into a config, which is public. So where a guess could expose a row's words or a
person's name, the user is asked instead.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

from fedsyn.data.cells import LABEL_NAMES, TEXT_NAMES
from fedsyn.data.labels import MAX_CLASSES, label_key
from fedsyn.data.readers import read_table
from fedsyn.data.table import Table, fold
from fedsyn.utils.errors import InputError, listing

CLIENT_NAMES = ("site", "hospital", "client", "branch", "clinic", "region", "user", "store")
PERSON_NAMES = ("patient", "name", "author", "mail", "customer", "agent", "person")
PAIRS = (
    ["sentence1", "sentence2"],
    ["question1", "question2"],
    ["premise", "hypothesis"],
    ["question", "sentence"],
)
LONGEST_LABEL = 60  # characters


@dataclass(frozen=True)
class Guess:
    text: list[str]
    label: str
    other_texts: list[str]
    other_labels: list[str]
    clients: str | None  # a column that may name the clients


def guess_columns(file: Path, text: Sequence[str], label: str | None) -> Guess:
    """Guess the columns that the user has not named."""
    given = [*text, *filter(None, [label])]
    columns = _columns(read_table(file, given))
    if not given and not _has_header(file, columns):
        columns = _columns(read_table(file, ["#1"]))

    def besides(names: Sequence[str]) -> list[_Column]:
        return [column for column in columns if fold(column.name) not in map(fold, names)]

    text = list(text) or _likeliest_text(besides(given))
    label = label or _likeliest_label(besides(text))
    if not (text and label):
        what, option = ("the label", "--label") if text else ("the text", "--text")
        raise InputError(
            f"Cannot tell which column of {file} is {what}; name one with {option}. It has: "
            f"{listing((column.name[:40] for column in columns), most=20)}."
        )
    rest = besides([*text, label])
    return Guess(
        text,
        label,
        [column.name for column in rest if column.is_text and not column.is_label],
        [column.name for column in rest if column.is_label],
        next((c.name for c in rest if c.likeness(CLIENT_NAMES) and c.repeats), None),
    )


@dataclass(frozen=True)
class _Column:
    name: str
    values: list[str]  # without the empty cells

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(map(label_key, self.values))

    @property
    def repeats(self) -> bool:
        return 2 <= len(self.counts) <= len(self.values) / 2

    @property
    def is_label(self) -> bool:
        is_likely = self.repeats or bool(self.likeness(LABEL_NAMES))
        is_short = max(map(len, self.counts)) <= LONGEST_LABEL
        return is_likely and is_short and 2 <= len(self.counts) <= MAX_CLASSES

    @property
    def is_text(self) -> bool:
        """Whether the name or the values suggest prose, in a script with or without spaces."""
        wordy = fmean(_is_wordy(value) for value in self.values[:1000])
        return wordy > 0.5 or (wordy > 0 and bool(self.likeness(TEXT_NAMES)))

    def likeness(self, words: Sequence[str]) -> int:
        """Score the column's name by the earliest of `words` that it contains, or 0 for none."""
        name = fold(self.name)
        return next((len(words) - place for place, word in enumerate(words) if word in name), 0)


def _is_wordy(value: str) -> bool:
    is_prose = sum(map(str.isalpha, value)) > len(value) / 2 and value[0] not in "{["
    return is_prose and (" " in value or not value.isascii())


def _columns(table: Table) -> list[_Column]:
    cells = ([c for row in table.rows if (c := row[n].strip())] for n in range(len(table.columns)))
    return [_Column(*own) for own in zip(table.columns, cells, strict=True) if all(own)]


def _has_header(file: Path, columns: Sequence[_Column]) -> bool:
    names = [fold(column.name) for column in columns]
    is_value = [label_key(column.name) in column.counts for column in columns]
    known = (name in TEXT_NAMES + LABEL_NAMES for name in names)
    if any(k and not v for k, v in zip(known, is_value, strict=True)) or names[:2] == ["0", "1"]:
        return True
    if any(own and column.repeats for own, column in zip(is_value, columns, strict=True)):
        return False
    if any(column.is_text and len(column.name.split()) > 3 for column in columns):
        raise InputError(
            f"Cannot tell whether {file} starts with a header. Name its columns with --text and "
            '--label; without a header, by their numbers, as in --text "#1" --label "#2".'
        )
    return True


def _likeliest_text(columns: Sequence[_Column]) -> list[str]:
    named = {fold(column.name): column.name for column in columns}
    if pair := next((pair for pair in PAIRS if named.keys() >= set(pair)), None):
        return [named[name] for name in pair]
    texts = [column for column in columns if column.is_text]
    texts.sort(key=lambda c: (fold(c.name) in TEXT_NAMES, sum(map(len, c.values))))
    return [column.name for column in texts[-1:]]


def _likeliest_label(columns: Sequence[_Column]) -> str | None:
    labels = [column for column in columns if column.is_label]
    if named := [column for column in labels if column.likeness(LABEL_NAMES)]:
        full = [c for c in named if 2 * len(c.values) > max(len(own.values) for own in named)]
        # GLUE has both `label1` and `gold_label`, and the latter is the label.
        return max(
            full, key=lambda c: (c.likeness(LABEL_NAMES), "gold" in c.name, -len(c.counts))
        ).name
    labels = [column for column in labels if not column.likeness(CLIENT_NAMES + PERSON_NAMES)]
    return labels[0].name if len(labels) == 1 else None
