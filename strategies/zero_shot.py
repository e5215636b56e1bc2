"""The baseline without clients."""

import math
from collections.abc import Sequence

import torch

from fedsyn import Count, Server, Settings, Spec, SquaredError, Strategy, Supervised, Text

READS_PER_LABEL, FEWEST_PASSES, MOST_PASSES = 500, 3, 20


class ZeroShotSettings(Settings):
    passes: Count | None = None
    """The global model trains on the synthetic texts for this many epochs. Unset, it takes 3 to 20,
    and more for many labels or few texts."""


class ZeroShot(Strategy):
    """The global model learns from synthetic texts and their prompts' labels alone."""

    settings_class = ZeroShotSettings
    spec = Spec(setting="server-only", generator="frozen")

    settings: ZeroShotSettings

    def run_round(self, number: int) -> dict[str, float]:
        server = self.server
        server.record_texts(server.generate(server.config.generator.texts_per_round))
        if written := list(server.folder.read_texts()):
            texts = [tuple(own[k] for k in ("text", "text_pair") if k in own) for own in written]
            labels = torch.tensor([server.labels.index(own["label"]) for own in written])
            train_new_model(server, number, texts, Supervised(labels), self.settings.passes)
        return {}


def train_new_model(
    server: Server,
    number: int,
    texts: Sequence[Text],
    objective: Supervised | SquaredError,
    passes: int | None,
) -> None:
    """Replace the global model by one trained on these texts, if that round's model is scored."""
    if number % server.config.evaluation.every and number < server.config.rounds:
        return
    passes = passes or default_passes(len(server.labels), len(texts))
    server.model.load_trained(server.new_model(server.config.server.model).trained())
    server.fit_afresh(server.model, texts, objective, passes, lambda done: 1 - done)


def default_passes(labels: int, texts: int) -> int:
    return min(max(math.ceil(READS_PER_LABEL * labels / texts), FEWEST_PASSES), MOST_PASSES)
