"""From the cells of a file's label column, or columns, to each row's labels or value."""

from collections.abc import Iterable, Sequence

from fedsyn.config.schema import DataConfig
from fedsyn.data.labels import label_key
from fedsyn.data.spelling import NO, YES, is_binary, listed_in, split_labels
from fedsyn.data.table import Table
from fedsyn.utils.errors import InputError

Labels = tuple[str, ...]  # a row's labels as the file spells them; in regression, its one value


def labels_by_row(table: Table, data: DataConfig) -> list[Labels | None]:
    """Return None for a row that is unlabelled. Each row is read by itself, whatever the others."""
    markers = set(map(label_key, data.unlabelled))
    if isinstance(data.label, list):
        return _indicated(table, data.label, markers)
    cells, stored = table.column(data.label_columns[0]), stored_names(table, data) or []
    name_of = {str(index): name for index, name in enumerate(stored)}
    declared = set(map(label_key, data.labels or ()))
    has_short_vectors = len(declared) == 2 and not (data.label_separator or stored)
    if not (data.label_separator or stored):
        _check_short_vectors(set(cells), table.source, has_short_vectors)

    def read(cell: str) -> Labels | None:
        # Among lists, "no label" is `[]`, so an empty cell is one that nobody has labelled.
        if label_key(cell) in markers or not (cell or data.label_separator):
            return None
        if data.problem == "regression":
            listed = listed_in(cell) or []
            return (listed[0] if len(listed) == 1 else cell,)
        if label_key(cell) in declared:
            return (name_of.get(label_key(cell), cell),)
        parts = split_labels(cell, data.label_separator, 2 if has_short_vectors else 3)
        own = {key: name_of.get(key, p) for p in parts if (key := label_key(p)) not in markers}
        if not own and (parts or data.problem == "single-label" or "" in markers):
            return None
        return tuple(own.values())

    known = {cell: read(cell) for cell in set(cells)}
    return [known[cell] for cell in cells]


def stored_names(table: Table, data: DataConfig) -> list[str] | None:
    """Return the label names that the file itself lists, if it does."""
    if isinstance(data.label, list):
        return data.label
    return table.class_names.get(table.columns[table.position(data.label_columns[0])])


def binary_lengths(cells: Iterable[str]) -> set[int]:
    """Return the lengths of the cells' lists, if they hold nothing but 0s and 1s."""
    lists = [items for cell in cells if (items := listed_in(cell))]
    return set(map(len, lists)) if all(map(is_binary, lists)) else set()


def _check_short_vectors(cells: set[str], source: str, are_expected: bool) -> None:
    """The config says what `[0, 1]` means. Refuse a file which shows that it means the other."""
    lengths = binary_lengths(cells)
    if lengths == {2} and not are_expected:
        raise InputError(
            f"{source} holds vectors such as [1, 0], with a place for each of two labels. Name "
            "the two in data.labels."
        )
    if lengths == {1, 2} and are_expected:
        raise InputError(
            f"{source} holds lists of label numbers, but with two labels, [0, 1] is read as a "
            'vector with a place for each. Set data.label-separator = ",".'
        )


def _indicated(table: Table, columns: Sequence[str], markers: set[str]) -> list[Labels | None]:
    """Read one 0/1 column for each label. An empty cell is a 0, and marks no row by itself."""
    rows: list[Labels | None] = []
    by_row = zip(*map(table.column, columns), strict=True)
    for line, cells in zip(table.lines, by_row, strict=True):
        keys = dict(zip(columns, map(label_key, cells), strict=True))
        if markers.intersection(set(keys.values()) - {""} or {""}):
            rows.append(None)
        elif wrong := next((n for n, key in keys.items() if not (key in YES or key in NO)), None):
            raise InputError(
                f"{table.source}, line {line}: {wrong!r} is {keys[wrong][:40]!r}, and a label's "
                "column holds 0 or 1. Correct it or, if it marks an unlabelled row, list it in "
                "data.unlabelled."
            )
        else:
            rows.append(tuple(name for name, key in keys.items() if key in YES))
    return rows
