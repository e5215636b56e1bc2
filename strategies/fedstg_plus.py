"""FedSTG, changed so that it survives label skew. docs/strategies.md gives the reasons."""

from typing import Any, Literal

import torch
from torch import Tensor

from fedsyn import Config, Server, Settings, SquaredError, Strategy
from fedsyn.config.schema import Count, Whole
from fedsyn.data.examples import Text
from fedsyn.generation.splices import jumbles, splices
from fedsyn.seeds import random_stream
from fedsyn.strategy import Sizes

JUMBLES = 500
SPLICE_BYTES = 70  # of English text


class FedSTGPlusSettings(Settings):
    centre: Literal["texts", "jumbles", "none"] = "texts"
    splices: Whole = 2000  # scored in a round, beside the generated texts
    final_splices: Whole = 36_000  # in the last, whose ensemble knows the most
    kept_texts: Whole = 4096  # of earlier rounds
    passes: Count = 2
    client_texts: Whole = 4096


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

    def run_round(self, number: int) -> dict[str, float]:
        server, settings = self.server, self.settings
        cohort, random = (
            server.clients.sample(number),
            random_stream(server.config.seed, "splices", number),
        )
        count = server.config.generator.texts_per_round
        samples = cohort.train_during(lambda: server.generate(count))
        if not samples:
            return {}
        server.record_texts(samples)
        self.kept = [(s.text, s.label) for s in samples] + self.kept[: settings.kept_texts]
        generated, labels = [text for text, _ in self.kept], torch.tensor([y for _, y in self.kept])
        more = settings.final_splices if number == server.config.rounds else settings.splices
        texts = generated + splices(generated, more, random)

        blanks = jumbles(generated, JUMBLES, random) if settings.centre == "jumbles" else []
        teacher, neutral = cohort.weighted_logits(texts + blanks).split([len(texts), len(blanks)])
        if settings.centre == "texts":  # with every label counting alike
            own = teacher[: len(labels)]
            neutral = torch.stack([own[labels == y].mean(0) for y in labels.unique()])
        teacher = teacher if settings.centre == "none" else centred(teacher, neutral)
        server.fit_afresh(
            server.model, texts, SquaredError(teacher), settings.passes, lambda x: 1 - x
        )
        if taught := settings.client_texts:
            cohort.distil(texts[:taught], SquaredError(teacher[:taught]), passes=1)
        agreement = teacher[: len(labels)].argmax(1) == labels
        return {"prompt_agreement": agreement.float().mean().item()}


def centred(logits: Tensor, neutral: Tensor) -> Tensor:
    """Less their mean on texts that favour no label, and at a spread of 1.

    That takes off each client's label prior without asking for it, and does to a sum what it would
    do to each term. Clients with one class then add almost nothing, so the rest is scaled up.
    """
    shifted = logits - neutral.mean(0)
    shifted -= shifted.mean(1, keepdim=True)
    return shifted / shifted.square().mean().sqrt().clamp(min=1e-6)
