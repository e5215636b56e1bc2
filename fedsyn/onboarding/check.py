"""`fedsyn check`: what a run would do and cost, without running it."""

import numpy as np

from fedsyn.config.schema import Config
from fedsyn.data.examples import Examples
from fedsyn.data.images.builtin import BUILTIN_IMAGES
from fedsyn.data.stores import local_split
from fedsyn.generation.generator import replacement_cap
from fedsyn.models.vision.catalogue import build_network
from fedsyn.onboarding import estimates
from fedsyn.privacy.accounting import epsilon_of, round_up
from fedsyn.privacy.budget import Budget, inherited
from fedsyn.privacy.ledger import Ledger
from fedsyn.runs.budgets import budget_of, reference_of
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import guarantee_record, in_words
from fedsyn.runs.notes import notes_on, on_persons, share_cut
from fedsyn.runs.plan import Plan
from fedsyn.runs.summary import MAX_CLIENT_ROWS, plain_table
from fedsyn.runs.synthetic import ledger_of
from fedsyn.strategy import find_strategy, strategy_settings
from fedsyn.utils.errors import listing, printable
from fedsyn.utils.seeds import random_stream

MAX_LABEL_COLUMNS = 8
SAMPLED_TEXTS = 10_000


def facts_of(config: Config) -> Record:
    return _without_download(config) or overview(Plan.draft(config).foreseen())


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
        "labels": {},
        "clients": [{"id": 0, "model": model, "examples": size, **budget}],
        **guarantee_record(config, [budget["epsilon"]]),
        **({"reference": run} if run else {}),
        "notes": notes,
    }


def overview(plan: Plan) -> Record:
    config, task = plan.config, plan.task

    def label_counts(*sets: Examples) -> dict[str, int]:
        labels = np.concatenate([examples.labels for examples in sets])
        counts = np.bincount(labels, minlength=len(task.label_names)).tolist()
        return dict(zip(task.label_names, counts, strict=True))

    has_holders = len(task.holders) == len(plan.partition)
    clients: list[Record] = [
        {
            "id": client,
            "model": plan.model_name(client),
            **({"holder": task.holders[client]} if has_holders else {}),
            "examples": len(rows),
            "epochs": config.clients.settings_of(client).epochs,
            "labels": label_counts(task.train.take(rows)),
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
        "labels": label_counts(task.train, task.test),
        "share_cut": share_cut(plan, task.train, SAMPLED_TEXTS),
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


def _cuts(config: Config, fraction: float | None) -> list[str]:
    if fraction is None:
        return []
    lost = "end" if config.data.keep == "head" else "middle"
    advice = '. Raise it, or try data.keep = "head-and-tail"' * (fraction > 0.1 and lost == "end")
    longer = f"{fraction:.1%} of texts are over data.max-length ({config.data.max_length} tokens)"
    return [f"Length    {longer}" + (f" and lose their {lost}{advice}" if fraction else "")]


def _cost(facts: Record) -> list[str]:
    examples, texts = facts["training_examples"], facts["synthetic_texts"]
    most = f"({facts['most_generated_texts']:,} at most, with replacements)"
    parts = [f"about {examples:,} training examples on clients"] * bool(examples)
    parts += [f"{texts:,} synthetic texts {most}"] * bool(texts)
    return [f"Cost      {'; '.join(parts)}"] if parts else []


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
    if privacy and earlier and plan.strategy.spec.tunes_generator:
        return [Ledger(ledger_of(RunFolder(earlier))).epsilon()]
    if privacy and (phase := plan.client_level_phase()):
        return [epsilon_of([phase, *inherited(privacy)], privacy.delta)]
    if privacy and privacy.epsilon and len(shown) > MAX_CLIENT_ROWS:
        return [privacy.epsilon]
    return [_budget(plan, client).get("epsilon") for client in range(len(shown))]


def describe(config: Config, facts: Record) -> str:
    """Put the facts into words. Some are missing if no data was read."""
    device = f", on {facts['device']}" if "device" in facts else ""
    test = f" and {facts['test_rows']:,} test rows" if facts["test_rows"] else ", as declared"
    lines = [
        f"Strategy  {facts['strategy']}, {facts['rounds']} round(s){device}",
        f"Data      {facts['train_rows']:,} training rows{test}",
    ]
    if counts := [f"{name} {count:,}" for name, count in facts["labels"].items()]:
        lines += [f"Labels    {listing(counts, most=30)}", *_cuts(config, facts["share_cut"])]
    lines.append(f"Privacy   {in_words(facts)}")
    if "estimates" in facts:
        lines += _cost(facts)
        for model, own in facts["settings"].items():
            lines.append(f"Training  {model}: {', '.join(f'{k} = {v:g}' for k, v in own.items())}")
        lines += estimates.describe(facts["estimates"])
    lines += [f"{'Prompt' * (not n):10}{part}" for n, part in enumerate(facts.get("prompt", []))]
    lines += [f"Note      {note}" for note in facts["notes"]]
    lines += [f"Not ready {missing}" for missing in facts.get("needed_to_run", [])]
    return "\n\n".join(filter(None, ["\n".join(map(printable, lines)), _partition(facts)]))


def _partition(facts: Record) -> str:
    labels = list(facts["labels"])[:MAX_LABEL_COLUMNS]
    rows = [
        [
            f"{c['id']}: {c['holder'][:30]}" if "holder" in c else str(c["id"]),
            c["model"],
            *(f"{n:,}" for n in (c["examples"], *(c["labels"][y] for y in labels))),
            *(_budget_cells(c) if "steps" in c else []),
        ]
        for c in facts["clients"][:MAX_CLIENT_ROWS]
    ]
    if len(facts["clients"]) > MAX_CLIENT_ROWS or len(facts["labels"]) > MAX_LABEL_COLUMNS:
        rows.append(["…", "--json shows every client and label"])
    budget = ["sample rate", "steps", "noise", "ε"] * any("steps" in c for c in facts["clients"])
    return plain_table(["client", "model", "rows", *labels, *budget], rows) if rows else ""


def _budget_cells(client: Record) -> list[str]:
    rate, steps, noise = (client[key] for key in ("sample_rate", "steps", "noise_multiplier"))
    spent = "none" if client["epsilon"] is None else round_up(client["epsilon"])
    return [f"{rate:.4g}", f"{steps:,}", f"{noise:.4g}", spent]
