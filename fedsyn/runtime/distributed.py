"""The processes that train one model together. Each takes a part of every batch."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class ProcessGroup:
    rank: int
    size: int

    @classmethod
    def current(cls) -> "ProcessGroup":
        if not dist.is_initialized():
            return SINGLE_PROCESS
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_main(self) -> bool:
        """Only the main rank samples batches, adds noise and writes files."""
        return self.rank == 0

    def shard(self, items: np.ndarray) -> np.ndarray:
        return items[self.rank :: self.size]

    def broadcast(self, numbers: np.ndarray | None) -> np.ndarray:
        """Return the main rank's integers on every rank."""
        shared = torch.zeros(0, dtype=torch.int64) if numbers is None else torch.tensor(numbers)
        if self.size > 1:
            dist.broadcast(count := torch.tensor(len(shared)), 0)
            dist.broadcast(shared := shared.long().resize_(int(count)), 0)
        return shared.numpy()

    def broadcast_text(self, text: str = "") -> str:
        """Send the main rank's text as bytes, since PyTorch would pickle an object."""
        numbers = self.broadcast(np.frombuffer(text.encode(), np.uint8) if self.is_main else None)
        return numbers.astype(np.uint8).tobytes().decode()

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with the main rank's."""
        if self.size > 1:
            for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in tensors]:
                work.wait()

    def shut_down(self) -> None:
        """Tell the other ranks to stop. The main rank continues alone."""
        if self.size > 1:
            self.broadcast_text("")
            dist.destroy_process_group()

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with its sum over the ranks."""
        if self.size > 1:
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()


SINGLE_PROCESS = ProcessGroup(0, 1)
