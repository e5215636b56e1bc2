"""Labelling a file with a run's model, a part at a time."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from fedsyn.data.images.pixels import Decoder, ImageFormat, Images
from fedsyn.data.images.sources import image_files, open_image
from fedsyn.data.readers import read_parts
from fedsyn.data.table import Table
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.progress import Progress
from fedsyn.runs.saved import SavedModel, advising_options, batches_of, check_model, columns_for
from fedsyn.runs.scores import problem_in
from fedsyn.utils.errors import InputError, listing
from fedsyn.utils.spreadsheets import as_text


def predict(
    folder: RunFolder,
    file: Path,
    out: TextIO,
    client: int | None,
    text: list[str] | None,
    encoding: str | None = None,
) -> list[str]:
    """Write the file's rows as CSV with their predictions, and return notes for the user."""
    result = folder.read_result()
    check_model(folder, result, client)
    images = result["data"].get("images") and ImageFormat(**result["data"]["images"])
    columns = ["image"] if images else columns_for(result, text)
    labels = [] if problem_in(result) == "regression" else result["data"]["labels"]
    added = ["prediction", *(f"probability_{label}" for label in labels)]

    def parts() -> Iterator[tuple[Table, list[tuple[str, ...]]]]:
        with advising_options():
            for table in [_list_images(file)] if images else read_parts(file, columns, encoding):
                yield table, list(zip(*map(table.column, columns), strict=True))

    # Reading is quick, so a first pass finds any bad row before a line is printed.
    total, empty, header, notes = 0, 0, [], dict[str, None]()
    for table, texts in parts():
        if clashes := [name for name in added if name in table.columns]:
            raise InputError(f"{file} already has the column(s) {listing(clashes)}; rename them.")
        total, empty = total + len(texts), empty + sum(not all(own) for own in texts)
        header, notes = [table.columns + added], notes | dict.fromkeys(table.notes)

    model, writer = SavedModel(folder, client), csv.writer(out, lineterminator="\n")
    progress = Progress("Predicted", total, "rows")
    for table, texts in parts():
        for batch in batches_of(texts):
            filled = [own for own in texts[batch] if all(own)]
            answers = _answers(model, _images(filled, images) if images else filled)
            lines = [
                cells + (next(answers) if all(own) else [""] * len(added))
                for cells, own in zip(table.rows[batch], texts[batch], strict=True)
            ]
            writer.writerows(map(as_text, line) for line in header + lines)
            header = []
            out.flush()
            progress.advance(len(lines))
    skipped = [f"{empty:,} row(s) have no text, and so no prediction."] * bool(empty)
    return [*notes, *skipped]


def _answers(model: SavedModel, inputs: list[tuple[str, ...]] | Images) -> Iterator[list[str]]:
    """Yield the cells to add to each row. Several labels make a JSON list."""
    logits = model.logits(inputs)
    outputs = model.problem.outputs(logits).tolist()
    for own, shares in zip(model.predictions(logits), outputs, strict=True):
        if model.kind == "regression":
            yield [np.format_float_positional(np.float32(own), trim="-")]
        else:
            cell = own if isinstance(own, str) else json.dumps(own, ensure_ascii=False)
            yield [cell, *(f"{share:.6f}" for share in shares)]


def _list_images(path: Path) -> Table:
    files, others = image_files(path) if path.is_dir() else ([path], [])
    if not files:
        raise InputError(f"The model reads images, and {path} holds none.")
    table = Table(str(path), ["image"], [[str(file)] for file in files], range(len(files)))
    table.notes.extend([f"Skipped {len(others):,} file(s) that are not images."] * bool(others))
    return table


def _images(files: list[tuple[str, ...]], format: ImageFormat) -> Images:
    decoder = Decoder(lambda row: open_image(Path(files[row][0])), len(files), format, workers=1)
    return Images(decoder, np.arange(len(files)))
