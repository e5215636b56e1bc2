"""Per-sample gradients of a parameter, from its layer's input and output gradient.

`PerSampleGrad` holds the gradients themselves. `Product` and `Lookup` hold only their factors,
which give the norms and the weighted sum in far less time and memory (ghost clipping).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from opacus.grad_sample import GradSampleModule
from peft.tuners.lora import Embedding as LoraEmbedding
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fedsyn.models.scaling import Scaling
from fedsyn.models.vision.normalizer_free import Gain, StandardisedConv
from fedsyn.privacy.norm_layers import is_norm, norm_gradients

SMALL_MATRIX = 4096  # up to this many entries, building a gradient beats ghost clipping
# Where the tokens' gradients cancel, rounding can make a norm from Gram matrices far too small.
# So its square is raised by this much of (Σ ‖a‖‖g‖)², the most that its terms can add up to.
ROUNDING_MARGIN = 32 * 2.0**-24


class Gradients(Protocol):
    def squared_norms(self) -> Tensor:
        """Each unit's squared gradient norm."""

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """Add each unit's gradient, times its weight."""


@dataclass(frozen=True)
class Grouping:
    """Which rows of a batch belong to each unit; `rows` is None where each row is a unit."""

    rows: Tensor | None  # [units, most rows], padded with the batch size

    def join(self, values: Tensor) -> Tensor:
        """Regroup [rows, tokens, ...] as [units, all its rows' tokens, ...], padded with zeros."""
        if self.rows is None:
            return values
        return torch.cat([values, torch.zeros_like(values[:1])])[self.rows].flatten(1, 2)

    def sum(self, values: Tensor) -> Tensor:
        return values if self.rows is None else self.join(values[:, None]).sum(1)


@dataclass(frozen=True)
class PerSampleGrad:
    values: Tensor  # [units, *the parameter's shape]

    def squared_norms(self) -> Tensor:
        # `norm` comes out too small for millions of values. The pieces save memory.
        first, *rest = self.values.flatten(1).split(2**16, dim=1)
        return sum((torch.linalg.vecdot(p, p) for p in rest), torch.linalg.vecdot(first, first))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.view(-1).addmv_(self.values.flatten(1).T, weights)


@dataclass(frozen=True)
class Product:
    """A linear layer's gᵀa, whose squared norm is the sum of (aaᵀ)∘(ggᵀ)."""

    inputs: Tensor  # a: [units, tokens, in]
    grad_output: Tensor  # g: [units, tokens, out]

    def squared_norms(self) -> Tensor:
        return _sum_with_margin(_gram(self.inputs) * _gram(self.grad_output))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        grad_output, inputs = self.grad_output, self.inputs
        if grad_output.shape[2] < inputs.shape[2]:
            grad_output = grad_output * weights[:, None, None]
        else:
            inputs = inputs * weights[:, None, None]
        total.addmm_(grad_output.flatten(0, 1).T, inputs.flatten(0, 1))


@dataclass(frozen=True)
class Lookup:
    """An embedding matrix's gradient, which is a `Product` with one-hot inputs."""

    ids: Tensor  # [units, tokens]
    grad_output: Tensor  # [units, tokens, width]

    def squared_norms(self) -> Tensor:
        same = self.ids[:, :, None] == self.ids[:, None, :]
        return _sum_with_margin(same * _gram(self.grad_output))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.index_add_(
            0, self.ids.flatten(), (self.grad_output * weights[:, None, None]).flatten(0, 1)
        )


def has_rule(layer: nn.Module) -> bool:
    return (
        type(layer) in (Scaling, Gain, StandardisedConv, Conv1D, LoraEmbedding)
        or is_norm(layer)
        or type(layer) in GradSampleModule.GRAD_SAMPLERS
    )


def gradients_of(
    layer: nn.Module, inputs: Tensor, grad_output: Tensor, grouping: Grouping, whole: bool
) -> Iterator[tuple[Tensor, Gradients]]:
    """Each parameter's gradients from one call of `layer`. `whole` turns ghost clipping off."""
    if type(layer) is nn.Embedding:
        if layer.padding_idx is not None:  # that row never learns, which Opacus overlooks
            grad_output = grad_output * (inputs != layer.padding_idx)[..., None]
        if not whole:
            ids = grouping.join(inputs.reshape(len(inputs), -1))
            yield layer.weight, Lookup(ids, grouping.join(_by_token(grad_output)))
            return
    if type(layer) is nn.Linear and not whole and layer.weight.requires_grad:
        inputs, grad_output = map(
            grouping.join, _live_tokens(_by_token(inputs), _by_token(grad_output))
        )
        tokens, entries = inputs.shape[1], layer.weight.numel()
        cheap = entries <= max(SMALL_MATRIX, tokens * sum(layer.weight.shape))
        yield (
            layer.weight,
            PerSampleGrad(grad_output.mT @ inputs) if cheap else Product(inputs, grad_output),
        )
        if layer.bias is not None and layer.bias.requires_grad:
            yield layer.bias, PerSampleGrad(grad_output.sum(1))
        return
    if type(layer) is Conv1D:  # GPT-2's linear layer, whose weight is transposed
        inputs, grad_output = (grouping.join(_by_token(values)) for values in (inputs, grad_output))
        weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
        if weight.requires_grad:
            yield (
                weight,
                PerSampleGrad(inputs.mT @ grad_output) if whole else Product(grad_output, inputs),
            )
        if bias.requires_grad:
            yield bias, PerSampleGrad(grad_output.sum(1))
        return
    for parameter, values in _per_row_gradients(layer, inputs, grad_output).items():
        yield parameter, PerSampleGrad(grouping.sum(values))


def _per_row_gradients(
    layer: nn.Module, inputs: Tensor, grad_output: Tensor
) -> dict[Tensor, Tensor]:
    if is_norm(layer):
        return norm_gradients(layer, inputs, grad_output)
    if type(layer) is Scaling:
        return {layer.weight: _by_token(inputs * grad_output).sum(1)}
    if type(layer) is Gain:
        return {layer.weight: (inputs * grad_output).flatten(1).sum(1, keepdim=True)}
    if type(layer) is StandardisedConv:
        # The filters' gradient is a plain convolution's, and the chain rule gives the rest.
        patches = F.unfold(
            inputs, layer.kernel_size, padding=layer.kernel_size[0] // 2, stride=layer.stride
        )
        filters = (grad_output.flatten(2) @ patches.mT).view(-1, *layer.weight.shape)
        back = torch.func.vjp(layer.filters, layer.weight.detach(), layer.gain.detach())[1]
        weight, gain = torch.vmap(back)(filters)
        assert layer.bias is not None
        return {layer.weight: weight, layer.gain: gain, layer.bias: grad_output.sum((2, 3))}
    # Opacus unfolds a convolution's input by its strides, and assumes that it is contiguous.
    return GradSampleModule.GRAD_SAMPLERS[type(layer)](layer, [inputs.contiguous()], grad_output)


def _live_tokens(inputs: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    """A classifier reads only its first token, so most of its last layer needs no other."""
    # On a GPU, waiting for the answer would cost more than it saves.
    if (
        grad_output.is_cpu
        and not grad_output[0, 1:2].any()
        and not grad_output[:, 1:].count_nonzero()
    ):
        return inputs[:, :1], grad_output[:, :1]
    return inputs, grad_output


def _by_token(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1, values.shape[-1])


def _sum_with_margin(terms: Tensor) -> Tensor:
    """`terms` is [units, tokens, tokens], with each token's own squared norm on the diagonal."""
    most = terms.diagonal(dim1=1, dim2=2).sqrt().sum(1).square()
    return terms.sum((1, 2)).clamp(min=0) + ROUNDING_MARGIN * most


def _gram(values: Tensor) -> Tensor:
    return values @ values.mT
