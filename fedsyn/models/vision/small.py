"""The dense and the small convolutional networks. Each takes (channels, size, classes)."""

from itertools import pairwise

import torch
from torch import nn


def linear(channels: int, size: int, classes: int) -> nn.Module:
    return _with_dense([], channels, size, [classes])


def logistic(channels: int, size: int, classes: int) -> nn.Module:
    return nn.Sequential(linear(channels, size, classes), nn.Sigmoid())


def mlp(channels: int, size: int, classes: int) -> nn.Module:
    return _with_dense([], channels, size, [64, 32, classes])


def lenet(channels: int, size: int, classes: int) -> nn.Module:
    features = [
        *(nn.Conv2d(channels, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
    ]
    return _with_dense(features, channels, size, [120, 84, classes])


def grey_cnn(channels: int, size: int, classes: int) -> nn.Module:
    features = [
        *(nn.Conv2d(channels, 16, 8, stride=2, padding=3), nn.ReLU(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(), nn.MaxPool2d(2, stride=1)),
    ]
    return _with_dense(features, channels, size, [32, classes])


def cifar_cnn(channels: int, size: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([channels, 16, 32, 32, 64]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)]
    return nn.Sequential(*layers[:-1], *pooled_head(64, classes))


def pooled_head(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]


def _with_dense(
    features: list[nn.Module], channels: int, size: int, widths: list[int]
) -> nn.Module:
    network = nn.Sequential(*features, nn.Flatten())
    flat = network(torch.zeros(1, channels, size, size)).shape[1]
    for inputs, outputs in pairwise([flat, *widths]):
        network.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    return network[:-1]
