"""What a client learns by itself: the yardstick of a run, and what it may fall back on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedsyn.client.handler import RequestHandler
from fedsyn.data.examples import Examples
from fedsyn.models.building import new_classifier
from fedsyn.models.classifier import Classifier
from fedsyn.training.metrics import Evaluator
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import Declined

Rounds = Mapping[str, Sequence[int]]  # those that each client is sampled in, by its id


def trained_alone(handler: RequestHandler, rounds: Rounds, examples: Examples) -> Classifier:
    """A new model, trained on those rows with the seeds that the strategy `local` would use."""
    worker, client = handler.worker, handler.header.client
    if worker.config.dp_noise:
        raise Declined("Training once more, alone, would cost ε, and the run is private.")
    settings = handler.settings.model_copy(update={"head": "random"})
    name = settings.model_of(client).name
    model = new_classifier(name, worker.task, worker.config, settings, worker.compute)
    tokens = model.read(examples)
    for number in rounds[str(client)]:
        in_round = RequestHandler(
            replace(handler.header, round=number, request=f"{number}/train/1"), worker
        )
        in_round.fit(Trainer(model, settings), examples, tokens)
    return model


def accuracy_alone(handler: RequestHandler, rounds: Rounds) -> float:
    model = trained_alone(handler, rounds, handler.worker.examples(handler.header.client))
    return Evaluator({"": handler.worker.task.test}, model)(model)["accuracy"]
