"""JSON Lines, a JSON list of objects, and a JSON object of such lists."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fedsyn.data import limits
from fedsyn.data.annotations import plain_record, short_names
from fedsyn.data.decoding import TextFile
from fedsyn.data.table import Stream, Table, as_cell
from fedsyn.utils.errors import InputError

# A document is parsed whole, and each of its values then takes up to 200 bytes.
MAX_DOCUMENT_CHARACTERS, MAX_DOCUMENT_VALUES = 100 * 2**20, 5_000_000
MAX_DEPTH = 8  # deeper objects stay JSON text

Records = Callable[[], Iterable[tuple[int, Any]]]  # each with its line, or its place in a list


def lists_in(file: TextFile) -> dict[str, Records]:
    """Return a file's lists of records by key. That of a file with no such keys is ""."""

    def by_line() -> Iterator[tuple[int, Any]]:
        lines = (pair for pair in file.lines() if pair[1].strip())
        return ((number, _parse(file, line, number)) for number, line in lines)

    def by_place(records: list[Any]) -> Records:
        return lambda: enumerate(records, start=1)

    filled = (piece for piece in file.pieces() if piece.strip())
    end = first = next(filled, "")
    while end and not end.endswith("\n"):  # a long line comes in pieces
        end = next(filled, "")
    second = next(filled, "")
    if first.lstrip().startswith("{") and end.rstrip().endswith("}") and second:
        return {"": by_line}
    document = _parse(file, _whole(file), 1)
    if not isinstance(document, dict):
        return {"": by_place(document if isinstance(document, list) else [document])}
    if "train" in document and all(map(_is_columns, document.values())):
        return {key: by_place(_transposed(own)) for key, own in document.items()}
    lists = {
        key: by_place(own)
        for key, own in document.items()
        if isinstance(own, list) and own and all(isinstance(item, dict) for item in own)
    }
    if lists and not {"text", "annotations"} & document.keys():  # one row may hold such a list too
        return lists
    if _is_columns(document):
        return {"": by_place(_transposed(document))}
    return {"": by_place([document]) if second else by_line}


def read_records(source: str, records: Records, wanted: Sequence[str], bounded: bool) -> Stream:
    """Read the records twice, since the last of them may bring a new key."""

    def flat() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, record in records():
            if not isinstance(record, dict):
                raise _not_an_object(source, line)
            yield line, dict(_flattened(plain_record(record)))

    keys: dict[str, Any] = {}
    for count, (_, record) in enumerate(flat(), start=1):
        keys.update(record)
        limits.check_shape(source, count if bounded else 1, len(keys))
    rows = ((line, [as_cell(record.get(key)) for key in keys]) for line, record in flat())
    return Stream(Table(source, short_names(list(map(as_cell, keys)), wanted), [], []), rows)


def _flattened(record: dict[str, Any], above: str = "", depth: int = 1) -> Iterator[Any]:
    for key, value in record.items():
        if isinstance(value, dict) and depth < MAX_DEPTH:
            yield from _flattened(value, f"{above}{key[:200]}.", depth + 1)
        else:
            yield above + key, value


def _is_columns(value: Any) -> bool:
    """Whether this is an object with a list for each column, as `Dataset.to_dict` gives."""
    columns: Iterable[Any] = value.values() if isinstance(value, dict) else [None]
    return all(isinstance(own, list) for own in columns) and len(set(map(len, columns))) == 1


def _transposed(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _whole(file: TextFile) -> str:
    pieces, size, values = [], 0, 0
    for piece in file.pieces():
        pieces.append(piece)
        size, values = size + len(piece), values + sum(map(piece.count, ",[{"))
        if size > MAX_DOCUMENT_CHARACTERS or max(values, len(pieces) // 2) > MAX_DOCUMENT_VALUES:
            raise InputError(
                f"{file.path} is one JSON document of over {MAX_DOCUMENT_CHARACTERS >> 20} MiB or "
                f"{MAX_DOCUMENT_VALUES:,} values; save it as JSON Lines, with a row on each line."
            )
    return "".join(pieces)


def _parse(file: TextFile, text: str, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        raise _not_an_object(str(file.path), line + getattr(error, "lineno", 1) - 1) from None


def _not_an_object(source: str, line: int) -> InputError:
    return InputError(
        f"{source}, line {line}: each line must be one whole JSON object, or the file one list of "
        'them, or an object with such lists under "train" and "test". JSON allows no '
        "comments, code fences or trailing commas."
    )
