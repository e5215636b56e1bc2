"""What `fedsyn check` shows of a plan."""

import numpy as np

from fedsyn.config.schema import Config
from fedsyn.data.examples import Examples
from fedsyn.generation.generator import replacement_cap
from fedsyn.onboarding import estimates
from fedsyn.privacy.accounting import epsilon_of, round_up
from fedsyn.privacy.budget import Budget, inherited
from fedsyn.privacy.ledger import Ledger
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import guarantee_record, in_words
from fedsyn.runs.notes import notes_on, on_persons, share_cut
from fedsyn.runs.plan import Plan
from fedsyn.runs.summary import MAX_CLIENT_ROWS, plain_table
from fedsyn.server.synthesis import ledger_of
from fedsyn.utils.errors import listing, printable
from fedsyn.utils.seeds import random_stream

MAX_LABEL_COLUMNS = 8
SAMPLED_TEXTS = 10_000


def overview(plan: Plan) -> Record:
    config, task = plan.config, plan.task

    def label_counts(*sets: Examples) -> dict[str, int]:
        labels = np.concatenate([examples.labels for examples in sets])
        counts = np.bincount(labels, minlength=len(task.label_names)).tolist()
        return dict(zip(task.label_names, counts, strict=True))

    clients: list[Record] = [
        {
            "id": client,
            "model": plan.model_name(client),
            **(
                {"holder": task.holders[client]} if len(task.holders) == len(plan.partition) else {}
            ),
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
    }


def _settings(plan: Plan) -> Record:
    """By client model, those that follow the situation unless the config sets them."""
    clients, privacy = plan.config.clients, plan.config.dp_noise
    if not (plan.strategy.spec.uses_clients and plan.strategy.spec.trains_clients):
        return {}
    clipping = {"max-grad-norm": privacy.max_grad_norm} if privacy else {}
    keys = [key.replace("_", "-") for key in clients.SITUATIONAL]
    tables = {model.name: clients.as_table() | model.as_table() for model in clients.models}
    return {name: {k: own[k] for k in keys if k in own} | clipping for name, own in tables.items()}


def _spelt(settings: Record) -> str:
    return ", ".join(f"{key} = {value:g}" for key, value in settings.items())


def _cuts(config: Config, share: float | None) -> list[str]:
    if share is None:
        return []
    lost = "end" if config.data.keep == "head" else "middle"
    advice = '. Raise it, or try data.keep = "head-and-tail"' * (share > 0.1 and lost == "end")
    longer = f"{share:.1%} of texts are over data.max-length ({config.data.max_length} tokens)"
    return [f"Length    {longer}" + (f" and lose their {lost}{advice}" if share else "")]


def _cost(facts: Record) -> list[str]:
    examples, texts = facts["training_examples"], facts["synthetic_texts"]
    most = f"({facts['most_generated_texts']:,} at most, with replacements)"
    parts = [f"about {examples:,} training examples on clients"] * bool(examples)
    parts += [f"{texts:,} synthetic texts {most}"] * bool(texts)
    return [f"Cost      {'; '.join(parts)}"] if parts else []


def _budget(plan: Plan, client: int) -> Record:
    budget = plan.budget(client)
    return budget_facts(plan.config, budget) if budget else {}


def budget_facts(config: Config, budget: Budget) -> Record:
    phase = budget.phase if budget.trainings or not budget.release.steps else budget.release
    return {
        "sample_rate": phase.sample_rate,
        "steps": budget.phase.steps * budget.trainings or budget.release.steps,
        "noise_multiplier": phase.noise,
        "epsilon": config.dp_guarantee and budget.epsilon(config.dp_guarantee.delta),
    }


def _planned_epsilons(plan: Plan, shown: list[Record]) -> list[float | None]:
    """The most that clients will spend. A target bounds those whose noise is not worked out."""
    privacy = plan.config.dp_guarantee
    if (
        privacy
        and plan.strategy.spec.tunes_generator
        and (earlier := plan.config.generator.from_run)
    ):
        return [Ledger(ledger_of(RunFolder(earlier))).epsilon()]
    if privacy and (phase := plan.client_level_phase()):
        return [epsilon_of([phase, *inherited(privacy)], privacy.delta)]
    if privacy and privacy.epsilon and len(shown) > MAX_CLIENT_ROWS:
        return [privacy.epsilon]
    return [_budget(plan, client).get("epsilon") for client in range(len(shown))]


def describe(plan: Plan) -> str:
    facts = overview(plan)
    counts = listing((f"{name} {count:,}" for name, count in facts["labels"].items()), most=30)
    lines = [
        f"Strategy  {facts['strategy']}, {facts['rounds']} round(s), on {facts['device']}",
        f"Data      {facts['train_rows']:,} training rows and {facts['test_rows']:,} test rows",
        f"Labels    {counts}",
        *_cuts(plan.config, facts["share_cut"]),
        f"Privacy   {in_words(facts)}",
        *_cost(facts),
        *(f"Training  {model}: {_spelt(own)}" for model, own in facts["settings"].items()),
        *estimates.describe(facts["estimates"]),
    ]
    if plan.uses_generator:
        chat = plan.prompts.ask_for_next(plan.prompts.draw(0, random_stream(plan.config.seed)), [])
        lines += [f"Prompt    {chat.system}", f"          {chat.user}", f"          {chat.reply}…"]
    lines += [f"Note      {note}" for note in facts["notes"]]
    lines += [f"Not ready {obstacle}" for obstacle in plan.missing_requirements]
    return "\n\n".join(filter(None, ["\n".join(map(printable, lines)), _partition(facts)]))


def _partition(facts: Record) -> str:
    labels = list(facts["labels"])[:MAX_LABEL_COLUMNS]
    rows = [
        [
            f"{c['id']}: {c['holder'][:30]}" if "holder" in c else str(c["id"]),
            c["model"],
            *(f"{n:,}" for n in (c["examples"], *map(c["labels"].get, labels))),
            *(_budget_cells(c) if "steps" in c else []),
        ]
        for c in facts["clients"][:MAX_CLIENT_ROWS]
    ]
    if len(facts["clients"]) > MAX_CLIENT_ROWS or len(facts["labels"]) > MAX_LABEL_COLUMNS:
        rows.append(["…", "--json shows every client and label"])
    budget = (
        ["sample rate", "steps", "noise", "ε"]
        if any("steps" in c for c in facts["clients"])
        else []
    )
    return plain_table(["client", "model", "rows", *labels, *budget], rows) if rows else ""


def _budget_cells(client: Record) -> list[str]:
    rate, steps, noise = (client[key] for key in ("sample_rate", "steps", "noise_multiplier"))
    spent = "none" if client["epsilon"] is None else round_up(client["epsilon"])
    return [f"{rate:.4g}", f"{steps:,}", f"{noise:.4g}", spent]
