"""Reading a file, a folder or a data set of the hub into a table."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fedsyn.data import folders
from fedsyn.data.annotations import is_fasttext, read_fasttext
from fedsyn.data.decoding import TextFile, notes_on
from fedsyn.data.delimited import read_delimited
from fedsyn.data.folders import TEST, TRAIN, VALIDATION, split_named, suffix_of
from fedsyn.data.limits import Tally
from fedsyn.data.records import Records, lists_in, read_records
from fedsyn.data.stores import hub_name, hub_tables, saved_tables
from fedsyn.data.table import Stream, Table
from fedsyn.data.tagging import refuse_conll, refuse_tags
from fedsyn.utils.errors import InputError, listing

PART_ROWS, PART_CHARACTERS = 2048, 4_000_000
INSPECTED_ROWS = 50

Splits = dict[str, Callable[[], Stream]]  # a source without splits has only TRAIN


def read_table(path: Path, wanted: Sequence[str], encoding: str | None = None) -> Table:
    """Read a source, or its training split. `wanted` columns locate the header."""
    return collect(open_splits(path, wanted, encoding)[TRAIN](), wanted)


def read_held_out(
    path: Path, wanted: Sequence[str], encoding: str | None = None, split: str = TEST
) -> Table:
    """Read a source that is given for scoring. Of one with splits, only that split is read."""
    return collect(_held_out(open_splits(path, wanted, encoding), split), wanted)


def read_parts(path: Path, wanted: Sequence[str], encoding: str | None = None) -> Iterator[Table]:
    """Read a source of any size, or its test split, in parts. The last part has the notes."""
    table, rows = _held_out(open_splits(path, wanted, encoding, bounded=False), TEST)
    part: list[list[str]] = []
    lines: list[int] = []
    size = 0
    for line, cells in rows:
        if len(part) == PART_ROWS or size > PART_CHARACTERS:
            yield replace(table, rows=part, lines=lines, notes=[])
            part, lines, size = [], [], 0
        part.append(cells)
        lines.append(line)
        size += sum(map(len, cells)) + len(cells)
    if not part:
        raise InputError(f"{table.source} has no rows.")
    yield replace(table, rows=part, lines=lines)


def has_own_test(path: Path) -> bool:
    """Whether a source has a test split, or a validation split that can serve as one."""
    may_have = os.path.isdir(path) or hub_name(path) or suffix_of(path) == ".json"  # noqa: PTH112
    return bool(may_have) and not folders.holds_images(path) and len(open_splits(path, [])) > 1


def open_splits(
    path: Path, wanted: Sequence[str], encoding: str | None = None, bounded: bool = True
) -> Splits:
    return _Reader(wanted, encoding, bounded).splits(path)


def collect(stream: Stream, wanted: Sequence[str] = ()) -> Table:
    """Hold all of a stream's rows in memory, within the limits."""
    table, tally, rows, lines = stream.table, Tally(stream.table.source), [], []
    for most in (INSPECTED_ROWS, None):
        for line, cells in islice(stream.rows, most):
            tally.add(cells)
            rows.append(cells)
            lines.append(line)
        if not rows:
            raise InputError(f"{table.source} has no rows.")
        if most:
            refuse_tags(replace(table, rows=rows), wanted)
    return replace(table, rows=rows, lines=lines)


def _held_out(splits: Splits, split: str) -> Stream:
    return next(splits[own] for own in (split, VALIDATION, TEST, TRAIN) if own in splits)()


@dataclass(frozen=True)
class _Reader:
    wanted: Sequence[str]
    encoding: str | None
    bounded: bool

    def splits(self, path: Path) -> Splits:
        if name := hub_name(path):
            return self._of_arrow(name, hub_tables(name))
        if os.path.isdir(path):  # noqa: PTH112
            if folders.is_saved_dataset(path):
                return self._of_arrow(str(path), saved_tables(path))
            if found := folders.splits_in(path):
                return {split: partial(self._joined, own) for split, own in found.items()}
            return {TRAIN: partial(folders.read_classes, path, self.encoding)}
        if not os.path.exists(path):  # noqa: PTH110
            hint = " For a data set of the Hugging Face hub, write hf:owner/name."
            raise InputError(f"There is no file {path}." + hint * (not path.suffix))
        if suffix_of(path) not in folders.TABLE_SUFFIXES:
            raise InputError(
                f"Cannot read {path}: save it as .csv, .tsv, .xlsx, .jsonl or .parquet."
            )
        if suffix_of(path) not in folders.JSON_SUFFIXES:
            return {TRAIN: partial(self._table, path)}
        file = self._text(path)
        lists = lists_in(file)
        return _by_split(str(path), lists, partial(self._records, file))

    def _table(self, path: Path) -> Stream:
        # Both libraries are slow to import.
        if (suffix := suffix_of(path)) == ".parquet":
            from fedsyn.data.arrow import read_parquet

            return read_parquet(path, self.bounded)
        if suffix == ".xlsx":
            from fedsyn.data.workbook import read_workbook

            return read_workbook(path, self.wanted)
        file = self._text(path)
        if is_fasttext(file.head):
            return self._decoded(file, read_fasttext(file))
        refuse_conll(path, file.head)
        likely = "," if suffix == ".csv" else "\t"
        return self._decoded(file, read_delimited(file, self.wanted, likely))

    def _text(self, path: Path) -> TextFile:
        file = TextFile(path, self.encoding, self.bounded)
        if not any(map(str.strip, file.head)):
            raise InputError(f"{path} is empty, or starts with nothing but blank lines.")
        return file

    def _records(self, file: TextFile, source: str, records: Records) -> Stream:
        return self._decoded(file, read_records(source, records, self.wanted, self.bounded))

    def _decoded(self, file: TextFile, stream: Stream) -> Stream:
        stream.table.notes.extend(notes_on(file.path, file.encoding, self.encoding))
        return Stream(replace(stream.table, encoding=file.encoding), stream.rows)

    def _of_arrow(self, source: str, tables: dict[str, Any]) -> Splits:
        from fedsyn.data.arrow import read_arrow

        return _by_split(source, tables, read_arrow)

    def _joined(self, paths: list[Path]) -> Stream:
        """Read the shards of one split, one after another."""
        streams = (self.splits(path)[TRAIN]() for path in paths)
        first = next(streams)

        def later() -> Iterator[tuple[int, list[str]]]:
            for table, rows in streams:
                if table.columns != first.table.columns:
                    raise InputError(f"{table.source} needs the columns of {first.table.source}.")
                if _guesses(table) != _guesses(first.table):
                    raise InputError(
                        f"{table.source} differs from {first.table.source} in its encoding or its "
                        "quotes. Save both as CSV in UTF-8, or join them into one file."
                    )
                yield from rows
                first.table.notes.extend(table.notes)

        return Stream(first.table, chain(first.rows, later()))


def _guesses(table: Table) -> tuple[object, ...]:
    return table.encoding, table.guessed_quotes, table.keeps_quotes


def _by_split(source: str, parts: dict[str, Any], read: Callable[[str, Any], Stream]) -> Splits:
    """Find the splits among a source's named parts. Of several for one split, the first counts."""
    names = {split_named(name): name for name in sorted(parts, key=len)[::-1]}
    if len(parts) == 1:
        names = {TRAIN: next(iter(parts))}
    if TRAIN not in names:
        raise InputError(f'{source} has {listing(parts)}; call the training rows "train".')
    return {
        split: partial(read, f"{source} ({name})" if name else source, parts[name])
        for split, name in names.items()
        if split
    }
