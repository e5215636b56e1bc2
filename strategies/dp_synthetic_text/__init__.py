"""DP synthetic text (Yue et al., 2023), with the label histogram noised and inside the budget."""

from typing import Any, Literal

import torch

from fedsyn import (
    ClientModel,
    Codes,
    Config,
    Count,
    Examples,
    Holder,
    InputError,
    Payload,
    RunFolder,
    Server,
    Settings,
    Share,
    Spec,
    Strategy,
    client_step,
    continuing,
    with_changes,
)
from strategies.dp_synthetic_text.stages import HISTOGRAM, Synthesis

Stage = Literal["tune", "generate", "classify"]
STAGES: list[Stage] = ["tune", "generate", "classify"]


class DpSyntheticTextSettings(Settings):
    passes: Count = 3
    """Each classifier trains on the synthetic texts for this many epochs."""
    histogram_share: Share = 0.1
    """This is the label histogram's share of ε, relative to fine-tuning."""
    first: Stage = "tune"
    """The run starts at this stage."""
    last: Stage = "classify"
    """The run stops after this stage."""

    @property
    def stages(self) -> list[Stage]:
        return STAGES[STAGES.index(self.first) : STAGES.index(self.last) + 1]


class DpSyntheticText(Strategy):
    """A language model is fine-tuned on the pooled rows, and its texts train a classifier."""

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
        config = with_changes(
            config,
            rounds=rounds,
            clients={"count": 1, "models": [ClientModel(name=generator.model)]},
            evaluation={"every": rounds},
            privacy={"release_share": settings.histogram_share},
        )
        if not (earlier := generator.from_run):
            return config
        needed = HISTOGRAM if settings.first == "generate" else "synthetic.csv"
        if not (earlier / needed).is_file():
            raise InputError(
                f"To start at {settings.first!r}, {earlier} needs a {needed}; name another."
            )
        return continuing(config, RunFolder(earlier))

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
            server.inherit_ledger(RunFolder(earlier))

    def run_round(self, number: int) -> dict[str, float]:
        stages, synthesis = self.settings.stages, Synthesis(self.server)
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
