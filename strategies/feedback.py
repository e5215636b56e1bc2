"""The base of strategies whose clients train nothing, and only say which texts are like theirs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedsyn import (
    Config,
    Count,
    Name,
    Payload,
    Settings,
    Spec,
    Step,
    Strategy,
    Supervised,
    Text,
    with_changes,
)

COUNTS_RANGE = 1e6  # a secure sum of votes needs far more room than one of weights


class FeedbackSettings(Settings):
    embedder: Name = "sentence-transformers/all-MiniLM-L6-v2"
    """Clients compare their rows with synthetic texts by this sentence embedder."""
    passes: Count = 3
    """The global model trains on the synthetic texts for this many epochs."""


class FeedbackStrategy(Strategy):
    spec = Spec(client_model="none", generator="frozen", replies="summed-with-shared-noise")

    settings: FeedbackSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        # The sums are all that costs ε here, so they get the whole budget.
        privacy = {"release_share": 1.0}
        return with_changes(config, federation={"secure_range": COUNTS_RANGE}, privacy=privacy)

    @classmethod
    def embedders(cls, settings: Any) -> list[str]:
        return [settings.embedder]

    @classmethod
    def trainings(cls, rounds: int, settings: Any) -> int:
        return 0

    def feedback(
        self, number: int, step: Step, texts: Sequence[Text], labels: Tensor, **more: Tensor
    ) -> Tensor:
        """Return the sum of the sampled clients' noisy scores, one for each text."""
        name = self.settings.embedder
        tensors = {"vectors": self.server.embed(name, texts), "labels": labels, **more}
        cohort, shapes = self.server.clients.sample(number), {"scores": [len(texts)]}
        return cohort.add_up(step, Payload({"embedder": name}, tensors), shapes)["scores"]

    def learn_from(self, texts: Sequence[Text], labels: Sequence[int]) -> None:
        """Publish them as the synthetic data set, and train a new global model on them."""
        server = self.server
        server.publish(texts, labels)
        server.model.load_trained(server.new_model(server.config.server.model).trained())
        objective = Supervised(torch.tensor(labels))
        server.fit_afresh(server.model, texts, objective, self.settings.passes, lambda x: 1 - x)
