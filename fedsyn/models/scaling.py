"""IA3's scaling vectors as layers. peft's are never called, so ghost clipping cannot hook them."""

import torch
from torch import Tensor, nn


class Scaling(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, values: Tensor) -> Tensor:
        return values * self.weight.to(values.dtype)


class ScaledLinear(nn.Module):
    """A linear layer with a learnt scale on each of its inputs, or else of its outputs."""

    def __init__(self, linear: nn.Linear, on_inputs: bool) -> None:
        super().__init__()
        self.linear, self.on_inputs = linear, on_inputs
        self.scaling = Scaling(linear.in_features if on_inputs else linear.out_features)

    def forward(self, values: Tensor) -> Tensor:
        if self.on_inputs:
            return self.linear(self.scaling(values))
        return self.scaling(self.linear(values))

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        """Fold the scales into the linear layer, in place, and return it."""
        scales = self.scaling.weight
        self.linear.weight.mul_(scales if self.on_inputs else scales[:, None])
        if not self.on_inputs and self.linear.bias is not None:
            self.linear.bias.mul_(scales)
        return self.linear
