"""The stages of the strategies that fine-tune the generator.

Only `tune` reaches the rows. All that the later stages read has left the clients within ε.
"""

from abc import abstractmethod
from statistics import fmean, pstdev
from typing import Any, Literal

import numpy as np
import torch

from fedsyn import (
    ClientModel,
    Codes,
    Config,
    Count,
    InputError,
    RunFolder,
    Sample,
    Server,
    Settings,
    Share,
    Strategy,
    Supervised,
    TunedGenerator,
    client_step,
    continuing,
    with_changes,
)
from strategies.dp_synthetic_text.counts import histogram, release
from strategies.zero_shot import default_passes

Stage = Literal["tune", "generate", "classify"]
STAGES: list[Stage] = ["tune", "generate", "classify"]


class SynthesisSettings(Settings):
    passes: Count | None = None
    """Each classifier trains on the synthetic texts for this many epochs. Unset, it takes as many
    as under `zero-shot`."""
    histogram_share: Share = 0.1
    """This is the histogram's share of ε, relative to fine-tuning."""
    first: Stage = "tune"
    """The run starts at this stage."""
    last: Stage = "classify"
    """The run stops after this stage."""

    @property
    def stages(self) -> list[Stage]:
        return STAGES[STAGES.index(self.first) : STAGES.index(self.last) + 1]


class Synthesis(Strategy):
    """Fine-tune the generator, write a synthetic data set, and train the global model on it."""

    settings_class = SynthesisSettings

    histogram = client_step(histogram)

    settings: SynthesisSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        earlier = config.generator.from_run
        if not settings.stages:
            raise InputError(f"The stage {settings.last!r} comes before {settings.first!r}.")
        if (settings.first == "tune") == bool(earlier):
            raise InputError(
                f"Give generator.from-run and a later strategy.{config.strategy.name}.first "
                "together, or neither."
            )
        rounds = 1 if earlier else config.rounds
        config = with_changes(
            config,
            rounds=rounds,
            clients={"models": [ClientModel(name=config.generator.model)]},
            evaluation={"every": rounds},
            privacy={"release_share": settings.histogram_share},
        )
        if not earlier:
            return config
        needed = "histogram.json" if settings.first == "generate" else "synthetic.csv"
        if not (earlier / needed).is_file():
            raise InputError(
                f"To start at {settings.first!r}, {earlier} needs a {needed}; name another."
            )
        if "code" not in next(RunFolder(earlier).read_texts(), {"code": None}):
            raise InputError(f"The texts of {earlier} are no fine-tuned generator's; name another.")
        if settings.first == "generate":
            TunedGenerator.of(RunFolder(earlier)).token_bias(config.generator)
        return continuing(config, RunFolder(earlier))

    @classmethod
    def releases(cls, rounds: int, settings: Any) -> int:
        return int("tune" in settings.stages)

    @classmethod
    def trainings(cls, rounds: int, settings: Any) -> int:
        return rounds if "tune" in settings.stages else 0

    def __init__(self, server: Server, settings: SynthesisSettings) -> None:
        super().__init__(server, settings)
        self.ends_with_model = "classify" in settings.stages
        if earlier := server.config.generator.from_run:
            server.inherit_ledger(RunFolder(earlier))

    @abstractmethod
    def tune(self, number: int) -> None:
        """Fine-tune the generator for that round."""

    @abstractmethod
    def save_generator(self) -> None:
        """Put it into the run folder."""

    def run_round(self, number: int) -> dict[str, float]:
        server, stages = self.server, self.settings.stages
        source = RunFolder(server.config.generator.from_run or server.folder.path)
        if "tune" in stages:
            self.tune(number)
        if number < server.config.rounds:
            return {}
        if "tune" in stages:
            release(server, self.histogram)
            self.save_generator()
        figures = self.generate(TunedGenerator.of(source)) if "generate" in stages else {}
        if "classify" in stages:
            figures |= self.classify(server.folder if "generate" in stages else source)
        return figures

    def generate(self, tuned: TunedGenerator) -> dict[str, float]:
        server = self.server
        cells = tuned.cells(server.config.generator.texts_per_round)
        server.use_generator(tuned)
        records = [self._record(own, tuned.codes) for own in server.generate(len(cells), cells)]
        server.close()
        server.folder.add_texts(records)
        column = server.text_columns[0]
        rows = [{column: r["text"], **r["code"], "perplexity": r["perplexity"]} for r in records]
        server.publish_rows(rows)
        perplexities = [record["perplexity"] for record in records] or [0.0]
        return {"perplexity": fmean(perplexities), "perplexity_std": pstdev(perplexities)}

    def classify(self, written: RunFolder) -> dict[str, float]:
        """The label's classifier is the run's model. Return the accuracy of each attribute's."""
        server, test, scores = self.server, self.server.test, {}
        if not (records := list(written.read_texts())):
            return {}  # the generator's tally ends the run
        texts = [(record["text"],) for record in records]
        columns = Codes.of(server.config, server.labels).columns
        for place, (column, names) in enumerate(columns.items()):
            ids = {name: number for number, name in enumerate(names)}
            objective = Supervised(torch.tensor([ids[r["code"][column]] for r in records]))
            model = server.new_model(server.config.server.model, names) if place else server.model
            passes = self.settings.passes or default_passes(len(names), len(texts))
            server.fit_afresh(model, texts, objective, passes, lambda done: 1 - done)
            if place:
                predicted = model.logits(model.read(test)).argmax(1).numpy()
                scores[f"accuracy_{column}"] = float(
                    np.mean(predicted == test.label_columns[:, place])
                )
                model.save(server.folder.path / "attributes" / str(place))
        return scores

    def _record(self, sample: Sample, codes: Codes) -> dict[str, Any]:
        code = codes.values(sample.label)
        return {
            "round": self.server.config.rounds,
            "label": next(iter(code.values())),
            "text": " ".join(sample.text[0].split()),
            "code": code,
            "perplexity": sample.perplexity,
        }
