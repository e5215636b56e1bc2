"""What a client does for a request."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from fedsyn.client.attacks import forged
from fedsyn.client.store import Outcome
from fedsyn.client.worker import Worker, simulated_worker
from fedsyn.config.schema import ClientsConfig, PrivacyConfig
from fedsyn.data.examples import Examples, Text
from fedsyn.data.units import units_of
from fedsyn.models.classifier import Classifier
from fedsyn.models.sentence_classifier import SentenceClassifier
from fedsyn.models.tokens import Inputs
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.ledger import Kind, Ledger
from fedsyn.problems import Scores
from fedsyn.protocol.messages import PRETRAINED, Payload, RequestHeader, Usage
from fedsyn.runs.breakdown import write_breakdown
from fedsyn.runs.budgets import budget_of
from fedsyn.runs.embedding_cache import kept_embeddings, scratch_of
from fedsyn.runtime.devices import explaining_memory, torch_threads
from fedsyn.runtime.distributed import ProcessGroup
from fedsyn.training.averaging import Weights
from fedsyn.training.objectives import DistillationLoss, balanced_mean, objective_of
from fedsyn.training.schedules import schedule_of
from fedsyn.training.synthetic_negatives import fill_missing_classes
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import Declined, RunError
from fedsyn.utils.seeds import derive_seed, random_stream

if TYPE_CHECKING:
    from fedsyn.privacy.step import DpSgd

CENTRING_ROWS = 1000
MEMORY_ADVICE = "Lower {batch}, clients.at-once or data.max-length"

Change = Callable[[Trainer], Payload | None]  # trains a model, and may return a reply


class RequestHandler:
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
            if not self.worker.strategy.spec.is_client_level_dp:  # a file would show who took part
                stack.enter_context(self.store.alone())
                with self._spending():  # settles what a killed process stored, before any replay
                    if self.privacy:
                        self.ledger.check_not_older(self.store.ledger_entries())
                    self.store.prune(self.header, private=self.privacy is not None)
            stack.enter_context(torch_threads(self.settings.threads))
            stack.enter_context(explaining_memory("at work", MEMORY_ADVICE.format(batch=batch)))
            yield

    def usage(self, used_up: bool) -> Usage:
        compute = self.worker.compute
        memory = None if self.worker.config.dp_guarantee else compute.peak_memory()
        if not self.privacy:
            return Usage(compute.name, memory)
        spent, own_noise = self.ledger.epsilon(), self.ledger.own_noise_epsilon()
        return Usage(compute.name, memory, spent, used_up, own_noise)

    @property
    def classifier(self) -> Classifier:
        return self.worker.classifier(self.header.client, self.header.version)

    @cached_property
    def state(self) -> Weights:
        """What the strategy keeps at this client. It is stored with each version of the model."""
        version = self.header.version
        return self.store.read(version, ["state"]).state if version else {}

    def head_embeddings(self) -> torch.Tensor:
        """Embed its rows with the embedder beneath the run's closed-form head.

        Where clients fine-tune that embedder, it is the one that this client holds now.
        """
        config = self.worker.config
        version = self.header.version if config.clients.head == "ridge" else PRETRAINED

        def embed() -> torch.Tensor:
            tuned = cast(SentenceClassifier, self.classifier) if version else None
            embedder = tuned.embedder if tuned else self.worker.embedder(config.server.model)
            texts = self.worker.examples(self.header.client).texts
            return embedder(texts, alone=bool(config.dp_guarantee))

        is_shared = config.dp_guarantee and self.header.folder  # a private, simulated run's folder
        folder = scratch_of(self.header.run) if is_shared else self.store.folder
        file = folder / f"embeddings-{self.header.client}-{version}"
        return kept_embeddings(file, self.header.cache_key, embed)

    def load(self, weights: Weights) -> None:
        """Overwrite those tensors of its model."""
        if self.settings.head != "ridge":
            raise Declined(
                "It takes weights only in a run that fine-tunes from a closed-form head."
            )

        def overwrite(trainer: Trainer) -> None:
            trainer.classifier.load_weights(trainer.classifier.weights() | weights)

        self.update(overwrite, self.settings, keep_optimizer=False)

    def train(self, keep_optimizer: bool, borrowed: Sequence[Text], frozen: Weights) -> None:
        """`frozen` is the closed-form head, if its model has one."""
        if borrowed and self.worker.config.dp_noise:
            raise Declined("Borrowing counts its labels without noise, and the run is private.")

        def on_all_ranks(trainer: Trainer) -> None:
            self.load_head(trainer.classifier, frozen)
            if self.may_train():
                if self.process_group.is_main:
                    request = [asdict(self.header), keep_optimizer, borrowed]
                    self.process_group.broadcast_text(json.dumps(request))
                self._share_head(trainer.classifier)
                self.fit_own_rows(trainer, borrowed)

        self.update(on_all_ranks, self.settings, keep_optimizer)

    def load_head(self, model: Classifier, tensors: Weights) -> Weights:
        """Load the closed-form head that came with a request, and return the other tensors."""
        head = {name: tensors[name] for name in tensors.keys() & model.frozen()}
        model.load_weights(model.weights() | head)
        return {name: tensor for name, tensor in tensors.items() if name not in head}

    def train_from(self, weights: Weights, proximal: float) -> Weights:
        def from_there(trainer: Trainer) -> None:
            trainer.classifier.load_trained(weights)
            trainer.add_proximal_term(proximal)
            if self.may_train():
                self.fit_own_rows(trainer)

        client = self.header.client
        if not self.worker.strategy.spec.is_client_level_dp:
            self.update(from_there, self.settings, keep_optimizer=False, overwrites=True)
            return self.as_sent(self.worker.classifier(client, self.header.key).trained(), weights)
        # A saved state would show that this client took part.
        if not len(self.worker.examples(client)):
            return {}
        trainer = Trainer(self.worker.classifier(client, None), self.settings)
        self.worker.mark(client, None)
        from_there(trainer)
        return self.as_sent(trainer.classifier.trained(), weights)

    def as_sent(self, reply: Weights, start: Weights) -> Weights:
        """Return a reply's tensors, which only a simulated attacker changes."""
        attack = self.worker.config.attack
        is_forging = attack.kind_of(self.header.client) in ("scale", "random")
        return forged(reply, start, attack, self.seed) if is_forging else reply

    def score(self, texts: list[Text], centred: bool) -> torch.Tensor:
        if centred and self.worker.config.dp_guarantee:
            raise Declined("Centring reads its rows without noise, and the run is private.")
        model = self.classifier
        logits = model.logits(self.worker.shared_tokens(self.header.client, model, texts))
        logits = logits - self._centre() if centred else logits
        return self.as_sent({"logits": logits}, {})["logits"]

    def distil(self, texts: list[Text], objective: DistillationLoss, passes: int) -> None:
        def on_shared_texts(trainer: Trainer) -> None:
            tokens = self.worker.shared_tokens(self.header.client, trainer.classifier, texts)
            trainer.fit(tokens, objective, passes, self.seed)

        self.distil_by(on_shared_texts)

    def distil_by(self, change: Change) -> None:
        # A new optimizer for every exchange would turn Adam into sign descent.
        self.update(change, self.settings.for_distilling(), keep_optimizer=True)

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

    def evaluate(self) -> Scores:
        client, version = self.header.client, self.header.version
        if version == PRETRAINED:
            return self.worker.untrained_scores(client)
        evaluator = self.worker.evaluator(client, self.classifier)
        scores = evaluator(self.classifier)
        averaged = self.settings.ema_decay and self.worker.strategy.spec.is_centralized
        if averaged and (moments := self.store.read(version, ["moments"]).moments):
            trainer = Trainer(self.classifier, self.settings)
            self.worker.mark(client, None)
            trainer.load_optimizer_state(moments)
            trainer.undo_averaging()
            metric = self.worker.task.metric
            scores[f"{metric}_unaveraged"] = evaluator(trainer.classifier)[metric]
        return scores

    def export(self, as_global: bool) -> None:
        """Save the working state as a model folder."""
        client, folder, model = self.header.client, self.worker.folder, self.classifier
        model.save(folder.model(None if as_global else client))
        if as_global:
            task, answers = self.worker.task, self.worker.evaluator(client, model).answers(model)
            write_breakdown(folder, task.problem, task.label_names, *answers)

    def budget(self) -> Budget:
        client = self.header.client
        return budget_of(self.worker.config, client, self.worker.dataset.sizes[client])

    def _centre(self) -> torch.Tensor:
        """Estimate its label prior, as its mean logits on a class-balanced sample of its rows."""
        own = self.worker.examples(self.header.client)
        order = random_stream(self.seed).permutation(len(own))
        labels = np.unique(own.labels)
        each = max(CENTRING_ROWS // len(labels), 1)
        sample = own.take(np.concatenate([order[own.labels[order] == y][:each] for y in labels]))
        logits = self.classifier.logits(self.classifier.read(sample))
        return balanced_mean(logits, torch.from_numpy(sample.labels))

    def _share_head(self, classifier: Classifier) -> None:
        """Send the closed-form head to the other ranks, since only the main one received it."""
        head = [classifier.weights()[name] for name in classifier.frozen()]
        self.process_group.all_reduce(
            head if self.process_group.is_main else [tensor.zero_() for tensor in head]
        )

    def _planned(self, kind: Kind) -> list[Phase]:
        return [self.budget().release] if kind == "sum" else self.budget().all_phases()

    def _accounts(self) -> dict[str, int]:
        """These are stored with a result, so that an older copy of the ledger is noticed."""
        entries = len(self.ledger.phases()) if self.privacy and self.process_group.is_main else 0
        return {"used_up": self.used_up, "entries": entries}

    def _spending(self) -> AbstractContextManager[None]:
        is_paying = self.privacy and self.process_group.is_main
        return self.ledger.spending(self.store.has) if is_paying else nullcontext()

    def may_train(self) -> bool:
        """Say whether enough ε is left for this training and for the sums still to come."""
        if self.privacy and self.process_group.is_main:
            budget = self.budget()
            made = self.ledger.steps_like(budget.release, "sum")
            to_come = replace(budget.release, steps=max(budget.release.steps - made, 0))
            training, request = budget.phases(self.header.round), self.header.request
            self.used_up = self.ledger.is_used_up({"training": training, "sum": [to_come]}, request)
        return not self.used_up

    def fit_own_rows(self, trainer: Trainer, borrowed: Sequence[Text] = ()) -> None:
        client, model = self.header.client, trainer.classifier
        examples = self.worker.examples(client)
        if borrowed:
            random = random_stream(self.seed, "borrowed")
            examples = fill_missing_classes(examples, borrowed, model.classes, random)
        self.fit(
            trainer,
            examples,
            model.read(examples) if borrowed else self.worker.tokens(client, model),
        )

    def fit(self, trainer: Trainer, examples: Examples, tokens: Inputs) -> None:
        """Do this round's training on labelled rows, by DP-SGD if the run has noise."""
        config, settings, names = self.worker.config, self.settings, self.worker.task.label_names
        trainer.schedule = schedule_of(settings, self.header.round, config.rounds)
        trainer.views, trainer.process_group = settings.views, self.process_group
        labels = torch.from_numpy(examples.labels)
        objective = objective_of(trainer.classifier, labels, settings.class_weights, names)
        with trainer.averaging(settings.ema_decay):
            if config.dp_noise is None or self.worker.strategy.spec.is_client_level_dp:
                trainer.fit(tokens, objective, settings.epochs, self.seed, steps=settings.steps)
            else:
                dp = self._dp_sgd(config.dp_noise, trainer)
                trainer.fit_privately(tokens, objective, units_of(examples), dp, self.seed)

    def _dp_sgd(self, noise: PrivacyConfig, trainer: Trainer) -> "DpSgd":
        from fedsyn.privacy.step import DpSgd  # Opacus is slow to import

        ghost_clipping = self.worker.can_ghost_clip(self.header.client, trainer.classifier)
        if trainer.custom_loss and trainer.custom_loss.reads_parameters(trainer.classifier):
            ghost_clipping = False
        # A low-batch proxy run promises nothing, and so has no ledger.
        charge = self.charge if self.privacy else lambda phase: None
        return DpSgd(
            noise, self.budget(), charge, ghost_clipping, self.header.round, self.process_group
        )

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


def _copied(tensors: Weights) -> Weights:
    """A strategy's tensors may share memory, which safetensors refuses."""
    if wrong := [name for name, own in tensors.items() if not isinstance(own, torch.Tensor)]:
        raise RunError(f"State and a reply's tensors must be tensors, and {wrong[0]!r} is not one.")
    return {name: own.detach().to("cpu", copy=True).contiguous() for name, own in tensors.items()}
