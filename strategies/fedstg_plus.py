"""FedSTG, changed so that it survives label skew. docs/strategies.md gives the reasons."""

from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsyn import (
    Config,
    Holder,
    Payload,
    Server,
    Settings,
    Spec,
    SquaredError,
    Strategy,
    client_step,
)
from fedsyn.config.schema import Count, NonNegativeInt, Share
from fedsyn.data.examples import Text
from fedsyn.generation.splices import jumbles, splices, swapped, with_words, words_of
from fedsyn.models.kin import nearest_words
from fedsyn.server.cohort import Cohort
from fedsyn.server.head_fitter import CORRECTION_RELEASES
from fedsyn.strategy import HEAD_RELEASES, Sizes, with_frozen_embedder
from fedsyn.training.objectives import balanced_mean
from fedsyn.utils.errors import BudgetUsedUp
from fedsyn.utils.seeds import random_stream
from strategies import starvation

JUMBLES = 500
CHECKED_TEXTS = 400  # on which a client compares its models
NEIGHBOURS = 50  # that a word may be swapped for
SPLICE_BYTES = 45  # of English text


class FedSTGPlusSettings(Settings):
    centre: Literal["rows", "texts", "jumbles", "none"] = "rows"
    splices: NonNegativeInt = 2000  # scored in a round, beside the generated texts
    final_splices: NonNegativeInt = 36_000  # in the last, whose ensemble knows the most
    rarity: Annotated[float, Field(ge=0, le=1)] = 0.7
    swaps: Annotated[float, Field(ge=0, le=1)] = 0.5  # the share of a splice's words
    kept_texts: NonNegativeInt = 4096  # of earlier rounds
    passes: Count = 2
    client_texts: NonNegativeInt = 4096
    held_out: Annotated[float, Field(ge=0, le=0.5)] = 0.1  # of a client's rows, to choose its model
    borrowed_texts: NonNegativeInt = 0  # off, since clients must tell their labels' shares
    borrow_below: Share = 0.05


class FedSTGPlus(Strategy):
    """Every model regresses on the clients' centred logits, over synthetic texts and splices."""

    settings_class = FedSTGPlusSettings
    spec = Spec(
        global_model="classifier-or-head", generator="frozen", replies="summed-with-shared-noise"
    )
    head_releases = HEAD_RELEASES + CORRECTION_RELEASES

    settings: FedSTGPlusSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        return with_frozen_embedder(config) if config.server.head == "ridge" else config

    @classmethod
    def traffic(cls, config: Config, settings: Any, sizes: Sizes) -> tuple[float, float]:
        written, spliced, taught = cls._counts(config, settings)
        received = (written + taught) * sizes.text + spliced * min(sizes.text, SPLICE_BYTES)
        return (written + spliced) * sizes.logits, received

    @classmethod
    def synthetic_texts(cls, config: Config, settings: Any) -> tuple[float, float]:
        written, spliced, taught = cls._counts(config, settings)
        return written + spliced, taught

    @staticmethod
    def _counts(config: Config, settings: FedSTGPlusSettings) -> tuple[int, int, int]:
        """Of the generated texts and the splices that a client scores, and of those it distils."""
        new, last = config.generator.texts_per_round, config.rounds - 1
        rounds = [last] if config.server.head == "ridge" else range(config.rounds)
        written = sum(new + min(done * new, settings.kept_texts) for done in rounds)
        spliced = (len(rounds) - 1) * settings.splices + settings.final_splices
        return written, spliced, min(len(rounds) * settings.client_texts, written + spliced)

    def __init__(self, server: Server, settings: Any) -> None:
        super().__init__(server, settings)
        self.kept: list[tuple[Text, int]] = []  # with their prompts' labels, newest first
        self.is_borrowing = False

    def run_round(self, number: int) -> dict[str, float]:
        server, cohort = self.server, self.server.clients.sample(number)
        count, rounds = server.config.generator.texts_per_round, server.config.rounds
        self.is_borrowing = self._is_starved(cohort)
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
        more = settings.final_splices if number == server.config.rounds else settings.splices
        spliced = self._splices(generated, more, random)
        texts = generated + (self._with_label_words(spliced, random) if self.has_head else spliced)

        teacher = self._teacher(cohort, texts, labels, random)
        agreement = teacher[: len(labels)].argmax(1) == labels
        figures = {"prompt_agreement": agreement.float().mean().item()}
        if self.has_head:
            embeddings = server.embed_globally(texts)
            with suppress(BudgetUsedUp):  # the head then stays as it is
                figures["ensemble_weight"] = server.head.correct(cohort, embeddings, teacher)
            teacher = server.head.model.head(embeddings)
        else:
            objective = SquaredError(teacher)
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
            cohort.distil(texts[:taught], SquaredError(teacher[:taught]), passes=1)
            return
        checks = min(CHECKED_TEXTS, len(texts) // 10) if settings.held_out else 0
        head = server.head.model.head.state_dict() if self.has_head and not config.dp_noise else {}
        terms = {"held_out": settings.held_out, "was_alone": was_alone}
        cohort.teach(texts[: taught + checks], teacher[: taught + checks], head, checks, **terms)

    @client_step
    @staticmethod
    def label_shares(holder: Holder, request: Payload) -> Payload:
        return starvation.label_shares(holder, request)

    def _is_starved(self, cohort: Cohort) -> bool:
        if not self.settings.borrowed_texts or self.server.config.dp_noise:
            return False
        return starvation.mixing(cohort, self.label_shares) < self.settings.borrow_below

    def _splices(self, texts: list[Text], count: int, random: np.random.Generator) -> list[Text]:
        """Swaps let the clients speak of words that the generator never wrote."""
        made, share = splices(texts, count, random, self.settings.rarity), self.settings.swaps
        neighbours = (
            nearest_words(words_of(made), self.server.model, NEIGHBOURS) if made and share else {}
        )
        return [swapped(text, neighbours, share, random) for text in made]

    def _with_label_words(self, texts: list[Text], random: np.random.Generator) -> list[Text]:
        """Of many labels a small generator covers few. Their own words bring out the rest."""
        words = [label.split() for label in self.server.generator.prompts.labels]
        share = 1 - 2 / len(words)  # the name of one of two labels says little about a text
        return [
            with_words(text, words[place % len(words)], random) if random.random() < share else text
            for place, text in enumerate(texts)
        ]

    def _teacher(
        self, cohort: Cohort, texts: list[Text], labels: Tensor, random: np.random.Generator
    ) -> Tensor:
        """The ensemble's logits less the clients' label priors. `labels` are the first texts'."""
        centre = self.settings.centre
        if centre == "rows" and not (self.server.config.dp_noise or self.is_borrowing):
            return scaled(cohort.weighted_logits(texts, centred=True))
        blanks = jumbles(texts[: len(labels)], JUMBLES, random) if centre == "jumbles" else []
        logits, neutral = cohort.weighted_logits(texts + blanks).split([len(texts), len(blanks)])
        if centre == "none":
            return logits
        # Taking a mean off the sum does to it what it would do to each term.
        offset = neutral.mean(0) if blanks else balanced_mean(logits[: len(labels)], labels)
        return scaled(logits - offset)


def scaled(logits: Tensor) -> Tensor:
    """To a spread of 1: once centred, clients with one class add almost nothing to the sum."""
    shifted = logits - logits.mean(1, keepdim=True)
    return shifted / shifted.square().mean().sqrt().clamp(min=1e-6)
