"""Secret random bytes: AES-256 in counter mode, of which each byte is handed out once."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from fedsyn.runtime.arithmetic import to_device

CPU = torch.device("cpu")
SPARE = 16  # `update_into` wants room for one more block than it writes.
MOST_AHEAD = 2**31 - SPARE  # These bytes are pinned, so the system cannot swap them out.
ZEROS = memoryview(bytes(2**23))


class KeyStream:
    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self._ahead: Future[Tensor] | None = None
        self._taken = 0  # of the bytes that were made ahead

    def make_ahead(self, size: int, device: torch.device) -> None:
        """Make the next bytes in a thread. This changes when they are made, and no byte."""
        if size and not self._ahead:
            thread, buffer = ThreadPoolExecutor(1), _buffer(min(size, MOST_AHEAD), device)
            self._ahead, self._taken = thread.submit(self._fill, buffer), 0
            thread.shutdown(wait=False)

    def read(self, size: int, device: torch.device = CPU) -> Tensor:
        """Return the next bytes in a new tensor."""
        if not self._ahead:
            return to_device(self._fill(_buffer(size, device)), device)
        left = self._ahead.result()[self._taken :]
        early = left[:size].to(device, non_blocking=True, copy=True)
        self._taken += len(early)
        if len(early) == len(left):
            self._ahead = None
        if len(early) == size:
            return early
        return torch.cat([early, self.read(size - len(early), device)])

    def _fill(self, buffer: Tensor) -> Tensor:
        target = buffer.numpy().data
        size = len(target) - SPARE
        for start in range(0, size, len(ZEROS)):
            self._cipher.update_into(ZEROS[: size - start], target[start:])
        return buffer[:size]


def _buffer(size: int, device: torch.device) -> Tensor:
    return torch.empty(size + SPARE, dtype=torch.uint8, pin_memory=device.type == "cuda")
