"""Sending requests to clients, and recording what their replies tell of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from flwr.serverapp import Grid

from fedsyn.data.stores import data_folder
from fedsyn.protocol.messages import (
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
from fedsyn.protocol.scored_texts import without_scored
from fedsyn.runs.budgets import most_epsilon, opening_epsilon
from fedsyn.runs.embedding_cache import new_key
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.runtime.devices import GPU_FOR_CLIENTS
from fedsyn.server.client_info import ClientInfo, at_the_start
from fedsyn.server.dropouts import DropoutTracker
from fedsyn.server.progress import Progress
from fedsyn.server.transport import Failure, Transport, Watch
from fedsyn.server.validation import ReplyValidator, accept_any
from fedsyn.utils.errors import RunError

Work = Callable[[ClientInfo], int]  # how much a client adds to an exchange's progress


class Messenger:
    """It numbers the requests, and tracks the version of each client's model."""

    def __init__(self, grid: Grid, plan: Plan, folder: RunFolder, progress: Progress) -> None:
        self.config, settings = plan.config, plan.config.clients
        unspent = opening_epsilon(plan.config)
        self.all = [at_the_start(plan, id, unspent) for id in range(len(plan.dataset.sizes))]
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
        self._keep_texts = plan.strategy.clients_distil(plan.settings)
        self._audited = plan.dataset.canary_set and plan.dataset.canary_set.client
        self.used_up = False  # whether a client has had too little ε left for a request
        self.turn = 0
        self._queued: dict[int, list[Request]] = defaultdict(list)
        self._repeats: Counter[tuple[int, str]] = Counter()
        self.settle()

    def reject(self, client: ClientInfo, kind: str, problem: str) -> None:
        """Count a reply as missing, for a fault that shows only when its sender is known."""
        self._miss(client, Failure(f"sent a bad reply to `{action_of(kind)}`: {problem}."))

    def next_request(self, action: str) -> str:
        """Return an id that is unique in the run, and the same whenever the round is repeated."""
        self._repeats[self.progress.round, action] += 1
        return request_id(self.progress.round, action, self._repeats[self.progress.round, action])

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
            for client, reply in self.deliver(members, batches, phase.heartbeat, validator, work):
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
            earlier, scored = self._queued.pop(client.id, []), self._scored.get(client.id)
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
                scored=scored.header.key if scored else "",
            )
            sent = without_scored(body, scored.body) if scored and kind == "train.distil" else body
            batches.append(RequestBatch([*earlier, Request(header, sent)], client.node))
        return batches

    def deliver(
        self,
        members: Sequence[ClientInfo],
        batches: Sequence[RequestBatch],
        waiting: Callable[[], None],
        validator: ReplyValidator = accept_any,
        work: Work = lambda client: 1,
    ) -> Iterator[tuple[ClientInfo, Reply]]:
        watch = Watch(
            lambda position, failure: self._miss(members[position], failure),
            waiting,
            lambda position: self.dropouts.is_needed(members[position].id),
            validator,
        )
        replies = self.transport.exchange(batches, watch, list(map(work, members)))
        for client, batch, reply in zip(members, batches, replies, strict=True):
            if reply:
                for header in (request.header for request in batch.requests):
                    if header.kind.startswith("train"):
                        client.version, client.scores = header.key, {}
                if batch.header.kind == "query.score" and self._keep_texts:
                    self._scored[client.id] = batch.requests[-1]
                if reply.usage:
                    self._record(client, reply.usage)
                yield client, reply

    def settle(self) -> None:
        """The present state is in a checkpoint, so clients may drop what led to it."""
        self._kept, self.settled = [client.version for client in self.all], self.turn
        self._scored: dict[int, Request] = {}  # the last texts that each has scored since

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
