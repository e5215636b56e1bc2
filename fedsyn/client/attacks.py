"""What a simulated attacker does to its rows and to its replies."""

from dataclasses import replace

import torch

from fedsyn.config.schema import AttackConfig
from fedsyn.data.examples import Examples, Task
from fedsyn.training.averaging import Weights
from fedsyn.utils.seeds import derive_seed


def flipped(examples: Examples, task: Task) -> Examples:
    """Mirror each value in its range, invert each set of labels, or take the next class."""
    if task.bounds:
        return replace(examples, labels=sum(task.bounds) - examples.labels)
    if task.problem == "multi-label":
        return replace(examples, labels=~examples.labels)
    return replace(examples, labels=(examples.labels + 1) % len(task.label_names))


def forged(reply: Weights, start: Weights, attack: AttackConfig, seed: int) -> Weights:
    """Scale the reply, or replace it by noise of that size. Weights count from their `start`."""
    random, result = torch.Generator().manual_seed(derive_seed(seed, "attack")), {}
    for name in sorted(reply):
        origin = start.get(name, 0)
        change = reply[name] - origin
        if attack.kind == "random":
            size = change.double().square().mean().sqrt().item()
            change = size * torch.randn(change.shape, generator=random)
        result[name] = (origin + attack.factor * change).to(reply[name].dtype)
    return result
