"""The client's side of a request."""

import json
import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import partial, wraps
from typing import TYPE_CHECKING

import torch
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode

from fedsyn.config.schema import PrivacyConfig
from fedsyn.data.examples import Text
from fedsyn.data.units import units_of
from fedsyn.devices import explaining_memory, torch_threads
from fedsyn.errors import InputError, RunError, cause_of
from fedsyn.federation.messages import Address, Payload, Usage
from fedsyn.federation.store import ClientState
from fedsyn.federation.worker import worker_for
from fedsyn.models.classifier import Classifier
from fedsyn.privacy.budget import Budget, terms_of
from fedsyn.privacy.ledger import Ledger
from fedsyn.runs.budgets import budget_of
from fedsyn.seeds import derive_seed
from fedsyn.team import Team
from fedsyn.training.averaging import Weights
from fedsyn.training.metrics import Scores
from fedsyn.training.objectives import Lesson, objective_of
from fedsyn.training.schedules import schedule_of
from fedsyn.training.trainer import Trainer

if TYPE_CHECKING:
    from fedsyn.privacy.step import DpSgd

MEMORY_ADVICE = "Lower {batch}, clients.at-once or data.max-length"


class Site:
    """One client, for the length of one request."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.worker = worker_for(address.run, address.folder, address.data_folder)
        if address.fingerprint != self.worker.holdings.fingerprint:
            raise RunError(
                "Its training data is not what the server partitioned. Did a file change?"
            )
        by_server = self.worker.strategy.protects_whole_clients
        self.privacy = None if by_server else self.worker.config.guarantee
        self.ledger = Ledger(self.worker.folder.ledger(address.client))
        self.team = Team.current()
        if self.privacy and address.first and self.team.leads:
            self.ledger.open(terms_of(self.privacy, self.privacy.unit))
        self.charge = partial(self.ledger.charge, run=address.run, request=address.request)
        self.settings = self.worker.config.clients.settings_of(address.client)
        self.store = self.worker.store(address.client)
        self.seed = derive_seed(self.worker.config.seed, address.client, address.request)

    @property
    def classifier(self) -> Classifier:
        return self.worker.classifier(self.address.client, self.address.version)

    def train(self, keep_optimizer: bool) -> None:
        if self.team.leads:
            self.team.leaders_text(json.dumps([asdict(self.address), keep_optimizer]))
        self._update(self._fit_own_rows, keep_optimizer)

    def train_from(self, weights: Weights, proximal: float) -> Weights:
        def from_there(trainer: Trainer) -> None:
            trainer.classifier.load_trained(weights)
            trainer.stay_near_here(proximal)
            self._fit_own_rows(trainer)

        client = self.address.client
        if not self.worker.strategy.protects_whole_clients:
            self._update(from_there, keep_moments=False, overwrites=True)
            return self.worker.classifier(client, self.address.version + 1).trained()
        # A saved state would show that this client took part.
        if not len(self.worker.examples(client)):
            return {}
        trainer = Trainer(self.worker.classifier(client, None), self.settings)
        self.worker.mark(client, None)
        from_there(trainer)
        return trainer.classifier.trained()

    def distil(self, texts: list[Text], objective: Lesson, passes: int) -> None:
        def on_shared_texts(trainer: Trainer) -> None:
            trainer.fit(trainer.classifier.tokenize(texts), objective, passes, self.seed)

        # A new optimizer for every exchange would turn Adam into sign descent.
        self._update(on_shared_texts, keep_moments=True)

    def evaluate(self) -> Scores:
        client, version = self.address.client, self.address.version
        evaluator = self.worker.evaluator(client, self.classifier)
        scores = evaluator(self.classifier)
        averaged = self.settings.ema_decay and self.worker.strategy.pools_rows and version
        if averaged and (moments := self.store.read(version).moments):
            trainer = Trainer(self.classifier, self.settings)
            self.worker.mark(client, None)
            trainer.restore_moments(moments)
            trainer.undo_averaging()
            scores["accuracy_unaveraged"] = evaluator(trainer.classifier)["accuracy"]
        return scores

    def export(self, as_global: bool) -> None:
        """Turn the working state into a model folder."""
        folder = self.worker.folder.model(None if as_global else self.address.client)
        if not folder.exists():
            self.classifier.save(folder)
        self.store.discard(self.address.version)

    def budget(self) -> Budget:
        client = self.address.client
        return budget_of(self.worker.config, client, self.worker.holdings.sizes[client])

    def _fit_own_rows(self, trainer: Trainer) -> None:
        client, config, settings = self.address.client, self.worker.config, self.settings
        trainer.schedule = schedule_of(settings, self.address.round, config.rounds)
        trainer.views, trainer.team = settings.views, self.team
        examples = self.worker.examples(client)
        objective = objective_of(trainer.classifier, torch.from_numpy(examples.labels))
        tokens = self.worker.tokens(client, trainer.classifier)
        with trainer.averaging(settings.ema_decay):
            if config.noise is None or self.worker.strategy.protects_whole_clients:
                trainer.fit(tokens, objective, settings.epochs, self.seed, steps=settings.steps)
            else:
                dp = self._dp_sgd(config.noise, trainer.classifier)
                trainer.fit_privately(tokens, objective, units_of(examples), dp, self.seed)

    def _dp_sgd(self, noise: PrivacyConfig, classifier: Classifier) -> "DpSgd":
        from fedsyn.privacy.step import DpSgd  # Opacus is slow to import

        one_pass = self.worker.clips_in_one_pass(self.address.client, classifier)
        # A simulation promises nothing, and so has no ledger.
        charge = self.charge if self.privacy else lambda phase: None
        return DpSgd(noise, self.budget(), charge, one_pass, self.address.round, self.team)

    def _update(
        self, change: Callable[[Trainer], None], keep_moments: bool, overwrites: bool = False
    ) -> None:
        """Take the model to its next version, once, however often the request is delivered."""
        client, version = self.address.client, self.address.version + 1
        if self.store.has(version) and self.store.read(version).request == self.address.request:
            return
        start = self.worker.classifier(client, None if overwrites else self.address.version)
        trainer = Trainer(start, self.settings)
        if keep_moments and self.address.version:
            trainer.restore_moments(self.store.read(self.address.version).moments)
        self.worker.mark(client, None)
        change(trainer)
        moments = trainer.moments() if keep_moments else {}
        state = ClientState(trainer.classifier.weights(), moments, self.address.request)
        if self.team.leads:
            self.store.commit(version, state)
        self.worker.mark(client, version)


def handler(
    step: Callable[[Site, Payload], Payload | None],
) -> Callable[[Message, Context], Message]:
    """Make a Flower handler of a client-side step. A failure becomes a reply naming its cause."""

    @wraps(step)
    def handle(message: Message, context: Context) -> Message:
        private = False
        try:
            site = Site(Address.decode(message.content))
            private, compute = site.worker.config.guarantee is not None, site.worker.compute
            batch = "privacy.physical-batch-size" if site.privacy else "clients.batch-size"
            advice = MEMORY_ADVICE.format(batch=batch)
            compute.reset_peak_memory()
            with torch_threads(site.settings.threads), explaining_memory("at work", advice):
                reply = step(site, Payload.decode(message.content)) or Payload()
            spent = site.ledger.epsilon() if site.privacy else None
        except Exception as error:
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, report_failure(error, private))
            return Message(failure, reply_to=message)
        usage = Usage(compute.name, None if private else compute.peak_memory(), spent)
        content = RecordDict({"payload": reply.encode(), "usage": usage.encode()})
        return Message(content, reply_to=message)

    return handle


def report_failure(error: Exception, private: bool) -> str:
    """Log an error that we did not foresee, and say what to tell the server."""
    if isinstance(error, InputError | RunError):
        return str(error)
    if private:  # a library's message may quote a row, or the size of a batch
        traceback.print_tb(error.__traceback__)
        return f"{type(error).__name__}, whose message is withheld since the run is private."
    traceback.print_exception(error)
    return cause_of(error)
