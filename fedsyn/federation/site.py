"""The client's side of a request."""

import traceback
from collections.abc import Callable
from functools import wraps

import torch
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode

from fedsyn.data.examples import Text
from fedsyn.devices import explaining_memory, torch_threads
from fedsyn.errors import InputError, RunError, cause_of
from fedsyn.federation.messages import Address, Payload, Usage
from fedsyn.federation.store import ClientState
from fedsyn.federation.worker import worker_for
from fedsyn.models.classifier import Classifier
from fedsyn.seeds import derive_seed
from fedsyn.training.metrics import Scores
from fedsyn.training.objectives import Distillation, Supervised
from fedsyn.training.trainer import Trainer

MEMORY_ADVICE = "Lower clients.batch-size, clients.at-once or data.max-length"


class Site:
    """One client, for the length of one request."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.worker = worker_for(address.run, address.folder, address.data_folder)
        self.settings = self.worker.config.clients.settings_of(address.client)
        self.store = self.worker.store(address.client)
        self.seed = derive_seed(self.worker.config.seed, address.client, address.request)

    @property
    def classifier(self) -> Classifier:
        return self.worker.classifier(self.address.client, self.address.version)

    def train(self) -> None:
        client = self.address.client

        def on_private_rows(trainer: Trainer) -> None:
            objective = Supervised(torch.from_numpy(self.worker.examples(client).labels))
            tokens = self.worker.tokens(client, trainer.classifier)
            trainer.fit(tokens, objective, self.settings.epochs, self.seed)

        self._update(on_private_rows, keep_moments=False)

    def distil(self, texts: list[Text], objective: Distillation, passes: int) -> None:
        def on_shared_texts(trainer: Trainer) -> None:
            # A new optimizer for every exchange would turn Adam into sign descent.
            if self.address.version:
                trainer.restore_moments(self.store.read(self.address.version).moments)
            trainer.fit(trainer.classifier.tokenize(texts), objective, passes, self.seed)

        self._update(on_shared_texts, keep_moments=True)

    def evaluate(self) -> Scores:
        return self.worker.evaluator(self.address.client, self.classifier)(self.classifier)

    def export(self) -> None:
        """Turn the working state into a model folder."""
        folder = self.worker.folder.model(self.address.client)
        if not folder.exists():
            self.classifier.save(folder)
        self.store.discard(self.address.version)

    def _update(self, change: Callable[[Trainer], None], keep_moments: bool) -> None:
        """Take the model to its next version, once, however often the request is delivered."""
        client, version = self.address.client, self.address.version + 1
        if self.store.has(version) and self.store.read(version).request == self.address.request:
            return
        trainer = Trainer(self.classifier, self.settings)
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
        try:
            site = Site(Address.decode(message.content))
            compute = site.worker.compute
            compute.reset_peak_memory()
            with torch_threads(site.settings.threads), explaining_memory("at work", MEMORY_ADVICE):
                reply = step(site, Payload.decode(message.content)) or Payload()
        except Exception as error:
            if not isinstance(error, InputError | RunError):
                traceback.print_exc()
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, cause_of(error))
            return Message(failure, reply_to=message)
        usage = Usage(compute.name, compute.peak_memory())
        content = RecordDict({"payload": reply.encode(), "usage": usage.encode()})
        return Message(content, reply_to=message)

    return handle
