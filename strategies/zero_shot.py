"""The baseline without clients."""

from fedsyn import Count, Settings, Spec, Strategy, Supervised, labels_of


class ZeroShotSettings(Settings):
    passes: Count = 1
    """The global model trains on the synthetic texts for this many epochs."""


class ZeroShot(Strategy):
    """The global model learns from synthetic texts and their prompts' labels alone."""

    settings_class = ZeroShotSettings
    spec = Spec(setting="server-only", generator="frozen")

    settings: ZeroShotSettings

    def run_round(self, number: int) -> dict[str, float]:
        server = self.server
        if samples := server.generate(server.config.generator.texts_per_round):
            server.record_texts(samples)
            texts = [sample.text for sample in samples]
            server.fit(texts, Supervised(labels_of(samples)), self.settings.passes)
        return {}
