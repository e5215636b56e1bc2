"""Data augmentation of a whole batch on its device, with independent draws for each image."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

JITTER_CHANCE, JITTER, HUE_JITTER = 0.3, 0.8, 0.2
# This converts RGB to YIQ, where a rotation of the IQ plane changes the hue.
YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def augmented(pixels: Tensor, kind: str) -> Tensor:
    """`pixels` is [images, channels, size, size], from 0 to 1."""
    if kind == "crop-flip":
        return crop_and_flip(pixels, padding=4)
    if kind == "crop-flip-jitter":
        return jitter(crop_and_flip(pixels, padding=round(pixels.shape[-1] * 20 / 224)))
    return pixels


def crop_and_flip(pixels: Tensor, padding: int) -> Tensor:
    (count, _, size, _), device = pixels.shape, pixels.device
    padded = F.pad(pixels, [padding] * 4, mode="reflect")
    starts = torch.randint(2 * padding + 1, (2, count, 1), device=device)
    rows, columns = starts + torch.arange(size, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    images = torch.arange(count, device=device)[:, None, None]
    return padded[images, :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def jitter(pixels: Tensor) -> Tensor:
    """Jitter brightness, contrast, saturation and hue, in that order."""
    chance, *draws = torch.rand(5, len(pixels), 1, 1, 1, device=pixels.device)
    brightness, contrast, saturation = (1 + JITTER * (2 * draw - 1) for draw in draws[:3])
    changed = (pixels * brightness).clamp(0, 1)
    changed = _grey(changed).mean((2, 3), keepdim=True).lerp(changed, contrast).clamp(0, 1)
    changed = _grey(changed).lerp(changed, saturation).clamp(0, 1)
    if pixels.shape[1] == 3:
        changed = rotate_hue(changed, 2 * math.pi * HUE_JITTER * (2 * draws[3] - 1)).clamp(0, 1)
    return torch.where(chance < JITTER_CHANCE, changed, pixels)


def rotate_hue(pixels: Tensor, angles: Tensor) -> Tensor:
    y, i, q = _mix(YIQ, pixels).split(1, dim=1)
    cos, sin = angles.cos(), angles.sin()
    return _mix(YIQ.inverse(), torch.cat([y, i * cos - q * sin, i * sin + q * cos], 1))


def _grey(pixels: Tensor) -> Tensor:
    return pixels if pixels.shape[1] == 1 else _mix(YIQ[:1], pixels)


def _mix(matrix: Tensor, pixels: Tensor) -> Tensor:
    return torch.einsum("oc,nchw->nohw", matrix.to(pixels), pixels)
