"""Reading CSV, TSV, JSON, Excel and Parquet files into tables."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow
import pyarrow.parquet

from fedsyn.data.delimited import read_delimited
from fedsyn.data.table import Table, as_cell
from fedsyn.utils.errors import InputError

MAX_FILE_BYTES = 2 * 2**30  # a table is held in memory


def has_own_test(path: Path) -> bool:
    """Whether a source carries its own test split."""
    return False


def read_parts(path: Path, wanted: Sequence[str], encoding: str | None = None) -> Iterator[Table]:
    """Read a file in parts that all have the same columns."""
    yield read_table(path, wanted, encoding)


def read_table(path: Path, wanted: Sequence[str], encoding: str | None = None) -> Table:
    """Read a file in the format that its suffix names. `wanted` columns locate the header."""
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind not in {".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".xlsx", ".parquet"}:
        raise InputError(f"Cannot read {path}: save it as .csv, .tsv, .xlsx, .jsonl or .parquet.")
    raw = _read_bytes(path)
    if kind == ".parquet":
        table = _read_parquet(str(path), raw)
    elif kind == ".xlsx":
        from fedsyn.data.workbook import read_workbook  # openpyxl is slow to import

        table = read_workbook(str(path), raw, wanted)
    else:
        content, notes = _decode(path, raw)
        if kind in {".jsonl", ".ndjson", ".json"}:
            table = _read_json(str(path), content)
        else:
            table = read_delimited(str(path), content, wanted, "," if kind == ".csv" else "\t")
        table.notes.extend(notes)
    if not table.rows:
        raise InputError(f"{path} has no rows.")
    return table


def from_arrow(source: str, arrow: pyarrow.Table) -> Table:
    """Numbered labels get their names from the features that `datasets` stores in the schema."""
    stored = json.loads((arrow.schema.metadata or {}).get(b"huggingface", "{}"))
    features = stored.get("info", {}).get("features", {})
    names = {c: f["names"] for c, f in features.items() if isinstance(f, dict) and "names" in f}
    columns = [map(as_cell, column.to_pylist()) for column in arrow.columns]
    rows = [list(row) for row in zip(*columns, strict=True)]
    return Table(source, arrow.column_names, rows, range(1, len(rows) + 1), class_names=names)


def _read_bytes(path: Path) -> bytes:
    too_large = InputError(
        f"{path} holds more than {MAX_FILE_BYTES >> 30} GiB; give a sample of it."
    )
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise too_large
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise too_large
    return raw


def _decode(path: Path, raw: bytes) -> tuple[str, list[str]]:
    notes = []
    try:
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        content = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        # Windows-1252 is a guess, and a bad one if other parts of the file are UTF-8.
        content = raw.decode("cp1252", errors="replace")
        if "\ufffd" in content or not raw.decode("utf-8", errors="ignore").isascii():
            line = raw.count(b"\n", 0, error.start) + 1
            raise InputError(f"{path}, line {line}: not UTF-8; save the file as UTF-8.") from None
        notes.append(f"{path}: not UTF-8, so read as Windows-1252.")
    if "\0" in content:
        raise InputError(f"{path} is not a text file; save it as UTF-8.")
    if not content.strip():
        raise InputError(f"{path} is empty.")
    return content.replace("\r\n", "\n").replace("\r", "\n"), notes


def _read_parquet(source: str, raw: bytes) -> Table:
    try:
        return from_arrow(source, pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw)).read())
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{source} is not a whole Parquet file: {error}") from None


def _read_json(source: str, content: str) -> Table:
    """Read JSON Lines, or one JSON list whose positions then serve as line numbers."""
    is_list = content.lstrip().startswith("[")
    lines = [(1, content)] if is_list else enumerate(content.split("\n"), start=1)
    records = {}
    for number, line in (pair for pair in lines if pair[1].strip()):
        try:
            records[number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            records[number + getattr(error, "lineno", 1) - 1] = None
    if is_list and records.get(1) is not None:
        records = dict(enumerate(records[1], start=1))
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(
                f"{source}, line {number}: each line must be one whole JSON object, or the file "
                "one list of them."
            )
    columns = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [[as_cell(record.get(column)) for column in columns] for record in records.values()]
    return Table(source, columns, rows, list(records))
