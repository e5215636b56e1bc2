"""Labelling a file with a run's model."""

import csv
from pathlib import Path
from typing import TextIO

from fedsyn.data.readers import read_table
from fedsyn.devices import Compute
from fedsyn.errors import InputError, listing
from fedsyn.models.classifier import Classifier
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.spreadsheets import as_text


def predict(
    folder: RunFolder, file: Path, out: TextIO, client: int | None, text: list[str] | None
) -> list[str]:
    """Write the file's rows as CSV with their predictions, and return notes for the user."""
    result = folder.read_result()
    _check_model(result, client)
    labels, trained_on = result["data"]["labels"], result["data"]["text_columns"]
    columns = text or trained_on
    if len(columns) != len(trained_on):
        raise InputError(f"The model reads {len(trained_on)} text column(s); give --text for each.")
    table = read_table(file, columns)
    texts = list(zip(*map(table.column, columns), strict=True))
    added = ["prediction", *(f"probability_{label}" for label in labels)]
    if clashes := [name for name in added if name in table.columns]:
        raise InputError(f"{file} already has the column(s) {listing(clashes)}; rename them.")

    classifier = Classifier.saved(folder.model(client), Compute.choose())
    filled = [row for row, sentences in enumerate(texts) if all(sentences)]
    probabilities = classifier.logits(classifier.tokenize([texts[row] for row in filled])).softmax(
        -1
    )
    answers = {
        row: [labels[p.index(max(p))], *(f"{share:.6f}" for share in p)]
        for row, p in zip(filled, probabilities.tolist(), strict=True)
    }
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(as_text, table.columns + added))
    for row, cells in enumerate(table.rows):
        writer.writerow(map(as_text, cells + answers.get(row, [""] * len(added))))
    empty = len(texts) - len(filled)
    return table.notes + (
        [f"{empty:,} row(s) have no text, and so no prediction."] if empty else []
    )


def _check_model(result: Record, client: int | None) -> None:
    if result["status"] != "completed":
        raise InputError(f"That run's status is {result['status']!r}, so it has no model to use.")
    clients = [] if result.get("pooled") else result["clients"]
    trained = [entry["id"] for entry in clients if entry["examples"]]
    if client is None and not result["global_model"]:
        raise InputError(
            f"The strategy {result['strategy']} has no global model. Choose a client's with "
            f"--client: {listing(trained)}."
        )
    if client is not None and client not in trained:
        choices = f"Those that have: {listing(trained)}." if trained else "Leave out --client."
        raise InputError(f"Client {client} has no model in that run. {choices}")
