"""What the speed benchmarks share."""

import os
import platform
import time
from statistics import median

import torch

from fedsyn.runtime.arithmetic import SAME_KERNELS, cpu_capabilities

# No ratio may rest on a switch that helps one maker's processors alone. Child processes inherit it.
os.environ.setdefault(SAME_KERNELS, "1")


def seconds(work):
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def median_ratio(sides, unit, turns):
    """Two sides, each (amount, work) by name, take turns. The second's rate over the first's."""
    ratios = []
    for _ in range(turns):
        rates = {name: amount / seconds(work) for name, (amount, work) in sides.items()}
        first, second = rates.values()
        ratios.append(second / first)
        shown = ", ".join(f"{name} {rate:.4g} {unit}/s" for name, rate in rates.items())
        print(f"{shown}: {ratios[-1]:.2f}×", flush=True)
    return median(ratios)


def hardware(compute=None):
    if compute and compute.device.type == "cuda":
        return f"{torch.cuda.get_device_name()}, {compute.dtype}"
    name = cpu_capabilities().get("cpu_name", platform.machine())
    vectors = torch.backends.cpu.get_cpu_capability()
    switch = "off" if os.environ[SAME_KERNELS] else "allowed"
    return f"{name} ({vectors}), {torch.get_num_threads()} threads, the switch for AMD {switch}"
