"""Private Evolution (Xie et al., 2024), with the noise added by the clients that vote."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedsyn import (
    QUOTES,
    Chat,
    Holder,
    Payload,
    Server,
    Share,
    Text,
    client_step,
    join_words,
    random_stream,
    split_words,
)
from strategies.feedback import FeedbackSettings, FeedbackStrategy


class PrivateEvolutionSettings(FeedbackSettings):
    survivors: Share = 0.5
    """This fraction of `generator.texts-per-round` survives each vote."""


class PrivateEvolution(FeedbackStrategy):
    """Each row votes for its nearest synthetic text; those with most survive, and are varied."""

    settings_class = PrivateEvolutionSettings
    spec = replace(FeedbackStrategy.spec, generator="continuing")

    settings: PrivateEvolutionSettings

    @classmethod
    def releases(cls, rounds: int, settings: Any) -> int:
        return rounds

    def __init__(self, server: Server, settings: PrivateEvolutionSettings) -> None:
        super().__init__(server, settings)
        self.survivors: list[tuple[Text, int]] = []

    def run_round(self, number: int) -> dict[str, float]:
        server, count = self.server, self.server.config.generator.texts_per_round
        if self.survivors:
            samples = server.generate_from(self._variations(number))
        else:  # in turn, since a label that got no text now would never get one
            samples = server.generate(count, [row % len(server.labels) for row in range(count)])
        server.record_texts(samples)
        # Copies of a text would split its votes.
        candidates = list(dict.fromkeys(self.survivors + [(s.text, s.label) for s in samples]))
        if not candidates:
            return {}
        texts, labels = [text for text, _ in candidates], torch.tensor([y for _, y in candidates])
        votes = self.feedback(number, self.vote, texts, labels)

        # Every label gets the same quota, since their true counts are private.
        quota = max(round(self.settings.survivors * count / len(server.labels)), 1)
        ranked = votes.argsort(descending=True, stable=True)
        kept = torch.cat([ranked[labels[ranked] == y][:quota] for y in range(len(server.labels))])
        self.survivors = [candidates[row] for row in kept.tolist()]
        self.learn_from([text for text, _ in self.survivors], labels[kept].tolist())
        return {"votes_per_survivor": votes[kept].mean().item()}

    def _variations(self, number: int) -> list[tuple[int, Chat]]:
        """Have the generator continue the first half of a survivor, which any model can do."""
        server = self.server
        random = random_stream(server.config.seed, "variations", number)
        order, requests = random.permutation(len(self.survivors)), []
        for place in range(server.config.generator.texts_per_round):
            text, label = self.survivors[order[place % len(order)]]
            chat, words = server.generator.prompts.draw(label, random), split_words(text[0])
            quote = chat.reply[:1] if chat.reply[:1] in QUOTES else ""
            requests.append(
                (label, replace(chat, reply=quote + join_words(words[: len(words) // 2])))
            )
        return requests

    @client_step
    @staticmethod
    def vote(holder: Holder, request: Payload) -> Payload:
        candidates, own_labels = request.tensors["vectors"], request.tensors["labels"]

        def votes(rows: Tensor, labels: Tensor) -> Tensor:
            nearness = (rows @ candidates.T).masked_fill(labels[:, None] != own_labels, -torch.inf)
            best = nearness.max(1)
            return best.indices[best.values.isfinite()].bincount(minlength=len(candidates)).float()

        name = request.values["embedder"]
        return Payload(tensors={"scores": holder.embedded_sum(name, votes, len(candidates), 1.0)})
