"""What surrounds every model's computation: the quickest arithmetic, and a clock."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

TRACE = "FEDSYN_TRACE"  # names a file that gets the start and the end of each computation


@contextmanager
def computing(device: torch.device) -> Iterator[None]:
    began = time.time()
    with _through_onednn() if device.type == "cpu" and _mkl_is_slow() else nullcontext():
        yield
    if trace := os.environ.get(TRACE):
        with Path(trace).open("a") as file:
            file.write(f"{began} {time.time()}\n")


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from unpinned memory would make the host wait for all that the GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _mkl_is_slow() -> bool:
    """On AMD's processors with AVX-512 it multiplies matrices at half of oneDNN's speed."""
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in cpu.get("cpu_name", "") and cpu["avx512_bf16"] and not cpu["amx_tile"]


@contextmanager
def _through_onednn() -> Iterator[None]:
    """PyTorch hands it float32 only if it may round that to bfloat16. It does so on AMX alone."""
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernel's products are too small for oneDNN
            yield
    finally:
        products.fp32_precision = before
