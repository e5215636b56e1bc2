"""Carrying out a request once: a client commits model, ledger entry and reply together."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial

import torch

from fedsyn.client.attacks import forged
from fedsyn.client.store import Outcome
from fedsyn.client.worker import Worker, simulated_worker
from fedsyn.config.schema import ClientsConfig
from fedsyn.models.classifier import Classifier
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.ledger import Kind, Ledger
from fedsyn.protocol.messages import Body, Payload, RequestHeader, Usage
from fedsyn.protocol.scored_texts import COUNT, restore_scored
from fedsyn.runs.budgets import budget_of
from fedsyn.runtime.devices import explaining_memory, torch_threads
from fedsyn.runtime.distributed import ProcessGroup
from fedsyn.training.averaging import Weights
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import RunError
from fedsyn.utils.seeds import derive_seed

MEMORY_ADVICE = "Lower {batch}, clients.at-once or data.max-length"

Change = Callable[[Trainer], Payload | None]  # trains a model, and may return a reply


class Transaction:
    """One client while it handles one request. A deployed site passes its own worker."""

    def __init__(self, header: RequestHeader, worker: Worker | None = None) -> None:
        self.header = header
        self.worker = worker or simulated_worker(header)
        by_server = self.worker.strategy.spec.is_client_level_dp
        self.privacy = None if by_server else self.worker.config.dp_guarantee
        self.ledger = Ledger(self.worker.folder.ledger(header.client), self._planned)
        self.process_group = ProcessGroup.current()
        self.charge = partial(
            self.ledger.charge, run=header.run, request=header.request, pending=header.key
        )
        self.settings = self.worker.config.clients.settings_of(header.client)
        self.store = self.worker.store(header.client)
        self.seed = derive_seed(self.worker.config.seed, header.client, header.request)
        self.used_up = False

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Surround all the requests of a message, of which this is the first."""
        batch = "privacy.physical-batch-size" if self.privacy else "clients.batch-size"
        self.worker.compute.reset_peak_memory()
        with ExitStack() as stack:
            stack.callback(self.worker.compute.release_memory)
            if not self.worker.strategy.spec.is_client_level_dp:  # a file would show who took part
                stack.enter_context(self.store.alone())
                with self._spending():  # settles what a killed process stored, before any replay
                    if self.privacy:
                        self.ledger.check_not_older(self.store.ledger_entries())
                    self.store.prune(self.header, private=self.privacy is not None)
            stack.enter_context(torch_threads(self.settings.threads))
            stack.enter_context(explaining_memory("at work", MEMORY_ADVICE.format(batch=batch)))
            yield

    def read(self, body: Body) -> Payload:
        request = body.decode()
        if COUNT in request.values:
            restore_scored(request, self.store.read_texts(self.header.scored))
        return request

    def usage(self, used_up: bool) -> Usage:
        compute = self.worker.compute
        memory = None if self.worker.config.dp_guarantee else compute.peak_memory()
        is_slow = self.header.client in self.worker.one_at_a_time or None
        if not self.privacy:
            return Usage(compute.name, memory, one_at_a_time=is_slow)
        spent, own_noise = self.ledger.epsilon(), self.ledger.own_noise_epsilon()
        return Usage(compute.name, memory, spent, used_up, own_noise, is_slow)

    @property
    def classifier(self) -> Classifier:
        return self.worker.classifier(self.header.client, self.header.version)

    @cached_property
    def state(self) -> Weights:
        """What the strategy keeps at this client. It is stored with each version of the model."""
        version = self.header.version
        return self.store.read(version, ["state"]).state if version else {}

    def update(
        self,
        change: Change,
        settings: ClientsConfig,
        keep_optimizer: bool,
        overwrites: bool = False,
    ) -> Payload:
        """Take the model to its next version, once, however often the request is delivered."""
        client, version, key = self.header.client, self.header.version, self.header.key
        if self.store.has(key):
            stored = self.store.read(key, ["reply"])
            self.used_up = stored.values["used_up"]
            return Payload(stored.values.get("reply", {}), stored.reply)
        trainer = Trainer(self.worker.classifier(client, None if overwrites else version), settings)
        if keep_optimizer and version:
            trainer.load_optimizer_state(self.store.read(version, ["moments"]).moments)
        self.worker.mark(client, None)
        with self._spending():
            reply = change(trainer) or Payload()
            moments = trainer.optimizer_state() if keep_optimizer else {}
            state, sent = _copied(self.state), _copied(reply.tensors)
            values = {"reply": reply.values, **self._accounts()}
            if self.process_group.is_main:
                weights = trainer.classifier.weights()
                self.store.commit(key, Outcome(weights, moments, state, sent, values))
        self.worker.mark(client, key)
        return Payload(reply.values, sent)

    def once(self, answer: Callable[[], Payload]) -> Payload:
        """Compute the reply at the request's first delivery, and return the stored one later."""
        if not self.store.has(self.header.key):
            with self._spending():
                reply = answer() or Payload()
                values = {"reply": reply.values, **self._accounts()}
                self.store.commit(self.header.key, Outcome(reply.tensors, values=values))
        stored = self.store.read(self.header.key)
        self.used_up = stored.values["used_up"]
        return Payload(stored.values["reply"], self.as_sent(stored.tensors, {}))

    def as_sent(self, reply: Weights, start: Weights) -> Weights:
        """Return a reply's tensors, which only a simulated attacker changes."""
        attack = self.worker.config.attack
        is_forging = attack.kind_of(self.header.client) in ("scale", "random")
        return forged(reply, start, attack, self.seed) if is_forging else reply

    def budget(self) -> Budget:
        client = self.header.client
        return budget_of(self.worker.config, client, self.worker.dataset.sizes[client])

    def may_train(self) -> bool:
        """Say whether enough ε is left for this training and for the sums still to come."""
        if self.privacy and self.process_group.is_main:
            budget = self.budget()
            made = self.ledger.steps_like(budget.release, "sum")
            to_come = replace(budget.release, steps=max(budget.release.steps - made, 0))
            training, request = budget.phases(self.header.round), self.header.request
            self.used_up = self.ledger.is_used_up({"training": training, "sum": [to_come]}, request)
        return not self.used_up

    def _planned(self, kind: Kind) -> list[Phase]:
        return [self.budget().release] if kind == "sum" else self.budget().all_phases()

    def _accounts(self) -> dict[str, int]:
        """These are stored with a result, so that an older copy of the ledger is noticed."""
        entries = len(self.ledger.phases()) if self.privacy and self.process_group.is_main else 0
        return {"used_up": self.used_up, "entries": entries}

    def _spending(self) -> AbstractContextManager[None]:
        is_paying = self.privacy and self.process_group.is_main
        return self.ledger.spending(self.store.has) if is_paying else nullcontext()


def _copied(tensors: Weights) -> Weights:
    """A strategy's tensors may share memory, which safetensors refuses."""
    if wrong := [name for name, own in tensors.items() if not isinstance(own, torch.Tensor)]:
        raise RunError(f"State and a reply's tensors must be tensors, and {wrong[0]!r} is not one.")
    return {name: own.detach().to("cpu", copy=True).contiguous() for name, own in tensors.items()}
