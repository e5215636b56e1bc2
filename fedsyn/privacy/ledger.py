"""A data holder's record of the privacy that it has spent, on its own disk."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fedsyn.errors import NotStored, RunError
from fedsyn.files import durably, locked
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
        with self._locked():
            if not self.file.exists():
                self._write(terms, [])

    def epsilon(self) -> float:
        terms, entries = self._read()
        return epsilon_of(map(_phase, entries), terms.delta)

    @contextmanager
    def spending(self, is_stored: Callable[[str], bool] = lambda key: False) -> Iterator[None]:
        """Surround work of which nothing may be sent until it has ended.

        Its charges are pending until then, under the key of its result, and count. If the result
        is never stored, as after a kill, the next work takes them off. An error counts as a result.
        """
        with self._locked("spending"):  # so whatever is pending now is of work that is over
            self._resolve_pending(keep=is_stored)
            try:
                yield
            except NotStored:
                raise
            except Exception:
                self._resolve_pending(keep=lambda key: True)
                raise
            self._resolve_pending(keep=lambda key: True)

    def is_used_up(self, phases: Iterable[Phase], request: str) -> bool:
        """Whether work that was done twice has left no room for these steps."""
        terms, entries = self._read()
        paid = [(entry["request"], entry["noise"]) for entry in entries]
        has_repeats = len(set(paid)) < len(paid) or any(name == request for name, _ in paid)
        if not has_repeats or terms.limit is None:
            return False
        return not epsilon_of([*map(_phase, entries), *phases], terms.delta) <= terms.limit

    def steps_like(self, phase: Phase) -> int:
        """How many steps it has recorded at that phase's sample rate and noise."""
        phases = map(_phase, self._read()[1])
        return sum(own.steps for own in phases if replace(own, steps=phase.steps) == phase)

    def charge(self, phase: Phase, run: str, request: str, pending: str = "") -> None:
        """Record steps before they are taken. Steps that would pass the limit are refused.

        A request that comes again is charged again: its noise would be new.
        """
        with self._locked():
            terms, entries = self._read()
            entry = {"run": run, "request": request, **asdict(phase)}
            entries.append(entry | ({"pending": pending} if pending else {}))
            spent = epsilon_of(map(_phase, entries), terms.delta)
            if terms.limit is not None and not spent <= terms.limit:
                raise RunError(
                    f"It refuses to use its rows again, which would take its ε to {spent:.4g}, "
                    f"past {terms.limit:g}. A strategy must say how often it uses them, in its "
                    "`trainings` and `releases` methods."
                )
            self._write(terms, entries)

    def _resolve_pending(self, keep: Callable[[str], bool]) -> None:
        with self._locked():
            terms, entries = self._read()
            pending = [entry.pop("pending", "") for entry in entries]
            if any(pending):
                pairs = zip(entries, pending, strict=True)
                self._write(terms, [entry for entry, key in pairs if not key or keep(key)])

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
        with durably(self.file) as draft:
            draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def _locked(self, name: str = "lock") -> AbstractContextManager[None]:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        return locked(self.file.with_name(f".{self.file.name}.{name}"))


def _phase(entry: dict[str, Any]) -> Phase:
    return Phase(entry["sample_rate"], entry["noise"], entry["steps"])
