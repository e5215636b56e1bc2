"""Training alone, which is the baseline of every run and what a client may fall back on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedsyn.client.handler import RequestHandler
from fedsyn.data.examples import Examples
from fedsyn.models.building import new_classifier
from fedsyn.models.classifier import Classifier
from fedsyn.protocol.messages import request_id
from fedsyn.training.evaluator import Evaluator
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import Declined


def untrained(handler: RequestHandler) -> Classifier:
    worker, settings = handler.worker, handler.settings.model_copy(update={"head": "random"})
    name = settings.model_of(handler.header.client).name
    return new_classifier(name, worker.task, worker.config, settings, worker.compute)


def trained_alone(handler: RequestHandler, rounds: Sequence[int], examples: Examples) -> Classifier:
    """Train a new model on those rows, with the seeds that the strategy `local` would use."""
    worker = handler.worker
    if worker.config.dp_noise:
        raise Declined("Training once more, alone, would cost ε, and the run is private.")
    model = untrained(handler)
    tokens = model.read(examples)
    for number in rounds:
        in_round = RequestHandler(
            replace(handler.header, round=number, request=request_id(number, "train")), worker
        )
        in_round.fit(Trainer(model, handler.settings), examples, tokens)
    return model


def score_alone(handler: RequestHandler, rounds: Mapping[str, Sequence[int]]) -> float:
    client = handler.header.client
    model = trained_alone(handler, rounds[str(client)], handler.worker.examples(client))
    return Evaluator({"": handler.worker.task.test}, model)(model)[model.problem.metric]
