"""Where tensors live, in which precision, and on how many threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fedsyn.errors import InputError

GPU_FOR_CLIENTS = (
    "Under `flwr run`, clients see a GPU only with "
    '--federation-config "client-resources-num-gpus=1".'
)


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Compute":
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        elif device == "cuda" and not torch.cuda.is_available():
            raise InputError(
                'device is "cuda", but PyTorch sees no GPU in this process. Use device=auto, or '
                f"check the driver. {GPU_FOR_CLIENTS}"
            )
        if precision == "auto":
            native = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            precision = "bfloat16" if native else "float32"
        return cls(torch.device(device), getattr(torch, precision))

    def autocast(self) -> torch.autocast:
        """Lower the precision of the arithmetic while the weights stay in float32."""
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Sums round differently on another number of threads, so every engine sets the same one."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
