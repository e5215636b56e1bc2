"""The server's handle on its clients."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from flwr.serverapp import Grid

from fedsyn.data.builtin import data_folder
from fedsyn.devices import GPU_FOR_CLIENTS
from fedsyn.errors import RunError
from fedsyn.federation.cohort import Cohort
from fedsyn.federation.messages import Address, Payload, Usage
from fedsyn.federation.transport import Transport
from fedsyn.privacy.client_level import PrivateMean
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.runs.progress import Progress
from fedsyn.seeds import random_stream
from fedsyn.training.averaging import Weights
from fedsyn.training.metrics import Scores


@dataclass
class Client:
    id: int
    model: str
    examples: int  # in a private run, its size as disclosed
    epsilon: float | None  # spent so far, by its own ledger
    version: int = 0
    scores: Scores = field(default_factory=dict)  # of this version; empty until it is evaluated
    device: str | None = None
    peak_memory: int | None = None

    @property
    def name(self) -> str:
        return f"Client {self.id} ({self.model})"


class Clients:
    """All of a run's clients. One without rows takes no part: it has no model and no score."""

    def __init__(self, grid: Grid, plan: Plan, folder: RunFolder, progress: Progress) -> None:
        self.config = plan.config
        self.classes = len(plan.task.label_names)
        unspent = 0.0 if plan.config.guarantee else None
        self.all = [
            Client(id, self.config.clients.model_of(id).name, size, unspent)
            for id, size in enumerate(plan.holdings.sizes)
        ]
        self.active = [client for client in self.all if client.examples]
        settings = self.config.clients
        self.transport = Transport(
            grid, settings.timeout, lambda id: self.all[id].name, settings.at_once
        )
        self._run, self._folder = folder.read_result()["run_id"], str(folder.path)
        self._data = plan.holdings.fingerprint, str(data_folder() or "")
        self._progress = progress
        self._protected = plan.strategy.protects_whole_clients
        self._expects_gpu = plan.compute.device.type == "cuda"

    def sample(self, round_number: int) -> Cohort:
        """max(ceil(C·K), 1) of the K clients that have rows, the same for every strategy."""
        # Rounded first, because 0.07 × 100 is a little over 7 in floating point.
        size = max(math.ceil(round(self.config.clients.fraction * len(self.active), 9)), 1)
        order = random_stream(self.config.seed, "sample", round_number).permutation(
            len(self.active)
        )
        return Cohort(self, [self.active[index] for index in sorted(order[:size])])

    def everyone(self) -> Cohort:
        return Cohort(self, self.active)

    def mean_update(self, weights: Weights, mechanism: PrivateMean) -> Weights:
        """The noisy mean of what training from `weights` changes at a secret sample of clients."""
        if not self._protected:
            raise RunError("`mean_update` needs protects_whole_clients = True.")
        return mechanism(weights, partial(self._secret_updates, weights))

    def _secret_updates(self, weights: Weights, ids: Sequence[int]) -> Iterator[Weights]:
        """Without noise, so for the mechanism alone. Nothing is recorded of who they were.

        They keep no state, and the traffic that is counted is that of an average round.
        """
        request = Payload({"proximal": 0.0}, weights)
        settings = self.config.clients
        transport = Transport(
            self.transport.grid, settings.timeout, lambda _: "A client", settings.at_once
        )
        with self._progress.phase("train", 0, "clients") as phase:
            addresses = [self._address(self.all[id], phase.id) for id in ids]
            for reply, _ in transport.exchange("train", addresses, request, phase.watch):
                if reply.tensors:  # one without rows must not count as a short update
                    yield {name: reply.tensors[name] - tensor for name, tensor in weights.items()}
        size = sum(tensor.nbytes for tensor in weights.values())
        expected = round(settings.fraction * len(self.all) * size)
        self.transport.bytes_up += expected
        self.transport.bytes_down += expected

    def evaluate(self) -> None:
        """Score the clients whose models have changed on the task's test sets."""
        stale = [client for client in self.active if not client.scores]
        for client, reply in self.ask("evaluate", stale, Payload()):
            client.scores = reply.values

    def export(self, as_global: bool = False) -> None:
        """Have each client save its model in transformers' format."""
        list(self.ask("query.export", self.active, Payload({"as_global": as_global})))

    def ask(
        self,
        message_type: str,
        members: Sequence[Client],
        payload: Payload,
        work: Sequence[int] | None = None,
        unit: str = "clients",
    ) -> Iterator[tuple[Client, Payload]]:
        """One exchange, with replies in id order. `work` is each member's share of its progress."""
        work = work or [1] * len(members)
        if self._protected:
            raise RunError("Where whole clients are protected, use `mean_update` alone.")
        action = message_type.rpartition(".")[2]
        with self._progress.phase(action, sum(work), unit) as phase:
            addresses = [self._address(client, phase.id) for client in members]
            replies = self.transport.exchange(message_type, addresses, payload, phase.heartbeat)
            for client, share, (reply, usage) in zip(members, work, replies, strict=True):
                self._record(client, usage)
                if message_type.startswith("train"):
                    client.version += 1
                    client.scores = {}
                phase.advance(share)
                yield client, reply

    def _address(self, client: Client, request: str) -> Address:
        moment = client.version, request, self._progress.round, client.device is None
        return Address(self._run, self._folder, client.id, *moment, *self._data)

    def _record(self, client: Client, usage: Usage) -> None:
        client.device, client.epsilon = usage.device, usage.epsilon
        client.peak_memory = usage.peak_memory and max(client.peak_memory or 0, usage.peak_memory)
        if self._expects_gpu and usage.device == "cpu":
            self._expects_gpu = False
            self._progress.say(
                f"Note: the server has a GPU, but clients run on the CPU. {GPU_FOR_CLIENTS}"
            )
