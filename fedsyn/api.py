"""Running an experiment from Python, and reading what it left."""

import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fedsyn.config.load import extending, load_config
from fedsyn.config.schema import Config, ProblemName
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.scores import metric_in, problem_in, score_names
from fedsyn.utils.errors import InputError
from fedsyn.utils.network import NO_TELEMETRY

if TYPE_CHECKING:
    from torch import Tensor

    from fedsyn.runs.saved import SavedModel

Texts = Sequence[str] | Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Result:
    """A completed run. Its scores are the global model's or, without one, the clients' mean."""

    folder: Path
    scores: dict[str, float]  # all that its kind of problem has, such as accuracy and macro_f1
    epsilon: float | None  # None without a guarantee
    delta: float | None
    labels: list[str]
    notes: list[str]
    rounds: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    record: dict[str, Any] = field(repr=False)  # all of result.json

    @property
    def problem(self) -> ProblemName:
        return problem_in(self.record)

    @property
    def metric(self) -> str:
        """The key of the main score: accuracy, micro_f1 or r2."""
        return metric_in(self.record)

    @property
    def score(self) -> float | None:
        """The main score. It is None for a run that scored no model."""
        return self.scores.get(self.metric)

    @property
    def accuracy(self) -> float | None:
        """With several labels a row counts only if all are right. Regression has no accuracy."""
        return self.scores.get("accuracy")

    def probabilities(self, texts: Texts, client: int | None = None) -> list[dict[str, float]]:
        """Return each text's probabilities by label, from the global model or that client's."""
        if self.problem == "regression":
            raise InputError("A regression model has no probabilities; `predict` gives its values.")
        model, batches = self._logits(texts, client)
        shares = (own for logits in batches for own in model.problem.outputs(logits).tolist())
        return [dict(zip(self.labels, own, strict=True)) for own in shares]

    def predict(self, texts: Texts, client: int | None = None) -> list[Any]:
        """Return each text's label, its list of labels, or its value."""
        model, batches = self._logits(texts, client)
        return [own for logits in batches for own in model.predictions(logits)]

    def generate(
        self,
        count: int = 100,
        overrides: Iterable[str] = (),
        *,
        labels: Iterable[str] = (),
        balanced: bool = False,
        seed: int | None = None,
        out: str | Path | None = None,
    ) -> list[dict[str, Any]]:
        """Do what `fedsyn generate` does, and return the rows. `out` gets them too."""
        os.environ.update(NO_TELEMETRY)
        from fedsyn.runs.generate import Generation

        folder, rows = RunFolder(self.folder), list[dict[str, Any]]()
        generation = Generation(folder, count, _listed(labels), balanced, seed, _listed(overrides))
        with generation.file(Path(out)) if out else nullcontext(lambda rows: None) as save:

            def add(batch: list[dict[str, Any]]) -> None:
                save(batch)
                rows.extend(batch)

            generation.write(add)
        return rows

    def _logits(self, texts: Texts, client: int | None) -> "tuple[SavedModel, list[Tensor]]":
        from fedsyn.runs.saved import SavedModel, batches_of

        columns = len(self.record["data"]["text_columns"])
        rows = [text if isinstance(text, tuple | list) else (text,) for text in texts]
        fit = all(len(r) == columns and all(isinstance(s, str) for s in r) for r in rows)
        if isinstance(texts, str) or not fit or self.record["data"].get("images"):
            kind = "pairs of strings" if columns == 2 else "strings"
            raise InputError(f"Give a list of {kind}. For images, use `fedsyn predict`.")
        model = SavedModel(RunFolder(self.folder), client)
        return model, [model.logits(rows[batch]) for batch in batches_of(rows)]


def run(
    config: str | Path | Config,
    overrides: Iterable[str] = (),
    *,
    out: str | Path | None = None,
    engine: Literal["local", "ray"] = "local",
    resume: bool = False,
    extend: str | Path | None = None,
) -> Result:
    """Do what `fedsyn run` does. Raise InputError before any training, or RunError during it."""
    overrides = _listed(overrides)
    if isinstance(config, Config) and overrides:
        raise InputError("Give the overrides to load_config, which made that Config.")
    if engine not in ("local", "ray"):
        raise InputError(f'engine is {engine!r}, but should be "local" or "ray".')
    loaded = config if isinstance(config, Config) else load_config(config, overrides)
    os.environ.update(NO_TELEMETRY)
    from fedsyn.launch.start import run_here

    loaded = loaded if extend is None else extending(loaded, extend)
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
        {k: record[k] for k in score_names(problem_in(record)) if record.get(k) is not None},
        record["epsilon"] if is_real else None,
        record["delta"] if is_real else None,
        record["data"]["labels"],
        record.get("notes", []),
        stored.read_metrics(),
        record,
    )


def _listed(words: Iterable[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)
