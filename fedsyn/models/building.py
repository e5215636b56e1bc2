"""The classifier that a name stands for, on a task of texts or of images."""

from pathlib import Path

import torch

from fedsyn.config.schema import ClientsConfig, Config, TrainingConfig
from fedsyn.data.codes import Codes
from fedsyn.data.examples import Task
from fedsyn.devices import Compute
from fedsyn.errors import InputError
from fedsyn.models.classifier import Classifier, check_classifier
from fedsyn.models.hub import load_model_config, load_tokenizer
from fedsyn.models.language import LanguageModel
from fedsyn.models.tokens import KEEPS_TAIL
from fedsyn.models.tuning import check_tuning
from fedsyn.models.vision.catalogue import build_network, has_batch_norm
from fedsyn.models.vision.classifier import DESCRIPTION, ImageClassifier
from fedsyn.seeds import derive_seed


def new_classifier(
    name: str,
    task: Task,
    config: Config,
    settings: TrainingConfig,
    compute: Compute,
) -> Classifier:
    """What is random in it follows from the seed, so all who use that model start alike."""
    seed, labels, format = derive_seed(config.seed, "head", "server"), task.label_names, task.format
    if format is None:
        shared, length = derive_seed(config.seed, "shared"), config.data.max_length
        model = Classifier.pretrained(name, labels, length, compute, seed, settings, shared)
        model.tokenizer.init_kwargs[KEEPS_TAIL] = config.data.keep == "head-and-tail"
        return model
    torch.manual_seed(seed)
    replaced = settings.replace_batch_norm
    network = build_network(name, format, len(labels), replaced).to(compute.device)
    augment = settings.augment if isinstance(settings, ClientsConfig) else "none"
    batch = config.evaluation.batch_size
    return ImageClassifier(network, format, compute, name, labels, replaced, augment, batch)


def new_language_model(task: Task, config: Config, compute: Compute) -> LanguageModel:
    codes, seed = Codes.of(config.data, task.label_names), derive_seed(config.seed, "adapter")
    name, length = config.generator.model, _tuning_length(config)
    return LanguageModel.open(name, codes, length, compute, seed, config.clients)


def check_language_model(task: Task, config: Config) -> None:
    name, settings = config.generator.model, config.clients
    if len(task.text_columns) > 1 or settings.tuning not in ("full", "lora"):
        raise InputError('A language model takes one text column, and "full" or "lora" tuning.')
    model, tokenizer = load_model_config(name), load_tokenizer(name)
    check_tuning(name, model, settings)
    if tokenizer.eos_token_id is None:
        raise InputError(f"The model {name!r} has no end-of-text token; choose another.")
    codes = Codes.of(config.data, task.label_names)
    shortest = max(len(tokenizer.encode(codes.prompt(cell))) for cell in range(len(codes))) + 1
    longest = getattr(model, "max_position_embeddings", None) or _tuning_length(config)
    if not shortest <= _tuning_length(config) <= longest:
        raise InputError(
            f"For {name!r} and these labels, generator.tuning-length (by default, "
            f"data.max-length) must be from {shortest} to {longest}."
        )


def _tuning_length(config: Config) -> int:
    return config.generator.tuning_length or config.data.max_length


def saved_classifier(folder: Path, compute: Compute) -> Classifier:
    return (ImageClassifier if (folder / DESCRIPTION).is_file() else Classifier).saved(
        folder, compute
    )


def check_model(
    name: str, task: Task, config: Config, settings: TrainingConfig, averaged: bool
) -> None:
    if task.format is None:
        if config.clients.augment != "none":
            raise InputError("clients.augment is for images; leave it out for a text task.")
        check_classifier(name, config.data.max_length, settings)
        return
    if settings.tuning != "full":
        raise InputError(f'An image network cannot tune by {settings.tuning}; use "full".')
    network = build_network(name, task.format, len(task.label_names), settings.replace_batch_norm)
    if has_batch_norm(network) and (config.noise or averaged):
        raise InputError(
            f"The model {name!r} has BatchNorm, whose statistics can be neither noised nor "
            "averaged. Set clients.replace-batch-norm = true to use GroupNorm in its place."
        )
