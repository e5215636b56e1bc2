"""The runner of every study, and where its jobs run: on this machine or on a Ray cluster."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from fedsyn.config.schema import Config
from fedsyn.data.stores import DATA_FOLDER, data_folder
from fedsyn.launch.engines import Engine
from fedsyn.launch.start import run_here
from fedsyn.runtime.cluster import Cluster, check_nodes, cluster_address, joined
from fedsyn.runtime.placement import usable_cores, users_gpus
from fedsyn.studies.jobs import Job, Jobs
from fedsyn.utils.errors import InputError, cause_of


class Pool(ABC):
    size: int
    where: str

    def run(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Skip, resume or start each job, and yield it as it ends.

        The next job is taken only once there is room for it, so a sweep can propose it late.
        """
        running = 0
        for job in jobs:
            try:
                if not job.is_done():
                    job.prepare()
            except InputError as error:
                job.failure = str(error)
            if job.is_done() or job.failure:
                yield job
                continue
            self._start(job)
            running += 1
            if running == self.size:
                yield self._finish()
                running -= 1
        for _ in range(running):
            yield self._finish()

    def _finish(self) -> Job:
        (job := self._next_to_end()).discard_if_stale()
        return job

    @abstractmethod
    def _start(self, job: Job) -> None: ...

    @abstractmethod
    def _next_to_end(self) -> Job: ...


@contextmanager
def open_pool(
    jobs: Jobs, configs: Sequence[Config], engine: str, at_once: int | None
) -> Iterator[Pool]:
    """Leaving the context stops the jobs that are still running."""
    address = cluster_address()
    with ExitStack() as stack:
        if address and engine == "local":
            cluster = Cluster.at(address, alone=False)
            stack.enter_context(joined(cluster.address))
            check_nodes([jobs.out], [Path.cwd(), *jobs.inputs])
            yield ClusterPool(cluster, configs, at_once)
        else:
            places = local_places(configs, engine, at_once, users_gpus(), usable_cores())
            yield LocalPool(places, engine, stack)


def local_places(
    configs: Sequence[Config], engine: str, at_once: int | None, gpus: Sequence[str], cores: int
) -> list[dict[str, str]]:
    """Return an environment for each job that may run at the same time."""
    if engine == "ray" or any(config.gpus.is_set for config in configs):
        return [{}] * (at_once or 1)  # such a run uses the whole machine by itself
    if gpus and any(config.device != "cpu" for config in configs):
        places = range(at_once or len(gpus))
        return [{"CUDA_VISIBLE_DEVICES": gpus[place % len(gpus)]} for place in places]
    return [{}] * (at_once or cores // _threads(configs) or 1)


class InProcessPool(Pool):
    """Runs one job at a time as `fedsyn run` would, with its progress on the terminal."""

    def __init__(self, engine: Engine) -> None:
        self.size, self._engine = 1, engine

    def _start(self, job: Job) -> None:
        self._job = job
        print(f"\n{job.name}", flush=True)
        try:
            run_here(job.config, job.folder.path, self._engine, resume=job.folder.has_result())
        except Exception as error:
            job.failure = cause_of(error)

    def _next_to_end(self) -> Job:
        return self._job


class LocalPool(Pool):
    def __init__(self, places: list[dict[str, str]], engine: str, cleanup: ExitStack) -> None:
        self.size, self.where = len(places), "this machine"
        self._free, self._engine, self._cleanup = places, engine, cleanup
        self._running: dict[Any, tuple[Job, dict[str, str], ExitStack]] = {}

    def _start(self, job: Job) -> None:
        place, stack = self._free.pop(0), self._cleanup.enter_context(ExitStack())
        self._running[stack.enter_context(job.launch(self._engine, place))] = job, place, stack

    def _next_to_end(self) -> Job:
        while not (ended := [process for process in self._running if process.poll() is not None]):
            time.sleep(0.1)
        job, place, stack = self._running.pop(ended[0])
        stack.close()
        self._free.append(place)
        return job


class ClusterPool(Pool):
    """Each job is a task with a GPU of its own, if the cluster has any."""

    def __init__(self, cluster: Cluster, configs: Sequence[Config], at_once: int | None) -> None:
        import ray

        if any(config.gpus.is_set for config in configs):
            raise InputError(
                "On a Ray cluster each run gets one GPU, so leave out [gpus] and `placement`."
            )
        threads, devices = _threads(configs), {config.device for config in configs}
        gpus = int("cuda" in devices or ("auto" in devices and cluster.total("GPU") > 0))
        cluster.check_room(threads, bool(gpus))
        room = sum(
            int(min(node.get("CPU", 0) // threads, node.get("GPU", 0) if gpus else float("inf")))
            for node in cluster.nodes
        )
        self.size, self.where = min(at_once or room, room), "the Ray cluster"
        self._task = ray.remote(num_cpus=threads, num_gpus=gpus, max_retries=0)(_run_on_node)
        self._running: dict[Any, Job] = {}

    def _start(self, job: Job) -> None:
        env = {DATA_FOLDER: str(folder)} if (folder := data_folder()) else {}
        self._running[self._task.remote(job, Path.cwd(), env)] = job

    def _next_to_end(self) -> Job:
        import ray

        (ended,), _ = ray.wait(list(self._running))
        with suppress(ray.exceptions.RayError):  # a dead node fails only its own jobs
            ray.get(ended)
        return self._running.pop(ended)


def _run_on_node(job: Job, working_directory: Path, env: dict[str, str]) -> None:
    os.chdir(working_directory)  # a plug-in may be there
    with job.launch("local", env) as process:
        process.wait()


def _threads(configs: Sequence[Config]) -> int:
    return max(config.clients.threads for config in configs)
