"""The generator that a run has fine-tuned, with its control codes and its noisy histogram."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
from torch import Tensor

from fedsyn.config.schema import Config, GeneratorConfig
from fedsyn.data.codes import Codes
from fedsyn.data.examples import Task
from fedsyn.generation.code_prompts import CodePrompts
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.unseen import check_unseen
from fedsyn.strategy import Spec, with_changes
from fedsyn.utils.errors import InputError, suggest
from fedsyn.utils.files import atomically, read_versioned, write_json

if TYPE_CHECKING:
    from fedsyn.generation.backends import GeneratorSpec

HISTOGRAM, PMI, FORMAT = "histogram.json", "pmi.safetensors", 1  # the format covers both


@dataclass(frozen=True)
class TunedGenerator:
    """All of it has left the data holders within ε, so sampling from it costs nothing more."""

    folder: RunFolder
    base: str  # the pretrained model
    codes: Codes
    counts: list[float]  # by cell of `codes`

    @classmethod
    def of(cls, folder: RunFolder) -> "TunedGenerator":
        if not (file := folder.path / HISTOGRAM).is_file():
            raise InputError(
                f"{folder.path} has no {HISTOGRAM}. Name the folder of a run in which "
                "dp-synthetic-text or federated-generator has fine-tuned the generator."
            )
        content, config = read_versioned(file, FORMAT, "a run folder"), folder.read_config()
        codes = Codes(content["columns"], config.generator.control_code, config.prompt.labels or {})
        tuned = cls(folder, config.generator.model, codes, content["counts"])
        if not any(tuned.weights.glob("*.safetensors")):
            raise InputError(f"{folder.path} has lost its generator's weights; restore them.")
        return tuned

    @classmethod
    def record(
        cls, folder: RunFolder, codes: Codes, counts: Sequence[float], pmi: Tensor | None = None
    ) -> None:
        """`pmi` [labels, vocabulary] is each token's pointwise mutual information with a label."""
        if pmi is not None:
            with atomically(folder.path / PMI) as draft:
                draft.write_bytes(safetensors.torch.save({"pmi": pmi}))
        content = {"format": FORMAT, "columns": codes.columns, "counts": list(counts)}
        write_json(folder.path / HISTOGRAM, content)

    @property
    def is_adapter(self) -> bool:
        return self.folder.adapter.is_dir()

    @property
    def weights(self) -> Path:
        """The folder of its adapter, or else of the data holder's whole model."""
        return self.folder.adapter if self.is_adapter else self.folder.model(0)

    def token_bias(self, settings: GeneratorConfig) -> Tensor | None:
        if not settings.token_bias:
            return None
        try:
            return settings.token_bias * safetensors.torch.load_file(self.folder.path / PMI)["pmi"]
        except (OSError, KeyError, safetensors.SafetensorError):
            raise InputError(
                f"{self.folder.path} has no readable {PMI}, which a run writes only if it "
                "fine-tunes with generator.token-bias. Set generator.token-bias = 0."
            ) from None

    def cells(self, total: int) -> list[int]:
        """Return the cell of each of `total` texts, in the histogram's proportions."""
        return np.repeat(np.arange(len(self.counts)), allocate(self.counts, total)).tolist()

    def prompts(self, labels: Sequence[str] | None = None) -> CodePrompts:
        """Prompt for those labels, with attributes as in the histogram, or else for each cell."""
        codes, names = self.codes.prompts(), self.codes.labels
        if labels is None:
            ids = [cell * len(names) // len(codes) for cell in range(len(codes))]
            return CodePrompts.among(codes, [[code] for code in codes], [[1.0]] * len(codes), ids)
        for label in sorted(set(labels) - set(names)):
            raise InputError(
                f"The generator in {self.folder.path} was not tuned on the label {label!r}. "
                + suggest(label, names)
            )
        ids = list(map(names.index, labels))
        cells = np.arange(len(codes)).reshape(len(names), -1)[ids]
        return CodePrompts.among(
            [self.codes.wording.get(label, label) for label in labels],
            [[codes[cell] for cell in own] for own in cells],
            [_shares([self.counts[cell] for cell in own]).tolist() for own in cells],
            ids,
        )

    def spec(
        self, settings: GeneratorConfig, labels: Sequence[str] | None = None
    ) -> "GeneratorSpec":
        """Its texts stay out of `generator.cache`, which other runs read without counting ε."""
        from fedsyn.generation.backends import GeneratorSpec

        model = self.base if self.is_adapter else str(self.weights)
        own = settings.model_copy(update={"model": model, "cache": None})
        adapter = self.weights if self.is_adapter else None
        return GeneratorSpec(own, self.prompts(labels), False, adapter, self.token_bias(settings))


def allocate(counts: Sequence[float], total: int) -> np.ndarray:
    """Divide `total` by largest remainder."""
    quotas = total * _shares(counts)
    parts = np.floor(quotas).astype(np.int64)
    parts[np.argsort(parts - quotas, kind="stable")[: total - parts.sum()]] += 1
    return parts


def check_own_server(settings: GeneratorConfig) -> None:
    if settings.url:
        raise InputError(
            "A running server does not have the tuned model. Leave out generator.url, and "
            'fedsyn starts vLLM itself with generator.backend = "vllm".'
        )


def borrowed_generator(config: Config, spec: Spec, task: Task) -> TunedGenerator | None:
    """Return the generator of `generator.from-run`, if the strategy would prompt one."""
    is_replaced = spec.generator == "public-or-frozen" and config.data.public
    if not (config.generator.from_run and spec.uses_generator) or is_replaced:
        return None
    name, folder = config.strategy.name, RunFolder(config.generator.from_run)
    if spec.generator not in ("frozen", "public-or-frozen"):
        raise InputError(
            f"{name} cannot use a fine-tuned generator. Leave out generator.from-run, or choose "
            "one with a frozen generator, such as fedstg-plus."
        )
    if len(task.text_columns) != 1:
        raise InputError(
            "A fine-tuned generator writes single texts; leave out generator.from-run."
        )
    check_own_server(config.generator)
    tuned = TunedGenerator.of(folder)
    if folder.status() != "completed":
        raise InputError(f"The run in {folder.path} has not completed; resume it first.")
    check_unseen(config, task, folder)
    return tuned


def with_generator_of(config: Config, tuned: TunedGenerator) -> Config:
    return with_changes(
        config, generator={"model": tuned.base, "control_code": tuned.codes.template}
    )


def _shares(counts: Sequence[float]) -> np.ndarray:
    """Noisy counts may be negative, even all of them."""
    weights = np.maximum(counts, 0.0) if max(counts) > 0 else np.ones(len(counts))
    return weights / weights.sum()
