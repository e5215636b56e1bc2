"""The randomness that a guarantee rests on: AES-256 in counter mode, keyed by the system.

PyTorch's generators will not do: the CPU's keeps 32 bits of its seed, and none is cryptographic.
"""

import hashlib
import math
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

CHUNK = 2**17  # values made at a time, so that the work stays in the processor's cache
BYTES_PER_NORMAL = 12
# With this deviation, sums of discrete normal values are discrete normal to within 1e-16.
DISCRETE_DEVIATION, DISCRETE_REACH = 2.0, 20


class SecureRng:
    def __init__(self, public_seed: int | None = None) -> None:
        """With `public_seed` it is reproducible, and protects nobody."""
        key = (
            os.urandom(32) if public_seed is None else hashlib.sha256(b"%d" % public_seed).digest()
        )
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self._zeros = memoryview(bytes(CHUNK * BYTES_PER_NORMAL))
        self._buffer = bytearray(len(self._zeros) + 16)

    def seed(self) -> int:
        return int.from_bytes(self._cipher.update(bytes(7)))

    def poisson_sample(self, population: int, rate: float) -> np.ndarray:
        """Take each of range(population) independently, with probability `rate` and never more."""
        draws = np.frombuffer(self._cipher.update(bytes(8 * population)), np.uint64) >> 1
        return np.flatnonzero(draws < np.uint64(math.floor(rate * 2**63)))

    def fill_normal(self, out: Tensor, deviation: float) -> None:
        """Overwrite a contiguous float32 tensor, on any device, with N(0, deviation²)."""
        values = out.view(-1) if out.is_cpu else torch.empty(out.numel(), pin_memory=True)
        for chunk in values.split(CHUNK):
            self._box_muller(chunk, deviation)
        if not out.is_cpu:
            out.view(-1).copy_(values)

    def discrete_normal(self, centres: Tensor) -> Tensor:
        """Draw an integer from a discrete Gaussian around each of the float64 centres."""
        offsets, drawn = torch.arange(-DISCRETE_REACH, DISCRETE_REACH + 1), []
        for part in centres.flatten().split(CHUNK // len(offsets)):
            nearest = part.round()
            distances = (offsets - (part - nearest)[:, None]) / DISCRETE_DEVIATION
            below = (-distances.square() / 2).softmax(1).cumsum(1)[:, :-1]
            bits = np.frombuffer(self._cipher.update(bytes(8 * len(part))), np.uint64) >> 11
            uniform = torch.from_numpy((bits + 0.5) * 2.0**-53)
            drawn.append(nearest.long() + offsets[(below < uniform[:, None]).sum(1)])
        return torch.cat(drawn).view(centres.shape)

    def _box_muller(self, out: Tensor, deviation: float) -> None:
        """The radius takes 63 bits, as the usual 24 would cut the tails at 5.8σ, and ours reach
        9.3σ. The sine is left unused: with both of a pair, the draws could be recovered."""
        count = len(out)
        self._cipher.update_into(self._zeros[: count * BYTES_PER_NORMAL], self._buffer)
        wide = torch.frombuffer(self._buffer, dtype=torch.int64, count=count)
        narrow = torch.frombuffer(self._buffer, dtype=torch.int32, count=count, offset=8 * count)
        out.copy_(wide).abs_().add_(0.5).mul_(2.0**-63).log_().mul_(-2).sqrt_()
        out.mul_(narrow.float().mul_(math.pi * 2.0**-31).cos_()).mul_(deviation)
