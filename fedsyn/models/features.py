"""A classifier's features, which are the input of its output layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def output_layer_calls(network: nn.Module, classes: int) -> Iterator[list[tuple[Any, Tensor]]]:
    """Record each linear layer with one output per class that runs, with its input.

    Architectures name their output layers differently, but it is always the last of these.
    """
    calls: list[tuple[Any, Tensor]] = []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, inputs: calls.append((layer, inputs[0])))
        for layer in network.modules()
        if isinstance(weight := getattr(layer, "weight", None), Tensor)
        and weight.shape[:-1] == (classes,)
    ]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def pooled(features: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """A decoder scores every position, and classifies by the last one before the padding."""
    if features.dim() == 2:
        return features
    padding = (batch["attention_mask"] == 0).sum(1)
    return features[torch.arange(len(features)), -1 - padding]
