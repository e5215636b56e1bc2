"""POPri (Hou et al., 2025), with the row as its unit."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from fedsyn import (
    Config,
    Holder,
    InputError,
    Payload,
    Positive,
    Sample,
    client_step,
    labels_of,
    random_stream,
)
from strategies.feedback import FeedbackSettings, FeedbackStrategy, prompt_agreement, sum_by_label


class PopriSettings(FeedbackSettings):
    completions: Annotated[int, Field(ge=2)] = 10
    """The generator writes this many completions of each prompt."""
    rejected_rank: Annotated[int, Field(ge=2)] = 5
    """DPO prefers a prompt's best completion to the one of this rank."""
    beta: Positive = 0.01
    """DPO's β keeps the generator near its start."""


class Popri(FeedbackStrategy):
    """Rows score a prompt's completions by similarity; the generator learns to prefer the best."""

    settings_class = PopriSettings
    spec = replace(FeedbackStrategy.spec, generator="trained")

    settings: PopriSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        if config.rounds < 2:
            raise InputError(
                "popri's last round only writes the data set; set rounds to 2 or more."
            )
        if not settings.rejected_rank <= settings.completions <= config.generator.texts_per_round:
            raise InputError(
                "strategy.popri.completions must be from its rejected-rank to "
                "generator.texts-per-round."
            )
        return super().configure(config, settings)

    @classmethod
    def releases(cls, rounds: int, settings: Any) -> int:
        return rounds - 1

    def run_round(self, number: int) -> dict[str, float]:
        server, is_last = self.server, number == self.server.config.rounds
        count = server.config.generator.texts_per_round
        samples = server.generate(count) if is_last else self._completions(number, count)
        server.record_texts(samples)
        if not samples:
            return {}
        texts, labels = [sample.text for sample in samples], labels_of(samples)
        groups = torch.tensor([sample.request // self.settings.completions for sample in samples])
        if self.settings.relabel:
            places = self.keep(texts)
            if not is_last:
                self.feedback_by_label(number, self.score_by_label, places, labels)
            logits = self.relabel_and_learn(number)[places]
            figures, scores = prompt_agreement(logits, labels), logits[range(len(texts)), labels]
        else:
            self.learn_from(number, texts, labels)
            if is_last:
                return {}
            figures, scores = {}, self.feedback(number, self.score, texts, labels, groups=groups)
        if not is_last:
            figures["preferences"] = self._learn_preferences(samples, groups, scores)
        return figures

    def _completions(self, number: int, count: int) -> list[Sample]:
        server, each, classes = self.server, self.settings.completions, len(self.server.labels)
        random = random_stream(server.config.seed, "prompts", number)
        if self.settings.relabel:  # in turn, since there may be few prompts for many labels
            labels = np.resize(random.permutation(classes), count // each).tolist()
        else:
            labels = random.integers(classes, size=count // each).tolist()
        prompts = [(label, server.generator.prompts.draw(label, random)) for label in labels]
        return server.generate_from([prompt for prompt in prompts for _ in range(each)])

    def _learn_preferences(self, samples: list[Sample], groups: Tensor, scores: Tensor) -> int:
        ranked, pairs = scores.argsort(descending=True, stable=True), []
        for group in groups.unique():
            best, *others = ranked[groups[ranked] == group][: self.settings.rejected_rank].tolist()
            if others and samples[best].text != samples[others[-1]].text:
                pairs.append((samples[best], samples[others[-1]]))
        self.server.prefer(pairs, self.settings.beta)
        return len(pairs)

    @client_step
    @staticmethod
    def score_by_label(holder: Holder, request: Payload) -> Payload:
        return sum_by_label(holder, request, F.normalize)

    @client_step
    @staticmethod
    def score(holder: Holder, request: Payload) -> Payload:
        vectors, own_labels, groups = (request.tensors[k] for k in ("vectors", "labels", "groups"))
        # Only differences within a prompt are used, so none of a row's norm is spent on the rest.
        sums = vectors.new_zeros(int(groups.max()) + 1, vectors.shape[1]).index_add(
            0, groups, vectors
        )
        centred = vectors - sums[groups] / groups.bincount()[groups, None]

        def similarity(rows: Tensor, labels: Tensor) -> Tensor:
            return F.normalize(((rows @ centred.T) * (labels[:, None] == own_labels)).sum(0), dim=0)

        name = request.values["embedder"]
        return Payload(tensors={"scores": holder.embedded_sum(name, similarity, len(vectors), 1.0)})
