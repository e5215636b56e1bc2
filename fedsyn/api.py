"""Running an experiment from Python, and reading what it left."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fedsyn.config.load import load_config
from fedsyn.config.schema import METRICS, Config
from fedsyn.runs.folder import RunFolder
from fedsyn.utils.errors import InputError
from fedsyn.utils.network import NO_TELEMETRY

Texts = Sequence[str] | Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Result:
    """A completed run. Its scores are the global model's or, without one, the clients' mean."""

    folder: Path
    scores: dict[str, float]  # accuracy, f1, macro_f1, auroc and auprc
    epsilon: float | None  # None without a guarantee
    delta: float | None
    labels: list[str]
    notes: list[str]
    rounds: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    record: dict[str, Any] = field(repr=False)  # all of result.json

    @property
    def accuracy(self) -> float | None:
        """It is None for a run that scored no model."""
        return self.scores.get("accuracy")

    def probabilities(self, texts: Texts, client: int | None = None) -> list[dict[str, float]]:
        """Return each text's probabilities by label, from the global model or that client's."""
        from fedsyn.runs.predict import probabilities_of

        columns = len(self.record["data"]["text_columns"])
        rows = [text if isinstance(text, tuple | list) else (text,) for text in texts]
        fit = all(len(r) == columns and all(isinstance(s, str) for s in r) for r in rows)
        if isinstance(texts, str) or not fit or self.record["data"].get("images"):
            kind = "pairs of strings" if columns == 2 else "strings"
            raise InputError(f"Give a list of {kind}. For images, use `fedsyn predict`.")
        shares = probabilities_of(RunFolder(self.folder), client, rows)
        return [dict(zip(self.labels, own, strict=True)) for own in shares]

    def predict(self, texts: Texts, client: int | None = None) -> list[str]:
        return [max(own, key=own.__getitem__) for own in self.probabilities(texts, client)]


def run(
    config: str | Path | Config,
    overrides: Iterable[str] = (),
    *,
    out: str | Path | None = None,
    engine: Literal["local", "ray"] = "local",
    resume: bool = False,
) -> Result:
    """Do what `fedsyn run` does. Raise InputError before any training, or RunError during it."""
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if isinstance(config, Config) and overrides:
        raise InputError("Give the overrides to load_config, which made that Config.")
    if engine not in ("local", "ray"):
        raise InputError(f'engine is {engine!r}, but should be "local" or "ray".')
    loaded = config if isinstance(config, Config) else load_config(config, overrides)
    os.environ.update(NO_TELEMETRY)
    from fedsyn.launch.start import run_here

    return open_run(run_here(loaded, None if out is None else Path(out), engine, resume).path)


def open_run(folder: str | Path) -> Result:
    stored = RunFolder(Path(folder).expanduser().resolve())
    record = stored.read_result()
    if record["status"] != "completed":
        raise InputError(f"The run in {stored.path} has the status {record['status']!r}.")
    # Noise that follows from the seed protects nobody, so its ε is no guarantee.
    is_real = not (record.get("privacy") or {}).get("reproducible")
    return Result(
        stored.path,
        {key: record[key] for key in METRICS if record.get(key) is not None},
        record["epsilon"] if is_real else None,
        record["delta"] if is_real else None,
        record["data"]["labels"],
        record.get("notes", []),
        stored.read_metrics(),
        record,
    )
