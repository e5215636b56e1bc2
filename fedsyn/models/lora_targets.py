"""The layers that LoRA cannot be added to, which a model's config shows without its weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import nn

from fedsyn.models.hub import load_model_config, without_weights
from fedsyn.utils.errors import InputError


def check_generator_targets(name: str, targets: Sequence[str] | None, key: str) -> None:
    """An adapter holds linear layers only, and merging it must change no other layer."""
    config = load_model_config(name)
    if not targets or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    embeddings = network.get_input_embeddings().weight
    for target, layer in _matches(network, targets):
        if isinstance(layer, nn.Embedding) or getattr(layer, "weight", None) is embeddings:
            raise InputError(
                f"A generator takes no LoRA on its embeddings, and in {name!r} the weights of "
                f"{target!r} are embeddings. Leave it out of {key}."
            )


def check_no_embedding(name: str, targets: Sequence[str] | None) -> None:
    """An embedding's A starts at zero, so it would learn nothing with A frozen."""
    if not targets:
        return
    body = without_weights(load_model_config(name))
    for target, layer in _matches(body, targets, body.base_model_prefix):
        if isinstance(layer, nn.Embedding):
            raise InputError(
                f"LoRA on the embedding {target!r} cannot have a frozen A. Leave it out of "
                "clients.lora-modules, or use fedavg without clients.lora-frozen-a."
            )


def _matches(network: Any, targets: Sequence[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """As in peft, a target is a layer's whole name or its last parts."""
    for name, layer in network.named_modules(prefix=prefix):
        yield from ((own, layer) for own in targets if f".{name}".endswith(f".{own}"))
