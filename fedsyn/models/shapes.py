"""How large a model is, found by building it without its weights."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from fedsyn.config.schema import TrainingConfig
from fedsyn.data.examples import Task
from fedsyn.models.hub import load_model_config
from fedsyn.models.tuning import tune
from fedsyn.models.vision.catalogue import build_network

FLOAT = 4
KEPT_PER_WIDTH = 18  # A layer keeps this many activations per hidden unit for its backward pass.


@dataclass(frozen=True)
class Shape:
    """Sizes count values, not bytes. An image network's activations are unknown, so they are 0."""

    parameters: int = 0
    trained: int = 0
    kept_per_token: int = 0
    cache_per_token: int = 0

    @classmethod
    def of(cls, network: Any) -> "Shape":
        sizes = [(p.numel(), p.requires_grad) for p in network.parameters()]
        counts = sum(n for n, _ in sizes), sum(n for n, trains in sizes if trains)
        if not isinstance(getattr(network, "config", None), transformers.PreTrainedConfig):
            return cls(*counts)
        config = network.config.get_text_config()
        values, heads = config.num_hidden_layers * config.hidden_size, config.num_attention_heads
        cached = 2 * values * (getattr(config, "num_key_value_heads", None) or heads) // heads
        return cls(*counts, KEPT_PER_WIDTH * values, cached)

    def training(self, batch: int, length: int) -> int:
        """Estimate the bytes that training needs, with gradients and Adam's state."""
        activations = self.kept_per_token * batch * length
        return FLOAT * (self.parameters + 3 * self.trained + activations)


def shape_of(name: str, task: Task, settings: TrainingConfig) -> Shape:
    classes = len(task.label_names)
    if task.format:
        return Shape.of(build_network(name, task.format, classes, settings.replace_batch_norm))
    config = load_model_config(name)
    config.num_labels = classes
    with torch.device("meta"):
        network = transformers.AutoModelForSequenceClassification.from_config(config)
        return Shape.of(tune(network, settings, random_pooler=False))


def shape_of_generator(name: str, settings: TrainingConfig | None = None) -> Shape:
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(load_model_config(name))
        return Shape.of(tune(network, settings, False, with_head=False) if settings else network)
