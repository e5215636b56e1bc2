"""The server's handle on its clients."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from flwr.serverapp import Grid

from fedsyn.data.stores import data_folder
from fedsyn.privacy.client_level import PrivateMean
from fedsyn.problems import Scores, problem_of
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.protocol.messages import (
    PRETRAINED,
    Body,
    Payload,
    Reply,
    Request,
    RequestBatch,
    RequestHeader,
    Usage,
    action_of,
    key_of,
    request_id,
)
from fedsyn.runs.budgets import most_epsilon, opening_epsilon, shares_noise
from fedsyn.runs.embedding_cache import new_key
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.runtime.cluster import cluster_address
from fedsyn.runtime.devices import GPU_FOR_CLIENTS
from fedsyn.runtime.placement import generates_apart
from fedsyn.server.client_sampler import PoissonClientSampler
from fedsyn.server.cohort import Cohort
from fedsyn.server.dropouts import DropoutTracker
from fedsyn.server.outliers import Finding, outliers_by_score
from fedsyn.server.progress import Progress
from fedsyn.server.transport import Failure, Transport, Watch
from fedsyn.server.validation import (
    ReplyValidator,
    accept_any,
    expect_held_out,
    expect_score,
    expect_scores,
)
from fedsyn.training.averaging import Weights
from fedsyn.utils.errors import RunError
from fedsyn.utils.seeds import random_stream

Work = Callable[["ClientInfo"], int]  # how much a client adds to an exchange's progress

MAX_WEIGHT = 10  # a site counts for at most so many times the rows of all the others


@dataclass
class ClientInfo:
    id: int
    model: str
    examples: int  # in a private run, its size as disclosed
    epsilon: float | None  # spent so far, by its own ledger
    version: str = PRETRAINED
    scores: Scores = field(default_factory=dict)  # of this version; empty until it is evaluated
    alone: float | None = None  # its main score before it learnt from anyone, if that was measured
    device: str | None = None
    peak_memory: int | None = None
    node: int | None = None  # a site's
    reserved: float | None = None  # the ε that a site has set aside for the run
    own_noise: float | None = None  # its ε without the others' shares of the noise
    is_outlier: bool = False  # whether it has disagreed with the others in any round
    joined: int = 1  # the round; until then it has no `examples`
    withdrawn: int | None = None  # the first round without it
    sums_from: str | None = None  # the earlier run whose one-shot sums stand for it

    def takes_part_in(self, round: int) -> bool:
        is_member = self.joined <= round < (self.withdrawn or math.inf)
        return bool(self.examples) and is_member and not self.sums_from

    @property
    def name(self) -> str:
        return f"Client {self.id} ({self.model})"


class Clients:
    """All of a run's clients. One without rows takes no part: it has no model and no score."""

    def __init__(self, grid: Grid, plan: Plan, folder: RunFolder, progress: Progress) -> None:
        self.config, settings = plan.config, plan.config.clients
        self.classes, self.metric = len(plan.task.label_names), plan.task.metric
        self.problem, self._test_rows = problem_of(plan.task), len(plan.task.test)
        self.shares_noise = shares_noise(plan.config)
        unspent = opening_epsilon(plan.config)
        self.all = [_at_the_start(plan, id, unspent) for id in range(len(plan.dataset.sizes))]
        self._earlier_rounds = plan.earlier_rounds
        self.transport = Transport(grid, settings.timeout, settings.at_once)
        self.dropouts = DropoutTracker(settings.min_replies, progress.say)
        self.progress, self.folder = progress, folder
        self.common = RequestHeader(folder.read_result()["run_id"], "query", cache_key=new_key())
        if not self.transport.deployed:
            self.common = replace(
                self.common,
                folder=str(folder.path),
                fingerprint="" if plan.config.protects_own_rows else plan.dataset.fingerprint,
                data_folder=str(data_folder() or ""),
            )
        self._protected = plan.strategy.spec.is_client_level_dp
        self._expects_gpu = plan.compute.device.type == "cuda" and not self.transport.deployed
        self._audited = plan.dataset.canary_set and plan.dataset.canary_set.client
        has_workers = not (self.transport.deployed or isinstance(grid, LocalGrid))
        self.work_apart = has_workers and bool(cluster_address() or generates_apart(plan.config))
        self.head: Callable[[], Weights] = dict  # what their models need beside the trained weights
        self.used_up = False  # whether a client has had too little ε left for a request
        self.turn = 0
        self._queued: dict[int, list[Request]] = defaultdict(list)
        self._repeats: Counter[tuple[int, str]] = Counter()
        self.settle()

    @property
    def members(self) -> list[ClientInfo]:
        return [client for client in self.all if client.examples and not client.withdrawn]

    @property
    def active(self) -> list[ClientInfo]:
        """The members that can be asked."""
        return [client for client in self.members if not client.sums_from]

    def weight_of(self, client: ClientInfo) -> int:
        """Return the rows that it counts for in a mean. A site's size is only its own word.

        A simulation of `data.sites` does the same, so that it gives its deployment's numbers.
        """
        if not (self.transport.deployed or self.config.data.sites):
            return client.examples
        most = MAX_WEIGHT * sum(other.examples for other in self.members if other.id != client.id)
        if not 0 < most < client.examples:
            return client.examples
        self.progress.note(
            f"Client {client.id} declares over {MAX_WEIGHT} times the rows of all the others, and "
            f"counts as {MAX_WEIGHT} times in a mean."
        )
        return most

    def point_out(self, findings: Iterable[Finding]) -> None:
        for id, how in findings:
            self.all[id].is_outlier = True
            self.progress.note(f"Client {id} disagrees with the others: {how}.")

    def reject(self, client: ClientInfo, kind: str, problem: str) -> None:
        """Count a reply as missing, for a fault that shows only when its sender is known."""
        self._miss(client, Failure(f"sent a bad reply to `{action_of(kind)}`: {problem}."))

    def next_request(self, action: str) -> str:
        """Return an id that is unique in the run, and the same whenever the round is repeated."""
        self._repeats[self.progress.round, action] += 1
        return request_id(self.progress.round, action, self._repeats[self.progress.round, action])

    def sample(self, round_number: int) -> Cohort:
        """Sample max(ceil(C·K), 1) of the K clients with rows, the same for every strategy."""
        return self._cohort(self._drawn(round_number))

    def rounds_drawn(self) -> dict[str, list[int]]:
        """Return the rounds in which each client is sampled, by its id."""
        rounds = defaultdict(list)
        for number in range(1, self.config.rounds + 1):
            for client in self._drawn(number):
                rounds[str(client.id)].append(number)
        return dict(rounds)

    def _drawn(self, round_number: int) -> list[ClientInfo]:
        active = [client for client in self.all if client.takes_part_in(round_number)]
        # Rounded first, because 0.07 × 100 is a little over 7 in floating point.
        size = max(math.ceil(round(self.config.clients.fraction * len(active), 9)), 1)
        random = random_stream(self.config.seed, "sample", self._earlier_rounds + round_number)
        order = random.permutation(len(active))
        return [active[index] for index in sorted(order[:size])]

    def everyone(self) -> Cohort:
        return self._cohort(self.active)

    def mean_update(self, weights: Weights, mechanism: PrivateMean) -> Weights:
        """Return the noisy mean update of a secret sample of clients that train from `weights`."""
        if not self._protected:
            raise RunError("`mean_update` needs a Spec with the setting 'client-level-dp'.")
        return PoissonClientSampler(self, weights).mean_update(mechanism)

    def evaluate(self) -> None:
        """Score the clients whose models have changed on the task's test sets."""
        stale = [client for client in self.active if not client.scores or self._queued[client.id]]
        validator = expect_scores(self.metric)
        for client, reply in self.ask("evaluate", stale, Payload(), validator=validator):
            client.scores = reply.values
        self.point_out(outliers_by_score(self.active, self._test_rows))

    def score_alone(self, kind: str, members: Sequence[ClientInfo], payload: Payload) -> None:
        for client, reply in self._ask_aside(kind, members, payload, expect_score(self.metric)):
            client.alone = reply.values["score"]

    def score_held_out(self, final: Payload) -> dict[str, dict[str, Scores]]:
        """Have each simulated client score the final models on its own held-out rows."""
        validator = expect_held_out(self.metric)
        replies = self._ask_aside("query.held_out", self.active, final, validator)
        return {str(client.id): reply.values for client, reply in replies if reply.values}

    def _ask_aside(
        self, kind: str, members: Sequence[ClientInfo], payload: Payload, validator: ReplyValidator
    ) -> list[tuple[ClientInfo, Payload]]:
        """Baselines are no part of the strategy, so their traffic and dropouts do not count."""
        self.flush()
        members, transport = self.present(members), self.transport
        traffic = transport.bytes_up, transport.bytes_down
        dropouts, self.dropouts = self.dropouts, DropoutTracker(0, self.progress.say)
        replies = list(self.ask(kind, members, payload, validator=validator))
        (transport.bytes_up, transport.bytes_down), self.dropouts = traffic, dropouts
        return replies

    def export(self, as_global: bool = False) -> None:
        """Have each client save its model in transformers' format."""
        self.dropouts.minimum = None  # a client that fails now would lose its model
        list(self.ask("query.export", self.active, Payload({"as_global": as_global})))

    def ask(
        self,
        kind: str,
        members: Sequence[ClientInfo],
        payload: Payload,
        work: Work = lambda client: 1,
        unit: str = "clients",
        validator: ReplyValidator = accept_any,
    ) -> Iterator[tuple[ClientInfo, Payload]]:
        """Run one exchange, and yield the replies in the order of the clients' ids."""
        self._check_unprotected()
        members = self.present(members)
        with self.progress.phase(action_of(kind), sum(map(work, members)), unit) as phase:
            batches = self.batches(kind, members, payload, self.next_request(action_of(kind)))
            for client, reply in self.deliver(members, batches, phase.heartbeat, validator):
                phase.advance(work(client))
                if client.id == self._audited and kind == "query.score":
                    logits = reply.payload.tensors["logits"].tolist()
                    self.folder.add_overheard({"texts": payload.values["texts"], "logits": logits})
                yield client, reply.payload

    def tell(
        self, kind: str, members: Sequence[ClientInfo], payload: Payload, work: Work, unit: str
    ) -> None:
        """Send a request that needs no reply. A site gets it with the next one that does."""
        if not self.transport.deployed:
            list(self.ask(kind, members, payload, work, unit))
            return
        self._check_unprotected()
        request = self.next_request(action_of(kind))
        for batch in self.batches(kind, self.present(members), payload, request):
            self._queued[batch.header.client] = list(batch.requests)

    def flush(self) -> None:
        """Send the requests that are still queued."""
        if members := [client for client in self.all if self._queued.get(client.id)]:
            with self.progress.phase("update", len(members), "clients") as phase:
                batches = [
                    RequestBatch(self._queued.pop(client.id), client.node) for client in members
                ]
                for _ in self.deliver(members, batches, phase.heartbeat):
                    phase.advance(1)

    def present(self, members: Sequence[ClientInfo]) -> list[ClientInfo]:
        return [client for client in members if client.id not in self.dropouts.missing]

    def batches(
        self, kind: str, members: Sequence[ClientInfo], payload: Payload, request: str
    ) -> list[RequestBatch]:
        """Build each member's next message, which includes its queued requests."""
        self.turn += 1
        body, batches = Body.of(payload), []
        for client in members:
            earlier = self._queued.pop(client.id, [])
            version = earlier[-1].header.key if earlier else client.version
            header = replace(
                self.common,
                kind=kind,
                client=client.id,
                request=request,
                round=self.progress.round,
                version=version,
                key=key_of(self.turn, kind, request, version, body),
                kept=self._kept[client.id],
                settled=self.settled,
            )
            batches.append(RequestBatch([*earlier, Request(header, body)], client.node))
        return batches

    def deliver(
        self,
        members: Sequence[ClientInfo],
        batches: Sequence[RequestBatch],
        waiting: Callable[[], None],
        validator: ReplyValidator = accept_any,
    ) -> Iterator[tuple[ClientInfo, Reply]]:
        watch = Watch(
            lambda position, failure: self._miss(members[position], failure),
            waiting,
            lambda position: self.dropouts.is_needed(members[position].id),
            validator,
        )
        replies = self.transport.exchange(batches, watch)
        for client, batch, reply in zip(members, batches, replies, strict=True):
            if reply:
                for header in (request.header for request in batch.requests):
                    if header.kind.startswith("train"):
                        client.version, client.scores = header.key, {}
                if reply.usage:
                    self._record(client, reply.usage)
                yield client, reply

    def settle(self) -> None:
        """The present state is in a checkpoint, so clients may drop what led to it."""
        self._kept, self.settled = [client.version for client in self.all], self.turn

    def state_dict(self) -> dict[str, Any]:
        traffic = self.transport.bytes_up, self.transport.bytes_down
        return {"all": list(map(asdict, self.all)), "turn": self.turn, "traffic": traffic}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.all, self.turn = [ClientInfo(**client) for client in state["all"]], state["turn"]
        self.transport.bytes_up, self.transport.bytes_down = state["traffic"]
        self.settle()

    def assume_spent(self, client: ClientInfo) -> None:
        """A client that has not answered may have trained all the same, so assume the most."""
        if client.epsilon is not None and not self._protected:
            most = client.reserved or most_epsilon(self.config, client.id, client.examples)
            client.epsilon = max(client.epsilon, most)

    def _cohort(self, members: list[ClientInfo]) -> Cohort:
        self.dropouts.expect(client.id for client in members)
        return Cohort(self, members)

    def _check_unprotected(self) -> None:
        if self._protected:
            raise RunError("Under client-level DP, use `mean_update` alone.")

    def _miss(self, client: ClientInfo, failure: Failure) -> None:
        if failure.fatal:
            raise RunError(f"{client.name} {failure.words}")
        self.dropouts.miss(client.id, f"{client.name} {failure.words}")
        self._queued.pop(client.id, None)
        self.assume_spent(client)

    def _record(self, client: ClientInfo, usage: Usage) -> None:
        client.device = usage.device
        client.epsilon = client.epsilon if usage.epsilon is None else usage.epsilon
        client.own_noise = usage.own_noise
        client.peak_memory = usage.peak_memory and max(client.peak_memory or 0, usage.peak_memory)
        if usage.used_up:
            self.used_up = True
            self.progress.note(
                f"{client.name} left its rows unused in round {self.progress.round}: work that was "
                "lost and done again has used up its ε."
            )
        if usage.one_at_a_time:
            self.progress.note(
                f"DP-SGD trains {client.model} one example at a time, which is slow but costs no "
                "more ε, since ghost clipping does not fit its layers or the strategy's loss."
            )
        if self._expects_gpu and usage.device == "cpu":
            self._expects_gpu = False
            self.progress.say(
                f"Note: the server has a GPU, but clients run on the CPU. {GPU_FOR_CLIENTS}"
            )


def _at_the_start(plan: Plan, id: int, unspent: float | None) -> ClientInfo:
    size = plan.dataset.sizes[id] if plan.config.membership.is_due(id, 1) else 0
    spent = plan.extension.spent.get(id) if plan.extension else None
    client = ClientInfo(
        id, plan.model_name(id), size, max(spent, unspent or 0) if spent else unspent
    )
    if kept := plan.kept_sums.get(id):
        return replace(client, examples=kept["examples"], epsilon=spent, sums_from=kept["run"])
    return client
