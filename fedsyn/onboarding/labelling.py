"""Guessing the kind of problem that a file's label cells pose, and how to read them."""

import json
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from unicodedata import normalize

import numpy as np

from fedsyn.config.schema import ProblemName
from fedsyn.config.tables import TomlTable
from fedsyn.data.discovery import distinct_labels
from fedsyn.data.labels import label_key
from fedsyn.data.patterns import (
    MARKERS,
    MOST_GRADES,
    UNLABELLED,
    Counts,
    are_numbers,
    are_real_values,
    count_keys,
    hardly_repeat,
    have_fractions,
    joining_in,
    markers_in,
)
from fedsyn.data.spelling import listed_in, split_labels
from fedsyn.data.table import Table, fold
from fedsyn.data.targets import binary_lengths
from fedsyn.onboarding.columns import SCORE_NAMES
from fedsyn.onboarding.wishes import Wishes
from fedsyn.utils.errors import InputError

MANY_NUMBERS = 20  # More whole numbers than this, which hardly repeat, may well be values.


@dataclass(frozen=True)
class Labelling:
    problem: ProblemName = "single-label"
    separator: str | None = None
    labels: list[str] = field(default_factory=list)  # if the cells cannot be read without them
    unlabelled: list[str] = field(default_factory=list)
    unlabelled_rows: int = 0

    def as_table(self) -> TomlTable:
        """Give the keys of [data] that differ from their defaults."""
        table = {
            "problem": self.problem if self.problem != "single-label" else None,
            "label-separator": self.separator,
            "unlabelled": self.unlabelled,
            "labels": self.labels,
        }
        return {key: value for key, value in table.items() if value}


def guess_labelling(table: Table, columns: list[str], wishes: Wishes) -> Labelling:
    """Guess what the user has not said, or ask where the cells could mean two things."""
    if len(columns) > 1:
        return _of_indicators(table, columns, wishes)
    cells = Counter(filter(None, table.column(columns[0])))
    has_names = table.columns[table.position(columns[0])] in table.class_names
    markers = list(wishes.unlabelled) or _markers(cells, has_names, wishes)
    keys = set(map(label_key, markers))
    labelled = Counter({cell: n for cell, n in cells.items() if label_key(cell) not in keys})
    if wishes.problem != "regression" and any(listed_in(cell) is not None for cell in labelled):
        own = _of_lists(labelled, has_names, wishes)
    else:
        own = Labelling(wishes.problem or "single-label", wishes.separator)
        own = own if has_names or wishes.classes else _of_cells(labelled, columns[0], wishes)
    return replace(
        own,
        problem=wishes.problem or ("multi-label" if wishes.separator else own.problem),
        labels=list(wishes.classes) or own.labels,
        unlabelled=markers,
        unlabelled_rows=cells.total() - labelled.total(),
    )


def _markers(cells: Counter[str], has_names: bool, wishes: Wishes) -> list[str]:
    found = set(markers_in(count_keys(cells))) | ({UNLABELLED} if has_names else set())
    found -= set(map(label_key, wishes.classes))
    return distinct_labels(Counter({c: n for c, n in cells.items() if label_key(c) in found}))


def _of_indicators(table: Table, columns: list[str], wishes: Wishes) -> Labelling:
    if wishes.problem not in (None, "multi-label"):
        raise InputError(
            f"Several --label columns are multi-label, not {wishes.problem}; name one."
        )
    rows = [set(map(label_key, row)) for row in zip(*map(table.column, columns), strict=True)]
    cells = set().union(*rows)
    markers = list(wishes.unlabelled) or sorted(cells.intersection([*MARKERS, UNLABELLED]))
    # Where "no" is spelt out, a row of empty cells is one that nobody has labelled.
    if {""} in rows and cells & {"0", "false", "no"} and not wishes.unlabelled:
        markers.append("")
    keys = set(map(label_key, markers))
    skipped = sum(not keys.isdisjoint(row - {""} or row) for row in rows)
    return Labelling("multi-label", None, [], markers, skipped)


def _of_lists(cells: Counter[str], has_names: bool, wishes: Wishes) -> Labelling:
    """A file whose every list has one label is single-label."""
    lengths = set() if has_names else binary_lengths(cells)
    shortest_vector = 2 if lengths == {2} else 3
    most = max(len(set(split_labels(cell, None, shortest_vector))) for cell in cells)
    problem: ProblemName = "multi-label" if most > 1 else "single-label"
    if lengths == {2}:
        return Labelling(problem, labels=["0", "1"])
    # With two labels, only a separator keeps `[0, 1]` from being read as a vector.
    return Labelling(problem, wishes.separator or ("," if lengths == {1, 2} else None))


def _of_cells(cells: Counter[str], column: str, wishes: Wishes) -> Labelling:
    counts = count_keys(cells)
    if wishes.problem == "regression" or wishes.separator:
        return Labelling(separator=wishes.separator)
    joining = joining_in(counts)
    if wishes.problem == "single-label":
        is_doubtful = joining or are_real_values(counts)
        return Labelling(labels=distinct_labels(cells) if is_doubtful else [])
    if joining and (joining.is_sure or wishes.problem):
        return Labelling("multi-label", _as_spelt(joining.separator, cells))
    if joining:
        other = "--problem regression" if are_numbers(counts) else "--problem single-label"
        raise InputError(
            f"Cannot tell whether {joining.example[:40]!r} in the column {column!r} is several "
            f"labels. If so, add --label-separator {json.dumps(joining.separator)}, and if not, "
            f"{other}."
        )
    if wishes.problem:
        return Labelling(separator=_commonest_separator(counts))
    return Labelling("regression" if _are_values(counts, column) else "single-label")


def _as_spelt(separator: str, cells: Counter[str]) -> str:
    """Find the separator as the file has it, which in Chinese is a full-width comma."""
    forms = Counter(c for cell in cells for c in cell if normalize("NFKC", c) == separator)
    return max(forms, key=forms.__getitem__, default=separator)


def _commonest_separator(counts: Counts) -> str | None:
    """Find the separator in a file that is known to be multi-label, but whose labels are sparse."""
    rows = {own: sum(own in cell.strip(own) for cell in counts) for own in "|;#,"}
    return max(rows, key=rows.__getitem__) if any(rows.values()) else None


def _are_values(counts: Counts, column: str) -> bool:
    if not are_numbers(counts):
        return False
    is_named = any(word in fold(column) for word in SCORE_NAMES)
    if are_real_values(counts) or (
        is_named and (len(counts) > MOST_GRADES or have_fractions(counts))
    ):
        return True
    if len(counts) > MANY_NUMBERS and hardly_repeat(counts):
        raise InputError(
            f"Cannot tell whether the {len(counts):,} numbers in the column {column!r} are values "
            "or classes. Add --problem regression or --problem single-label."
        )
    return False


def round_range(values: np.ndarray, without_ends: int = 0) -> list[float]:
    """Round the range outwards to about one digit, after leaving out the values at both ends."""
    ordered = np.sort(values)
    ends = min(without_ends, len(ordered) // 10 + 1, (len(ordered) - 1) // 2)
    low, high = float(ordered[ends]), float(ordered[-1 - ends])
    digits = -math.floor(math.log10(1.5 * (high - low or abs(high) or 1)))
    first, last = math.floor(round(low * 10**digits, 9)), math.ceil(round(high * 10**digits, 9))
    return [round(float(n * 10**-digits), digits) for n in (first, max(last, first + 1))]
