"""Residual and dense networks with GroupNorm, which never mixes a batch's examples."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from fedsyn.models.vision.small import pooled_head


class Residual(nn.Module):
    def __init__(self, branch: Sequence[nn.Module], shortcut: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, values: Tensor) -> Tensor:
        return self.shortcut(values) + self.branch(values)


class DenseLayer(nn.Sequential):
    """Concatenates its output channels to its input channels."""

    def forward(self, values: Tensor) -> Tensor:
        return torch.cat([values, super().forward(values)], 1)


def wide_resnet(
    channels: int, classes: int, depth: int, widening: int, norm_first: Collection[str] = ()
) -> nn.Module:
    """ReLU precedes the norm, except where `norm_first` names the branch, shortcut or head."""

    def activation(width: int, place: str) -> list[nn.Module]:
        return [nn.ReLU(), nn.GroupNorm(16, width)][:: -1 if place in norm_first else 1]

    layers: list[nn.Module] = [_conv(channels, 16, 3, bias=True)]
    inputs, widths = 16, [16 * widening, 32 * widening, 64 * widening]
    for width, stride in _blocks(widths, [(depth - 4) // 6] * 3):
        branch = [*activation(inputs, "branch"), _conv(inputs, width, 3, stride, bias=True)]
        branch += [*activation(width, "branch"), _conv(width, width, 3, bias=True)]
        shortcut = [*activation(inputs, "shortcut"), _conv(inputs, width, 1, stride, bias=True)]
        layers.append(Residual(branch, shortcut if inputs != width else []))
        inputs = width
    network = nn.Sequential(*layers, *activation(inputs, "head"), *pooled_head(inputs, classes))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            nn.init.zeros_(layer.bias)
    return network


def resnet20(
    channels: int, classes: int, widths: Sequence[int], blocks: Sequence[int], stem_groups: int = 4
) -> nn.Module:
    inputs = widths[0]
    layers = [_conv(channels, inputs, 3), nn.GroupNorm(stem_groups, inputs), nn.ReLU()]
    for width, stride in _blocks(widths, blocks):
        branch = [_conv(inputs, width, 3, stride), nn.GroupNorm(8, width), nn.ReLU()]
        branch += [_conv(width, width, 3), nn.GroupNorm(8, width)]
        shortcut = [_conv(inputs, width, 1, stride), nn.GroupNorm(8, width)]
        layers += [Residual(branch, shortcut if inputs != width else []), nn.ReLU()]
        inputs = width
    return nn.Sequential(*layers, *pooled_head(inputs, classes))


def resnet50(channels: int, size: int, classes: int) -> nn.Module:
    def normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
        return [_conv(inputs, outputs, kernel, stride), nn.GroupNorm(32, outputs)]

    layers, inputs = [*normed(channels, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, stride in bottleneck_blocks():
        inner = width // 4
        branch = [*normed(inputs, inner, 1), nn.ReLU(), *normed(inner, inner, 3, stride), nn.ReLU()]
        shortcut = normed(inputs, width, 1, stride) if inputs != width else []
        layers += [Residual([*branch, *normed(inner, width, 1)], shortcut), nn.ReLU()]
        inputs = width
    return nn.Sequential(*layers, *pooled_head(inputs, classes))


def densenet3(channels: int, classes: int, depth: int, growth: int = 12) -> nn.Module:
    def activation(width: int) -> list[nn.Module]:
        return [group_norm(width), nn.ReLU()]

    layers, width = [_conv(channels, 2 * growth, 3)], 2 * growth
    for block in range(3):
        if block:
            layers += [*activation(width), _conv(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        for _ in range((depth - 4) // 3):
            layers.append(DenseLayer(*activation(width), _conv(width, growth, 3)))
            width += growth
    return nn.Sequential(*layers, *activation(width), *pooled_head(width, classes))


def group_norm(width: int) -> nn.GroupNorm:
    # A group of one value, as after a dense layer, would be normalised to zero.
    most_groups = max(min(32, width // 4), 1)
    return nn.GroupNorm(max(g for g in range(1, most_groups + 1) if width % g == 0), width)


def bottleneck_blocks() -> list[tuple[int, int]]:
    return _blocks([256, 512, 1024, 2048], [3, 4, 6, 3])


def _blocks(widths: Sequence[int], counts: Sequence[int]) -> list[tuple[int, int]]:
    """List each block's width and stride. Every stage but the first begins with stride 2."""
    return [
        (width, 2 if stage and not block else 1)
        for stage, (width, count) in enumerate(zip(widths, counts, strict=True))
        for block in range(count)
    ]


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = False) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias)
