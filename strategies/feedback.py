"""The base of strategies whose clients train nothing, and only say which texts are like theirs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedsyn import Config, Payload, Settings, Spec, Strategy, Supervised
from fedsyn.config.schema import Count, Name
from fedsyn.data.examples import Text

if TYPE_CHECKING:
    from fedsyn.strategy import Step

COUNTS_RANGE = 1e6  # a secure sum of votes needs far more room than one of weights


class FeedbackSettings(Settings):
    embedder: Name = "sentence-transformers/all-MiniLM-L6-v2"
    passes: Count = 3


class FeedbackStrategy(Strategy):
    spec = Spec(client_model="none", generator="frozen", replies="summed-with-shared-noise")

    settings: FeedbackSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        federation = config.federation.model_copy(update={"secure_range": COUNTS_RANGE})
        # A release is all that costs ε here, so it has no share to give away.
        privacy = config.privacy and config.privacy.model_copy(update={"release_share": 1.0})
        return config.model_copy(update={"federation": federation, "privacy": privacy})

    @classmethod
    def embedders(cls, settings: Any) -> list[str]:
        return [settings.embedder]

    @classmethod
    def trainings(cls, rounds: int, settings: Any) -> int:
        return 0

    def feedback(
        self, number: int, step: "Step", texts: Sequence[Text], labels: Tensor, **more: Tensor
    ) -> Tensor:
        """The sum of the sampled clients' noisy scores, one for each text."""
        name = self.settings.embedder
        tensors = {"vectors": self.server.embed(name, texts), "labels": labels, **more}
        cohort, shapes = self.server.clients.sample(number), {"scores": [len(texts)]}
        return cohort.add_up(step, Payload({"embedder": name}, tensors), shapes)["scores"]

    def learn_from(self, texts: Sequence[Text], labels: Sequence[int]) -> None:
        """They become the run's synthetic set, and a new global model learns from them alone."""
        server = self.server
        server.publish(texts, labels)
        server.model.load_trained(server.new_model(server.config.server.model).trained())
        objective = Supervised(torch.tensor(labels))
        server.fit_afresh(server.model, texts, objective, self.settings.passes, lambda x: 1 - x)
