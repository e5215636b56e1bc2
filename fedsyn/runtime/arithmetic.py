"""Making a model's computation fast: matrix kernels, thread pools and copies to the GPU."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedsyn.runtime.devices import torch_threads

MAX_SHARDS = 4  # More threads would wait for the GIL.
TRACE = "FEDSYN_TRACE"  # It names a file that logs when each computation starts and ends.
SAME_KERNELS = "FEDSYN_SAME_KERNELS"  # If it is set, no maker's processors get other kernels.

A = TypeVar("A")
B = TypeVar("B")


@contextmanager
def fast_arithmetic(device: torch.device) -> Iterator[None]:
    began = time.time()
    with _through_onednn() if device.type == "cpu" and _mkl_is_slow() else nullcontext():
        yield
    if trace := os.environ.get(TRACE):
        with Path(trace).open("a") as file:
            file.write(f"{began} {time.time()}\n")


def shard_count(device: torch.device) -> int:
    """Return the number of parts into which a batch is best split."""
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    return max(shards for shards in range(1, MAX_SHARDS + 1) if threads % shards == 0)


def parallel_map(work: Callable[[A], B], parts: Sequence[A], shards: int) -> list[B]:
    """Run parts on separate threads, since threads that share one matmul wait for each other."""
    if shards == 1:
        return list(map(work, parts))
    with _pool(shards, torch.get_num_threads() // shards) as pool:
        return list(pool.map(work, parts))


def backward_in_turn(losses: Iterable[Tensor], overlap: bool) -> None:
    """Backpropagate each loss. With `overlap`, half of the threads compute the next meanwhile.

    Random numbers are still drawn, and gradients added up, in the losses' order.
    """
    if not overlap:
        for loss in losses:
            loss.backward()
        return
    with _pool(1, torch.get_num_threads() // 2) as pool:
        running: Future[None] = pool.submit(lambda: None)
        for loss in losses:
            running.result()
            running = pool.submit(loss.backward)
        running.result()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from unpinned memory would make the host wait for all that the GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def cpu_capabilities() -> dict[str, Any]:
    """Older versions of PyTorch tell none."""
    return getattr(torch.cpu, "get_capabilities", dict)()


@contextmanager
def _pool(workers: int, threads: int) -> Iterator[ThreadPoolExecutor]:
    """Each worker, and the caller too, computes on that many threads."""
    with torch_threads(threads):
        pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads,))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def _mkl_is_slow() -> bool:
    """On AMD's processors with AVX-512, MKL multiplies matrices at half of oneDNN's speed."""
    if os.environ.get(SAME_KERNELS):
        return False
    cpu = cpu_capabilities()
    return "AMD" in cpu.get("cpu_name", "") and cpu["avx512_bf16"] and not cpu["amx_tile"]


@contextmanager
def _through_onednn() -> Iterator[None]:
    """PyTorch uses oneDNN for float32 only if bfloat16 is allowed, but only AMX really rounds."""
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernel's matmuls are too small for oneDNN.
            yield
    finally:
        products.fp32_precision = before
