"""Per-sample gradients of LoRA on an embedding matrix, whose A and B peft keeps in no layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedsyn.privacy.layers import Gradients, Grouping, Lookup, PerSampleGrad


@dataclass(frozen=True)
class Transposed:
    gradients: Gradients

    def squared_norms(self) -> Tensor:
        return self.gradients.squared_norms()

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        self.gradients.add_to(total.T, weights)


def lora_embedding_gradients(
    layer: Any, ids: Tensor, grad_output: Tensor, grouping: Grouping, whole: bool
) -> Iterator[tuple[Tensor, Gradients]]:
    """The layer adds (α/r)·B·A[:, id] to each token's embedding."""
    (adapter,) = layer.scaling
    a, b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    ids = grouping.join(ids.reshape(len(ids), -1))
    grad_output = grouping.join(grad_output.reshape(len(grad_output), -1, len(b)))
    grad_output = grad_output * layer.scaling[adapter]
    if b.requires_grad:
        yield b, PerSampleGrad(grad_output.mT @ a.T[ids])
    grad_columns = grad_output @ b
    if (padding := layer.base_layer.padding_idx) is not None:  # that column never learns
        grad_columns *= (ids != padding)[..., None]
    if whole:
        places = ids[:, None].expand(-1, len(a), -1)
        zeros = torch.zeros(len(ids), *a.shape, device=a.device)
        yield a, PerSampleGrad(zeros.scatter_add_(2, places, grad_columns.mT))
    else:
        yield a, Transposed(Lookup(ids, grad_columns))
