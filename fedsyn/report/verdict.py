"""Who is ahead, among rows that were set the same problem under the same guarantee."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from fedsyn.config.schema import METRICS
from fedsyn.report.rows import Guarantee, ReportedRun, Row, Setting, spelt
from fedsyn.report.statistics import Difference, Spread
from fedsyn.runs.folder import Record


@dataclass(frozen=True)
class Score:
    """A figure that some strategies have. `read` takes a run, and its result or one round's."""

    key: str
    title: str
    read: Callable[[ReportedRun, Record], float | None]

    def column(self, metric: str) -> str:
        return self.key.replace("accuracy", metric)

    def by_seed(self, row: Row) -> dict[int, float]:
        values = {run.seed: self.read(run, run.result) for run in row.runs}
        return {seed: value for seed, value in values.items() if value is not None}

    def spread(self, row: Row) -> Spread | None:
        return Spread.of(self.by_seed(row).values())

    def difference(self, row: Row, other: Row) -> Difference | None:
        """Over the seeds with which both read the same rows: a file may have changed between."""
        theirs = {run.seed: run for run in other.runs}
        paired = {r.seed for r in row.runs if r.seed in theirs and r.has_rows_of(theirs[r.seed])}
        ours = {seed: value for seed, value in self.by_seed(row).items() if seed in paired}
        return Difference.of(ours, self.by_seed(other))


def client_scores(run: ReportedRun, record: Record) -> list[float]:
    scores = (client.get(run.metric) for client in record["clients"] if run.has_clients)
    return [score for score in scores if score is not None]


GLOBAL = Score(
    "global_accuracy",
    "Global model",
    lambda run, record: record.get(run.metric) if run.result["global_model"] else None,
)
CLIENTS = Score(
    "client_accuracy",
    "Clients' mean",
    lambda run, record: fmean(own) if (own := client_scores(run, record)) else None,
)
WORST = Score(
    "worst_client",
    "Worst client",
    lambda run, record: min(client_scores(run, record), default=None),
)


@dataclass(frozen=True)
class Block:
    setting: Setting
    guarantee: Guarantee | None  # None for rows without a completed run
    rows: list[Row]

    @property
    def title(self) -> str:
        guarantee = "no run completed" if self.guarantee is None else str(self.guarantee)
        tuning = any(r.config.data.score_on == "validation" for row in self.rows for r in row.runs)
        scored = "scored on validation rows" if tuning else ""
        metric = METRICS[metric_of(self.rows)] * (metric_of(self.rows) != "accuracy")
        return "; ".join(filter(None, [metric, spelt(self.setting), guarantee, scored]))

    def leader(self, score: Score) -> Row | None:
        """Not one that pools the rows, or that lacks seeds: they may be the hard ones."""
        scores = [(score.by_seed(row), row) for row in self.rows if not row.is_pooled]
        ranked = [((len(own), fmean(own.values())), row) for own, row in scores if own]
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def gap(self, score: Score, row: Row) -> str:
        leader = self.leader(score)
        if leader is None or sum(bool(score.by_seed(other)) for other in self.rows) < 2:
            return ""
        return "best" if row is leader else str(score.difference(row, leader) or "")


def blocks_of(rows: Sequence[Row]) -> list[Block]:
    grouped: dict[Setting, dict[Guarantee | None, list[Row]]] = defaultdict(dict)
    for row in rows:
        grouped[row.setting].setdefault(row.guarantee if row.runs else None, []).append(row)
    return [
        Block(setting, guarantee, sorted(alike[guarantee], key=_rank))
        for setting, alike in grouped.items()
        for guarantee in sorted(alike, key=lambda g: (g is None, g))
    ]


def metric_of(rows: Iterable[Row]) -> str:
    return next((run.metric for row in rows for run in row.runs + row.unfinished), "accuracy")


def seconds_of(row: Row) -> float | None:
    """Texts that a run took from another count as if it had written them. No yardstick does."""
    if not row.runs or any(run.result["seconds"]["total"] is None for run in row.runs):
        return None  # a private run keeps its times back
    times = ((run.result["seconds"], run.result.get("seconds_saved", 0.0)) for run in row.runs)
    return fmean(own["total"] - own.get("alone", 0.0) + saved for own, saved in times)


def mean_of(row: Row, key: str) -> float:
    return fmean(run.result[key] for run in row.runs)


def epsilon_of(row: Row) -> float | None:
    return max(run.result["epsilon"] for run in row.runs) if row.guarantee.unit else None


def _rank(row: Row) -> tuple[float, ...]:
    """Global models are ranked among themselves, and then the strategies without one."""
    spreads = GLOBAL.spread(row), CLIENTS.spread(row)
    return tuple(-spread.mean if spread else math.inf for spread in spreads)
