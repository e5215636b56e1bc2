"""The randomness that a guarantee rests on: AES-256 in counter mode, keyed by the system.

PyTorch's generators will not do: the CPU's keeps 32 bits of its seed, and none is cryptographic.
"""

import hashlib
import math
import os

import numpy as np
import torch
from torch import Tensor

from fedsyn.privacy.key_stream import KeyStream

CHUNK = 2**17  # values made at a time, so that the work stays in the processor's cache
CHUNKS_AT_ONCE = {"cuda": 64}  # A GPU would wait between kernels as small as one chunk.
BYTES_PER_NORMAL = 12
# With this deviation, sums of discrete normal values are discrete normal to within 1e-16.
DISCRETE_DEVIATION, DISCRETE_REACH = 2.0, 20


class SecureRng:
    def __init__(self, public_seed: int | None = None) -> None:
        """With `public_seed` it is reproducible, and protects nobody."""
        key = (
            os.urandom(32) if public_seed is None else hashlib.sha256(b"%d" % public_seed).digest()
        )
        self._stream = KeyStream(key)

    def seed(self) -> int:
        return int.from_bytes(self._stream.read(7).numpy().tobytes())

    def poisson_sample(self, population: int, rate: float) -> np.ndarray:
        """Take each of range(population) independently, with probability `rate` and never more."""
        draws = self._words(population) >> 1
        return np.flatnonzero(draws < np.uint64(math.floor(rate * 2**63)))

    def fill_normal(self, out: Tensor, deviation: float) -> None:
        """Overwrite a contiguous float32 tensor, on any device, with N(0, deviation²)."""
        values, at_once = out.view(-1), CHUNK * CHUNKS_AT_ONCE.get(out.device.type, 1)
        whole = values.numel() // CHUNK * CHUNK
        for start in range(0, whole, at_once):
            self._box_muller(values[start : min(start + at_once, whole)].view(-1, CHUNK), deviation)
        if whole < values.numel():
            self._box_muller(values[whole:] if whole else values, deviation)

    def prepare_normal(self, count: int, device: torch.device) -> None:
        """Begin to make the bits of the next `count` normal values, while the device works."""
        self._stream.make_ahead(count * BYTES_PER_NORMAL, device)

    def discrete_normal(self, centres: Tensor) -> Tensor:
        """Draw an integer from a discrete Gaussian around each of the float64 centres."""
        offsets, drawn = torch.arange(-DISCRETE_REACH, DISCRETE_REACH + 1), []
        for part in centres.flatten().split(CHUNK // len(offsets)):
            nearest = part.round()
            distances = (offsets - (part - nearest)[:, None]) / DISCRETE_DEVIATION
            below = (-distances.square() / 2).softmax(1).cumsum(1)[:, :-1]
            bits = self._words(len(part)) >> 11
            uniform = torch.from_numpy((bits + 0.5) * 2.0**-53)
            drawn.append(nearest.long() + offsets[(below < uniform[:, None]).sum(1)])
        return torch.cat(drawn).view(centres.shape)

    def _words(self, count: int) -> np.ndarray:
        return self._stream.read(8 * count).numpy().view(np.uint64)

    def _box_muller(self, out: Tensor, deviation: float) -> None:
        """The radius takes 63 bits, as the usual 24 would cut the tails at 5.8σ, and ours reach
        9.3σ. The sine is left unused: with both of a pair, the draws could be recovered."""
        *chunks, count = out.shape
        bits = self._stream.read(out.numel() * BYTES_PER_NORMAL, out.device).view(*chunks, -1)
        wide, narrow = bits.split_with_sizes([8 * count, 4 * count], -1)
        wide, narrow = wide.view(torch.int64), narrow.view(torch.int32)
        out.copy_(wide).abs_().add_(0.5).mul_(2.0**-63).log_().mul_(-2).sqrt_()
        out.mul_(narrow.float().mul_(math.pi * 2.0**-31).cos_()).mul_(deviation)
