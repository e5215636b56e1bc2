"""Training alone, which is the baseline of every run and what a client may fall back on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fedsyn.client.handler import RequestHandler
from fedsyn.config.schema import ClientModel, ClientsConfig
from fedsyn.data.examples import Examples
from fedsyn.models.building import new_classifier
from fedsyn.models.classifier import Classifier
from fedsyn.protocol.messages import request_id
from fedsyn.runs.defaults import with_training
from fedsyn.training.evaluator import Evaluator
from fedsyn.training.objectives import objective_of
from fedsyn.training.schedules import schedule_of
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import Declined
from fedsyn.utils.seeds import derive_seed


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


def trained_without_noise(handler: RequestHandler) -> Classifier:
    """Train a model that must stay at this client. DP-SGD's settings would not suit it."""
    worker, client = handler.worker, handler.header.client
    examples, name = worker.examples(client), handler.settings.model_of(client).name
    clients = ClientsConfig(
        models=[ClientModel(name=name)], schedule="linear", tuning=handler.settings.tuning
    )
    plain = worker.config.model_copy(update={"privacy": None, "rounds": 1, "clients": clients})
    known = [] if worker.task.format else [name]
    settings = with_training(
        plain, [len(examples)], len(worker.task.label_names), known, False
    ).clients
    model = new_classifier(name, worker.task, plain, settings, worker.compute)
    trainer = Trainer(model, settings)
    trainer.schedule = schedule_of(settings, 1, 1)
    objective = objective_of(model, torch.from_numpy(examples.labels))
    seed = derive_seed(plain.seed, client, request_id(1, "train"))
    trainer.fit(model.read(examples), objective, settings.epochs, seed)
    return model


def score_alone(handler: RequestHandler, rounds: Mapping[str, Sequence[int]]) -> float:
    client = handler.header.client
    model = trained_alone(handler, rounds[str(client)], handler.worker.examples(client))
    return Evaluator({"": handler.worker.task.test}, model)(model)[model.problem.metric]
