"""Assigning GPUs and cores to the generator, the server and the clients."""

import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fedsyn.config.schema import Config
from fedsyn.runtime.arithmetic import shard_count
from fedsyn.runtime.devices import Compute
from fedsyn.utils.errors import InputError, listing

# Ray hands out the first GPUs that it sees, so an engine lists the clients' first. This variable
# keeps the order in which the user saw them, to which the config's numbers refer.
USERS_GPUS = "FEDSYN_GPUS"
VLLM_MEMORY_ALONE = 0.9  # A run's plan lowers this on a GPU that vLLM shares.


@dataclass(frozen=True)
class Placement:
    """GPUs are named as in CUDA_VISIBLE_DEVICES. On a CPU the lists are empty."""

    server: Compute  # It holds the global model and, with vLLM, the generator's trainer.
    generator: Compute  # It holds a generator that runs in the server's process.
    vllm_gpus: list[str]
    vllm_memory: float
    client_gpus: list[str]

    @classmethod
    def of(cls, config: Config) -> "Placement":
        gpus = config.gpus
        if gpus.is_set and config.device == "cpu":
            raise InputError('device is "cpu", but [gpus] places the run on GPUs; remove one.')
        if gpus.is_set and not torch.cuda.is_available():
            raise InputError(
                "[gpus] places the run on GPUs, but PyTorch sees none. Check the driver, or leave "
                "out [gpus] and `placement`."
            )
        compute = Compute.choose(config.device, config.precision)
        if compute.device.type == "cpu":
            return cls(compute, compute, [], VLLM_MEMORY_ALONE, [])
        (server,) = _named("server", [_server_gpu(config)])
        generator = _named("generator", gpus.generator or [0])
        clients = _named("clients", gpus.clients) if gpus.clients else users_gpus()
        if len(generator) > 1 and config.generator.backend == "transformers":
            raise InputError(
                'Only generator.backend = "vllm" spans GPUs; list one in gpus.generator.'
            )
        memory = gpus.generator_memory or VLLM_MEMORY_ALONE
        return cls(_on(server, compute), _on(generator[0], compute), generator, memory, clients)

    def ray_environment(self) -> dict[str, str]:
        """Return the variables that make Ray give the clients their GPUs and no others."""
        if not self.client_gpus:
            return {}
        ordered = dict.fromkeys([*self.client_gpus, *users_gpus()])
        return {"CUDA_VISIBLE_DEVICES": ",".join(ordered), USERS_GPUS: ",".join(users_gpus())}


@dataclass(frozen=True)
class Workers:
    """The processes that run clients. Each runs one client at a time."""

    count: int
    per_gpu: int  # Ray fills one GPU with this many before it takes the next. It is 0 on a CPU.

    @classmethod
    def on(cls, config: Config, cores: int, gpus: int) -> "Workers":
        """Use `clients.at-once` workers, or else one per GPU, or as many as the cores allow."""
        count = min(_workers_wanted(config, cores, gpus), most_workers())
        return cls(count, math.ceil(count / gpus) if gpus else 0)

    @property
    def gpu_share(self) -> float:
        # Round the fraction down, since Flower keeps it in float32, where five times 0.2 exceeds 1.
        return 9_999 // self.per_gpu / 10_000 if self.per_gpu > 1 else float(self.per_gpu)

    def notes(self, config: Config, cores: int, gpus: int) -> Iterator[str]:
        """Tell where cores or GPUs stay idle."""
        if self.count < (wanted := _workers_wanted(config, cores, gpus)):
            yield f"Flower can keep {self.count} clients at work from this machine, not {wanted}."
        if self.per_gpu > 1 and (used := math.ceil(self.count / self.per_gpu)) < gpus:
            yield (
                f"Ray puts {self.per_gpu} clients on each GPU in turn, so they use {used} of "
                f"{gpus}. Make clients.at-once a multiple of {gpus} to use all."
            )


def most_workers() -> int:
    """Flower feeds each worker from a thread of a pool that has Python's default size."""
    return min(32, (getattr(os, "process_cpu_count", os.cpu_count)() or 1) + 4)


def _workers_wanted(config: Config, cores: int, gpus: int) -> int:
    clients = config.clients
    return min(clients.at_once or gpus or cores // clients.threads or 1, clients.count)


def generates_apart(config: Config) -> bool:
    """Tell whether the generator can run while clients train without slowing either."""
    placement, cores = Placement.of(config), usable_cores()
    if config.generator.backend == "openai" or config.generator.url:
        return True
    if placement.client_gpus:  # vLLM holds its GPU memory even when idle.
        shares_gpu = set(placement.vllm_gpus) & set(placement.client_gpus)
        return config.generator.backend == "vllm" or not shares_gpu
    threads = torch.get_num_threads()
    if config.clients.threads == 1 and shard_count(placement.generator.device) == threads:
        return config.generator.backend == "transformers"  # Single threads share cores well.
    busy = Workers.on(config, cores, 0).count * config.clients.threads
    return busy + threads <= cores


def client_compute(config: Config) -> Compute:
    """Ray shows a worker one GPU. In the server's own process, clients take their first."""
    # In bfloat16, a batch's shape changes every row's gradient, which DP-SGD cannot allow.
    needs_float32 = config.dp_guarantee and config.precision == "auto"
    precision = "float32" if needs_float32 else config.precision
    compute = Compute.choose("cuda" if config.gpus.clients else config.device, precision)
    if config.gpus.clients and torch.cuda.device_count() > 1:
        return _on(_named("clients", config.gpus.clients)[0], compute)
    return compute


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def usable_threads() -> int:
    """Count the cores that this process may use, up to OMP_NUM_THREADS."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(asked) if asked.isdecimal() and int(asked) else sys.maxsize, usable_cores())


def users_gpus() -> list[str]:
    listed = os.environ.get(USERS_GPUS)
    return listed.split(",") if listed else _visible_gpus()


def gpu_of(compute: Compute) -> str:
    return _visible_gpus()[compute.device.index or 0]


def gpu_memory(gpu: str) -> int:
    return torch.cuda.get_device_properties(_visible_gpus().index(gpu)).total_memory


def _server_gpu(config: Config) -> int:
    """By default, keep the generator's trained copy off the GPUs of the run's own vLLM."""
    if config.gpus.server is not None:
        return config.gpus.server
    has_own_vllm = config.generator.backend == "vllm" and not config.generator.url
    taken = (config.gpus.generator or [0]) if has_own_vllm else []
    return next((gpu for gpu in range(len(users_gpus())) if gpu not in taken), 0)


def _visible_gpus() -> list[str]:
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else map(str, range(count))
    return [name.strip() for name in names][:count]


def _named(role: str, numbers: list[int]) -> list[str]:
    names = users_gpus()
    if max(numbers) >= len(names):
        raise InputError(
            f"gpus.{role} names GPU {max(numbers)}, but PyTorch sees only "
            f"{listing(range(len(names)))}. Choose among those, or another `placement`."
        )
    return [names[number] for number in numbers]


def _on(gpu: str, compute: Compute) -> Compute:
    return replace(compute, device=torch.device("cuda", _visible_gpus().index(gpu)))
