"""Private Evolution (Xie et al., 2024), with the noise added by the clients that vote."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedsyn import (
    QUOTES,
    Chat,
    Holder,
    Payload,
    Sample,
    Server,
    Share,
    Text,
    client_step,
    join_words,
    labels_of,
    random_stream,
    split_words,
)
from strategies.feedback import FeedbackSettings, FeedbackStrategy, prompt_agreement, sum_by_label

# A row splits its vote among this fraction of the texts. At the same L2 norm, k votes of 1/√k
# stand out from the noise far better than a single one.
NEAREST = 1 / 8


class PrivateEvolutionSettings(FeedbackSettings):
    survivors: Share = 0.5
    """This fraction of `generator.texts-per-round` survives each vote."""


class PrivateEvolution(FeedbackStrategy):
    """Each row votes for its nearest synthetic texts; the winners survive, and are varied."""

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
        samples = self._generate(number)
        self.server.record_texts(samples)
        # Copies of a text would split its votes.
        candidates = list(dict.fromkeys(self.survivors + [(s.text, s.label) for s in samples]))
        if not candidates:
            return {}
        texts, labels = [text for text, _ in candidates], torch.tensor([y for _, y in candidates])
        if not self.settings.relabel:
            return self._select_within_labels(number, texts, labels)

        self.feedback_by_label(number, self.vote_by_label, self.keep(texts), labels)
        logits = self.relabel_and_learn(number)
        best = logits.T.topk(min(self._quota, len(logits))).indices.tolist()
        self.survivors = [(self.texts[row], y) for y, rows in enumerate(best) for row in rows]
        places = self.keep([sample.text for sample in samples])
        return prompt_agreement(logits[places], labels_of(samples))

    @property
    def _quota(self) -> int:
        """Every label keeps as many survivors, since their true counts are private."""
        count = self.server.config.generator.texts_per_round
        return max(round(self.settings.survivors * count / len(self.server.labels)), 1)

    def _generate(self, number: int) -> list[Sample]:
        server, count = self.server, self.server.config.generator.texts_per_round
        if self.survivors:
            return server.generate_from(self._variations(number))
        # Without relabelling, a label that got no text now would never get one.
        in_turn = [row % len(server.labels) for row in range(count)]
        return server.generate(count, None if self.settings.relabel else in_turn)

    def _select_within_labels(
        self, number: int, texts: list[Text], labels: Tensor
    ) -> dict[str, float]:
        votes = self.feedback(number, self.vote, texts, labels)
        ranked, classes = votes.argsort(descending=True, stable=True), len(self.server.labels)
        kept = torch.cat([ranked[labels[ranked] == y][: self._quota] for y in range(classes)])
        self.survivors = [(texts[row], int(labels[row])) for row in kept.tolist()]
        self.learn_from(number, [text for text, _ in self.survivors], labels[kept])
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
    def vote_by_label(holder: Holder, request: Payload) -> Payload:
        def votes(similarities: Tensor) -> Tensor:
            count = math.ceil(NEAREST * similarities.shape[1])
            nearest = similarities.topk(count).indices
            return torch.zeros_like(similarities).scatter(1, nearest, count**-0.5)

        return sum_by_label(holder, request, votes)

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
