"""The processes that train one model together. Each takes a part of every batch."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Team:
    rank: int
    size: int

    @classmethod
    def current(cls) -> "Team":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else ALONE

    @property
    def leads(self) -> bool:
        """The leader alone samples, adds noise, and writes."""
        return self.rank == 0

    def part(self, items: np.ndarray) -> np.ndarray:
        return items[self.rank :: self.size]

    def leaders(self, numbers: np.ndarray | None) -> np.ndarray:
        """The leader's whole numbers, on every rank."""
        shared = torch.zeros(0, dtype=torch.int64) if numbers is None else torch.tensor(numbers)
        if self.size > 1:
            dist.broadcast(count := torch.tensor(len(shared)), 0)
            dist.broadcast(shared := shared.long().resize_(int(count)), 0)
        return shared.numpy()

    def leaders_text(self, text: str = "") -> str:
        """PyTorch's own way to send an object is a pickle."""
        numbers = self.leaders(np.frombuffer(text.encode(), np.uint8) if self.leads else None)
        return numbers.astype(np.uint8).tobytes().decode()

    def take_leaders(self, tensors: Iterable[Tensor]) -> None:
        """Each becomes the leader's."""
        if self.size > 1:
            for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in tensors]:
                work.wait()

    def dismiss(self) -> None:
        """The leader goes on alone. If it fails instead, the others find it gone."""
        if self.size > 1:
            self.leaders_text("")
            dist.destroy_process_group()

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """Each becomes its sum over the ranks."""
        if self.size > 1:
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()


ALONE = Team(0, 1)
