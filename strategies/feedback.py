"""The base of strategies whose clients train nothing, and only say which texts are like theirs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn import (
    Config,
    Holder,
    Name,
    Payload,
    Server,
    Spec,
    SquaredError,
    Step,
    Strategy,
    Supervised,
    Text,
    with_changes,
)
from strategies.relabelling import label_logits, label_weights, whitened
from strategies.zero_shot import ZeroShotSettings, train_new_model

COUNTS_RANGE = 1e6  # a secure sum of votes needs far more room than one of weights


class FeedbackSettings(ZeroShotSettings):
    embedder: Name = "intfloat/e5-small-v2"
    """Clients compare their rows with synthetic texts by this sentence embedder."""
    relabel: bool = True
    """A row scores texts of every label, and the scores label all texts. If false, it scores its
    own label's texts, and they keep their prompts' labels, as in the paper."""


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

    def __init__(self, server: Server, settings: FeedbackSettings) -> None:
        super().__init__(server, settings)
        self.texts: list[Text] = []  # of all rounds, without duplicates
        self.vectors = torch.empty(0)  # their embeddings
        self.weights = torch.zeros(())  # the sum of every round's `label_weights`

    def feedback(
        self, number: int, step: Step, texts: Sequence[Text], labels: Tensor, **more: Tensor
    ) -> Tensor:
        """Return the sum of the sampled clients' noisy scores, one for each text."""
        name = self.settings.embedder
        tensors = {"vectors": self.server.embed(name, texts), "labels": labels, **more}
        cohort, shapes = self.server.clients.sample(number), {"scores": [len(texts)]}
        return cohort.add_up(step, Payload({"embedder": name}, tensors), shapes)["scores"]

    def learn_from(self, number: int, texts: Sequence[Text], labels: Tensor) -> None:
        """Publish them as the synthetic data set, and train a new global model on them."""
        self.server.publish(texts, labels.tolist())
        train_new_model(self.server, number, texts, Supervised(labels), self.settings.passes)

    def keep(self, texts: Sequence[Text]) -> list[int]:
        """Add those that are new to `texts`, and return the place of each."""
        known, self.texts = len(self.texts), list(dict.fromkeys([*self.texts, *texts]))
        if new := self.texts[known:]:
            self.vectors = torch.cat([self.vectors, self.server.embed(self.settings.embedder, new)])
        places = {text: place for place, text in enumerate(self.texts)}
        return [places[text] for text in texts]

    def feedback_by_label(
        self, number: int, step: Step, places: list[int], prompted: Tensor
    ) -> None:
        """Have the rows of each label score the texts at those places, and update `weights`."""
        vectors, cohort = self.vectors[places], self.server.clients.sample(number)
        tensors = {"queries": whitened(vectors).contiguous(), "mean": vectors.mean(0)}
        request = Payload({"embedder": self.settings.embedder}, tensors)
        shapes = {"scores": [len(self.server.labels), len(places)]}
        scores = cohort.add_up(step, request, shapes)["scores"]
        new = label_weights(scores, tensors["queries"], prompted, cohort.noise_deviation())
        self.weights = self.weights + new

    def relabel_and_learn(self, number: int) -> Tensor:
        """Label every kept text, publish them, distil a new global model, and return the logits."""
        logits = label_logits(self.weights, self.vectors)
        self.server.publish(self.texts, logits.argmax(1).tolist())
        train_new_model(self.server, number, self.texts, SquaredError(logits), self.settings.passes)
        return logits


def sum_by_label(holder: Holder, request: Payload, scores: Callable[[Tensor], Tensor]) -> Payload:
    """Add each row's `scores(similarities)` to its label's line of a table [labels, texts].

    A row touches one line, so the table costs the same ε as a single line would.
    """
    queries, mean = request.tensors["queries"], request.tensors["mean"]

    def factors(rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return F.one_hot(labels, len(holder.labels)).float(), scores((rows - mean) @ queries.T)

    total = holder.embedded_product_sum(request.values["embedder"], factors)
    return Payload(tensors={"scores": total})


def prompt_agreement(logits: Tensor, prompted: Tensor) -> dict[str, float]:
    return {"prompt_agreement": (logits.argmax(1) == prompted).float().mean().item()}
