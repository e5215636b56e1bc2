"""FedMD (Li and Wang, 2019), without its pretraining on labelled public data."""

from typing import Any

from fedsyn import PROBLEMS, AbsoluteError, Cohort, Config, Count, Settings, Sizes, Spec, Strategy


class FedMDSettings(Settings):
    passes: Count = 1
    """Each client distils for this many epochs a round."""


class FedMD(Strategy):
    """Clients fit their mean logits on shared text, then their own rows; no global model."""

    settings_class = FedMDSettings
    spec = Spec(
        global_model="none", generator="public-or-frozen", replies="summed", problems=PROBLEMS
    )

    settings: FedMDSettings

    @classmethod
    def trainings(cls, rounds: int, settings: Any) -> int:
        return rounds + 1

    @classmethod
    def traffic(cls, config: Config, settings: Any, sizes: Sizes) -> tuple[float, float]:
        texts = config.rounds * config.generator.texts_per_round
        return texts * sizes.logits, texts * (sizes.text + sizes.logits)

    def run_round(self, number: int) -> dict[str, float]:
        cohort = self.server.clients.sample(number)
        # An untrained client has nothing to share. After round 1, that is one that was missing.
        asked = self.server.clients.active if number == 1 else cohort.members
        if untrained := [client for client in asked if not client.version]:
            Cohort(self.server.clients, untrained).train()
        if texts := self.server.shared_texts():
            cohort.distil(texts, AbsoluteError(cohort.mean_logits(texts)), self.settings.passes)
        cohort.train()
        return {}
