"""The labelled rows of a table, and their labels as the arrays that `Examples` holds."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedsyn.config.schema import DataConfig
from fedsyn.data.discovery import discover_labels
from fedsyn.data.examples import VALUE_STRATA, Examples, Text
from fedsyn.data.hashing import text_key
from fedsyn.data.labels import is_number, label_ids, label_key
from fedsyn.data.patterns import MARKERS, UNLABELLED, joining_in
from fedsyn.data.spelling import number_in
from fedsyn.data.table import Table
from fedsyn.data.targets import Labels, labels_by_row, stored_names
from fedsyn.utils.errors import InputError, listing
from fedsyn.utils.seeds import derive_seed

AT_LINE = ", at line "  # a line number reveals how many private rows precede it


@dataclass(frozen=True)
class Rows:
    """The rows of a table that have a text and are labelled, spelt as in the file."""

    table: Table
    data: DataConfig
    kept: list[int]  # their positions in the table
    texts: list[Text]
    labels: list[Labels]

    @classmethod
    def of(cls, table: Table, text: Sequence[str], data: DataConfig, notes: list[str]) -> "Rows":
        texts, labels = zip(*map(table.column, text), strict=True), labels_by_row(table, data)
        pairs = enumerate(zip(texts, labels, strict=True))
        complete = {row: (t, own) for row, (t, own) in pairs if own is not None and all(t)}
        notes += table.notes
        if skipped := [line for row, line in enumerate(table.lines) if row not in complete]:
            notes.append(
                f"{table.source}: skipped {len(skipped):,} row(s) without a text or a label"
                f"{AT_LINE}{listing(skipped, most=5)}."
            )
        if not complete:
            raise InputError(f"{table.source} has no row with both a text and a label.")
        kept = list(complete.values())
        rows = cls(table, data, list(complete), [t for t, _ in kept], [own for _, own in kept])
        if data.problem == "single-label":
            rows._check_one_each()
        return rows

    @property
    def stored_names(self) -> list[str] | None:
        return stored_names(self.table, self.data)

    def label_names(self) -> list[str]:
        if self.data.problem == "regression":
            return self.data.label_columns
        spelt = (label for own in self.labels for label in own)
        are_split = any(len(own) > 1 for own in self.labels)
        return self.stored_names or discover_labels(spelt, self.table.source, are_split)

    def bounds(self) -> tuple[float, float] | None:
        """Return a regression task's range: `data.range`, or else that of these rows."""
        if self.data.problem != "regression":
            return None
        low, high = self.data.bounds or (float(f(self._values())) for f in (np.min, np.max))
        if low == high:
            raise InputError(f"Every row of {self.table.source} has the value {low:g}; add others.")
        return low, high

    def fit(self, names: Sequence[str], by_number: bool) -> bool:
        spelt = {label for own in set(self.labels) for label in own}
        return set(map(label_key, spelt)) <= label_ids(names, by_number).keys()

    def examples(
        self, names: Sequence[str], by_number: bool, bounds: tuple[float, float] | None
    ) -> Examples:
        """A row's stratum depends on that row alone, as a private partition needs."""
        columns = [self._attribute_ids(*pair) for pair in self.data.attributes.items()]
        attributes, strata = np.column_stack(columns) if columns else None, None
        if bounds:
            labels = self._values()
            strata = np.digitize(labels, np.linspace(*bounds, VALUE_STRATA + 1)[1:-1])
        elif self.data.problem == "multi-label":
            ids = self._ids(names, by_number)
            labels = np.zeros((len(ids), len(names)), dtype=bool)
            for row, own in enumerate(ids):
                labels[row, own] = True
            strata = np.array([*map(_one_of, ids, self.texts)]) + 1
        else:
            labels = np.array(self._ids(names, by_number), dtype=np.int64)[:, 0]
        return Examples(self.texts, labels, attributes=attributes, strata=strata)

    def _attribute_ids(self, column: str, names: Sequence[str]) -> np.ndarray:
        values = self.table.column(column)
        own = replace(self, labels=[(values[row],) for row in self.kept])
        return np.array(own._ids(names, key=column), dtype=np.int64)[:, 0]

    def _ids(self, names: Sequence[str], by_number: bool = False, key: str = "") -> list[list[int]]:
        """Turn the labels into positions in `names`. `key` names the attribute, if they are one."""
        listed = f"data.attributes.{key}" if key else "data.labels"
        known = label_ids(names, by_number)
        ids: dict[Labels, list[int]] = {}
        for place, own in enumerate(self.labels):
            if own in ids:
                continue
            for label in (label for label in own if label_key(label) not in known):
                raise InputError(
                    f"{self._line(place)}: the label {label[:40]!r} is not among the task's "
                    f"({listing(names)}). Correct the row, or list every label in {listed}."
                    + ("" if key else _label_hint(label, known))
                )
            ids[own] = sorted({known[label_key(label)] for label in own})
        return [ids[own] for own in self.labels]

    def _values(self) -> np.ndarray:
        values = [number_in(cell) for (cell,) in self.labels]
        if None in values:
            place = values.index(None)
            raise InputError(
                f"{self._line(place)}: {self.labels[place][0][:40]!r} is not a number such as "
                "1234.5. Correct it or, if it marks an unlabelled row, list it in data.unlabelled."
            )
        return np.array(values, dtype=np.float64)

    def _check_one_each(self) -> None:
        for place in (place for place, own in enumerate(self.labels) if len(own) > 1):
            raise InputError(
                f"{self._line(place)} holds a list of labels ({listing(self.labels[place], most=3)}"
                '). If a row may have several, set data.problem = "multi-label".'
            )

    def _line(self, place: int) -> str:
        return f"{self.table.source}, line {self.table.lines[self.kept[place]]}"


def _one_of(ids: Sequence[int], text: Text) -> int:
    """Choose one of a row's labels by a hash of its text, or -1 if it has none."""
    if len(ids) < 2:
        return ids[0] if ids else -1
    return ids[derive_seed("stratum", text_key(text)) % len(ids)]


def _label_hint(label: str, known: Collection[str]) -> str:
    if label_key(label) == UNLABELLED:
        return (
            " GLUE marks unlabelled rows with -1, as in all its test sets; data.unlabelled = [-1] "
            "skips them."
        )
    if label_key(label) in MARKERS:
        return " If it marks an unlabelled row, list it in data.unlabelled."
    if joining_in(dict.fromkeys([*known, label_key(label)], 1)):
        return ' If it joins several, set data.problem = "multi-label" and data.label-separator.'
    return " Numbered labels count from 0, in its order." if is_number(label) else ""
