"""Parquet files, and the Arrow tables of the `datasets` library."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from fedsyn.data import limits
from fedsyn.data.decoding import opened
from fedsyn.data.table import Stream, Table, as_cell
from fedsyn.utils.errors import InputError

BATCH_ROWS, BATCH_BYTES = 4096, 16 * 2**20
SMALL_BATCH_ROWS = 128


def read_parquet(path: Path, bounded: bool) -> Stream:
    def batches() -> Iterator[Any]:
        """Yield the schema, and then the rows."""
        with opened(path) as file:
            try:
                yield from _parquet_batches(path, file, bounded)
            except (pyarrow.ArrowException, OSError) as error:
                raise InputError(f"{path} is not a whole Parquet file: {error}") from None

    content = batches()
    return _read_batches(str(path), next(content), content)


def read_arrow(source: str, table: Any) -> Stream:
    return _read_batches(source, table.schema, table.to_batches(BATCH_ROWS))


def _parquet_batches(path: Path, file: Any, bounded: bool) -> Iterator[Any]:
    metadata = pyarrow.parquet.read_metadata(file)
    limits.check_shape(path, metadata.num_rows if bounded else 1, metadata.num_columns)
    yield metadata.schema.to_arrow_schema().with_metadata(metadata.metadata or {})
    for index in range(metadata.num_row_groups):
        if not (group := metadata.row_group(index)).num_rows:
            continue
        columns = [group.column(place) for place in range(group.num_columns)]
        size = sum(own.total_uncompressed_size + 8 * own.num_values for own in columns)
        if bounded and size > 2 * limits.MAX_TEXT_BYTES:
            raise limits.too_much_text(path)
        if size > group.num_rows * BATCH_BYTES:
            raise limits.too_long(path, 1)
        # A text that many rows repeat is stored once, and stays so until its size is known. Arrow
        # would hold all of a large column in that form, so such columns come in small batches.
        shared = [own.path_in_schema for own in columns if _is_small(own)]
        most = BATCH_ROWS if len(shared) == len(columns) else SMALL_BATCH_ROWS
        reader = pyarrow.parquet.ParquetFile(
            file, metadata=metadata, read_dictionary=shared, buffer_size=2**20, pre_buffer=False
        )
        rows = min(most, group.num_rows * BATCH_BYTES // max(size, 1))
        yield from reader.iter_batches(rows, row_groups=[index], use_threads=False)


def _is_small(column: Any) -> bool:
    is_delta = any("DELTA" in name for name in column.encodings)  # Arrow cannot share these
    return not is_delta and column.total_uncompressed_size < BATCH_BYTES // 2


def _read_batches(source: str, schema: Any, batches: Iterable[Any]) -> Stream:
    def cells(part: Any, line: int) -> Iterator[list[str]]:
        if sum(_size(chunk) for own in part.columns for chunk in own.chunks) <= BATCH_BYTES:
            columns = [map(as_cell, _values(column)) for column in part.columns]
            yield from map(list, zip(*columns, strict=True))
        elif half := len(part) // 2:
            yield from cells(part.slice(0, half), line)
            yield from cells(part.slice(half), line + half)
        else:
            raise limits.too_long(source, line)

    def rows() -> Iterator[tuple[int, list[str]]]:
        line = 1
        for batch in batches:
            yield from enumerate(cells(_flat(pyarrow.Table.from_batches([batch])), line), line)
            line += len(batch)

    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = dict(_class_names(stored.get("info", {}).get("features", {})))
    columns = _flat(schema.empty_table()).column_names
    return Stream(Table(source, columns, [], [], class_names=names), rows())


def _class_names(feature: Any, column: str = "") -> Iterator[tuple[str, list[str]]]:
    """Find the names of numbered labels, also within lists and nested columns."""
    if isinstance(feature, list) and feature:
        yield from _class_names(feature[0], column)
    elif isinstance(feature, dict) and column and isinstance(feature.get("names"), list):
        yield column, feature["names"]
    elif isinstance(feature, dict) and "_type" in feature:
        yield from _class_names(feature.get("feature"), column)
    elif isinstance(feature, dict):
        for name, inner in feature.items():
            yield from _class_names(inner, f"{column}.{name}" if column else name)


def _flat(table: Any) -> Any:
    while any(pyarrow.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _values(column: Any) -> list[Any]:
    is_shared = pyarrow.types.is_dictionary(column.type)
    return (column.cast(column.type.value_type) if is_shared else column).to_pylist()


def _size(array: Any) -> int:
    """Count an array's bytes as if no value were shared."""
    if isinstance(array, pyarrow.DictionaryArray) and not pyarrow.types.is_primitive(
        array.type.value_type
    ):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return lengths.sum().as_py() or 0
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_size, array.flatten()))
    if isinstance(array, pyarrow.MapArray):
        return _size(array.values)
    return _size(array.flatten()) if hasattr(array, "flatten") else array.nbytes
