"""The run folder: every file that a run leaves, and its format."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from fedsyn.config.load import load_config, save_config
from fedsyn.config.migration import migrated, reading_as_before
from fedsyn.config.schema import Config
from fedsyn.utils.errors import InputError
from fedsyn.utils.files import durably, flush, locked, read_versioned, remove_drafts, write_json
from fedsyn.utils.spreadsheets import write_rows

FORMAT = 2  # of the folder as a whole; recorded in result.json
LOG, ENGINE_LOG = "progress.log", "flower.log"  # an engine opens both before the ServerApp starts
CHECKPOINT = "checkpoint.safetensors"
GROWING = ("metrics.jsonl", "synthetic.jsonl", "overheard.jsonl")

Record = dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, out: Path | None, config: Config) -> "RunFolder":
        """Create `out`, or a folder under runs/ that is named by time, strategy and seed."""
        try:
            if out is None:
                return cls(_new_folder(config))
            out = out.expanduser().resolve()
            out.mkdir(parents=True, exist_ok=True)
            if any(entry.name not in (LOG, ENGINE_LOG) for entry in out.iterdir()):
                unfinished = (out / CHECKPOINT).exists()
                raise InputError(
                    f"{out} is not empty, and a run overwrites nothing; name a new folder"
                    + (", or continue its run by --resume." if unfinished else ".")
                )
            if not os.access(out, os.W_OK):
                raise InputError(f"Cannot write to {out}; name another run folder.")
            return cls(out)
        except OSError as error:
            raise InputError(
                f"Cannot create the run folder {error.filename}: {error.strerror}. Name another."
            ) from None

    @property
    def log(self) -> Path:
        return self.path / LOG

    @property
    def engine_log(self) -> Path:
        return self.path / ENGINE_LOG

    @property
    def adapter(self) -> Path:
        return self.path / "generator"

    def client(self, client: int) -> Path:
        return self.path / "clients" / str(client)

    def ledger(self, client: int | None = None) -> Path:
        """Return a client's ledger or, under client-level DP, the server's."""
        return (self.path if client is None else self.client(client)) / "ledger.json"

    def model(self, client: int | None = None) -> Path:
        """Where the global model is saved, or a client's."""
        return (self.path if client is None else self.client(client)) / "model"

    @property
    def checkpoint(self) -> Path:
        return self.path / CHECKPOINT

    @property
    def sizes(self) -> Path:
        return self.path / "sizes.json"

    @property
    def secure_sums(self) -> Path:
        return self.path / "secure-sums.json"

    @property
    def audit(self) -> Path:
        return self.path / "audit.json"

    def working_states(self, config: Config, run: str) -> Path:
        """Where clients keep their models until the run has completed."""
        elsewhere = config.clients.state_folder
        return elsewhere / f"fedsyn-{run}" if elsewhere else self.path / "state"

    def in_use(self, by_engine: bool = False) -> AbstractContextManager[None]:
        """Lock the folder. The ServerApp and the engine that starts it each lock their log."""
        refusal = f"Another run has taken {self.path}; wait for it to end, or name a new folder."
        return locked(self.engine_log if by_engine else self.log, refusal)

    def check_unused(self) -> None:
        with self.in_use():
            pass

    def lengths(self) -> dict[str, int]:
        """Flush the files that grow each round, and return their lengths."""
        files = [self.path / name for name in GROWING if (self.path / name).exists()]
        for file in files:
            flush(file)
        return {file.name: file.stat().st_size for file in files}

    def cut_back(self, lengths: dict[str, int]) -> None:
        """Drop the lines of a round that did not reach its checkpoint."""
        remove_drafts(self.path)
        present = self.lengths()
        if shorter := [name for name in lengths if present.get(name, 0) < lengths[name]]:
            raise InputError(f"{self.path / shorter[0]} has lost lines; restore it from a copy.")
        for name in present:
            os.truncate(self.path / name, lengths.get(name, 0))

    def write_config(self, config: Config) -> None:
        save_config(config, self.path / "config.toml")

    @property
    def private_scores(self) -> Path:
        """Scores on private held-out rows lie beside the folder, since that gets published."""
        return self.path.with_name(f"{self.path.name}.private-scores")

    def read_config(self) -> Config:
        stored = load_config(self.path / "config.toml")
        is_earlier = "problem" not in stored.data.model_fields_set and self.has_result()
        result = self.read_result() if is_earlier else {}
        if result.get("format") == 1 and result["status"] != "completed":
            stored = reading_as_before(stored, result["data"]["labels"])
        return migrated(stored)

    def write_sizes(self, sizes: Sequence[int]) -> None:
        with durably(self.sizes) as draft:
            draft.write_text(json.dumps({"format": FORMAT, "sizes": sizes}), encoding="utf-8")

    def read_sizes(self) -> list[int]:
        """Return the noisy sizes that a private run's simulated clients have released."""
        return self._read_json(self.sizes.name)["sizes"]

    def write_partition(
        self, rows: Sequence[Sequence[int]], labels: Sequence[Sequence[int]], digests: Record
    ) -> None:
        content = {**digests, "clients": rows, "label_counts": labels}
        write_json(self.path / "partition.json", {"format": FORMAT, **content}, indent=None)

    def read_label_counts(self) -> list[list[int]] | None:
        """Return the counts by client and label."""
        return self._partition().get("label_counts")

    def read_digests(self) -> tuple[str | None, str | None]:
        """Return the digests of the training rows and of the test rows."""
        content = self._partition()
        return content.get("train_sha256"), content.get("test_sha256")

    def _partition(self) -> Record:
        """Read partition.json, which a private run does not have."""
        return self._read_json("partition.json") if (self.path / "partition.json").is_file() else {}

    def read_partition(self) -> tuple[list[list[int]], str]:
        content = self._read_json("partition.json")
        return content["clients"], content["train_sha256"]

    def write_confusion(self, labels: Sequence[str], counts: Sequence[Sequence[int]]) -> None:
        rows = ([label, *own] for label, own in zip(labels, counts, strict=True))
        write_rows(self.path / "confusion.csv", [["true \\ predicted", *labels], *rows])

    def read_confusion(self) -> list[list[int]] | None:
        """Return None if the run has no global model, or its release kept no such file."""
        return self._numbers("confusion.csv", int, first=1)

    def write_outcomes(self, labels: Sequence[str], counts: Sequence[Sequence[int]]) -> None:
        """A multi-label run has these counts in place of a confusion matrix."""
        header = ["label", "true_positives", "false_positives", "false_negatives"]
        rows = ([label, *own] for label, own in zip(labels, counts, strict=True))
        write_rows(self.path / "labels.csv", [header, *rows])

    def read_outcomes(self) -> list[list[int]] | None:
        return self._numbers("labels.csv", int, first=1)

    def write_values(self, true: Sequence[float], predicted: Sequence[float]) -> None:
        """A regression run has each scored row's two values."""
        rows = zip(true, predicted, strict=True)
        write_rows(self.path / "values.csv", [("true", "predicted"), *rows])

    def read_values(self) -> list[list[float]] | None:
        return self._numbers("values.csv", float, first=0)

    def write_result(self, result: Record) -> None:
        write_json(self.path / "result.json", {"format": FORMAT, **result})

    def has_result(self) -> bool:
        return (self.path / "result.json").is_file()

    def read_result(self) -> Record:
        return self._read_json("result.json")

    def status(self) -> str | None:
        """Return None until the run has started."""
        return self.read_result()["status"] if self.has_result() else None

    def mark_unfinished(self, status: str, error: str) -> None:
        self.write_result({**self.read_result(), "status": status, "error": error})

    def mark_running(self) -> None:
        result = {key: value for key, value in self.read_result().items() if key != "error"}
        self.write_result(result | {"status": "running"})

    def add_metrics(self, record: Record) -> None:
        self._append("metrics.jsonl", [record])

    def add_texts(self, records: Iterable[Record]) -> None:
        self._append("synthetic.jsonl", records)

    def add_overheard(self, record: Record) -> None:
        """Record texts and the logits that the audited client sent for them."""
        self._append("overheard.jsonl", [record])

    def read_overheard(self) -> Iterator[Record]:
        return self._lines("overheard.jsonl")

    def read_metrics(self) -> list[Record]:
        return list(self._lines("metrics.jsonl"))

    def read_texts(self) -> Iterator[Record]:
        return self._lines("synthetic.jsonl")

    def _numbers(self, name: str, kind: type, first: int) -> list[list[Any]] | None:
        if not (self.path / name).is_file():
            return None
        with (self.path / name).open(encoding="utf-8", newline="") as file:
            return [list(map(kind, row[first:])) for row in list(csv.reader(file))[1:]]

    def _lines(self, name: str) -> Iterator[Record]:
        if (self.path / name).is_file():
            with (self.path / name).open(encoding="utf-8") as file:
                yield from map(json.loads, file)

    def _append(self, name: str, records: Iterable[Record]) -> None:
        lines = [json.dumps(record, allow_nan=False) + "\n" for record in records]
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(lines)

    def _read_json(self, name: str) -> Record:
        return read_versioned(self.path / name, FORMAT, "a run folder")


def _new_folder(config: Config) -> Path:
    strategy = config.strategy.name.rpartition(":")[2]
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{strategy}-seed{config.seed}"
    Path("runs").mkdir(exist_ok=True)
    names = (stem if attempt == 1 else f"{stem}-{attempt}" for attempt in count(1))
    while True:
        with suppress(FileExistsError):
            (folder := Path("runs", next(names)).resolve()).mkdir()
            return folder
