"""The end of a run at a site: saving the global model and its own, with their scores."""

from pathlib import Path

from fedsyn.client.site_run import SiteRun
from fedsyn.models.building import new_classifier
from fedsyn.models.classifier import Classifier
from fedsyn.protocol.messages import Payload
from fedsyn.runs.cards import score_table, write_card
from fedsyn.runs.folder import Record
from fedsyn.runs.provenance import mark_models
from fedsyn.runtime.devices import torch_threads
from fedsyn.training.evaluator import Evaluator
from fedsyn.utils.files import flush, remove


def finish(run: SiteRun, version: str, outcome: Payload) -> Record:
    """Save both models, and return their scores on the site's held-out rows."""
    if run.folder.status() != "completed":
        with torch_threads(run.config.clients.threads):
            _save(run, version, outcome)
    remove(run.folder.working_states(run.config, run.id))
    return run.folder.read_result()["held_out"]


def _save(run: SiteRun, version: str, outcome: Payload) -> None:
    config, id, worker = run.config, run.site.id, run.worker
    is_listed = not run.strategy.spec.is_client_level_dp
    own = {"id": id, "model": run.shown(run.model.name), "examples": run.size}
    own |= {"epsilon": run.ledger.epsilon() if run.privacy else None}
    own_noise = run.privacy and run.ledger.own_noise_epsilon()
    own |= {"epsilon_own_noise": own_noise} if own_noise else {}
    guarantee = ("epsilon", "delta", "privacy_unit", "privacy")
    result: Record = {
        "status": "completed",
        "run_id": run.id,
        "strategy": config.strategy.name,
        "rounds": config.rounds,
        "site": id,
        **{key: outcome.values.get(key) for key in guarantee},
        "global_model": run.shown(run.asked.server.model) if outcome.tensors else None,
        "clients": [own] if is_listed else [],
        "data": {
            "problem": worker.task.problem,
            "labels": worker.task.label_names,
            "text_columns": run.site.text_columns,
        },
        "held_out": {},
    }
    if outcome.tensors:
        name, task = config.server.model, worker.task
        model = new_classifier(name, task, config, config.server, worker.compute)
        model.load_trained(outcome.tensors)
        _keep(run, "global", model, run.folder.model(), result)
    if is_listed and run.strategy.spec.trains_clients:
        _keep(run, "own", worker.classifier(id, version), run.folder.model(id), result)
    if learnt_from := outcome.values.get("runs"):
        mark_models(run.folder, learnt_from)
    run.folder.write_result(result)
    for file in run.folder.path.glob("**/model/*.safetensors"):
        flush(file)


def _keep(run: SiteRun, whose: str, model: Classifier, folder: Path, result: Record) -> None:
    model.save(folder)
    scores = []
    if run.own_task.tests:
        result["held_out"][whose] = own = Evaluator(run.own_task.tests, model)(model)
        scores = ["\n## Scores\n", "On this site's own test rows.\n", *score_table(own)]
    client = None if whose == "global" else run.site.id
    write_card(folder, client, result, scores, run.config.data)
