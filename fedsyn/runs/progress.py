"""The progress of a command that prints rows, on standard error."""

import sys
import time
from dataclasses import dataclass, field

from fedsyn.runs.summary import duration

PROGRESS_SECONDS = 5.0


@dataclass
class Progress:
    verb: str
    total: int
    unit: str
    began: float = field(default_factory=time.monotonic)
    done: int = 0
    told: float = 0.0  # the seconds that had passed at the last line

    def advance(self, amount: int) -> None:
        self.done, passed = self.done + amount, time.monotonic() - self.began
        is_last = self.done >= self.total
        if amount and (passed - self.told >= PROGRESS_SECONDS or (is_last and self.told)):
            self.told, left = passed, passed / self.done * (self.total - self.done)
            ending = "" if is_last else f"; about {duration(left)} to go"
            count = f"{self.done:,} of {self.total:,} {self.unit}"
            print(f"{self.verb} {count}{ending}", file=sys.stderr)
