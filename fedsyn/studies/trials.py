"""A sweep's trials, and sweep.json, from which it resumes."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from fedsyn.studies.jobs import Job
from fedsyn.studies.space import Point, Search
from fedsyn.utils.files import read_versioned, write_json

FORMAT = 1
RECORD = "sweep.json"


@dataclass
class Trial:
    search: Search
    point: Point
    jobs: list[Job] = field(default_factory=list)  # one per seed
    score: float | None = None
    error: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.score is not None or self.error is not None

    def conclude(self, metric: str) -> None:
        """Set the score or the error, once all its jobs have ended."""
        if failed := [job for job in self.jobs if not job.is_done()]:
            self.error = failed[0].error()
            return
        scores: list[Any] = [job.folder.read_result().get(metric) for job in self.jobs]
        if None in scores:
            self.error = f"The strategy has no {metric}; choose another sweep.metric."
        else:
            self.score = fmean(scores)


class History:
    """The points proposed for each search. Scores stay in the run folders, so none is stale."""

    def __init__(self, out: Path) -> None:
        self._file = out / RECORD
        known = read_versioned(self._file, FORMAT, "a sweep") if self._file.exists() else {}
        self._points: dict[str, list[Point]] = known.get("points", {})
        self._save()

    def points(self, search: Search) -> list[Point]:
        """Return the points that still lie in the search's space."""
        return [point for point in self._points.get(search.name, []) if search.holds(point)]

    def add(self, search: Search, point: Point) -> None:
        self._points.setdefault(search.name, []).append(point)
        self._save()

    def _save(self) -> None:
        write_json(self._file, {"format": FORMAT, "points": self._points})
