"""Labelling a file with a run's model."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from fedsyn.data.images.pixels import Decoder, ImageFormat, Images
from fedsyn.data.images.sources import image_files, open_image
from fedsyn.data.readers import read_table
from fedsyn.data.table import Table
from fedsyn.models.building import saved_classifier
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runtime.devices import Compute
from fedsyn.utils.errors import InputError, listing
from fedsyn.utils.spreadsheets import as_text


def predict(
    folder: RunFolder, file: Path, out: TextIO, client: int | None, text: list[str] | None
) -> list[str]:
    """Write the file's rows as CSV with their predictions, and return notes for the user."""
    result = folder.read_result()
    check_model(folder, result, client)
    labels, images = result["data"]["labels"], result["data"].get("images")
    columns = ["image"] if images else columns_for(result, text)
    table = _list_images(file) if images else read_table(file, columns)
    texts = list(zip(*map(table.column, columns), strict=True))
    added = ["prediction", *(f"probability_{label}" for label in labels)]
    if clashes := [name for name in added if name in table.columns]:
        raise InputError(f"{file} already has the column(s) {listing(clashes)}; rename them.")

    filled = [row for row, sentences in enumerate(texts) if all(sentences)]
    inputs = _images(table, ImageFormat(**images)) if images else [texts[row] for row in filled]
    answers = {
        row: [labels[p.index(max(p))], *(f"{share:.6f}" for share in p)]
        for row, p in zip(filled, probabilities_of(folder, client, inputs), strict=True)
    }
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(as_text, table.columns + added))
    for row, cells in enumerate(table.rows):
        writer.writerow(map(as_text, cells + answers.get(row, [""] * len(added))))
    empty = len(texts) - len(filled)
    return table.notes + [f"{empty:,} row(s) have no text, and so no prediction."] * bool(empty)


def probabilities_of(
    folder: RunFolder, client: int | None, inputs: Sequence[Sequence[str]] | Images
) -> list[list[float]]:
    check_model(folder, folder.read_result(), client)
    classifier = saved_classifier(folder.model(client), Compute.choose())
    try:
        return classifier.logits(classifier.tokenize(inputs)).softmax(-1).tolist()
    except OSError as error:  # a damaged image
        raise InputError(str(error)) from None


def _list_images(path: Path) -> Table:
    files, others = image_files(path) if path.is_dir() else ([path], [])
    if not files:
        raise InputError(f"The model reads images, and {path} holds none.")
    table = Table(str(path), ["image"], [[str(file)] for file in files], range(len(files)))
    table.notes.extend([f"Skipped {len(others):,} file(s) that are not images."] * bool(others))
    return table


def _images(table: Table, format: ImageFormat) -> Images:
    count = len(table.rows)
    decoder = Decoder(lambda row: open_image(Path(table.rows[row][0])), count, format, workers=1)
    return Images(decoder, np.arange(count))


def columns_for(result: Record, text: list[str] | None) -> list[str]:
    trained_on = result["data"]["text_columns"]
    if len(text or trained_on) != len(trained_on):
        raise InputError(f"The model reads {len(trained_on)} text column(s); give --text for each.")
    return text or trained_on


def check_model(folder: RunFolder, result: Record, client: int | None) -> None:
    if result["status"] != "completed":
        raise InputError(f"That run's status is {result['status']!r}, so it has no model to use.")
    clients = [] if result.get("pooled") else result["clients"]
    trained = [entry["id"] for entry in clients if folder.model(entry["id"]).is_dir()]
    if client is None and not result["global_model"]:
        raise InputError(
            f"The strategy {result['strategy']} has no global model. Choose a client's with "
            f"--client: {listing(trained)}."
        )
    if client is not None and client not in trained:
        choices = f"Those that have: {listing(trained)}." if trained else "Leave out --client."
        raise InputError(f"Client {client} has no model in that run. {choices}")
