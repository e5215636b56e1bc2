"""A run as the report sees it, and a row of runs that differ in nothing but their seed."""

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from fedsyn.config.schema import Config
from fedsyn.config.tables import dotted
from fedsyn.privacy.accounting import round_up
from fedsyn.report.texts import GeneratedTexts
from fedsyn.runs.comparison import Cell
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.identity import relevant_settings

Setting = tuple[tuple[str, str], ...]


@dataclass
class ReportedRun:
    folder: RunFolder
    strategy: str
    seed: int
    cell: Cell | None = None  # if it belongs to a comparison
    metric: str = "accuracy"  # the score that ranks it

    @cached_property
    def declared(self) -> dict[str, str]:
        """The keys that its comparison varied, without those of other strategies."""
        varied, own = self.cell.setting if self.cell else {}, f"strategy.{self.strategy}."
        return {
            key: _read(value)
            for key, value in varied.items()
            if not key.startswith("strategy.") or key.replace('"', "").startswith(own)
        }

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
    def texts(self) -> GeneratedTexts:
        return GeneratedTexts.of(self.folder)

    @cached_property
    def keys(self) -> dict[str, str]:
        """The settings that it read, by dotted key, with its comparison's values on top."""
        if not self.folder.has_result():
            return self.declared
        # The result says which tables were read, since the strategy may be a missing plug-in.
        unread = []
        if not self.result["generator_backend"]:
            unread = ["prompt"] if self.config.data.public else ["prompt", "generator"]
        table = relevant_settings(self.config, ["seed", *unread])
        del table["strategy"]["name"]
        table["privacy"] = table["privacy"] or {}
        table["privacy"]["epsilon"] = table["privacy"].get("epsilon") or "inf"
        if self.completed and not self.is_partitioned:
            del table["partition"], table["clients"]["count"]
            table["clients"] = table["clients"] if self.result.get("pooled") else {}
        elif self.result.get("deployed") or self.config.data.sites:
            table["partition"] = {"kind": "sites"}
        elif column := self.config.partition.column:
            table["partition"] = {"kind": "column", "column": column}
        table["audit"] = "canaries planted" if table["audit"] else None
        files = {k: written(v) for k, v in self.cell.files.items()} if self.cell else {}
        return {key: written(value) for key, value in dotted(table)} | files | self.declared

    @property
    def versions(self) -> tuple[str, str | None]:
        """Its packages' versions and its code's digest, which the first release did not record."""
        return str(self.result["versions"]), self.result.get("code")

    def has_rows_of(self, other: "ReportedRun") -> bool:
        """Compare the digests of the rows. A private run keeps none, and matches any."""
        pairs = zip(self._rows, other._rows, strict=True)
        return all(ours == theirs or None in (ours, theirs) for ours, theirs in pairs)

    @cached_property
    def _rows(self) -> tuple[Any, ...]:
        return self.result["data"]["test_rows"], *self.folder.read_digests()

    @property
    def is_partitioned(self) -> bool:
        """Whether the partition matters. Under client-level DP the result lists no clients."""
        return self.has_clients or self.result["privacy_unit"] == "client"

    @property
    def has_clients(self) -> bool:
        return not self.result.get("pooled") and any(c["examples"] for c in self.result["clients"])


@dataclass(frozen=True, order=True)
class Guarantee:
    """What rows must share to be ranked together."""

    unit: str = ""
    epsilon: float = 0.0  # the target or, if the noise was given instead, the ε that was spent
    delta: float = 0.0
    in_name_only: bool = False

    @classmethod
    def of(cls, runs: Sequence[ReportedRun]) -> "Guarantee":
        privacy = runs[0].config.dp_guarantee if runs else None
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
    variant: Setting = ()  # what else distinguishes it from other rows of its strategy
    runs: list[ReportedRun] = field(default_factory=list)  # completed ones, by seed
    unfinished: list[ReportedRun] = field(default_factory=list)
    repeats: list[ReportedRun] = field(default_factory=list)  # further runs of a seed

    @property
    def name(self) -> str:
        variant = spelt(self.variant).replace(f"strategy.{self.strategy}.", "")
        return f"{self.strategy} ({variant})" if variant else self.strategy

    def full_name(self, *more: str) -> str:
        return ", ".join(filter(None, [self.name, spelt(self.setting), *more]))

    @cached_property
    def guarantee(self) -> Guarantee:
        return Guarantee.of(self.runs)

    @property
    def is_pooled(self) -> bool:
        return any(run.result.get("pooled") for run in self.runs)

    @property
    def is_private(self) -> bool:
        return bool(self.guarantee.unit) and not self.guarantee.in_name_only

    @property
    def epsilon_spent(self) -> float | None:
        return max(run.result["epsilon"] for run in self.runs) if self.guarantee.unit else None

    @property
    def seconds(self) -> float | None:
        """The mean time, counting cached texts as if generated, and without the local baseline."""
        if not self.runs or any(run.result["seconds"]["total"] is None for run in self.runs):
            return None  # a private run withholds its times
        times = ((r.result["seconds"], r.result.get("seconds_saved", 0.0)) for r in self.runs)
        return fmean(own["total"] - own.get("alone", 0.0) + saved for own, saved in times)

    def mean(self, key: str) -> float:
        return fmean(run.result[key] for run in self.runs)

    def add(self, run: ReportedRun) -> None:
        if not run.completed:
            self.unfinished.append(run)
        elif twin := next((r for r in self.runs if r.seed == run.seed), None):
            self.repeats += [run] if twin.folder != run.folder else []
        else:
            self.runs = sorted([*self.runs, run], key=lambda r: r.seed)


def spelt(setting: Setting) -> str:
    return ", ".join(f"{key} = {value}" for key, value in setting)


def _read(value: str) -> str:
    """Normalize a value, so that 1 and 1.0, or "lora" and lora, are one setting."""
    try:
        return written(tomllib.loads(f"_ = {value}")["_"])
    except tomllib.TOMLDecodeError:
        return value


def written(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
