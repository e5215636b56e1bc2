"""The client's side of a request."""

import traceback
from collections.abc import Callable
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
from fedsyn.seeds import derive_seed
from fedsyn.strategy import strategy_settings
from fedsyn.training.metrics import Scores
from fedsyn.training.objectives import Distillation, Supervised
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
        self.privacy = self.worker.config.guarantee
        self.ledger = Ledger(self.worker.folder.ledger(address.client))
        self.settings = self.worker.config.clients.settings_of(address.client)
        self.store = self.worker.store(address.client)
        self.seed = derive_seed(self.worker.config.seed, address.client, address.request)

    @property
    def classifier(self) -> Classifier:
        return self.worker.classifier(self.address.client, self.address.version)

    def train(self, keep_optimizer: bool) -> None:
        client, rounds = self.address.client, self.worker.config.rounds

        def on_private_rows(trainer: Trainer) -> None:
            if self.settings.schedule == "linear":
                left = rounds - self.address.round
                trainer.decay = (left + 1) / rounds, left / rounds
            examples = self.worker.examples(client)
            objective = Supervised(torch.from_numpy(examples.labels))
            tokens = self.worker.tokens(client, trainer.classifier)
            if self.privacy:
                dp = self._dp_sgd(self.privacy, trainer.classifier)
                trainer.fit_privately(tokens, objective, units_of(examples), dp, self.seed)
            else:
                trainer.fit(tokens, objective, self.settings.epochs, self.seed)

        self._update(on_private_rows, keep_optimizer)

    def distil(self, texts: list[Text], objective: Distillation, passes: int) -> None:
        def on_shared_texts(trainer: Trainer) -> None:
            trainer.fit(trainer.classifier.tokenize(texts), objective, passes, self.seed)

        # A new optimizer for every exchange would turn Adam into sign descent.
        self._update(on_shared_texts, keep_moments=True)

    def evaluate(self) -> Scores:
        return self.worker.evaluator(self.address.client, self.classifier)(self.classifier)

    def export(self, as_global: bool) -> None:
        """Turn the working state into a model folder."""
        folder = self.worker.folder.model(None if as_global else self.address.client)
        if not folder.exists():
            self.classifier.save(folder)
        self.store.discard(self.address.version)

    def _dp_sgd(self, privacy: PrivacyConfig, classifier: Classifier) -> "DpSgd":
        from fedsyn.privacy.step import DpSgd  # Opacus is slow to import

        config, client = self.worker.config, self.address.client
        trainings = self.worker.strategy.trainings(
            config.rounds, strategy_settings(config.strategy)
        )
        budget = Budget.of(privacy, self.settings, self.worker.holdings.sizes[client], trainings)
        charge = partial(self.ledger.charge, run=self.address.run, request=self.address.request)
        return DpSgd(privacy, budget, charge, self.worker.clips_in_one_pass(client, classifier))

    def _update(self, change: Callable[[Trainer], None], keep_moments: bool) -> None:
        """Take the model to its next version, once, however often the request is delivered."""
        client, version = self.address.client, self.address.version + 1
        if self.store.has(version) and self.store.read(version).request == self.address.request:
            return
        trainer = Trainer(self.classifier, self.settings)
        if self.privacy and not self.address.version:
            self.ledger.open(terms_of(self.privacy))
        if keep_moments and self.address.version:
            trainer.restore_moments(self.store.read(self.address.version).moments)
        self.worker.mark(client, None)
        change(trainer)
        moments = trainer.moments() if keep_moments else {}
        state = ClientState(trainer.classifier.weights(), moments, self.address.request)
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
            private, compute = site.privacy is not None, site.worker.compute
            batch = "privacy.physical-batch-size" if private else "clients.batch-size"
            advice = MEMORY_ADVICE.format(batch=batch)
            compute.reset_peak_memory()
            with torch_threads(site.settings.threads), explaining_memory("at work", advice):
                reply = step(site, Payload.decode(message.content)) or Payload()
        except Exception as error:
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, _report(error, private))
            return Message(failure, reply_to=message)
        usage = Usage(compute.name, 0 if private else compute.peak_memory())
        content = RecordDict({"payload": reply.encode(), "usage": usage.encode()})
        return Message(content, reply_to=message)

    return handle


def _report(error: Exception, private: bool) -> str:
    """Log an error that we did not foresee, and say what to tell the server."""
    if isinstance(error, InputError | RunError):
        return str(error)
    if private:  # a library's message may quote a row, or the size of a batch
        traceback.print_tb(error.__traceback__)
        return f"{type(error).__name__}, whose message is withheld since the run is private."
    traceback.print_exception(error)
    return cause_of(error)
