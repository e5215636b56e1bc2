"""The end of a run at a site: saving the global model and its own, with their scores."""

from fedsyn.client.handler import RequestHandler
from fedsyn.client.held_out import final_models, held_out_scores
from fedsyn.client.site_log import log
from fedsyn.client.site_run import SiteRun
from fedsyn.data.examples import Examples
from fedsyn.protocol.messages import Payload, RequestHeader
from fedsyn.runs.cards import score_table, write_card
from fedsyn.runs.folder import Record
from fedsyn.runs.held_out import HeldOut
from fedsyn.runs.provenance import mark_models
from fedsyn.runs.summary import plain_table
from fedsyn.runtime.devices import torch_threads
from fedsyn.utils.errors import RunError, cause_of
from fedsyn.utils.files import flush, remove


def finish(run: SiteRun, header: RequestHeader, outcome: Payload) -> Record:
    """Save both models, and return those of their held-out scores that may leave the site."""
    with torch_threads(run.config.clients.threads):
        if run.folder.status() != "completed":
            _save(run, RequestHandler(header, run.worker), outcome)
        if "held_out" not in (result := run.folder.read_result()):
            _add_scores(run, RequestHandler(header, run.worker), outcome, result)
    remove(run.folder.working_states(run.config, run.id))
    scores = run.folder.read_result()["held_out"] if run.site.release_scores else {}
    if not run.asked.dp_guarantee:
        return scores
    # Rows of its training file are protected, and training alone has read them without noise.
    return {whose: own for whose, own in scores.items() if whose != "alone" and run.site.test}


def _save(run: SiteRun, handler: RequestHandler, outcome: Payload) -> None:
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
            "reading": config.data.model_dump(
                include={"label", "labels", "label_separator", "unlabelled"}
            ),
        },
    }
    for whose, model in final_models(handler, outcome).items():
        model.save(run.folder.model(None if whose == "global" else id))
        _write_card(run, whose, result, None)
    if learnt_from := outcome.values.get("runs"):
        mark_models(run.folder, learnt_from)
    run.folder.write_result(result)
    for file in run.folder.path.glob("**/model/*.safetensors"):
        flush(file)


def _add_scores(run: SiteRun, handler: RequestHandler, outcome: Payload, result: Record) -> None:
    """This comes last, since training alone may fail, and must not cost the site its models."""
    scores, rows = {}, _held_out_rows(run)
    try:
        scores = held_out_scores(handler, rows, outcome)
    except (RunError, RuntimeError, MemoryError) as error:
        log(f"Note: its held-out rows were not scored ({cause_of(error)}).")
    for whose in scores.keys() - {"alone"}:
        _write_card(run, whose, result, scores[whose])
    if table := HeldOut.of(result, {str(run.site.id): scores}):
        for line in plain_table(table.header, table.lines, left=1).splitlines():
            log(line)
    run.folder.write_result(result | {"held_out": scores})


def _held_out_rows(run: SiteRun) -> Examples:
    dataset = run.worker.dataset
    if run.own_task.tests:
        return run.own_task.test
    return dataset.task.train.take(dataset.held_out[run.site.id] if dataset.held_out else ())


def _write_card(run: SiteRun, whose: str, result: Record, own: Record | None) -> None:
    """A card travels with its model, so it shows no score on rows that ε protects."""
    scores, client = [], None if whose == "global" else run.site.id
    if own and (run.site.test or not run.asked.dp_guarantee):
        scores = ["\n## Scores\n", "On this site's own test rows.\n", *score_table(own)]
    write_card(run.folder.model(client), client, result, scores, run.config.data)
