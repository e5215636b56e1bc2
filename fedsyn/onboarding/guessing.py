"""Which of a file's columns hold the text, the label and the clients."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

from fedsyn.data.cells import by_position
from fedsyn.data.labels import MAX_CLASSES, is_number, label_key
from fedsyn.data.readers import read_table
from fedsyn.data.table import Table, fold
from fedsyn.errors import InputError, listing

LABEL_WORDS = ("label", "class", "target", "category", "sentiment", "topic", "intent", "rating")
CLIENT_WORDS = ("site", "hospital", "client", "branch", "clinic", "region", "user", "store")
PAIRS = (
    ["sentence1", "sentence2"],
    ["question1", "question2"],
    ["premise", "hypothesis"],
    ["question", "sentence"],
)
LONGEST_NAME = 60  # of a column or a label, in characters


@dataclass(frozen=True)
class Guess:
    text: list[str]
    label: str
    other_texts: list[str]
    other_labels: list[str]
    clients: str | None  # a column that may name them

    @property
    def has_header(self) -> bool:
        return not by_position([self.label])


def guess_columns(file: Path, text: Sequence[str], label: str | None) -> Guess:
    """Those that are given are taken as they are."""
    given = [*text, *filter(None, [label])]
    table = read_table(file, given)
    if not given and _header_is_a_row(table):
        table = read_table(file, ["#1"])
    columns = _columns(table)
    texts = sorted((c for c in columns if c.is_text and c.name != label), key=lambda c: -c.length)
    named = {fold(column.name): column.name for column in columns}
    pairs = ([named[n] for n in pair] for pair in PAIRS if named.keys() >= set(pair))
    text = list(text) or next(pairs, [column.name for column in texts[:1]])
    labels = [c for c in columns if c.is_label and fold(c.name) not in map(fold, text)]
    labels.sort(key=lambda c: (-c.likeness(LABEL_WORDS), c.likeness(CLIENT_WORDS), len(c.counts)))
    label = label or next((column.name for column in labels), None)
    if not (text and label):
        what, option = ("a label", "--label") if text else ("text", "--text")
        raise InputError(
            f"No column of {file} looks like {what}; name one with {option}. It has: "
            f"{listing((column.name[:40] for column in columns), most=20)}."
        )
    rest = [column for column in columns if fold(column.name) not in map(fold, [*text, label])]
    return Guess(
        text,
        label,
        [column.name for column in rest if column.is_text and not column.is_label],
        [column.name for column in rest if column.is_label],
        next((c.name for c in rest if c.likeness(CLIENT_WORDS) and c.repeats), None),
    )


@dataclass(frozen=True)
class _Column:
    name: str
    values: list[str]  # that are not empty

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(map(label_key, self.values))

    @cached_property
    def length(self) -> float:
        return fmean(map(len, self.values))

    @property
    def repeats(self) -> bool:
        return 2 <= len(self.counts) <= len(self.values) / 2

    @property
    def is_label(self) -> bool:
        is_short = max(map(len, self.counts)) <= LONGEST_NAME
        is_likely = self.repeats or (self.likeness(LABEL_WORDS) and len(self.counts) > 1)
        return bool(is_likely) and is_short and len(self.counts) <= MAX_CLASSES

    @property
    def is_text(self) -> bool:
        """Words with spaces between them, or a script that has none."""
        sample = self.values[:1000]
        is_wordy = (any(map(str.isalpha, v)) and (" " in v or not v.isascii()) for v in sample)
        return fmean(is_wordy) > 0.5

    def likeness(self, words: Sequence[str]) -> int:
        """Highest for the first of the words; 0 if its name has none."""
        name = fold(self.name)
        return max(
            (
                len(words) - n + (word == name) + name.startswith("gold")
                for n, word in enumerate(words)
                if word in name
            ),
            default=0,
        )


def _columns(table: Table) -> list[_Column]:
    columns = []
    for place, name in enumerate(table.columns):
        if name and (values := [cell for row in table.rows if (cell := row[place].strip())]):
            columns.append(_Column(name, values))
    return columns


def _header_is_a_row(table: Table) -> bool:
    """Then its words are private, and must not end up in a config."""
    columns = _columns(table)
    return any(
        len(c.name) > LONGEST_NAME
        or (c.repeats and label_key(c.name) in c.counts and not c.likeness(LABEL_WORDS))
        for c in columns
    ) or (
        len(columns) > 1
        and is_number(columns[0].name)
        and not all(is_number(c.name) for c in columns)
    )
