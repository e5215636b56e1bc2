"""A random projection P with E[PᵀP] = I: random signs, the orthonormal DCT, a few coordinates.

It depends on no row and need not be secret. Sensitivity holds since clipping comes after it.
"""

import math

import torch
from torch import Tensor

from fedsyn.runtime import devices


class Projection:
    def __init__(self, like: Tensor, kept: float, random: torch.Generator) -> None:
        size, device = like.numel(), like.device
        count, self.shape = max(1, math.floor(round(kept * size, 9))), like.shape
        bits, permutation = _draw(size, device, random)
        self.signs, self.kept = 2.0 * bits - 1, permutation[:count].clone()
        # Makhoul's DCT: even entries forwards and odd ones backwards, one FFT, twiddle factors.
        places = torch.arange(size, device=device)
        self._order = torch.cat([places[::2], places[1::2].flip(0)])
        lengths = torch.where(self.kept == 0, 1.0, math.sqrt(2)) / math.sqrt(count)
        self._twiddles = torch.polar(lengths, -math.pi / 2 * (self.kept / size))

    def forward(self, values: Tensor) -> Tensor:
        """Project [units, *shape] to [units, kept]."""
        spectrum = torch.fft.fft((values.flatten(1) * self.signs)[:, self._order])
        return (spectrum[:, self.kept] * self._twiddles).real.contiguous()

    def back(self, values: Tensor) -> Tensor:
        """Apply Pᵀ, which maps [kept] back to the original shape."""
        spectrum = torch.zeros_like(self.signs, dtype=self._twiddles.dtype)
        spectrum[self.kept] = values * self._twiddles
        restored = torch.empty_like(self.signs)
        restored[self._order] = torch.fft.fft(spectrum).real
        return (restored * self.signs).view(self.shape)


def _draw(size: int, device: torch.device, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return random bits and a random permutation."""
    if not devices.is_accelerator(device):
        return torch.randint(2, (size,), generator=random), torch.randperm(size, generator=random)
    # All ranks need the same projection, and CUDA's generator draws differently on another card.
    draws = splitmix64(int(torch.randint(2**62, (), generator=random)), 2 * size, device)
    return draws[:size] & 1, draws[size:].argsort()


def splitmix64(seed: int, count: int, device: torch.device) -> Tensor:
    """Return the first values of SplitMix64 (Steele et al., 2014), as signed integers."""

    def mixed(values: Tensor, shift: int) -> Tensor:
        return values ^ ((values >> shift) & (2 ** (64 - shift) - 1))

    values = torch.arange(1, count + 1, device=device) * (0x9E3779B97F4A7C15 - 2**64) + seed
    values = mixed(values, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return mixed(mixed(values, 27) * (0x94D049BB133111EB - 2**64), 31)
