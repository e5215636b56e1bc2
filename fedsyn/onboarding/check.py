"""`fedsyn check`: what a run would do and cost, without running it."""

from dataclasses import asdict

import numpy as np

from fedsyn.config.schema import Config
from fedsyn.data.examples import Examples
from fedsyn.data.images.builtin import BUILTIN_IMAGES
from fedsyn.data.stores import local_split
from fedsyn.generation.generator import replacement_cap
from fedsyn.models.coverage import coverages
from fedsyn.models.vision.catalogue import build_network
from fedsyn.onboarding import estimates
from fedsyn.privacy.accounting import epsilon_of, round_up
from fedsyn.privacy.budget import Budget, inherited
from fedsyn.privacy.ledger import Ledger
from fedsyn.runs.budgets import budget_of, reference_of
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import guarantee_record
from fedsyn.runs.notes import notes_on, on_persons, text_lengths
from fedsyn.runs.plan import Plan
from fedsyn.runs.planning import draft_plan, foreseen
from fedsyn.runs.summary import MAX_CLIENT_ROWS
from fedsyn.runs.synthetic import ledger_of
from fedsyn.strategy import find_strategy, strategy_settings
from fedsyn.utils.seeds import random_stream

SAMPLED_TEXTS = 10_000


def facts_of(config: Config) -> Record:
    return _without_download(config) or overview(foreseen(draft_plan(config)))


def _without_download(config: Config) -> Record | None:
    """Work out a centralized run's ε from `privacy.public-size`, if its images are on the hub."""
    task = None if config.data.train else BUILTIN_IMAGES.get(config.data.name or "")
    strategy = find_strategy(config.strategy.name)
    if not (task and strategy.spec.is_centralized) or local_split(task.name, "train"):
        return None
    config = strategy.configure(config, strategy_settings(config.strategy))
    if not (config.dp_noise and (size := config.dp_noise.public_size)):
        return None
    build_network(model := config.clients.models[0].name, task.format, task.classes)
    budget = _budget_facts(config, budget_of(config, 0, size))
    notes = [f"No data was read. A run downloads {task.repository} from the hub."]
    if run := None if config.dp_guarantee else reference_of(config, 0, size):
        notes.append(f"This is a low-batch proxy for a run at ε = {round_up(run['epsilon'])}.")
    return {
        "strategy": config.strategy.name,
        "rounds": config.rounds,
        "train_rows": size,
        "test_rows": None,
        "problem": config.data.problem,
        "labels": {},
        "clients": [{"id": 0, "model": model, "examples": size, **budget}],
        **guarantee_record(config, [budget["epsilon"]]),
        **({"reference": run} if run else {}),
        "notes": notes,
    }


def overview(plan: Plan) -> Record:
    config, task = plan.config, plan.task

    def label_counts(*sets: Examples) -> dict[str, int]:
        counts = np.sum([examples.label_counts(len(task.label_names)) for examples in sets], 0)
        return dict(zip(task.label_names, counts.tolist(), strict=True))

    def mean(rows: np.ndarray) -> float | None:
        return float(task.train.labels[rows].mean()) if len(rows) else None

    has_holders = len(task.holders) == len(plan.partition)
    clients: list[Record] = [
        {
            "id": client,
            "model": plan.model_name(client),
            **({"holder": task.holders[client]} if has_holders else {}),
            "examples": len(rows),
            "epochs": config.clients.settings_of(client).epochs,
            "labels": label_counts(task.train.take(rows)),
            **({"mean": mean(rows)} if task.bounds else {}),
            **(_budget(plan, client) if client < MAX_CLIENT_ROWS else {}),
        }
        for client, rows in enumerate(plan.partition if plan.strategy.spec.uses_clients else [])
    ]
    per_round = sum(
        config.clients.settings_of(c["id"]).examples_read(c["examples"]) for c in clients
    )
    generates = config.rounds if plan.uses_generator else int(plan.generates)
    texts = config.generator.texts_per_round
    return {
        "strategy": config.strategy.name,
        "rounds": config.rounds,
        "device": plan.compute.device.type,
        "train_rows": len(task.train),
        "test_rows": len(task.test),
        "problem": task.problem,
        "labels": label_counts(task.train, task.test),
        **({"range": list(task.bounds)} if task.bounds else {}),
        **text_lengths(plan, plan.task.train, SAMPLED_TEXTS),
        "coverage": [asdict(own) for own in coverages(plan.readers, task.train.texts)],
        "clients": clients,
        **guarantee_record(config, _planned_epsilons(plan, clients)),
        **({"reference": plan.reference} if plan.reference else {}),
        "training_examples": round(
            plan.strategy.spec.trains_clients * config.rounds * per_round * config.clients.fraction
        ),
        "synthetic_texts": generates * texts,
        "most_generated_texts": generates * (texts + replacement_cap(config.generator)),
        "settings": _settings(plan),
        "estimates": estimates.estimates(plan),
        "notes": list(dict.fromkeys([*task.notes, *notes_on(plan), *on_persons(plan)])),
        "needed_to_run": list(plan.missing_requirements),
        "prompt": _prompt(plan) if plan.uses_generator else [],
    }


def _prompt(plan: Plan) -> list[str]:
    chat = plan.prompts.ask_for_next(plan.prompts.draw(0, random_stream(plan.config.seed)), [])
    return [chat.system, chat.user, f"{chat.reply}…"]


def _settings(plan: Plan) -> Record:
    """List, for each client model, the settings whose defaults depend on the run."""
    clients, privacy = plan.config.clients, plan.config.dp_noise
    if not (plan.strategy.spec.uses_clients and plan.strategy.spec.trains_clients):
        return {}
    clipping = {"max-grad-norm": privacy.max_grad_norm} if privacy else {}
    keys = [key.replace("_", "-") for key in clients.SITUATIONAL]
    tables = {model.name: clients.as_table() | model.as_table() for model in clients.models}
    return {name: {k: own[k] for k in keys if k in own} | clipping for name, own in tables.items()}


def _budget(plan: Plan, client: int) -> Record:
    budget = plan.budget(client)
    return _budget_facts(plan.config, budget) if budget else {}


def _budget_facts(config: Config, budget: Budget) -> Record:
    phase = budget.phase if budget.trainings or not budget.release.steps else budget.release
    return {
        "sample_rate": phase.sample_rate,
        "steps": budget.phase.steps * budget.trainings or budget.release.steps,
        "noise_multiplier": phase.noise,
        "epsilon": config.dp_guarantee and budget.epsilon(config.dp_guarantee.delta),
    }


def _planned_epsilons(plan: Plan, shown: list[Record]) -> list[float | None]:
    """Give the most that each client may spend. With many clients, the target stands for all."""
    privacy = plan.config.dp_guarantee
    earlier = plan.config.generator.from_run
    if privacy and earlier and plan.skips_tuning:
        return [Ledger(ledger_of(RunFolder(earlier))).epsilon()]
    if privacy and (phase := plan.client_level_phase()):
        return [epsilon_of([phase, *inherited(privacy)], privacy.delta)]
    if privacy and privacy.epsilon and len(shown) > MAX_CLIENT_ROWS:
        return [privacy.epsilon]
    return [_budget(plan, client).get("epsilon") for client in range(len(shown))]
