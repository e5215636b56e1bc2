"""Building and checking the model that a config names, for a text or an image task."""

import math
from collections import Counter
from pathlib import Path

import torch

from fedsyn.config.schema import ClientsConfig, Config, TrainingConfig
from fedsyn.data.codes import Codes
from fedsyn.data.examples import Task
from fedsyn.models.classifier import Classifier
from fedsyn.models.embedder import Embedder
from fedsyn.models.hub import load_model_config, load_tokenizer
from fedsyn.models.language import LanguageModel
from fedsyn.models.lora_targets import check_generator_targets
from fedsyn.models.pipeline import MODULES
from fedsyn.models.pretrained import check_classifier
from fedsyn.models.sentence_classifier import (
    Head,
    SentenceClassifier,
    check_sentence_classifier,
    is_sentence_classifier,
)
from fedsyn.models.tokens import set_keep
from fedsyn.models.tuning import check_tuning
from fedsyn.models.vision.catalogue import build_network, has_batch_norm
from fedsyn.models.vision.classifier import DESCRIPTION, ImageClassifier
from fedsyn.problems import problem_of
from fedsyn.runtime.devices import Compute
from fedsyn.utils.errors import InputError
from fedsyn.utils.seeds import derive_seed

MAX_RANDOM_FEATURES, FEATURES_PER_WIDTH = 4096, 12
MAX_TOKEN_COUNTS = 20_000_000  # Each client sends a count for every label and token.
MAX_GRAM_BYTES = 2 * 10**9  # This limits the Gram matrices of all clients together.


def new_classifier(
    name: str, task: Task, config: Config, settings: TrainingConfig, compute: Compute
) -> Classifier:
    """Random weights follow from the run's seed, so all copies of a model start equal."""
    seed, labels, format = derive_seed(config.seed, "head", "server"), task.label_names, task.format
    if format is None:
        shared, length = derive_seed(config.seed, "shared"), config.data.max_length
        opened = SentenceClassifier.open if _is_pooled(name, settings) else Classifier.pretrained
        model = opened(name, labels, length, compute, seed, settings, shared, problem_of(task))
        if isinstance(model, SentenceClassifier) and settings.head == "ridge":
            width = model.network.width
            model.set_head(Head.blank(width, random_features(config, width), len(labels)))
        set_keep(model.tokenizer, config.data.keep)
        return model
    torch.manual_seed(seed)
    replaced = settings.replace_batch_norm
    network = build_network(name, format, len(labels), replaced).to(compute.device)
    augment = settings.augment if isinstance(settings, ClientsConfig) else "none"
    batch = config.evaluation.batch_size
    return ImageClassifier(network, format, compute, name, labels, replaced, augment, batch)


def new_embedder(name: str, config: Config, compute: Compute) -> Embedder:
    embedder = Embedder.open(name, config.data.max_length, compute)
    set_keep(embedder.tokenizer, config.data.keep)
    return embedder


def new_language_model(
    task: Task, config: Config, compute: Compute, is_run: bool = True
) -> LanguageModel:
    codes, seed = Codes.of(config, task.label_names), derive_seed(config.seed, "adapter")
    name, length = config.clients.models[0].name, _tuning_length(config)
    return LanguageModel.open(name, codes, length, compute, seed, config.clients, is_run)


def check_language_model(task: Task, config: Config) -> None:
    name, settings = config.clients.models[0].name, config.clients
    if len(task.text_columns) > 1:
        raise InputError(
            f"{config.strategy.name} writes single texts, and this task has pairs. Give one text "
            "column, or choose a strategy such as fedavg."
        )
    if settings.tuning not in ("full", "lora"):
        raise InputError('A generator takes "full" or "lora" as clients.tuning.')
    model, tokenizer = load_model_config(name), load_tokenizer(name)
    check_tuning(name, model, settings)
    if settings.tuning == "lora":
        check_generator_targets(name, settings.lora_modules, "clients.lora-modules")
    if tokenizer.eos_token_id is None:
        raise InputError(f"The model {name!r} has no end-of-text token; choose another.")
    codes = Codes.of(config, task.label_names)
    for code, count in Counter(codes.prompts()).most_common(1):
        if count > 1:
            raise InputError(f"Several labels have the code {code!r}; word them in prompt.labels.")
    if config.generator.token_bias and len(task.label_names) * len(tokenizer) > MAX_TOKEN_COUNTS:
        raise InputError(
            f"With {name!r}, generator.token-bias takes at most "
            f"{MAX_TOKEN_COUNTS // len(tokenizer):,} labels. Set it to 0."
        )
    shortest = max(len(tokenizer.encode(code)) for code in codes.prompts()) + 1
    longest = getattr(model, "max_position_embeddings", None) or _tuning_length(config)
    if not shortest <= _tuning_length(config) <= longest:
        raise InputError(
            f"For {name!r} and these labels, generator.tuning-length (by default, "
            f"data.max-length) must be from {shortest} to {longest}."
        )


def _tuning_length(config: Config) -> int:
    return config.generator.tuning_length or config.data.max_length


def saved_classifier(folder: Path, compute: Compute) -> Classifier:
    if (folder / DESCRIPTION).is_file():
        return ImageClassifier.saved(folder, compute)
    kind = SentenceClassifier if (folder / MODULES).is_file() else Classifier
    return kind.saved(folder, compute)


def random_features(config: Config, width: int) -> int:
    """Count a closed-form head's random features. Under DP they cost more ε than they are worth."""
    if config.dp_noise:
        return 0
    if config.is_one_shot:  # its sums must fit those of clients that join later
        return min(MAX_RANDOM_FEATURES, FEATURES_PER_WIDTH * width)
    # A client's Gram matrix is a triangle of 4-byte numbers.
    affordable = math.isqrt(MAX_GRAM_BYTES // (2 * config.clients.count))
    return min(MAX_RANDOM_FEATURES, FEATURES_PER_WIDTH * width, max(affordable, 2 * width))


def _is_pooled(name: str, settings: TrainingConfig) -> bool:
    return settings.head == "ridge" or is_sentence_classifier(name)


def check_model(
    name: str, task: Task, config: Config, settings: TrainingConfig, averaged: bool
) -> None:
    if task.format is None:
        if config.clients.augment != "none":
            raise InputError("clients.augment is for images; leave it out for a text task.")
        if not _is_pooled(name, settings):
            check_classifier(name, config.data.max_length, settings)
            return
        check_sentence_classifier(name, task, config.data.max_length, settings)
        is_solved_alone = settings is config.server and settings.head == "ridge"
        if settings.tuning == "last-layer" and not is_solved_alone:
            raise InputError(
                "A closed-form head does not train, so last-layer tuning would train nothing. "
                "Choose another tuning method, or the strategy fedridge."
            )
        return
    if settings.head == "ridge":
        raise InputError('A closed-form head needs text; leave out head = "ridge" for images.')
    if settings.tuning != "full":
        raise InputError(f'An image network does not support {settings.tuning} tuning; use "full".')
    network = build_network(name, task.format, len(task.label_names), settings.replace_batch_norm)
    if has_batch_norm(network) and (config.dp_noise or averaged):
        raise InputError(
            f"The model {name!r} has BatchNorm, whose statistics can be neither noised nor "
            "averaged. Set clients.replace-batch-norm = true to use GroupNorm in its place."
        )
