"""Means over seeds, and whether two of them can be told apart."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Spread:
    mean: float
    deviation: float | None  # the sample standard deviation, which one value lacks

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread | None":
        sample = list(values)
        return cls(fmean(sample), stdev(sample) if len(sample) > 1 else None) if sample else None

    def __str__(self) -> str:
        mean = f"{self.mean:.3f}".replace("-", "−")
        return mean + ("" if self.deviation is None else f" ± {self.deviation:.3f}")


@dataclass(frozen=True)
class Difference:
    """The mean difference of scores paired by seed, with Student's t interval."""

    mean: float
    margin: float | None  # half the interval's width, which one pair lacks
    pairs: int

    @classmethod
    def of(cls, ours: Mapping[int, float], theirs: Mapping[int, float]) -> "Difference | None":
        gaps = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
        if len(gaps) < 2:
            return cls(gaps[0], None, 1) if gaps else None
        quantile = float(stdtrit(len(gaps) - 1, (1 + CONFIDENCE) / 2))
        return cls(fmean(gaps), quantile * stdev(gaps) / math.sqrt(len(gaps)), len(gaps))

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    @property
    def within_noise(self) -> bool:
        return self.margin is None or abs(self.mean) <= self.margin

    def __str__(self) -> str:
        ends = "[{:+.3f}, {:+.3f}]".format(*self.interval) if self.interval else "(one seed)"
        return f"{self.mean:+.3f} {ends}".replace("-", "−") + (" ≈" if self.within_noise else "")
