"""Opening a completed run's model, and asking it about new rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from fedsyn.data.images.pixels import Images
from fedsyn.models.building import saved_classifier
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.scores import problem_in
from fedsyn.runtime.devices import Compute
from fedsyn.utils.errors import InputError, listing

# Tokens take far more memory than their text, so a model reads only this much at a time.
BATCH_ROWS, BATCH_CHARACTERS = 2048, 500_000


class SavedModel:
    """The global model, or that client's."""

    def __init__(self, folder: RunFolder, client: int | None) -> None:
        check_model(folder, result := folder.read_result(), client)
        self.labels, self.kind = result["data"]["labels"], problem_in(result)
        self.classifier = saved_classifier(folder.model(client), Compute.choose())
        self.problem = self.classifier.problem

    def logits(self, inputs: Sequence[Sequence[str]] | Images) -> Tensor:
        try:
            return self.classifier.logits(self.classifier.tokenize(inputs))
        except OSError as error:  # a damaged image
            raise InputError(str(error)) from None

    def predictions(self, logits: Tensor) -> list[Any]:
        """Return each row's label, list of labels, or value."""
        decoded = self.problem.decode(logits).tolist()
        if self.kind == "multi-label":
            return [[y for y, on in zip(self.labels, own, strict=True) if on] for own in decoded]
        return decoded if self.kind == "regression" else [self.labels[own] for own in decoded]


def batches_of(texts: Sequence[Sequence[str]]) -> Iterator[slice]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += sum(map(len, text))
        if end - start == BATCH_ROWS or size >= BATCH_CHARACTERS or end == len(texts):
            yield slice(start, end)
            start, size = end, 0


def columns_for(result: Record, text: list[str] | None) -> list[str]:
    trained_on = result["data"]["text_columns"]
    if len(text or trained_on) != len(trained_on):
        raise InputError(f"The model reads {len(trained_on)} text column(s); give --text for each.")
    return text or trained_on


@contextmanager
def advising_options() -> Iterator[None]:
    """The readers advise a config's key, for which a command has an option."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("in data.encoding", "with --encoding")) from None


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
