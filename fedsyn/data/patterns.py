"""Signs that a column's cells are not plain classes: joined labels, scores, or unlabelled rows.

These look at all rows together. So they only lead to a guess that `init` writes into a config, or
to a refusal, and never change how a run reads a row.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fedsyn.data.labels import is_number, label_key
from fedsyn.data.spelling import number_in, separated

SEPARATORS = "\n\t|;#,、+/ "  # `label_key` turns their full-width forms into these
IN_NAMES = "/ "  # These are more often part of a class's name than between two labels.
MARKERS = (
    *("-", "--", "–", "—", "?", "n/a", "#n/a", "na", "<na>", "nan", "null", "\\n"),
    *("unlabelled", "unlabeled"),
)
UNLABELLED = "-1"
MOST_GRADES = 11  # A scale of up to this many values, such as half stars, can serve as classes.

Counts = Mapping[str, int]  # the number of rows for each cell's `label_key`


@dataclass(frozen=True)
class Joining:
    separator: str
    example: str
    share: float  # of the distinct cells with this separator, those that combine labels
    is_sure: bool


def joining_in(counts: Counts) -> Joining | None:
    """Find what stands between several labels of a cell, if anything seems to."""
    found = filter(None, (_joining(counts, separator) for separator in SEPARATORS))
    return max(found, key=lambda own: (own.is_sure, own.share), default=None)


def _joining(counts: Counts, separator: str) -> Joining | None:
    """A label stands alone, or both first and later. A word of a name, or a subclass, does not."""
    if not any(separator in cell for cell in counts):
        return None
    split = {cell: separated(cell, separator) for cell in counts}
    if not (joined := {cell: parts for cell, parts in split.items() if len(parts) > 1}):
        return None
    labels = {parts[0] for parts in split.values() if len(parts) == 1}
    may_be_decimal = all(re.fullmatch(r"[-+]?\d+,\d+", cell) for cell in joined)
    if may_be_decimal and _are_decimals(joined.values()):
        return None
    if not may_be_decimal:
        later = {part for parts in joined.values() for part in parts[1:]}
        labels |= later.intersection(parts[0] for parts in joined.values())
    combined = [
        cell
        for cell, parts in joined.items()
        if len(labels.intersection(parts)) > max(len(parts) / 2, 1)
    ]
    share, in_names = len(combined) / len(joined), separator in IN_NAMES
    if not combined or share < (0.5 if may_be_decimal else 0.3 if in_names else 0):
        return None
    # With many labels few stand alone, but then the cells are also too varied to be classes.
    enough = 1 if may_be_decimal else 0 if hardly_repeat(counts) and not in_names else 0.5
    return Joining(separator, combined[0], share, share >= enough and len(combined) > in_names)


def _are_decimals(pairs: Collection[list[str]]) -> bool:
    """No list has a label twice or pads one with 0, and no list always ends in a 5 or a 0."""
    is_odd = any(whole == rest or (rest[0] == "0" and rest != "0") for whole, rest in pairs)
    return is_odd or {rest for _, rest in pairs} <= {"0", "5", "25", "50", "75"}


def are_numbers(cells: Collection[str]) -> bool:
    return bool(cells) and all(number_in(cell.replace(",", ".")) is not None for cell in cells)


def are_real_values(counts: Counts) -> bool:
    """Tell whether the cells are numbers with fractions, and too varied to be classes."""
    if not have_fractions(counts):
        return False
    are_shares = len(counts) > 3 and all(abs(_value(cell)) <= 1 for cell in counts)
    return are_shares or len(counts) > MOST_GRADES or hardly_repeat(counts)


def have_fractions(cells: Collection[str]) -> bool:
    return are_numbers(cells) and not all(_value(cell).is_integer() for cell in cells)


def _value(cell: str) -> float:
    return float(cell.replace(",", "."))


def hardly_repeat(counts: Counts) -> bool:
    return len(counts) > sum(counts.values()) / 2


def markers_in(counts: Counts) -> list[str]:
    """List the cells that seem to mark a row as unlabelled."""
    markers = {*MARKERS, UNLABELLED, "none"}
    others = {cell: rows for cell, rows in counts.items() if cell not in markers}
    is_class = {
        "-": "+" in others,
        "--": "+" in others,
        "na": any(cell in others for cell in ("eu", "emea", "apac")),  # North America
        "none": not are_numbers(others),
        UNLABELLED: not _is_stray(counts.get(UNLABELLED, 0), others),
    }
    found = [cell for cell in counts if cell in markers and not is_class.get(cell)]
    return found if len(counts) - len(found) > 1 else []


def _is_stray(rows: int, others: Counts) -> bool:
    """Tell whether -1 is no class: it is one in -1, 0, 1, and if it is as common as the others."""
    if len(others) < 2 or any(cell.startswith("-") for cell in others):
        return False
    if not all(map(is_number, others)) or are_real_values(others):
        return True
    return len(others) > 2 and not min(others.values()) <= rows <= max(others.values())


def count_keys(cells: Counts) -> Counter[str]:
    """Merge the counts of cells that spell the same label."""
    counts: Counter[str] = Counter()
    for cell, rows in cells.items():
        counts[label_key(cell)] += rows
    return counts
