"""What a worker process keeps between messages. All of it can be rebuilt from the run folder."""

import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from fedsyn.client.attacks import flipped
from fedsyn.client.store import ClientStore
from fedsyn.config.schema import Config
from fedsyn.data.examples import Examples, Text
from fedsyn.data.federated import FederatedDataset
from fedsyn.data.stores import DATA_FOLDER
from fedsyn.models.building import new_classifier, new_embedder, new_language_model
from fedsyn.models.classifier import Classifier
from fedsyn.models.embedder import Embedder
from fedsyn.models.tokens import Inputs
from fedsyn.problems import Scores, problem_of
from fedsyn.protocol.messages import PRETRAINED, RequestHeader
from fedsyn.runs.budgets import releases_size
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.identity import ROWS, rows_stamp, saved_inputs
from fedsyn.runtime.placement import client_compute
from fedsyn.strategy import find_strategy, strategy_settings
from fedsyn.training.averaging import Weights
from fedsyn.training.evaluator import Evaluator
from fedsyn.utils.errors import Declined, RunError

MAX_NETWORKS = 3
CHANGED = "Its training data is not what the server partitioned. Did a file change?"


@dataclass
class _Network:
    """One network per pretrained model, into which its clients' weights are copied in turn."""

    classifier: Classifier
    start: Weights  # what trains, as every client begins; empty where one client is all
    holds: tuple[int, str] | None  # (client, version); None while it is being changed

    def __post_init__(self) -> None:
        # Finding them in the network takes longer than copying an adapter into them.
        self.weights = self.classifier.weights()

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        for name, tensor in self.weights.items():
            tensor.copy_(weights[name])
        self.classifier.after_loading()

    @property
    def is_new(self) -> bool:
        return self.holds is not None and self.holds[1] == PRETRAINED


class Worker:
    def __init__(
        self,
        run: str,
        folder: RunFolder,
        config: Config,
        dataset: FederatedDataset,
        locate: Callable[[str], str] = str,
        is_simulated: bool = False,
    ) -> None:
        """`locate` gives the place of a model that a strategy's settings name."""
        if config.attack.attackers and not is_simulated:
            raise Declined("The run has simulated attackers, which a site does not play.")
        self.run, self.folder, self.config, self.dataset = run, folder, config, dataset
        self.strategy = find_strategy(config.strategy.name)
        self.compute = client_compute(config)
        self.task, self.problem = dataset.task, problem_of(dataset.task)
        self._networks: OrderedDict[str, _Network] = OrderedDict()
        self._evaluators: dict[str, Evaluator] = {}
        self._untrained: dict[str, Scores] = {}
        self._ghost_clipping: dict[str, bool] = {}
        self.one_at_a_time: set[int] = set()  # the clients whose DP-SGD takes microbatches
        names = self.strategy.embedders(strategy_settings(config.strategy))
        self.embedder_places = {name: locate(name) for name in names}
        self._embedders: dict[str, Embedder] = {}
        self._embeddings: dict[tuple[int, str], Tensor] = {}
        self._tokens: dict[int, Inputs] = {}
        self._shared: dict[str, tuple[Sequence[Text], Inputs]] = {}

    def store(self, client: int) -> ClientStore:
        return ClientStore(self.folder.working_states(self.config, self.run) / str(client))

    def examples(self, client: int) -> Examples:
        own, attack = self.dataset.examples(client), self.config.attack.kind_of(client)
        return flipped(own, self.task) if attack == "flip-labels" else own

    def tokens(self, client: int, classifier: Classifier) -> Inputs:
        if client not in self._tokens:
            self._tokens[client] = classifier.read(self.examples(client))
        return self._tokens[client]

    def shared_tokens(self, client: int, classifier: Classifier, texts: Sequence[Text]) -> Inputs:
        """All clients get the same texts, so the last are kept for those with the same model."""
        name = self._model(client)
        if name not in self._shared or self._shared[name][0] != texts:
            self._shared[name] = texts, classifier.tokenize(texts)
        return self._shared[name][1]

    def embeddings(self, client: int, name: str) -> Tensor:
        if name not in self.embedder_places:
            raise RunError(f"Its strategy does not list {name!r} among its `embedders`.")
        if (client, name) not in self._embeddings:
            embed, texts = self.embedder(self.embedder_places[name]), self.examples(client).texts
            self._embeddings[client, name] = embed(texts, alone=bool(self.config.dp_guarantee))
        return self._embeddings[client, name]

    def embedder(self, place: str) -> Embedder:
        if place not in self._embedders:
            self._embedders[place] = new_embedder(place, self.config, self.compute)
        return self._embedders[place]

    def evaluator(self, client: int, classifier: Classifier) -> Evaluator:
        name = self._model(client)
        if name not in self._evaluators:
            self._evaluators[name] = Evaluator(self.task.tests, classifier)
        return self._evaluators[name]

    def untrained_scores(self, client: int) -> Scores:
        """Score the pretrained model once, for all its clients that were never sampled."""
        if (name := self._model(client)) not in self._untrained:
            model = self.classifier(client, PRETRAINED)
            self._untrained[name] = self.evaluator(client, model)(model)
        return self._untrained[name]

    def classifier(self, client: int, version: str | None) -> Classifier:
        """Return the client's model at that version, or at any. The next call may change it."""
        name = self._model(client)
        network = self._networks.pop(name, None)
        if network is None or (version == PRETRAINED and not network.start and not network.is_new):
            while len(self._networks) >= MAX_NETWORKS:
                self._networks.popitem(last=False)
            network = self._pretrained(client)
        if version is not None and network.holds != (client, version):
            weights = self.store(client).read(version, ["tensors"]).tensors if version else None
            network.load(network.start if weights is None else weights)
            network.holds = (client, version)
        self._networks[name] = network
        return network.classifier

    def can_ghost_clip(self, client: int, classifier: Classifier) -> bool:
        name, privacy = self._model(client), self.config.dp_noise
        if privacy and name not in self._ghost_clipping:
            from fedsyn.training.private import can_ghost_clip  # Opacus is slow to import

            self._ghost_clipping[name] = can_ghost_clip(name, classifier, privacy)
        return self._ghost_clipping[name]

    def mark(self, client: int, version: str | None) -> None:
        """Record which version the client's network now holds; None, while that is no version."""
        self._networks[self._model(client)].holds = None if version is None else (client, version)

    def _model(self, client: int) -> str:
        return self.config.clients.model_of(client).name

    def _pretrained(self, client: int) -> _Network:
        name, config = self._model(client), self.config
        if self.strategy.spec.tunes_generator:
            model: Classifier = new_language_model(self.task, config, self.compute)
        else:
            model = new_classifier(name, self.task, config, config.clients, self.compute)
        weights = model.weights().items() if config.clients.count > 1 else ()
        start = {key: tensor.detach().to("cpu", copy=True) for key, tensor in weights}
        return _Network(model, start, holds=(client, PRETRAINED))


def simulated_worker(header: RequestHeader) -> Worker:
    worker = worker_for(header.run, header.folder, header.data_folder)
    if header.fingerprint and header.fingerprint != worker.dataset.fingerprint:
        raise RunError(CHANGED)
    return worker


@lru_cache(maxsize=1)
def worker_for(run: str, folder: str, data_folder: str = "") -> Worker:
    """`run` is part of the key, since a folder's name can be used again."""
    if data_folder:
        os.environ[DATA_FOLDER] = data_folder
    own = RunFolder(Path(folder))
    dataset = FederatedDataset.of(config := own.read_config())
    if config.protects_own_rows and rows_stamp(config, dataset) != saved_inputs(own)[ROWS]:
        raise RunError(CHANGED)
    if releases_size(config):
        dataset = dataset.with_sizes(config, own.read_sizes())
    return Worker(run, own, config, dataset, is_simulated=True)
