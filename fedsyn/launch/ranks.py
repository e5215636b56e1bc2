"""One centralized run on the ranks that torchrun or Slurm has started.

Rank 0 runs the experiment and broadcasts each training request. The other ranks start from the same
saved state, take their part of each batch, and write nothing.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from fedsyn.client.handler import RequestHandler
from fedsyn.client.router import report_failure
from fedsyn.config.schema import Config
from fedsyn.protocol.messages import RequestHeader
from fedsyn.runtime.devices import torch_threads
from fedsyn.runtime.distributed import ProcessGroup
from fedsyn.strategy import find_strategy
from fedsyn.utils.errors import InputError, RunError


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    slurm_step: str | None = None

    @classmethod
    def of(cls, config: Config) -> "Launch | None":
        """Return None for a run of one process."""
        env, is_central = os.environ, find_strategy(config.strategy.name).spec.is_centralized
        if int(env.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in env:
            if not is_central:
                raise InputError(
                    f"{config.strategy.name} is federated, and Ray spreads its clients. Start it "
                    "without torchrun."
                )
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["LOCAL_RANK"]))
        # Only srun sets this one. In a batch script, SLURM_NTASKS counts tasks that never start.
        if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1 and is_central:
            rank, local = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
            step = (env.get(f"SLURM_{key}", "0") for key in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
            return cls(rank, tasks, local, ".".join(step))
        return None

    @contextmanager
    def joined(self, config: Config) -> Iterator[ProcessGroup]:
        if config.gpus.clients:
            raise InputError("Each rank takes a GPU of its own, so leave out gpus.clients.")
        on_gpus = config.device != "cpu" and torch.cuda.is_available()
        if on_gpus:  # Slurm may show each task its own GPU alone
            torch.cuda.set_device(self.local_rank % torch.cuda.device_count())
        # Slurm gives no rendezvous address, but the ranks share a disk in any case.
        meeting = Path(f".fedsyn-ranks-{self.slurm_step}").absolute()
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
            meeting.as_uri() if self.slurm_step else "env://",
            timedelta(seconds=config.clients.timeout),
            self.size,
            self.rank,
        )
        try:
            _check_agreement(process_group := ProcessGroup.current(), config)
            yield process_group
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


def follow(process_group: ProcessGroup, config: Config) -> None:
    """Serve rank 0's training requests until it shuts the process group down."""
    try:
        while request := process_group.broadcast_text():
            header, keep_optimizer, borrowed = json.loads(request)
            handler = RequestHandler(RequestHeader(**header))
            with torch_threads(handler.settings.threads):
                handler.train(keep_optimizer, [tuple(text) for text in borrowed], {})
    except Exception as error:
        cause = report_failure(error, private=config.dp_noise is not None)
        raise RunError(f"Rank {process_group.rank} stops: {cause} Rank 0 may say more.") from None


def _check_agreement(process_group: ProcessGroup, config: Config) -> None:
    digest = hashlib.sha256(config.model_dump_json().encode()).hexdigest()
    differing = torch.tensor([int(process_group.broadcast_text(digest) != digest)])
    process_group.all_reduce([differing])
    if differing:
        raise InputError(
            "These processes were started as one run, but with different configs. Give them the "
            "same, or start each by itself."
        )
