"""Reading CSV, TSV, JSONL and Parquet files into tables."""

import codecs
import gzip
import json
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from fedsyn.data.delimited import read_delimited
from fedsyn.data.table import Table
from fedsyn.errors import InputError

MAX_FILE_BYTES = 2 * 2**30  # a table is held in memory


def read_table(path: Path, wanted: Sequence[str]) -> Table:
    """Read a file that should have the `wanted` columns. Its name tells its format."""
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind not in {".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet"}:
        raise InputError(f"Cannot read {path}: save it as .csv, .tsv, .jsonl or .parquet.")
    raw = _read_bytes(path)
    if kind == ".parquet":
        table = _read_parquet(str(path), raw)
    else:
        content, notes = _decode(path, raw)
        if kind in {".jsonl", ".ndjson"}:
            table = _read_jsonl(str(path), content)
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
    columns = [map(_cell, column.to_pylist()) for column in arrow.columns]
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


def _read_jsonl(source: str, content: str) -> Table:
    records = {}
    for number, line in enumerate(content.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            records[number] = json.loads(line)
        except json.JSONDecodeError:
            records[number] = None
        if not isinstance(records[number], dict):
            raise InputError(f"{source}, line {number}: each line must be one whole JSON object.")
    columns = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [[_cell(record.get(column)) for column in columns] for record in records.values()]
    return Table(source, columns, rows, list(records))


def _cell(value: Any) -> str:
    if isinstance(value, str):
        # JSON can spell half an emoji, which no tokenizer takes.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
