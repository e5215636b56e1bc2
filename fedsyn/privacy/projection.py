"""A random projection P with E[PᵀP] = I: random signs, the orthonormal DCT, a few coordinates.

It depends on no row and need not be secret. Sensitivity holds since clipping comes after it.
"""

import math

import torch
from torch import Tensor


class Projection:
    def __init__(self, like: Tensor, kept: float, random: torch.Generator) -> None:
        size, device = like.numel(), like.device
        count, self.shape = max(1, math.floor(round(kept * size, 9))), like.shape
        self.signs = (2.0 * torch.randint(2, (size,), generator=random) - 1).to(device)
        self.kept = torch.randperm(size, generator=random)[:count].to(device)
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
