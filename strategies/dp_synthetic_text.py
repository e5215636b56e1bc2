"""DP synthetic text (Yue et al., 2023), with the label histogram noised and inside the budget."""

from typing import Any, Literal

import torch

from fedsyn import (
    Config,
    Holder,
    InputError,
    Payload,
    Server,
    Settings,
    Spec,
    Strategy,
    client_step,
)
from fedsyn.config.schema import ClientModel, Count, Share
from fedsyn.data.codes import Codes
from fedsyn.data.examples import Examples
from fedsyn.runs.folder import RunFolder
from fedsyn.server.synthesis import check_earlier_run

Stage = Literal["tune", "generate", "classify"]
STAGES: list[Stage] = ["tune", "generate", "classify"]


class DpSyntheticTextSettings(Settings):
    passes: Count = 3
    histogram_share: Share = 0.1
    first: Stage = "tune"
    last: Stage = "classify"

    @property
    def stages(self) -> list[Stage]:
        return STAGES[STAGES.index(self.first) : STAGES.index(self.last) + 1]


class DpSyntheticText(Strategy):
    """A language model is tuned on the pooled rows; a classifier learns from its texts alone."""

    settings_class = DpSyntheticTextSettings
    spec = Spec(setting="centralized", client_model="generator")

    settings: DpSyntheticTextSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        generator = config.generator
        if not settings.stages:
            raise InputError(f"The stage {settings.last!r} comes before {settings.first!r}.")
        if generator.url:
            raise InputError(
                "A running server does not have the tuned model. Leave out generator.url, and "
                'fedsyn starts vLLM itself with generator.backend = "vllm".'
            )
        if (settings.first == "tune") == bool(generator.from_run):
            raise InputError(
                "Give generator.from-run and a later strategy.dp-synthetic-text.first together, "
                "or neither."
            )
        rounds = 1 if generator.from_run else config.rounds
        holder = {"count": 1, "models": [ClientModel(name=generator.model)]}
        share = {"release_share": settings.histogram_share}
        changes = {
            "rounds": rounds,
            "clients": config.clients.model_copy(update=holder),
            "evaluation": config.evaluation.model_copy(update={"every": rounds}),
            "privacy": config.privacy and config.privacy.model_copy(update=share),
        }
        config = config.model_copy(update=changes)
        if generator.from_run:
            return check_earlier_run(config, RunFolder(generator.from_run), settings.first)
        return config

    @classmethod
    def releases(cls, rounds: int, settings: Any) -> int:
        return int("tune" in settings.stages)

    @classmethod
    def trainings(cls, rounds: int, settings: Any) -> int:
        return rounds if "tune" in settings.stages else 0

    def __init__(self, server: Server, settings: DpSyntheticTextSettings) -> None:
        super().__init__(server, settings)
        self.ends_with_model = "classify" in settings.stages
        if earlier := server.config.generator.from_run:
            server.synthesis.inherit(earlier)

    def run_round(self, number: int) -> dict[str, float]:
        stages, synthesis = self.settings.stages, self.server.synthesis
        holder, is_last = self.server.clients.everyone(), number == self.server.config.rounds
        if "tune" in stages:
            holder.train(keep_optimizer=True)
        if "tune" in stages and is_last:
            ((_, reply),) = holder.run(self.histogram, Payload(synthesis.codes.columns))
            synthesis.keep(reply.tensors["counts"].tolist())
        figures = synthesis.generate() if is_last and "generate" in stages else {}
        if is_last and "classify" in stages:
            figures |= synthesis.classify(self.settings.passes)
        return figures

    @client_step
    @staticmethod
    def histogram(holder: Holder, request: Payload) -> Payload:
        """Every cell gets noise, the empty ones too."""
        codes = Codes(request.values)

        def shares(unit: Examples) -> torch.Tensor:
            return torch.from_numpy(codes.cells_of(unit)).bincount(minlength=len(codes)) / len(unit)

        return Payload(tensors={"counts": holder.private_sum(shares, len(codes), bound=1.0)})
