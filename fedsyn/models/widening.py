"""Computing in float32 with frozen weights that stay in the 16 bits in which they were stored."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Product(torch.autograd.Function):
    """Autograd would keep each weight's float32 copy until the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return F.linear(inputs, weight.float())

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output @ context.saved_tensors[0].float(), None


class _WideningLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        product = _Product.apply(input, self.weight)
        return product if self.bias is None else product + self.bias.float()


def compute_in_float32(network: nn.Module) -> None:
    """Frozen linear layers convert their weight at each use, and all others once, here."""
    for layer in network.modules():
        if type(layer) is nn.Linear and not layer.weight.requires_grad:
            layer.__class__ = _WideningLinear
        else:
            for parameter in layer.parameters(recurse=False):
                parameter.data = parameter.data.float()
