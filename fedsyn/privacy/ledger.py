"""A data holder's record of the privacy that it has spent, on its own disk."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from fedsyn.privacy.accounting import EarlierRun, Phase, epsilon_of
from fedsyn.utils.errors import NotStored, RunError
from fedsyn.utils.files import durably, locked, open_versioned

FORMAT = 2  # 1 lacked `inherited`, `kind` and `shares`

Entry = dict[str, Any]
Kind = Literal["size", "training", "sum"]


@dataclass(frozen=True)
class Terms:
    """What a ledger's ε means, and how large it may grow."""

    unit: str
    delta: float
    limit: float | None
    reproducible: bool
    inherited: list[Any] = field(default_factory=list)  # as in privacy.inherited

    def epsilon(self, phases: Iterable[Phase]) -> float:
        return epsilon_of([*map(EarlierRun.of, self.inherited), *phases], self.delta)


@dataclass(frozen=True)
class Ledger:
    """With a limit on ε, it also refuses any steps beyond those `planned` for their kind.

    ε is proven for steps that were fixed beforehand, and not for a server's choice among them.
    """

    file: Path
    planned: Callable[[Kind], Sequence[Phase]] | None = None

    def open(self, terms: Terms, run: str = "", size: Sequence[Phase] = ()) -> None:
        """Start the ledger, unless there is one. `size` is what the holder's size has cost."""
        with self._locked():
            if not self.file.exists():
                self._write(
                    terms,
                    [{"run": run, "request": "size", "kind": "size", **asdict(p)} for p in size],
                )

    def check_not_older(self, entries: int) -> None:
        if len(self.phases()) < entries:
            raise RunError(
                f"The privacy ledger {self.file} is older than the results beside it, so what has "
                "been spent is unknown. Restore it from a newer copy."
            )

    def phases(self) -> list[Phase]:
        return list(map(_phase, self._read()[1]))

    def epsilon(self) -> float:
        terms, entries = self._read()
        return terms.epsilon(map(_phase, entries))

    def own_noise_epsilon(self) -> float | None:
        """The ε without the other holders' shares of the noise, or None if none was shared."""
        terms, entries = self._read()
        if not any("shares" in entry for entry in entries):
            return None
        return terms.epsilon(
            replace(_phase(own), noise=own["noise"] / math.sqrt(own.get("shares", 1)))
            for own in entries
        )

    @contextmanager
    def spending(self, is_stored: Callable[[str], bool] = lambda key: False) -> Iterator[None]:
        """Wrap work of which nothing may be sent until it has ended.

        Until then its charges count, but are pending under the key of its result. If the result is
        never stored, as after a kill, the next work removes them. An error counts as a result.
        """
        with self._locked("spending"):  # with this lock, any pending charge is from work that ended
            self._resolve_pending(keep=is_stored)
            try:
                yield
            except NotStored:
                raise
            except Exception:
                self._resolve_pending(keep=lambda key: True)
                raise
            self._resolve_pending(keep=lambda key: True)

    def is_used_up(self, phases: Mapping[Kind, Sequence[Phase]], request: str) -> bool:
        """Whether work that was done twice has left no room for these steps."""
        terms, entries = self._read()
        paid = [(entry["request"], entry["noise"]) for entry in entries]
        has_repeats = len(set(paid)) < len(paid) or any(name == request for name, _ in paid)
        return has_repeats and not self._has_room(terms, entries, phases)

    def steps_like(self, phase: Phase, kind: Kind) -> int:
        """How many steps of that kind it has recorded at that phase's sample rate and noise."""
        return _steps_like(phase, _of_kind(kind, self._read()[1]))

    def charge(
        self,
        phase: Phase,
        run: str,
        request: str,
        pending: str = "",
        kind: Kind = "training",
        shares: int = 0,
    ) -> None:
        """Record steps before they are taken. Steps that would pass the limit are refused.

        A request that comes again is charged again: its noise would be new. With `shares`, the
        holder adds one of that many shares of the noise.
        """
        with self._locked():
            terms, entries = self._read()
            if not self._has_room(terms, entries, {kind: [phase]}):
                raise RunError(
                    f"It refuses to use its rows again, which would go past {terms.limit:g}, its "
                    "limit on ε, or past the steps that were planned within it. A strategy must "
                    "declare every use in its `trainings` and `releases` methods."
                )
            more = {key: own for key, own in (("pending", pending), ("shares", shares)) if own}
            self._write(
                terms,
                [*entries, {"run": run, "request": request, "kind": kind, **asdict(phase), **more}],
            )

    def _has_room(
        self, terms: Terms, entries: list[Entry], new: Mapping[Kind, Sequence[Phase]]
    ) -> bool:
        if terms.limit is None:
            return True
        for kind, phases in new.items():
            after = [*_of_kind(kind, entries), *phases]
            planned = self.planned(kind) if self.planned else after
            if any(_steps_like(own, after) > _steps_like(own, planned) for own in phases):
                return False
        return terms.epsilon([*map(_phase, entries), *chain(*new.values())]) <= terms.limit

    def _resolve_pending(self, keep: Callable[[str], bool]) -> None:
        with self._locked():
            terms, entries = self._read()
            pending = [entry.pop("pending", "") for entry in entries]
            if any(pending):
                pairs = zip(entries, pending, strict=True)
                self._write(terms, [entry for entry, key in pairs if not key or keep(key)])

    def _read(self) -> tuple[Terms, list[Entry]]:
        damaged = RunError(
            f"The privacy ledger {self.file} is missing or damaged, so what has been spent is "
            "unknown. Restore it from a recent copy."
        )
        newer = RunError(f"{self.file} was written by a newer fedsyn; upgrade to open it.")
        with open_versioned(self.file, FORMAT, damaged, newer) as content:
            phases = [_phase(entry) for entry in content["entries"]]
            if not all(0 < p.sample_rate <= 1 and p.noise > 0 and p.steps > 0 for p in phases):
                raise ValueError("an entry is out of range")
            return Terms(**content["terms"]), content["entries"]

    def _write(self, terms: Terms, entries: list[Entry]) -> None:
        content = {"format": FORMAT, "terms": asdict(terms), "entries": entries}
        with durably(self.file) as draft:
            draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def _locked(self, name: str = "lock") -> AbstractContextManager[None]:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        return locked(self.file.with_name(f".{self.file.name}.{name}"))


def _phase(entry: Entry) -> Phase:
    return Phase(entry["sample_rate"], entry["noise"], entry["steps"])


def _of_kind(kind: Kind, entries: Iterable[Entry]) -> list[Phase]:
    return [_phase(entry) for entry in entries if entry.get("kind", kind) == kind]


def _steps_like(phase: Phase, phases: Iterable[Phase]) -> int:
    return sum(own.steps for own in phases if replace(own, steps=phase.steps) == phase)
