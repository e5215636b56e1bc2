"""What the speed benchmarks share."""

import time

import torch


def seconds(work):
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def hardware(compute):
    if compute.device.type == "cuda":
        return f"{torch.cuda.get_device_name()}, {compute.dtype}"
    return f"{torch.get_num_threads()} CPU threads"
