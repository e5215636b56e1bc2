"""The contents of result.json and metrics.jsonl."""

import platform
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import metadata
from uuid import uuid4

import torch

from fedsyn.generation.backends import GeneratorSpec
from fedsyn.models.hub import revision_of
from fedsyn.problems import Scores
from fedsyn.runs.checkpoint import write_checkpoint
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import guarantee_record
from fedsyn.runs.identity import code_digest, inputs_of
from fedsyn.runs.notes import notes_on
from fedsyn.runs.plan import Plan
from fedsyn.runs.summary import mean_scores
from fedsyn.runs.yardstick import constant_answer
from fedsyn.runtime.distributed import ProcessGroup
from fedsyn.server.ledgers import open_ledgers
from fedsyn.utils.errors import InputError

PACKAGES = (
    *("fedsyn", "flwr", "ray", "torch", "transformers", "peft", "datasets", "numpy"),
    *("opacus", "dp-accounting"),
)


def create_run(plan: Plan, folder: RunFolder) -> Plan:
    """Open the ledgers and write the files that simulated clients read before training."""
    if folder.has_result():
        raise InputError(f"Another run has taken {folder.path}; name a new folder.")
    plan = open_ledgers(plan, folder, run := uuid4().hex)
    write_checkpoint(folder.checkpoint, {"inputs": inputs_of(plan)})
    folder.write_config(plan.config)
    if not (plan.config.dp_guarantee or plan.deployed):  # it reveals exact sizes and digests
        rows = [own.tolist() for own in plan.partition]
        train, classes = plan.task.train, len(plan.task.label_names)
        counts = [train.take(own).label_counts(classes) for own in plan.partition]
        digests = {"train_sha256": train.fingerprint(), "test_sha256": plan.task.test.fingerprint()}
        folder.write_partition(rows, [own.tolist() for own in counts], digests)
    folder.write_result(_opening_result(plan, run))
    return plan


def _opening_result(plan: Plan, run: str) -> Record:
    """Return result.json as it is at the start, without any score."""
    config, task = plan.config, plan.task
    # This file gets published, and a hash lets anyone who can guess a private file confirm it.
    public = task.builtin is not None and not config.data.labelled_files
    return {
        "status": "running",
        "run_id": run,
        "strategy": config.strategy.name,
        "pooled": plan.spec.is_centralized,
        "deployed": plan.deployed,
        "seed": config.seed,
        "rounds": config.rounds,
        task.metric: None,
        **guarantee_record(config, []),
        "epsilon": None,  # until the run has completed; the clients' ledgers are always current
        **({"reference": plan.reference} if plan.reference else {}),
        "bytes_up": 0,
        "bytes_down": 0,
        "seconds": {"total": 0.0},
        "clients": [],
        "data": {
            "task": task.builtin,
            "text_columns": task.text_columns,
            "images": task.format and asdict(task.format),
            "problem": task.problem,
            "labels": task.label_names,
            "train_rows": None if config.dp_guarantee or plan.deployed else len(task.train),
            "scored_on": config.data.score_on,
            "test_rows": len(task.test),
            "train_sha256": task.train.fingerprint() if public and not plan.deployed else None,
            "test_sha256": task.test.fingerprint() if public else None,
        },
        **constant_answer(task.problem, task.label_names, task.test.labels),
        "notes": notes_on(plan),
        **({"started_from": earlier} if (earlier := plan.earlier_runs) else {}),
        **({"extends": {"run": own.run, "rounds": own.rounds}} if (own := plan.extension) else {}),
        "models": {name: revision_of(name) for name in plan.models},
        "generator_backend": config.generator.backend if plan.generates else None,
        "generator_precision": None,  # until the generator is loaded
        "device": plan.compute.device.type,
        "precision": plan.compute.precision,
        "ranks": ProcessGroup.current().size,
        "server_threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version(), **{p: _version(p) for p in PACKAGES}},
        "code": code_digest(plan),
    }


def generator_as_begun(spec: GeneratorSpec, folder: RunFolder) -> GeneratorSpec:
    """A run that began without int8 goes on without it, even on a processor that has it."""
    if folder.read_result().get("generator_precision") in (None, "int8"):
        return spec
    return replace(spec, settings=spec.settings.model_copy(update={"int8": False}))


def record_generator_precision(folder: RunFolder, precision: str | None) -> None:
    """Another precision gives other texts, for whose scores clients would pay ε again."""
    result = folder.read_result()
    if (begun := result.get("generator_precision")) not in (None, precision):
        raise InputError(
            f"The run in {folder.path} has sampled its texts in {begun}, and here would sample "
            f"others in {precision}. Resume it on the kind of machine where it began, or start a "
            "new run in another folder."
        )
    folder.write_result(result | {"generator_precision": precision})


def headline(metric: str, global_scores: Scores | None, client_scores: Sequence[Scores]) -> Record:
    """Return the global model's scores, or else the clients' mean, and their mean `metric`."""
    means = mean_scores(client_scores)
    return {
        metric: None,
        **(global_scores or means),
        f"client_{metric}_mean": means.get(metric),
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
