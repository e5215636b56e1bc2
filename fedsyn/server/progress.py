"""Progress as plain lines, which read the same in a terminal, a file and Flower's log stream."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fedsyn.runs.summary import duration

UPDATE_SECONDS = 10
HEARTBEAT_SECONDS = 60
PARTS = 4  # of a phase, after each of which a run that hides its times reports


@dataclass
class ProgressPhase:
    title: str
    total: int
    unit: str
    say: Callable[[str], None]
    watch: Callable[[], None] = lambda: None
    hides_times: bool = False
    done: int = 0
    started: float = field(default_factory=time.monotonic)
    spoke: float = field(default_factory=time.monotonic)

    def advance(self, amount: int) -> None:
        self.watch()
        before, self.done = self.done, self.done + amount
        if self.done >= self.total:
            return
        if self.hides_times:  # even how many lines there are would tell the time
            is_due = PARTS * self.done // self.total > PARTS * before // self.total
        else:
            is_due = time.monotonic() - self.spoke > UPDATE_SECONDS
        if is_due:
            self.report()

    def heartbeat(self) -> None:
        self.watch()
        if not self.hides_times and time.monotonic() - self.spoke > HEARTBEAT_SECONDS:
            self.report()

    def report(self) -> None:
        self.spoke = time.monotonic()
        elapsed = self.spoke - self.started
        parts = [self.title, f"{self.done:,}/{self.total:,} {self.unit}"]
        self.say("  ".join(parts if self.hides_times else parts + self._times(elapsed)))

    def _times(self, elapsed: float) -> list[str]:
        if not self.done:
            return [f"working for {duration(elapsed)}"]
        rate = self.done / max(elapsed, 1e-9)
        left = f"{duration((self.total - self.done) / rate)} left"
        return [
            f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.3g}/s",
            left if self.done < self.total else f"took {duration(elapsed)}",
        ]


class Progress:
    """Says what a run is doing, to standard output and to its log, and times its phases."""

    def __init__(self, log: Path, rounds: int, hides_times: bool = False) -> None:
        self.hides_times = hides_times
        self.log = log
        self.rounds = rounds
        self.round = 0
        self.seconds: dict[str, float] = defaultdict(float)
        self.watch: Callable[[], None] = lambda: None  # raises if the run cannot go on
        self.notes: list[str] = []
        self._repeats: Counter[tuple[int, str]] = Counter()
        self._spoke = 0.0

    def say(self, text: str) -> None:
        self._spoke = time.monotonic()
        print(text, flush=True)
        with self.log.open("a", encoding="utf-8") as file:
            file.write(text + "\n")

    def note(self, text: str) -> None:
        """Say something once, and keep it for the result."""
        if text not in self.notes:
            self.notes.append(text)
            self.say(f"Note: {text}")

    def waiting_for(self, what: str) -> Callable[[], None]:
        """Return a function to call while waiting, which explains a long silence."""
        started = time.monotonic()

        def waiting() -> None:
            if time.monotonic() - max(self._spoke, started) > HEARTBEAT_SECONDS / 2:
                so_far = f", {duration(time.monotonic() - started)} so far"
                self.say(f"waiting for {what}{'' if self.hides_times else so_far}")

        return waiting

    @contextmanager
    def phase(self, name: str, total: int, unit: str) -> Iterator[ProgressPhase]:
        self._repeats[self.round, name] += 1
        repeat = self._repeats[self.round, name]
        label = name if repeat == 1 else f"{name} #{repeat}"
        title = f"round {self.round}/{self.rounds}  {label:<14}"
        phase = ProgressPhase(title, total, unit, self.say, self.watch, self.hides_times)
        if self.hides_times and repeat > 1:
            phase.say = lambda text: None
        elif self.hides_times and total:
            phase.report()
        yield phase
        self.seconds[name] += time.monotonic() - phase.started
        # A round of a thousand short exchanges must not print five thousand lines.
        if total and (repeat == 1 or time.monotonic() - self._spoke > UPDATE_SECONDS):
            phase.done = total
            phase.report()
