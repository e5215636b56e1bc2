"""Guessing which of a file's columns hold the text, the labels and the clients.

The guesses go into a config, which is public. So where a guess could expose a row's words or a
person's name, the user is asked instead.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from fedsyn.data.cells import LABEL_NAMES, TEXT_NAMES, by_position
from fedsyn.data.labels import is_number
from fedsyn.data.readers import read_table
from fedsyn.data.spelling import YES
from fedsyn.data.table import Table, fold
from fedsyn.onboarding.columns import KIND_NAMES, SCORE_NAMES, Column, columns_of
from fedsyn.onboarding.wishes import Wishes
from fedsyn.utils.errors import InputError, listing

CLIENT_NAMES = ("site", "hospital", "client", "branch", "clinic", "region", "user", "store")
PERSON_NAMES = ("patient", "name", "author", "mail", "customer", "agent", "person")
BOOKKEEPING = {"id", "idx", "qid", "index", "split", "fold", "path", "date"}
TITLE_NAMES = ("title", "subject", "headline", "summary")
PAIRS = (
    *(("sentence1", "sentence2"), ("question1", "question2"), ("premise", "hypothesis")),
    *(("question", "sentence"), ("question", "passage"), ("question", "answer")),
    *(("query", "passage"), ("query", "document"), ("claim", "evidence")),
    *(("prompt", "response"), ("context", "response")),
)
MANY_INDICATORS = 4  # This many 0/1 columns are the labels, whichever other columns there are.


@dataclass(frozen=True)
class Guess:
    table: Table
    text: list[str]
    label: list[str]  # one column, or a 0/1 column for each label
    other_texts: list[str]
    other_labels: list[str]
    clients: str | None  # a column that may name the clients

    @property
    def has_title(self) -> bool:
        return len(self.text) == 2 and any(word in fold(self.text[0]) for word in TITLE_NAMES)


def guess_columns(file: Path, wishes: Wishes) -> Guess:
    """Guess the columns that the user has not named."""
    given = [*wishes.text, *wishes.label]
    columns = columns_of(table := read_table(file, given, wishes.encoding))
    if not given and not _has_header(file, columns):
        columns = columns_of(table := read_table(file, ["#1"], wishes.encoding))

    def besides(names: Sequence[str]) -> list[Column]:
        return [column for column in columns if fold(column.name) not in map(fold, names)]

    text = list(wishes.text) or [column.name for column in _likeliest_text(besides(given))]
    label = list(wishes.label) or [
        column.name for column in _likeliest_label(besides(text), len(text) == 2, wishes)
    ]
    if not (text and label):
        what, option = ("the label", "--label") if text else ("the text", "--text")
        raise InputError(
            f"Cannot tell which column of {file} is {what}; name one with {option}"
            + ", or each 0/1 column with a --label of its own" * bool(text)
            + f". It has: {listing((column.name[:40] for column in columns), most=20)}."
        )
    rest = besides([*text, *label])
    return Guess(
        table,
        text,
        label,
        [column.name for column in rest if _is_prose(column)],
        [column.name for column in rest if column.is_label and not column.words & BOOKKEEPING],
        next((c.name for c in rest if c.likeness(CLIENT_NAMES) and c.repeats), None),
    )


def _has_header(file: Path, columns: Sequence[Column]) -> bool:
    names = [column.last_name for column in columns]
    is_value = [column.is_named_like_a_cell for column in columns]
    known = (name in TEXT_NAMES + LABEL_NAMES for name in names)
    if any(k and not v for k, v in zip(known, is_value, strict=True)) or names[:2] == ["0", "1"]:
        return True
    if any(own and column.repeats for own, column in zip(is_value, columns, strict=True)):
        return False
    if any(is_number(column.name) and column.has_scores for column in columns):
        return False
    if any(column.is_text and len(column.name.split()) > 3 for column in columns):
        raise InputError(
            f"Cannot tell whether {file} starts with a header. Name its columns with --text and "
            '--label; without a header, by their numbers, as in --text "#1" --label "#2".'
        )
    return True


def _is_prose(column: Column) -> bool:
    is_named = column.likeness(TITLE_NAMES + TEXT_NAMES) and not column.repeats
    return column.is_text and bool(is_named or not column.has_classes)


def _likeliest_text(columns: Sequence[Column]) -> list[Column]:
    named = {column.last_name: column for column in columns}
    if pair := next((pair for pair in PAIRS if named.keys() >= set(pair)), None):
        return [named[name] for name in pair]
    texts = [column for column in columns if column.is_text]
    if not texts:
        return []
    main = max(texts, key=lambda c: (c.last_name in TEXT_NAMES, sum(map(len, c.values))))
    # Without a header all names differ only in a count, and a label may look like a short text.
    others = list(filter(_is_prose, texts)) if by_position([main.name]) else texts
    twins = [own for own in combinations(others, 2) if main in own and _are_twins(*own)]
    if len(twins) == 1:
        return list(twins[0])
    # A row that lacks either text is skipped, so a title that some rows lack is left out.
    titles = (c for c in texts if c is not main and c.likeness(TITLE_NAMES) and _is_prose(c))
    return [*[title for title in titles if len(title.values) >= len(main.values)][:1], main]


def _are_twins(first: Column, second: Column) -> bool:
    """Tell whether the names differ only in a count, as do `#1 String` and `#2 String`."""
    counted = r"\d+|(?<![a-z])[ab](?![a-z])|(?<=[a-z])[ab]$|first|second|left|right"
    stems = {re.sub(counted, "", fold(column.name)) for column in (first, second)}
    return len(stems) == 1


def _likeliest_label(columns: Sequence[Column], is_pair: bool, wishes: Wishes) -> list[Column]:
    """Return one column, or a 0/1 column for each label, or none if several are as likely."""
    if wishes.problem == "regression":
        columns = [c for c in columns if c.has_scores or all(map(is_number, c.cells))]
    named = [column for column in columns if column.is_label and column.likeness(LABEL_NAMES)]
    columns = [column for column in columns if not column.words & BOOKKEEPING]
    labels = [c for c in columns if c.is_label and not c.likeness(CLIENT_NAMES + PERSON_NAMES)]
    may_be_several = wishes.problem in (None, "multi-label")
    if may_be_several and (indicators := _indicators(columns, named, labels)):
        return indicators
    if named:
        return _best_named(named)
    scores = [column for column in labels if column.likeness(SCORE_NAMES)]
    classes = [column for column in labels if column.has_classes]
    kinds = [column for column in classes if column.likeness(KIND_NAMES + SCORE_NAMES)]
    likely = (is_pair and scores) or kinds or [c for c in labels if c in classes + scores] or labels
    return likely if len(likely) == 1 else []


def _indicators(
    columns: Sequence[Column], named: list[Column], labels: list[Column]
) -> list[Column]:
    """Find the 0/1 columns, if they are the labels and not flags beside them."""
    own = [column for column in columns if column.is_indicator]
    if named:
        is_one = any(c.last_name in LABEL_NAMES or "gold" in c.name for c in named)
        if is_one or not all(column.is_indicator for column in named):
            return []
        if len(named) > 1 or len(own) < MANY_INDICATORS:
            own = [column for column in own if column.likeness(LABEL_NAMES)]
    elif len(own) < MANY_INDICATORS and any(c.has_classes and not c.is_indicator for c in labels):
        return []
    return own if sum(bool(column.cells.keys() & YES) for column in own) > 1 else []


def _best_named(named: list[Column]) -> list[Column]:
    # GLUE has both `label1` and `gold_label`, and the latter is the label.
    gold = [column for column in named if "gold" in fold(column.name)]
    full = [c for c in named if 2 * len(c.values) > max(len(own.values) for own in named)]
    best = max(
        full,
        key=lambda c: (c.likeness(LABEL_NAMES), c in gold, c.has_classes, -len(c.labels)),
    )
    is_counted = best.last_name not in LABEL_NAMES and best not in gold
    return [] if is_counted and any(_are_twins(best, c) for c in named if c is not best) else [best]
