"""Checks that a network can be trained by DP-SGD, and that ghost clipping is right for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from fedsyn.privacy.clipping import (
    GhostClipping,
    Losses,
    MicrobatchClipping,
    Totals,
    trainable,
    trainable_layers,
)
from fedsyn.privacy.layers import has_rule
from fedsyn.privacy.mechanism import Clipper
from fedsyn.utils.errors import InputError, cause_of

PROBE_UNITS = [np.array([0]), np.array([1]), np.array([2])]
TOLERANCE = 1e-3


def ghost_clipping_problem(network: nn.Module, probe_batch: Losses, whole: bool) -> str | None:
    """Say why the network needs microbatches, if it does. Refuse one that cannot be clipped.

    `probe_batch` gives the losses of three public rows of different lengths, in float32.
    """
    _refuse_stateful_layers(network, probe_batch)
    layers = trainable_layers(network)
    for name, layer in layers.items():
        if not has_rule(layer):
            return f"the layer {name} is a {type(layer).__name__}"

    network.eval()  # dropout would differ between the two
    bound = Clipper(1.0, normalize=True)  # so that every unit's norm shows in the sum
    expected, found = _zeros(network), _zeros(network)
    with _without_zeros(network):
        MicrobatchClipping(bound, 1).add(expected, probe_batch, PROBE_UNITS)
        try:
            GhostClipping(network, bound, whole).add(found, probe_batch, PROBE_UNITS)
        except Exception as error:  # a layer can break our assumptions in any way
            return cause_of(error).splitlines()[0]
    if not any(total.any() for total in expected.values()):
        return "the probe batch has no gradient by which to check it"
    errors = {
        name: ((found[p] - expected[p]).norm() / (expected[p].norm() + TOLERANCE)).item()
        for name, p in network.named_parameters()
        if p.requires_grad
    }
    worst = max(errors, key=errors.__getitem__)
    return None if all(e <= TOLERANCE for e in errors.values()) else f"{worst} is used unusually"


def _refuse_stateful_layers(network: nn.Module, probe_batch: Losses) -> None:
    """What a layer learns in its forward pass, such as batch statistics, gets no noise."""
    state = dict([*network.named_buffers(), *network.named_parameters()])
    buffers = {name: tensor.clone() for name, tensor in network.named_buffers()}
    versions = {name: tensor._version for name, tensor in state.items()}
    with torch.no_grad():
        network.train()
        probe_batch(np.concatenate(PROBE_UNITS))
    changed = [name for name, tensor in state.items() if tensor._version != versions[name]]
    changed += [n for n, t in network.named_buffers() if not torch.equal(t, buffers.get(n, t + 1))]
    if changed:
        raise InputError(
            f"The layer {changed[0].rpartition('.')[0]} changes itself with the data that it sees, "
            "so it cannot be trained privately. Choose a model without such layers."
        )


@contextmanager
def _without_zeros(network: nn.Module) -> Iterator[None]:
    """A weight that starts at zero, such as LoRA's B, would hide the gradients of those before."""
    named = ((name, p) for name, p in network.named_parameters() if p.requires_grad)
    zeros = [p.data for name, p in named if not (name.endswith("bias") or p.any())]
    random = torch.Generator().manual_seed(0)
    for values in zeros:
        values.copy_(0.02 * torch.randn(values.shape, generator=random))
    try:
        yield
    finally:
        for values in zeros:
            values.zero_()


def _zeros(network: nn.Module) -> Totals:
    return {parameter: torch.zeros_like(parameter) for parameter in trainable(network)}
