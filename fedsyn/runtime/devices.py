"""Where tensors live, in which precision, and on how many threads."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fedsyn.utils.errors import InputError, RunError

GPU_FOR_CLIENTS = (
    "Under `flwr run`, clients see a GPU only with "
    '--federation-config "client-resources-num-gpus=1".'
)
_EARLIER_PEAKS: dict[torch.device, int] = {}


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
        if device == "cuda":
            # cuDNN's attention builds a plan for each new shape, and nearly every batch has one.
            torch.backends.cuda.enable_cudnn_sdp(False)
            # Otherwise float32 convolutions round to TF32, which is too coarse for ghost clipping.
            torch.backends.cudnn.allow_tf32 = False
        return cls(torch.device(device), getattr(torch, precision))

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def name(self) -> str:
        on_gpu = self.device.type == "cuda"
        return f"cuda ({torch.cuda.get_device_name(self.device)})" if on_gpu else "cpu"

    def reset_peak_memory(self) -> None:
        if self.device.type == "cuda" and torch.cuda.is_initialized():
            _EARLIER_PEAKS[self.device] = self.peak_memory(ever=True)
            torch.cuda.reset_peak_memory_stats(self.device)

    def peak_memory(self, ever: bool = False) -> int:
        """Return the GPU's peak bytes since the last reset or, on a CPU, the process's peak."""
        if self.device.type == "cuda":
            earlier = _EARLIER_PEAKS.get(self.device, 0) if ever else 0
            return max(earlier, torch.cuda.max_memory_allocated(self.device))
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def release_memory(self) -> None:
        """Hand PyTorch's cached GPU memory back, for the other processes on that GPU."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def seed(self, seed: int) -> None:
        """On a CPU, avoid `torch.manual_seed`, which formats a stack trace per unused device."""
        (torch.default_generator if self.device.type == "cpu" else torch).manual_seed(seed)

    def autocast(self) -> torch.autocast:
        """Lower the precision of the arithmetic while the weights stay in float32."""
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


@contextmanager
def explaining_memory(activity: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # PyTorch has a class only for its own GPU allocator's failure.
        signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
        says_so = any(sign in str(error) for sign in signs)
        if says_so or isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise RunError(f"Out of memory while {activity}. {advice}.") from error
        raise


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Sums round differently on another number of threads, so every engine sets the same one."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
