"""A site's records over all runs: the ε that it has reserved, and everything that it has sent."""

import json
import math
import os
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any

from fedsyn.client.site_settings import SiteSettings
from fedsyn.utils.errors import Declined, InputError
from fedsyn.utils.files import durably, locked, open_versioned

FORMAT = 2  # 1 lacked `shared_epsilon` and `unit_column`
RELEASES_FORMAT = 2  # 1 had only the run, time, kind and bytes
LEDGER, RELEASES = "ledger.json", "releases.jsonl"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Reservation:
    run: str
    strategy: str
    epsilon: float | None  # by its own noise alone; None if that gives its rows no guarantee
    delta: float | None
    unit: str | None
    time: str = field(default_factory=now)
    shared_epsilon: float | None = None  # with the others' shares of the noise, if the run has such
    unit_column: str | None = None

    def __post_init__(self) -> None:
        for epsilon in (self.epsilon, self.shared_epsilon):
            if epsilon is not None and not (0 < epsilon < math.inf and 0 < (self.delta or 0) < 1):
                raise ValueError("a reservation is out of range")


def start_ledger(state_folder: Path) -> None:
    """Write an empty ledger, for a site that has never taken part in a run."""
    if any((state_folder / name).exists() for name in (LEDGER, RELEASES, "runs")):
        raise InputError(
            f"{state_folder} has been used, and a new ledger would forget what was spent. Restore "
            f"its {LEDGER} from a copy; only for other rows, name a new state-folder."
        )
    state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _write(state_folder / LEDGER, [])


@dataclass(frozen=True)
class SiteLedger:
    settings: SiteSettings

    @property
    def folder(self) -> Path:
        return self.settings.state_folder

    def reservations(self) -> list[Reservation]:
        file = self.folder / LEDGER
        if not (self.settings.has_limit or file.exists() or (self.folder / "runs").exists()):
            return []
        damaged = Declined(
            "Its ledger is missing, damaged or out of date, so what it has spent is unknown.",
            f"Restore {file} from a recent copy or, at a new site, run `fedsyn site init`.",
        )
        newer = Declined("Its ledger was written by a newer fedsyn; upgrade to open it.")
        with open_versioned(file, FORMAT, damaged, newer) as content:
            known = [Reservation(**entry) for entry in content["runs"]]
            if self._runs_worked_on() - {own.run for own in known}:
                raise ValueError("it is older than the runs beside it")
            return known

    def has_reserved(self, run: str) -> bool:
        return any(own.run == run for own in self.reservations())

    def counted(self, run: Reservation) -> float | None:
        """The run's ε that counts towards the site's limit."""
        trusts_others = self.settings.limit_applies_to == "shared-noise"
        return (trusts_others and run.shared_epsilon) or run.epsilon

    def of_other_persons(self) -> dict[str, str]:
        """Map each run whose persons were told apart by another column to that column."""
        columns = {own.run: own.unit_column for own in self.reservations()}
        return {
            run: own for run, own in columns.items() if own and own != self.settings.unit_column
        }

    def spent(self, *more: Reservation) -> tuple[Fraction, Fraction] | None:
        """The exact sums of ε and δ, or None if some run gave no guarantee for the site's unit."""
        runs = list({own.run: own for own in (*more, *self.reservations())}.values())
        is_void = any(self.counted(own) is None or own.unit != self.settings.unit for own in runs)
        if is_void or self.of_other_persons():
            return None
        epsilons, deltas = [_exact(self.counted(r)) for r in runs], [_exact(r.delta) for r in runs]
        return sum(epsilons, Fraction()), sum(deltas, Fraction())

    def remaining(self, *more: Reservation) -> tuple[float, float] | None:
        """The (ε, δ) left of the limit: negative if it is exceeded, and None without a limit."""
        spent, settings = self.spent(*more), self.settings
        if not settings.has_limit:
            return None
        if spent is None:
            return -math.inf, -math.inf
        epsilon, delta = _exact(settings.max_epsilon), _exact(settings.max_delta)
        return float(epsilon - spent[0]), float(delta - spent[1])

    def check_room(self, *wanted: Reservation) -> None:
        if (after := self.remaining(*wanted)) and min(after) < 0:
            epsilon, delta = (max(figure, 0) for figure in self.remaining() or ())
            needs = "".join(
                f", and the run needs ({self.counted(r) or math.inf:g}, {r.delta:g})"
                for r in wanted
            )
            hint = (
                " That is by its own share of the noise. To count the others' shares, set "
                'limit-applies-to = "shared-noise"; or have the run set federation.shared-noise '
                "= false."
            ) * any(r.shared_epsilon not in (None, self.counted(r)) for r in wanted)
            if columns := list(self.of_other_persons().values()):
                hint = f" Its earlier ε holds per {columns[0]!r} alone; restore that unit-column."
            raise Declined(
                "Its budget does not cover the run.",
                f"(ε, δ) = ({epsilon:g}, {delta:g}) is left{needs}.{hint}",
            )

    def reserve(self, wanted: Reservation) -> None:
        """Reserve a run's budget, at most once. It is never refunded."""
        with self._locked():
            if not self.has_reserved(wanted.run):
                self.check_room(wanted)
                _write(self.folder / LEDGER, [*self.reservations(), wanted])

    def open(self) -> None:
        """Check the ledger. A site without a limit starts its own."""
        known = self.reservations()
        if not (self.folder / LEDGER).exists():
            with self._locked():
                _write(self.folder / LEDGER, known)

    def record_release(self, run: str | None, kind: str, size: int, **facts: Any) -> None:
        """Log before sending. An entry starts with a newline, so a torn one spoils no other."""
        entry = {"format": RELEASES_FORMAT, "run": run, "time": now(), "kind": kind, "bytes": size}
        entry |= {key: fact for key, fact in facts.items() if fact is not None}
        with (self.folder / RELEASES).open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(entry))
            file.flush()
            os.fsync(file.fileno())

    def releases(self) -> list[dict[str, Any]]:
        file = self.folder / RELEASES
        lines = file.read_text(encoding="utf-8").split("\n") if file.exists() else []
        return [json.loads(line) for line in lines if line.endswith("}")]

    def _runs_worked_on(self) -> set[str]:
        traces = (self.folder.glob(f"runs/*/{name}") for name in ("state", "result.json"))
        return {trace.parent.name for own in traces for trace in own}

    def _locked(self) -> AbstractContextManager[None]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return locked(self.folder / ".ledger.lock")


def _exact(figure: float | None) -> Fraction:
    """Read a number as the decimal that was written, so that 0.1 and 0.2 fit in 0.3."""
    return Fraction(repr(figure))


def _write(file: Path, runs: list[Reservation]) -> None:
    content = {"format": FORMAT, "runs": list(map(asdict, runs))}
    with durably(file) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
