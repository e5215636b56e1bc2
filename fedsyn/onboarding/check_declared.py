"""`fedsyn check` of a centralized run from its declared size, where the data would be fetched."""

from fedsyn.config.schema import Config
from fedsyn.data.images.builtin import BUILTIN_IMAGES
from fedsyn.data.stores import local_split
from fedsyn.models.vision.catalogue import build_network
from fedsyn.onboarding.check import budget_facts
from fedsyn.privacy.accounting import round_up
from fedsyn.runs.budgets import budget_of, reference_of
from fedsyn.runs.folder import Record
from fedsyn.runs.guarantee import guarantee_record, in_words
from fedsyn.strategy import find_strategy, strategy_settings


def overview(config: Config) -> Record | None:
    """None unless the run declares `privacy.public-size`, and its images are not at hand."""
    task = None if config.data.train else BUILTIN_IMAGES.get(config.data.name or "")
    strategy = find_strategy(config.strategy.name)
    if not (task and strategy.spec.is_centralized) or local_split(task.name, "train"):
        return None
    config = strategy.configure(config, strategy_settings(config.strategy))
    if not (config.dp_noise and (size := config.dp_noise.public_size)):
        return None
    build_network(config.clients.models[0].name, task.format, task.classes)
    client = {"id": 0, "examples": size, **budget_facts(config, budget_of(config, 0, size))}
    return {
        "strategy": config.strategy.name,
        "rounds": config.rounds,
        "train_rows": size,
        "test_rows": None,
        "labels": {},
        "clients": [client],
        **guarantee_record(config, [client["epsilon"]]),
        **({} if config.dp_guarantee else {"reference": reference_of(config, 0, size)}),
        "notes": [f"No data was read. A run downloads {task.repository} from the hub."],
    }


def describe(facts: Record) -> str:
    (client,), privacy = facts["clients"], in_words(facts)
    if run := facts.get("reference"):
        privacy += f": a simulation. The reference run would spend ε = {round_up(run['epsilon'])}"
    return "\n".join(
        [
            f"Strategy  {facts['strategy']}, {facts['rounds']} round(s)",
            f"Data      {facts['train_rows']:,} training rows, as declared",
            f"Privacy   {privacy}",
            f"Steps     {client['steps']:,} at a sample rate of {client['sample_rate']:.4g} and a "
            f"noise multiplier of {client['noise_multiplier']:.4g}",
            *(f"Note      {note}" for note in facts["notes"]),
        ]
    )
