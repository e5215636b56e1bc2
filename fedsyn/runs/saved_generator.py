"""A completed run's generator, as it opens on any machine: from the run folder and no rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fedsyn.config.load import config_of, overridden, override_tables
from fedsyn.config.schema import Config, GeneratorConfig
from fedsyn.config.tables import without
from fedsyn.data.codes import Codes
from fedsyn.generation.prompts import Prompts
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.provenance import earlier_runs
from fedsyn.runs.tuned_generator import HISTOGRAM, TunedGenerator, allocate
from fedsyn.utils.errors import InputError, suggest

if TYPE_CHECKING:
    from fedsyn.generation.backends import GeneratorSpec

# The run's own values of these keys are dropped. They describe its machine, and could make a
# folder from elsewhere start any program here.
MACHINE_KEYS = ("device", "precision", "gpus", "placement")
OWN_SERVER_KEYS = ("backend", "executable", "serve-arguments", "start-timeout", "timeout", "outage")
RUNNING_SERVER_KEYS = (
    *("url", "served-name", "api-key-variable", "request-fields"),
    *("adapter-folder", "adapter-folder-on-server"),
)
# These keys of [generator] shaped the run, and cannot change what it left.
TRAINING_KEYS = (
    *("texts-per-round", "cache", "from-run", "control-code", "tuning-length", "learning-rate"),
    *("train-batch-size", "max-grad-norm", "clip-range", "micro-batch-tokens"),
    *("lora-rank", "lora-alpha", "lora-dropout", "lora-modules", "gradient-checkpointing"),
)
HINTS = {
    "seed": "Use --seed.",
    "generator.texts-per-round": "Use --count.",
    "generator.url": 'fedsyn starts vLLM itself, with generator.backend = "vllm".',
}


@dataclass(frozen=True)
class SavedGenerator:
    config: Config  # the run's, for this machine and with the overrides
    result: Record
    tuned: TunedGenerator  # after training by feedback, its cells are the labels in equal shares
    prompts: Prompts | None  # the run's own, unless it was fine-tuned on control codes

    @classmethod
    def of(cls, folder: RunFolder, overrides: Sequence[str] = ()) -> "SavedGenerator":
        result = folder.read_result()
        if result["status"] != "completed":
            raise InputError(
                f"That run's status is {result['status']!r}, so it has no generator to use. "
                f"Complete it with `fedsyn run {folder.path} --resume`."
            )
        stored, data, prompts = folder.read_config(), result["data"], None
        if (folder.path / HISTOGRAM).is_file():
            tuned = TunedGenerator.of(folder)
        elif folder.adapter.is_dir():
            labels = data["labels"]
            codes = Codes({stored.data.label_columns[0]: labels})
            tuned = TunedGenerator(folder, stored.generator.model, codes, [1.0] * len(labels))
            prompts = Prompts.of(stored.prompt, labels, len(data["text_columns"]))
        elif earlier := stored.generator.from_run:
            raise InputError(f"That run took its generator from {earlier}; name that folder.")
        else:
            raise InputError(
                f"That run of {result['strategy']} has no tuned generator. Name a run of "
                "dp-synthetic-text, federated-generator, popri or fedstg."
            )
        config = _configured(stored, overrides)
        if config.generator.model != tuned.base:
            _check_base(tuned, config.generator.model, result)
        return cls(config, result, replace(tuned, base=config.generator.model), prompts)

    @property
    def labels(self) -> list[str]:
        return self.tuned.codes.labels

    @property
    def prompt_agreement(self) -> float | None:
        """If the run relabelled its texts, the share of its last ones that kept their label."""
        shares = (record.get("prompt_agreement") for record in self.tuned.folder.read_metrics())
        return next((share for share in reversed(list(shares)) if share is not None), None)

    def cells(self, count: int, labels: Sequence[str]) -> np.ndarray:
        """Return each text's cell. Chosen labels get equal shares, and keep their attributes'."""
        if not labels:
            return np.array(self.tuned.cells(count))
        for name in (name for name in labels if name not in self.labels):
            raise InputError(f"That run has no label {name!r}. {suggest(name, self.labels)}")
        chosen = [self.labels.index(name) for name in dict.fromkeys(labels)]
        counts = np.reshape(self.tuned.counts, (len(self.labels), -1))
        parts = np.zeros(counts.shape, np.int64)
        for label, total in zip(chosen, allocate([1.0] * len(chosen), count), strict=True):
            parts[label] = allocate(counts[label].tolist(), total)
        return np.repeat(np.arange(parts.size), parts.ravel())

    def spec(self, count: int) -> "GeneratorSpec":
        """A small job may replace as many unusable texts as a round of the run."""
        settings = self.config.generator
        most = {"texts_per_round": max(count, settings.texts_per_round)}
        unused = {"token_bias": 0.0} if self.prompts else {}  # it is for control codes alone
        spec = self.tuned.spec(settings.model_copy(update=most | unused))
        return replace(spec, prompts=self.prompts or spec.prompts)


def _configured(stored: Config, overrides: Sequence[str]) -> Config:
    changes = override_tables(overrides)
    keys = (field.alias for field in GeneratorConfig.model_fields.values())
    allowed = [f"generator.{key}" for key in keys if key not in RUNNING_SERVER_KEYS + TRAINING_KEYS]
    for key in (override.partition("=")[0].strip().replace("_", "-") for override in overrides):
        if key not in allowed and key.partition(".")[0] not in MACHINE_KEYS:
            hint = HINTS.get(key) or suggest(key, [*allowed, *MACHINE_KEYS])
            raise InputError(f"{key} cannot be set when generating from a run. {hint}")
    dropped = {"generator": dict.fromkeys(OWN_SERVER_KEYS + RUNNING_SERVER_KEYS)}
    table = without(stored.as_table(), dropped | dict.fromkeys(MACHINE_KEYS))
    table = overridden(table, changes)
    if table["generator"].get("backend") == "openai":
        raise InputError('A tuned generator needs generator.backend = "transformers" or "vllm".')
    return config_of(table)


def _check_base(tuned: TunedGenerator, model: str, result: Record) -> None:
    """`generator.model` may say where the pretrained model is now, but must add no knowledge."""
    if not tuned.is_adapter:
        raise InputError("That run's folder holds the whole generator; leave out generator.model.")
    counted = {run["run"] for run in result.get("started_from", [])}
    if any(run["run"] not in counted for run in earlier_runs([model])):
        raise InputError(
            f"The model {model!r} was trained in another run, which this one's guarantee does not "
            f"cover. Name a copy of {tuned.base!r}."
        )
