"""NF-ResNet-50 (Brock, De and Smith, 2021): weight standardisation in place of norm layers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsyn.models.scaling import Scaling
from fedsyn.models.vision.residual import bottleneck_blocks
from fedsyn.models.vision.small import pooled_head

BRANCH_SCALE = 0.2


class StandardisedConv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, kernel // 2)
        self.gain = nn.Parameter(torch.ones(outputs, 1, 1, 1))
        nn.init.kaiming_normal_(self.weight, nonlinearity="linear")
        assert self.bias is not None
        nn.init.zeros_(self.bias)

    @staticmethod
    def filters(weight: Tensor, gain: Tensor) -> Tensor:
        variance, mean = torch.var_mean(weight, (1, 2, 3), correction=0, keepdim=True)
        return gain * (weight - mean) * (variance * weight[0].numel() + 1e-6).rsqrt()

    def forward(self, values: Tensor) -> Tensor:
        filters = self.filters(self.weight, self.gain)
        return F.conv2d(values, filters, self.bias, self.stride, self.padding)


class Gain(Scaling):
    """A learnt scalar. It is a layer so that its per-example gradient can be computed."""

    def __init__(self) -> None:
        super().__init__(width=1)


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, variance: float) -> None:
        super().__init__()
        inner, self.scale = width // 4, 1 / math.sqrt(variance)
        self.branch = nn.Sequential(
            *(StandardisedConv(inputs, inner, 1), nn.ReLU()),
            *(StandardisedConv(inner, inner, 3, stride), nn.ReLU()),
            *(StandardisedConv(inner, width, 1), Gain()),
        )
        pool = nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False)
        reshapes = inputs != width
        self.shortcut = (
            nn.Sequential(pool, StandardisedConv(inputs, width, 1)) if reshapes else None
        )

    def forward(self, values: Tensor) -> Tensor:
        activated = values.relu() * self.scale
        shortcut = values if self.shortcut is None else self.shortcut(activated)
        return shortcut + BRANCH_SCALE * self.branch(activated)


def nf_resnet50(channels: int, size: int, classes: int) -> nn.Module:
    layers = [StandardisedConv(channels, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    inputs, variance = 64, 1.0
    for width, stride in bottleneck_blocks():
        layers.append(Block(inputs, width, stride, variance))
        variance = (variance if inputs == width else 1.0) + BRANCH_SCALE**2
        inputs = width
    return nn.Sequential(*layers, nn.ReLU(), *pooled_head(inputs, classes))
