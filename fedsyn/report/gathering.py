"""From folders to rows: the runs that differ in nothing but their seed."""

import json
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fedsyn.config.schema import LOGISTICS, Config
from fedsyn.errors import InputError
from fedsyn.privacy.accounting import round_up
from fedsyn.runs.comparison import RECORD, read_cells
from fedsyn.runs.folder import Record, RunFolder

Setting = tuple[tuple[str, str], ...]
# Runs that differ in these were set different problems, and are never ranked together.
DATA, DEALING = "data.", ("partition.", "clients.count")


@dataclass
class Run:
    folder: RunFolder
    strategy: str
    seed: int
    declared: dict[str, str]  # by the comparison that it belongs to

    @cached_property
    def completed(self) -> bool:
        return self.folder.status() == "completed"

    @cached_property
    def result(self) -> Record:
        return self.folder.read_result()

    @cached_property
    def config(self) -> Config:
        return self.folder.read_config()

    @cached_property
    def metrics(self) -> list[Record]:
        return self.folder.read_metrics()

    @cached_property
    def keys(self) -> dict[str, str]:
        """Its settings by dotted key. One that it shares with another cell is as declared."""
        if not self.folder.has_result():
            return self.declared
        table = self.config.model_dump(mode="json", by_alias=True, exclude=LOGISTICS)
        table["strategy"] = {self.strategy: table["strategy"].get(self.strategy, {})}
        table["privacy"] = table["privacy"] or {"epsilon": None}
        del table["seed"]
        return dict(_flat(table)) | self.declared

    @cached_property
    def rows_digest(self) -> str | None:
        """Of its training rows. A private run keeps none."""
        return None if self.config.guarantee else self.folder.read_partition()[1]

    @property
    def has_clients(self) -> bool:
        return not self.result.get("pooled") and any(c["examples"] for c in self.result["clients"])


@dataclass(frozen=True, order=True)
class Guarantee:
    """What rows must share to be ranked together."""

    unit: str = ""
    epsilon: float = 0.0  # the target or, where the noise was given instead, what it came to
    delta: float = 0.0
    in_name_only: bool = False

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Guarantee":
        privacy = runs[0].config.guarantee if runs else None
        if privacy is None:
            return cls()
        epsilon = privacy.epsilon or float(round_up(max(run.result["epsilon"] for run in runs)))
        return cls(runs[0].result["privacy_unit"], epsilon, privacy.delta, privacy.reproducible)

    @property
    def kind(self) -> str:
        void = ", in name only: the noise follows from the seed" if self.in_name_only else ""
        trust = ", with a trusted server" if self.unit == "client" else ""
        return f"per {self.unit} at δ = {self.delta:g}{trust}{void}"

    def __str__(self) -> str:
        return f"ε ≤ {self.epsilon:g} {self.kind}" if self.unit else "no privacy guarantee"


@dataclass
class Row:
    strategy: str
    setting: Setting
    variant: Setting = ()  # what else tells it from another row of its strategy
    runs: list[Run] = field(default_factory=list)  # completed ones, by seed
    unfinished: list[Run] = field(default_factory=list)
    repeats: list[Run] = field(default_factory=list)  # of a seed that is already among `runs`

    @property
    def name(self) -> str:
        return f"{self.strategy} ({spelt(self.variant)})" if self.variant else self.strategy

    @cached_property
    def guarantee(self) -> Guarantee:
        return Guarantee.of(self.runs)

    @property
    def is_pooled(self) -> bool:
        return any(run.result.get("pooled") for run in self.runs)

    def add(self, run: Run) -> None:
        if not run.completed:
            self.unfinished.append(run)
        elif twin := next((r for r in self.runs if r.seed == run.seed), None):
            self.repeats += [run] if twin.folder != run.folder else []
        else:
            self.runs = sorted([*self.runs, run], key=lambda r: r.seed)


def spelt(setting: Setting) -> str:
    return ", ".join(f"{key} = {value}" for key, value in setting)


def gather(folders: Sequence[Path]) -> list[Row]:
    runs = [run for folder in folders for run in _runs_in(folder.expanduser().resolve())]
    declared = dict.fromkeys(key for run in runs for key in run.declared)
    # One that pools the rows or has no clients says nothing of how they were dealt.
    dealt = [run for run in runs if run.completed and run.has_clients]
    differing = [key for key in _differing(runs) if key.startswith(DATA) and key != "data.public"]
    differing += [key for key in _differing(dealt) if key.startswith(DEALING)]
    keys = list(declared | dict.fromkeys(differing))

    groups: dict[tuple[str, Setting], list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.strategy, _setting(run, keys)].append(run)
    rows: dict[tuple[str, Setting, Setting], Row] = {}
    for (strategy, setting), group in groups.items():
        telling = _differing(group)
        for run in group:
            identity = strategy, setting, _setting(run, telling)
            rows.setdefault(identity, Row(*identity)).add(run)
    return list(rows.values())


def _runs_in(path: Path) -> list[Run]:
    if (path / RECORD).is_file():
        return [
            Run(
                RunFolder(path / c.run),
                c.strategy,
                c.seed,
                {k: _read(v) for k, v in c.setting.items()},
            )
            for c in read_cells(path)
        ]
    folders = [RunFolder(path)]
    if not folders[0].has_result():
        folders = [RunFolder(file.parent) for file in sorted(path.glob("*/result.json"))]
        folders = [folder for folder in folders if ".unfinished-" not in folder.path.name]
    if not folders:
        raise InputError(f"{path} is no run folder, folder of runs or comparison; name one.")
    results = ((folder, folder.read_result()) for folder in folders)
    return [Run(folder, result["strategy"], result["seed"], {}) for folder, result in results]


def _setting(run: Run, keys: Iterable[str]) -> Setting:
    return tuple((key, run.keys[key]) for key in keys if key in run.keys)


def _differing(runs: Iterable[Run]) -> list[str]:
    tables = [run.keys for run in runs if run.completed]
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if len({table.get(key) for table in tables}) > 1]


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            is_no_privacy = f"{prefix}{key}" == "privacy.epsilon" and value is None
            yield f"{prefix}{key}", "inf" if is_no_privacy else _written(value)


def _read(value: str) -> str:
    """So that 1 and 1.0, or "lora" and lora, are one setting."""
    try:
        return _written(tomllib.loads(f"_ = {value}")["_"])
    except tomllib.TOMLDecodeError:
        return value


def _written(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
