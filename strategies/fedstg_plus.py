"""FedSTG, changed so that it survives label skew. docs/strategies.md gives the reasons."""

from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsyn import Config, Holder, Payload, Server, Settings, SquaredError, Strategy, client_step
from fedsyn.config.schema import Count, Share, Whole
from fedsyn.data.examples import Text
from fedsyn.federation.cohort import Cohort
from fedsyn.generation.splices import jumbles, splices, swapped, words_of
from fedsyn.models.kin import kin_of
from fedsyn.seeds import random_stream
from fedsyn.strategy import Sizes
from fedsyn.training.objectives import balanced_mean
from strategies import starvation

JUMBLES = 500
KIN = 50  # that a word may be swapped for
SPLICE_BYTES = 45  # of English text


class FedSTGPlusSettings(Settings):
    centre: Literal["rows", "texts", "jumbles", "none"] = "rows"
    splices: Whole = 2000  # scored in a round, beside the generated texts
    final_splices: Whole = 36_000  # in the last, whose ensemble knows the most
    rarity: Annotated[float, Field(ge=0, le=1)] = 0.7
    swaps: Annotated[float, Field(ge=0, le=1)] = 0.5  # the share of a splice's words
    kept_texts: Whole = 4096  # of earlier rounds
    passes: Count = 2
    client_texts: Whole = 4096
    borrowed_texts: Whole = 0  # off, since clients must tell their labels' shares
    borrow_below: Share = 0.05


class FedSTGPlus(Strategy):
    """Every model regresses on the clients' centred logits, over synthetic texts and splices."""

    settings_class = FedSTGPlusSettings
    uses_generator = True
    needs_only_sums = True

    settings: FedSTGPlusSettings

    @classmethod
    def traffic(cls, config: Config, settings: Any, sizes: Sizes) -> tuple[float, float]:
        new, rounds = config.generator.texts_per_round, config.rounds
        written = sum(new + min(done * new, settings.kept_texts) for done in range(rounds))
        spliced = (rounds - 1) * settings.splices + settings.final_splices
        taught = min(rounds * settings.client_texts, written + spliced)
        received = (written + taught) * sizes.text + spliced * min(sizes.text, SPLICE_BYTES)
        return (written + spliced) * sizes.logits, received

    def __init__(self, server: Server, settings: Any) -> None:
        super().__init__(server, settings)
        self.kept: list[tuple[Text, int]] = []  # with their prompts' labels, newest first
        self.is_borrowing = False

    def run_round(self, number: int) -> dict[str, float]:
        server, cohort = self.server, self.server.clients.sample(number)
        count = server.config.generator.texts_per_round
        self.is_borrowing = self._is_starved(cohort)
        generate = partial(server.generate, count)
        samples = generate() if self.is_borrowing else cohort.train_during(generate)
        if not samples:
            return {}
        server.record_texts(samples)
        self.kept = [(s.text, s.label) for s in samples] + self.kept[: self.settings.kept_texts]
        if self.is_borrowing:
            random = random_stream(server.config.seed, "borrowed", number)
            texts = [text for text, _ in self.kept]
            cohort.train(borrowed=self._splices(texts, self.settings.borrowed_texts, random))
        return self.teach(cohort, number) | {"borrowing": float(self.is_borrowing)}

    def teach(self, cohort: Cohort, number: int) -> dict[str, float]:
        server, settings = self.server, self.settings
        random = random_stream(server.config.seed, "splices", number)
        generated, labels = [text for text, _ in self.kept], torch.tensor([y for _, y in self.kept])
        more = settings.final_splices if number == server.config.rounds else settings.splices
        texts = generated + self._splices(generated, more, random)

        teacher = self._teacher(cohort, texts, labels, random)
        server.fit_afresh(
            server.model, texts, SquaredError(teacher), settings.passes, lambda x: 1 - x
        )
        if taught := settings.client_texts:
            server.score_clients_alone()
            cohort.distil(texts[:taught], SquaredError(teacher[:taught]), passes=1)
        agreement = teacher[: len(labels)].argmax(1) == labels
        return {"prompt_agreement": agreement.float().mean().item()}

    @client_step
    @staticmethod
    def label_shares(holder: Holder, request: Payload) -> Payload:
        return starvation.label_shares(holder, request)

    def _is_starved(self, cohort: Cohort) -> bool:
        if not self.settings.borrowed_texts or self.server.config.noise:
            return False
        return starvation.mixing(cohort, self.label_shares) < self.settings.borrow_below

    def _splices(self, texts: list[Text], count: int, random: np.random.Generator) -> list[Text]:
        """Swaps let the clients speak of words that the generator never wrote."""
        made, share = splices(texts, count, random, self.settings.rarity), self.settings.swaps
        kin = kin_of(words_of(made), self.server.model, KIN) if made and share else {}
        return [swapped(text, kin, share, random) for text in made]

    def _teacher(
        self, cohort: Cohort, texts: list[Text], labels: Tensor, random: np.random.Generator
    ) -> Tensor:
        """The ensemble's logits less the clients' label priors. `labels` are the first texts'."""
        centre = self.settings.centre
        if centre == "rows" and not (self.server.config.noise or self.is_borrowing):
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
