"""Summing clipped per-unit gradients, by ghost clipping or in microbatches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import Embedding as LoraEmbedding
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fedsyn.models.windows import passes
from fedsyn.privacy.layers import Gradients, Grouping, PerSampleGrad, gradients_of
from fedsyn.privacy.lora_embeddings import lora_embedding_gradients
from fedsyn.privacy.mechanism import Clipper
from fedsyn.privacy.projection import Projection
from fedsyn.privacy.tied_weights import plus
from fedsyn.utils.errors import RunError

Losses = Callable[[np.ndarray], Tensor]  # runs the network on those rows: a loss for each
Unit = np.ndarray  # the rows of one example or person, whose loss is their mean
Totals = dict[Tensor, Tensor]  # by trainable parameter
Projections = dict[Tensor, Projection]  # likewise; if there are any, the totals are projected
Windows = np.ndarray | None  # how many each row has, or None if all have one


def trainable(network: nn.Module) -> list[Tensor]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def windows_in(rows: np.ndarray, windows: Windows) -> np.ndarray:
    return np.ones(len(rows), np.int64) if windows is None else windows[rows]


def window_totals(units: Sequence[Unit], windows: Windows) -> np.ndarray:
    """Count each unit's windows."""
    sizes = np.array([len(unit) for unit in units])
    return np.add.reduceat(windows_in(np.concatenate(units), windows), sizes.cumsum() - sizes)


def trainable_layers(network: nn.Module) -> dict[str, nn.Module]:
    layers = {}
    for name, layer in network.named_modules():
        if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
            # A container of parameters is never called, but the layer that holds it is.
            owner = name.rpartition(".")[0] if isinstance(layer, nn.ParameterDict) else name
            layers[owner] = network.get_submodule(owner)
    return layers


@dataclass(frozen=True)
class MicrobatchClipping:
    """This suits any network, since each unit has its own pass, but is slow for small units."""

    bound: Clipper
    windows_per_pass: int
    projections: Projections = field(default_factory=dict)
    windows: Windows = None

    def add(self, totals: Totals, losses: Losses, units: Sequence[Unit]) -> None:
        parameters = list(totals)
        for unit in units:
            sums: list[Tensor] = []
            for rows in passes(unit, windows_in(unit, self.windows), self.windows_per_pass):
                loss = losses(rows).sum() / len(unit)
                part = torch.autograd.grad(loss, parameters, materialize_grads=True)
                sums = [a + b for a, b in zip(sums, part, strict=True)] if sums else list(part)
            if self.projections:
                pairs = zip(parameters, sums, strict=True)
                sums = [self.projections[p].forward(own[None])[0] for p, own in pairs]
            # In float64: PyTorch's float32 norm of millions of values can be far too small.
            norm = torch.stack([s.norm(dtype=torch.float64) for s in sums]).norm()
            if norm.isfinite():
                factor = self.bound.factors(norm).item()
                for total, gradient in zip(totals.values(), sums, strict=True):
                    total.add_(gradient, alpha=factor)


@dataclass(frozen=True)
class _Call:
    layer: nn.Module
    inputs: Tensor
    version: int  # of `inputs`, which must not be changed afterwards
    output: GradientEdge


class GhostClipping:
    """One backward pass gives each layer's output gradient, and those give the norms and the sum.

    That is right only where a layer's parameters are used by calling it, on the batch's rows along
    the first axis, and rows do not mix. `validate_module.py` checks that first. A layer sees
    a long text as several windows, whose gradients are added up before the norm is taken.
    """

    def __init__(
        self,
        network: nn.Module,
        bound: Clipper,
        whole: bool,
        projections: Projections | None = None,
        windows: Windows = None,
    ) -> None:
        self.layers, self.windows = list(trainable_layers(network).values()), windows
        self.bound, self.whole, self.projections = bound, whole or bool(projections), projections

    def add(self, totals: Totals, losses: Losses, units: Sequence[Unit]) -> None:
        gradients = self.gradients(losses, units)
        for parameter, gradient in gradients.items() if self.projections else ():
            assert isinstance(gradient, PerSampleGrad) and self.projections
            gradients[parameter] = PerSampleGrad(
                self.projections[parameter].forward(gradient.values)
            )
        norms = sum(g.squared_norms() for g in gradients.values()) ** 0.5
        assert isinstance(norms, Tensor)
        if norms.isfinite().all():
            factors = self.bound.factors(norms)
            for parameter, gradient in gradients.items():
                gradient.add_to(totals[parameter], factors)
        elif len(units) > 1:
            # Such a unit adds nothing: an error or a NaN would give it away.
            for unit in units:
                self.add(totals, losses, [unit])

    def gradients(self, losses: Losses, units: Sequence[Unit]) -> dict[Tensor, Gradients]:
        """Return each unit's gradient before clipping, by parameter."""
        rows, sizes = np.concatenate(units), np.array([len(unit) for unit in units])
        heights = window_totals(units, self.windows)
        with self._recording(int(heights.sum())) as calls:
            per_row = losses(rows)
        shares = torch.from_numpy(np.repeat(1 / sizes, sizes)).to(per_row)
        grad_output = torch.autograd.grad(
            per_row @ shares, [c.output for c in calls], allow_unused=True
        )

        grouping = _grouping(heights, per_row.device)
        found: dict[Tensor, Gradients] = {}
        for call, own_grad_output in zip(calls, grad_output, strict=True):
            if own_grad_output is None:
                continue
            if call.inputs._version != call.version:
                raise RunError(f"the input of {call.layer} is overwritten")
            inputs = call.inputs.float() if call.inputs.is_floating_point() else call.inputs
            rule = lora_embedding_gradients if type(call.layer) is LoraEmbedding else gradients_of
            with torch.no_grad():
                for p, new in rule(
                    call.layer, inputs, own_grad_output.float(), grouping, self.whole
                ):
                    found[p] = plus(found[p], new, p) if p in found else new
        return found

    @contextmanager
    def _recording(self, rows: int) -> Iterator[list[_Call]]:
        calls: list[_Call] = []

        def record(layer: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
            inputs = arguments[0].detach()
            if len(inputs) == 1 and rows > 1:  # as position ids are: one row for the whole batch
                inputs, output = (t.expand(rows, *t.shape[1:]) for t in (inputs, output))
            if len(inputs) != rows or len(output) != rows:
                raise RunError(f"{layer} does not see one row per example")
            calls.append(_Call(layer, inputs, inputs._version, get_gradient_edge(output)))
            return output

        hooks = [layer.register_forward_hook(record) for layer in self.layers]
        try:
            yield calls
        finally:
            for hook in hooks:
                hook.remove()


def _grouping(sizes: np.ndarray, device: torch.device) -> Grouping:
    if sizes.max() == 1:
        return Grouping(None)
    offsets = np.arange(sizes.max())
    rows = np.where(
        offsets < sizes[:, None], (sizes.cumsum() - sizes)[:, None] + offsets, sizes.sum()
    )
    return Grouping(torch.from_numpy(rows).to(device))
