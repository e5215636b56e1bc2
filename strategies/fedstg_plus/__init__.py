"""FedSTG, changed so that it survives label skew. docs/strategies.md gives the reasons."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsyn import (
    CORRECTION_RELEASES,
    HEAD_RELEASES,
    BudgetUsedUp,
    Cohort,
    Config,
    InputError,
    Payload,
    Server,
    Sizes,
    Spec,
    Strategy,
    Text,
    balanced_mean,
    client_step,
    random_stream,
    with_frozen_embedder,
)
from strategies.fedstg_plus.augment import splices, swapped, with_words, words_of
from strategies.fedstg_plus.label_skew import label_diversity, label_shares
from strategies.fedstg_plus.nearest_words import nearest_words, vocabulary
from strategies.fedstg_plus.settings import FedSTGPlusSettings
from strategies.fedstg_plus.student import distil_and_choose, loss_towards

CHECKED_TEXTS = 400  # on which a client compares its models
NEIGHBOURS = 50  # that a word may be swapped for
SPLICE_BYTES = 45  # of English text


class FedSTGPlus(Strategy):
    """Every model regresses on the clients' centred logits, over synthetic texts and splices."""

    settings_class = FedSTGPlusSettings
    spec = Spec(
        global_model="classifier-or-head",
        generator="frozen",
        replies="summed-with-shared-noise",
        problems=("single-label", "multi-label"),
    )
    head_releases = HEAD_RELEASES + CORRECTION_RELEASES

    label_shares = client_step(label_shares)
    distil_and_choose = client_step(distil_and_choose)

    settings: FedSTGPlusSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        if settings.borrowed_texts and config.data.problem != "single-label":
            raise InputError("Synthetic negatives need a single-label task; unset borrowed-texts.")
        return with_frozen_embedder(config) if config.server.head == "ridge" else config

    @classmethod
    def traffic(cls, config: Config, settings: Any, sizes: Sizes) -> tuple[float, float]:
        written, spliced, taught = cls._counts(config, settings)
        received = written * sizes.text + spliced * min(sizes.text, SPLICE_BYTES)
        return (written + spliced) * sizes.logits, received + taught * sizes.logits

    @classmethod
    def synthetic_texts(cls, config: Config, settings: Any) -> tuple[float, float]:
        written, spliced, taught = cls._counts(config, settings)
        return written + spliced, taught

    @staticmethod
    def _counts(config: Config, settings: FedSTGPlusSettings) -> tuple[int, int, int]:
        """Count the generated texts and splices that a client scores, and those it distils."""
        new, last = config.generator.texts_per_round, config.rounds - 1
        rounds = [last] if config.server.head == "ridge" else range(config.rounds)
        written = sum(new + min(done * new, settings.kept_texts) for done in rounds)
        spliced = (len(rounds) - 1) * settings.splices + settings.final_splices + settings.words
        return written, spliced, min(len(rounds) * settings.client_texts, written + spliced)

    def __init__(self, server: Server, settings: Any) -> None:
        super().__init__(server, settings)
        self.kept: list[tuple[Text, int]] = []  # with their prompts' labels, newest first
        self.is_borrowing = False

    def run_round(self, number: int) -> dict[str, float]:
        server, cohort = self.server, self.server.clients.sample(number)
        count, rounds = server.config.generator.texts_per_round, server.config.rounds
        self.is_borrowing = self._is_extremely_skewed(cohort)
        generate = partial(server.generate, count, known=[text for text, _ in self.kept])
        if self.has_head and number == 1:
            server.fit_head()
        samples = generate() if self.is_borrowing else cohort.train_during(generate)
        server.record_texts(samples)
        self.kept = [(s.text, s.label) for s in samples] + self.kept[: self.settings.kept_texts]
        if self.is_borrowing:
            random = random_stream(server.config.seed, "borrowed", number)
            texts = [text for text, _ in self.kept]
            cohort.train(borrowed=self._splices(texts, self.settings.borrowed_texts, random))
        # With a head no model needs a teacher before the last round, whose ensemble knows the most.
        figures = self.teach(cohort, number) if number == rounds or not self.has_head else {}
        return figures | {"borrowing": float(self.is_borrowing)}

    @property
    def has_head(self) -> bool:
        return self.server.config.server.head == "ridge"

    def teach(self, cohort: Cohort, number: int) -> dict[str, float]:
        server, settings = self.server, self.settings
        random = random_stream(server.config.seed, "splices", number)
        generated, labels = [text for text, _ in self.kept], torch.tensor([y for _, y in self.kept])
        is_last = number == server.config.rounds
        more = settings.final_splices if is_last else settings.splices
        spliced = self._splices(generated, more, random)
        spliced = self._with_label_words(spliced, random) if self.has_head else spliced
        words = vocabulary(server.model, settings.words) if is_last and settings.words else []
        texts = generated + [(word,) * len(generated[0]) for word in words] + spliced

        teacher = self._teacher(cohort, texts, labels)
        agreement = teacher[: len(labels)].argmax(1) == labels
        figures = {"prompt_agreement": agreement.float().mean().item()}
        if self.has_head:
            embeddings = server.embed_globally(texts)
            with suppress(BudgetUsedUp):  # the head then stays as it is
                figures["ensemble_weight"] = server.head.correct(cohort, embeddings, teacher)
            teacher = server.head.model.head(embeddings)
        else:
            objective = loss_towards(teacher, server.problem)
            server.fit_afresh(server.model, texts, objective, settings.passes, lambda x: 1 - x)
        if settings.client_texts:
            self._teach_clients(cohort, texts, teacher, number)
        return figures

    def _teach_clients(
        self, cohort: Cohort, texts: list[Text], teacher: Tensor, number: int
    ) -> None:
        server, settings, config = self.server, self.settings, self.server.config
        was_alone = (config.rounds == 1 or self.has_head) and not settings.borrowed_texts
        # A head has taken some of their ε, so they have not trained as they would alone.
        if was_alone and not (self.has_head and config.dp_noise):
            server.score_clients_alone()
        taught = settings.client_texts
        if number < config.rounds or not (settings.held_out or self.has_head):
            cohort.distil(texts[:taught], loss_towards(teacher[:taught], server.problem), passes=1)
            return
        checks = min(CHECKED_TEXTS, len(texts) // 10) if settings.held_out else 0
        head = server.head.model.head.state_dict() if self.has_head and not config.dp_noise else {}
        values = {"texts": texts[: taught + checks], "checks": checks, "was_alone": was_alone}
        values |= {"held_out": settings.held_out, "rounds": server.clients.rounds_drawn()}
        tensors = {"teacher": teacher[: taught + checks], **head}
        cohort.update_with(self.distil_and_choose, Payload(values, tensors))

    def _is_extremely_skewed(self, cohort: Cohort) -> bool:
        if not self.settings.borrowed_texts or self.server.config.dp_noise:
            return False
        return label_diversity(cohort, self.label_shares) < self.settings.borrow_below

    def _splices(self, texts: list[Text], count: int, random: np.random.Generator) -> list[Text]:
        """Word substitution covers words that the generator never produced."""
        made, share = splices(texts, count, random), self.settings.swaps
        neighbours = (
            nearest_words(words_of(made), self.server.model, NEIGHBOURS) if made and share else {}
        )
        return [swapped(text, neighbours, share, random) for text in made]

    def _with_label_words(self, texts: list[Text], random: np.random.Generator) -> list[Text]:
        """A small generator covers few of many labels, so insert the labels' own words."""
        words = [label.split() for label in self.server.generator.prompts.labels]
        share = 1 - 2 / len(words)  # the name of one of two labels says little about a text
        return [
            with_words(text, words[place % len(words)], random) if random.random() < share else text
            for place, text in enumerate(texts)
        ]

    def _teacher(self, cohort: Cohort, texts: list[Text], labels: Tensor) -> Tensor:
        """Return the ensemble's logits less its label prior. The first texts have `labels`."""
        # A sigmoid's logits cannot be shifted or scaled without changing what they predict.
        centre = self.settings.centre if self.server.problem.name == "single-label" else "none"
        if centre == "rows" and not (self.server.config.dp_noise or self.is_borrowing):
            return scaled(cohort.weighted_logits(texts, centred=True))
        logits = cohort.weighted_logits(texts)
        # Subtracting a mean from the sum equals subtracting it from each term.
        return (
            logits
            if centre == "none"
            else scaled(logits - balanced_mean(logits[: len(labels)], labels))
        )


def scaled(logits: Tensor) -> Tensor:
    """Scale to unit variance, since a centred client with one class adds almost nothing."""
    shifted = logits - logits.mean(1, keepdim=True)
    return shifted / shifted.square().mean().sqrt().clamp(min=1e-6)
