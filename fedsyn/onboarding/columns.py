"""What a column's name and cells suggest that it holds."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from fedsyn.data.cells import LABEL_NAMES, TEXT_NAMES
from fedsyn.data.labels import MAX_CLASSES, label_key
from fedsyn.data.patterns import MARKERS, UNLABELLED, are_numbers, are_real_values, joining_in
from fedsyn.data.spelling import NO, YES, split_labels
from fedsyn.data.table import Table, fold

# These suggest labels too, but less surely than LABEL_NAMES.
KIND_NAMES = ("choices", "tag", "genre", "emotion", "polarity", "stance", "stars")
SCORE_NAMES = ("score", "rating", "similarity", "relatedness", "price", "points", "grade")
LONGEST_LABEL = 60  # characters
LABEL_WORDS = 5  # Cells with more words than this on average are sentences.
SAMPLED_CELLS = 1000


@dataclass(frozen=True)
class Column:
    name: str
    values: list[str]  # without the empty cells

    @cached_property
    def cells(self) -> Counter[str]:
        """Count the rows for each cell, without those that may mark a row as unlabelled."""
        return Counter(key for key in map(label_key, self.values) if key not in MARKERS)

    @cached_property
    def labels(self) -> Counter[str]:
        """Count the rows for each label, if the cells are taken as labels or lists of them."""
        counts: Counter[str] = Counter()
        for cell, rows in Counter(self.values).items():
            counts.update(dict.fromkeys(self._labels_in(cell), rows))
        return counts

    @property
    def is_named_like_a_cell(self) -> bool:
        return self.labels.keys() >= self._labels_in(self.name)

    @property
    def repeats(self) -> bool:
        return 2 <= len(self.labels) <= self.labels.total() / 2

    @cached_property
    def has_classes(self) -> bool:
        is_named = bool(self.likeness(LABEL_NAMES + KIND_NAMES))
        if not is_named and (self._mean_words > LABEL_WORDS and self.is_text):
            return False
        is_likely = self.repeats or bool(self.likeness(LABEL_NAMES))
        is_short = max(map(len, self.labels), default=0) <= LONGEST_LABEL
        fits = is_likely and is_short and 2 <= len(self.labels) <= MAX_CLASSES
        return fits and not are_real_values(self.cells)

    @cached_property
    def has_scores(self) -> bool:
        if self.has_classes or len(self.cells) < 2 or not are_numbers(self.cells):
            return False
        return are_real_values(self.cells) or bool(self.likeness(LABEL_NAMES + SCORE_NAMES))

    @property
    def is_label(self) -> bool:
        return self.has_classes or self.has_scores

    @property
    def is_indicator(self) -> bool:
        """Whether the cells say only yes or no."""
        return bool(self.cells) and self.cells.keys() <= YES | NO | {UNLABELLED}

    @cached_property
    def is_text(self) -> bool:
        """Whether the name or the values suggest prose, in a script with or without spaces."""
        wordy = fmean(map(_is_wordy, self.values[:SAMPLED_CELLS]))
        return wordy > 0.5 or (wordy > 0 and bool(self.likeness(TEXT_NAMES)))

    @property
    def last_name(self) -> str:
        """The name without those of the JSON objects that it is nested in."""
        return fold(self.name).rpartition(".")[2]

    @property
    def words(self) -> set[str]:
        """The words of the name, as in `row_id` or `rowId`."""
        return set(re.findall(r"[^\W\d_]+", fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", self.name))))

    def likeness(self, words: Sequence[str]) -> int:
        """Score the column's name by the earliest of `words` that it contains, or 0 for none."""
        name = fold(self.name)
        return next((len(words) - place for place, word in enumerate(words) if word in name), 0)

    def _labels_in(self, cell: str) -> set[str]:
        return set(map(label_key, split_labels(fold(cell), self._separator)))

    @cached_property
    def _separator(self) -> str | None:
        is_prose = self._mean_words > LABEL_WORDS and not self.likeness(LABEL_NAMES + KIND_NAMES)
        joining = None if is_prose else joining_in(self.cells)
        return joining.separator if joining and joining.is_sure else None

    @cached_property
    def _mean_words(self) -> float:
        return fmean(len(value.split()) for value in self.values[:SAMPLED_CELLS])


def columns_of(table: Table) -> list[Column]:
    """List the columns that have a name and a cell that is not empty."""
    cells = ([c for row in table.rows if (c := row[n].strip())] for n in range(len(table.columns)))
    return [Column(*own) for own in zip(table.columns, cells, strict=True) if all(own)]


def _is_wordy(value: str) -> bool:
    # Thai and Indic scripts write vowels as marks, which are not letters.
    letters = sum(character.isalpha() or not character.isascii() for character in value)
    is_data = re.match(r"""[\[{]\s*["'\[{]""", value)
    return letters > len(value) / 2 and not is_data and (" " in value or not value.isascii())
