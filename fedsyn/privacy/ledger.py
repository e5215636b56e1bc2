"""A data holder's record of the privacy that it has spent, on its own disk."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedsyn.errors import RunError
from fedsyn.files import atomically
from fedsyn.privacy.accounting import Phase, epsilon_of

FORMAT = 1


@dataclass(frozen=True)
class Terms:
    """What a ledger's ε means, and how large it may grow."""

    unit: str
    delta: float
    limit: float | None
    reproducible: bool


@dataclass(frozen=True)
class Ledger:
    file: Path

    def open(self, terms: Terms) -> None:
        """Start the ledger, unless there is one."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if not self.file.exists():
                self._write(terms, [])

    def epsilon(self) -> float:
        terms, entries = self._read()
        return epsilon_of(map(_phase, entries), terms.delta)

    def charge(self, phase: Phase, run: str, request: str) -> None:
        """Record steps before they are taken. Steps that would pass the limit are refused.

        A request that comes again is charged again: its noise would be new.
        """
        with self._locked():
            terms, entries = self._read()
            entries.append({"run": run, "request": request, **asdict(phase)})
            spent = epsilon_of(map(_phase, entries), terms.delta)
            if terms.limit is not None and not spent <= terms.limit:
                raise RunError(
                    f"It refuses to use its rows again, which would take its ε to {spent:.4g}, "
                    f"past {terms.limit:g}. A strategy must say how often it uses them, in its "
                    "`trainings` and `releases` methods."
                )
            self._write(terms, entries)

    def _read(self) -> tuple[Terms, list[dict[str, Any]]]:
        try:
            content = json.loads(self.file.read_text(encoding="utf-8"))
            if content["format"] > FORMAT:
                raise RunError(f"{self.file} was written by a newer fedsyn; upgrade to open it.")
            phases = [_phase(entry) for entry in content["entries"]]
            if not all(0 < p.sample_rate <= 1 and p.noise > 0 and p.steps > 0 for p in phases):
                raise ValueError("an entry is out of range")
            return Terms(**content["terms"]), content["entries"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RunError(
                f"The privacy ledger {self.file} is missing or damaged, so what has been spent is "
                "unknown. Restore it from a copy."
            ) from error

    def _write(self, terms: Terms, entries: list[dict[str, Any]]) -> None:
        content = {"format": FORMAT, "terms": asdict(terms), "entries": entries}
        with atomically(self.file) as draft:
            draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
            _flush(draft)
        _flush(self.file.parent)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self.file.with_name(f".{self.file.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _phase(entry: dict[str, Any]) -> Phase:
    return Phase(entry["sample_rate"], entry["noise"], entry["steps"])


def _flush(path: Path) -> None:
    """A power cut must not forget a charge whose results have left."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
