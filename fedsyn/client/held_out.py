"""Whether the federation was worth it: scoring three models on a client's held-out rows."""

import torch

from fedsyn.client.handler import RequestHandler
from fedsyn.client.local_baseline import trained_alone, trained_without_noise
from fedsyn.data.examples import Examples
from fedsyn.head.alone import on_own_rows, score_of_own_head
from fedsyn.models.building import new_classifier
from fedsyn.models.classifier import Classifier
from fedsyn.models.sentence_classifier import SentenceClassifier
from fedsyn.problems import Scores
from fedsyn.protocol.messages import Payload
from fedsyn.runs.folder import Record
from fedsyn.utils.files import write_json


def final_models(handler: RequestHandler, outcome: Payload) -> dict[str, Classifier]:
    """Return the global model, whose weights `outcome` holds, and its own, as far as they exist."""
    worker, models = handler.worker, {}
    config, spec = worker.config, worker.strategy.spec
    if outcome.tensors:
        model = new_classifier(
            config.server.model, worker.task, config, config.server, worker.compute
        )
        model.load_trained(outcome.tensors)
        models["global"] = model
    if spec.trains_clients and not (spec.is_client_level_dp or spec.tunes_generator):
        models["own"] = handler.classifier
    return models


def held_out_scores(handler: RequestHandler, rows: Examples, outcome: Payload) -> Record:
    """ε covers none of these, and training alone has no noise, since its model goes nowhere."""
    if not len(rows):
        return {}
    models = final_models(handler, outcome)
    scores: Record = {whose: _scores(model, rows) for whose, model in models.items()}
    worker, client = handler.worker, handler.header.client
    own, shared = worker.examples(client), models.get("global")
    rounds = outcome.values.get("alone")
    if rounds is None or not len(own) or worker.strategy.spec.tunes_generator:
        return scores
    if not worker.strategy.spec.trains_clients:
        if isinstance(shared, SentenceClassifier):
            trained = handler.head_embeddings(), torch.from_numpy(own.labels)
            scored = shared.embedder(rows.texts), torch.from_numpy(rows.labels)
            score = score_of_own_head(
                on_own_rows(shared.head, worker.problem, trained, handler.seed),
                worker.problem,
                trained,
                scored,
            )
            scores["alone"] = {worker.task.metric: score}
    elif worker.config.dp_noise:
        scores["alone"] = _scores(trained_without_noise(handler), rows)
    elif str(client) in rounds:
        scores["alone"] = _scores(trained_alone(handler, rounds[str(client)], own), rows)
    return scores


def in_simulation(handler: RequestHandler, outcome: Payload) -> Payload:
    """The scores on private rows are kept out of the reply, and out of the run's folder."""
    worker, client = handler.worker, handler.header.client
    rows = worker.task.train.take(worker.dataset.held_out[client])
    scores = held_out_scores(handler, rows, outcome)
    if not worker.config.protects_own_rows:
        return Payload(scores)
    write_json(worker.folder.private_scores / f"client-{client}.json", scores)
    return Payload()


def _scores(model: Classifier, rows: Examples) -> Scores:
    return model.problem.scores(model.logits(model.read(rows)), rows.labels) | {
        "rows": float(len(rows))
    }
