"""The strategy that `fedsyn init` picks, and the settings that it writes for each one.

What a recipe leaves out gets a default that depends on the run (`runs/defaults.py`).
"""

from dataclasses import dataclass, field

from fedsyn.config.schema import ProblemName
from fedsyn.config.tables import TomlTable, merge
from fedsyn.onboarding.languages import Models
from fedsyn.strategy import DEFAULT_EMBEDDER, builtin_strategies, find_strategy
from fedsyn.utils.errors import InputError, suggest

TUNED_GENERATOR = "distilbert/distilgpt2"  # It knows only English.
# These are windows' lengths in tokens. Of the models here, only the default embedder was trained on
# the longer one.
WINDOW, LONG_WINDOW = 128, 512
FOR_IMAGES = ("tan", "d2p2")
FROM_THE_HEAD = ("fedavg", "fedprox", "fedadam", "ffa-lora", "central")
WITH_PROMPTS = (
    *("fedstg", "fedstg-plus", "fedmd", "feddf", "zero-shot", "private-evolution", "popri"),
)
WITH_TUNED_GENERATOR = ("dp-synthetic-text", "federated-generator")
WITHOUT_LOSSES = ("fedridge", "zero-shot", "private-evolution", "popri", *WITH_TUNED_GENERATOR)


@dataclass(frozen=True)
class Situation:
    rows: int
    classes: int
    is_pair: bool
    is_private: bool
    has_title: bool = False  # If true, the pair is one document, and not two texts to compare.
    models: Models = field(default_factory=Models)


def choose_strategy(situation: Situation) -> tuple[str, str]:
    """Return a strategy's name and a one-line reason. docs/benchmarks.md has the figures."""
    if situation.is_pair and not (situation.is_private or situation.has_title):
        return "fedavg", "pairs need fine-tuning, which starts from a closed-form head"
    if situation.is_private:
        return "fedridge", "a head on a frozen embedder loses the least accuracy to DP noise"
    return "fedridge", "it is near centralized fine-tuning at any label skew, and far faster"


def check_strategy(name: str, is_private: bool) -> None:
    for_text = [own for own in builtin_strategies() if own not in FOR_IMAGES]
    if name in FOR_IMAGES:
        raise InputError(f"{name} is a baseline for images; start from the config cpu/{name}.")
    if name not in for_text:
        raise InputError(f"There is no built-in strategy {name!r}. {suggest(name, for_text)}")
    if name == "dp-fedavg" and not is_private:
        raise InputError("dp-fedavg needs --epsilon; without privacy, choose fedavg.")


def check_problem(name: str, problem: ProblemName) -> None:
    if problem == "single-label":
        return  # Every strategy serves it, and importing one is slow.
    lacks_labels = problem == "regression" and name in WITH_PROMPTS
    if lacks_labels or problem not in find_strategy(name).spec.problems:
        raise InputError(
            f"The file is a {problem} task, which {name} cannot serve. Leave out --strategy, or "
            "choose one such as fedavg."
        )


def recipe(name: str, situation: Situation) -> TomlTable:
    models = situation.models
    if name == "fedridge":
        window = LONG_WINDOW if models.embedder == DEFAULT_EMBEDDER else WINDOW
        return {"data": {"max-length": window}, "server": {"model": models.embedder}}
    if name in WITH_TUNED_GENERATOR:
        return _tuned_generator(name, situation)
    table: TomlTable = {"rounds": 2, "data": {"max-length": WINDOW}}
    if name not in WITHOUT_LOSSES:
        table["clients"] = {"models": [models.classifier], "schedule": "linear"}
        if situation.is_private:
            table["clients"] |= {"tuning": "lora", "dropout": 0.0}
    if name in WITH_PROMPTS:
        texts = min(max(6 * situation.classes, 256), 1024)
        writer = {"model": models.generator, "texts-per-round": texts, "max-new-tokens": 32}
        # The n-gram ban would count the prompt, and so forbid the label's own words.
        writer["no-repeat-ngram-size"] = 0
        table |= {"server": {"model": models.classifier}, "generator": writer}
    if name in FROM_THE_HEAD:
        model = models.classifier if situation.is_pair else models.embedder
        table["clients"] |= {"models": [model], "head": "ridge"}
    return merge(table, _own_settings(name, situation))


def _own_settings(name: str, situation: Situation) -> TomlTable:
    if name == "fedstg-plus":
        splices = min(max(60 * situation.classes, 1500), 6000)
        return {
            "rounds": 1,
            "strategy": {name: {"final-splices": splices, "swaps": 0.0, "client-texts": 8192}},
            "server": {"model": situation.models.embedder, "head": "ridge"},
        }
    if name == "dp-fedavg":  # client-level DP is accurate only with many clients
        clients = {"count": min(max(situation.rows // 8, 1), 2000), "fraction": 0.25, "epochs": 1}
        return {
            "rounds": 20,
            "clients": clients | {"tuning": "last-layer", "threads": 1},
            "evaluation": {"every": 5},
        }
    trained = {"generator": {"learning-rate": 1e-4}} if name in ("fedstg", "popri") else {}
    if name == "fedstg":
        return {"strategy": {name: {"passes": 2, "reward-texts": 64, "client-passes": 1}}} | trained
    if name in ("private-evolution", "popri"):
        return {"strategy": {name: {"embedder": situation.models.embedder}}} | trained
    return {}


def _tuned_generator(name: str, situation: Situation) -> TomlTable:
    if situation.is_pair:
        raise InputError(f"{name} takes one text column; choose another strategy.")
    models = situation.models
    generator = TUNED_GENERATOR if models == Models() else models.generator
    lora = {"tuning": "lora", "lora-rank": 4, "lora-alpha": 32, "dropout": 0.0}
    steps = {"batch-size": 128 if situation.is_private else 32, "learning-rate": 5e-3}
    epochs = min(max(round(12_000 / situation.rows), 1), 10)
    texts = {"texts-per-round": min(situation.rows, 6000), "max-new-tokens": 32}
    texts["no-repeat-ngram-size"] = 0  # The ban would forbid the words of the control code.
    # Clients that are averaged only once drift apart.
    rounds, epochs = (1, epochs) if name == "dp-synthetic-text" else (max(epochs, 2), 1)
    return {
        "rounds": rounds,
        "data": {"max-length": WINDOW},
        "clients": lora | steps | {"epochs": epochs, "schedule": "linear"},
        "server": {"model": models.classifier, "batch-size": 32},
        "generator": {"model": generator, "tuning-length": 48} | texts,
    }
