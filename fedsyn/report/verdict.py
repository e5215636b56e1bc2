"""Ranks the rows of a report that share a problem and a privacy guarantee."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from fedsyn.config.schema import METRICS
from fedsyn.report.rows import Guarantee, ReportedRun, Row, Setting, spelt
from fedsyn.report.statistics import Difference, Spread
from fedsyn.runs.folder import Record
from fedsyn.runs.scores import problem_in, score_names


@dataclass(frozen=True)
class Score:
    """A score that some strategies have. `read` takes a run, and its result or a round's record."""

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
        """Pair only the seeds at which both read the same data, since a file may have changed."""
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
SCORES = GLOBAL, CLIENTS, WORST


@dataclass(frozen=True)
class Block:
    setting: Setting
    guarantee: Guarantee | None  # None for rows without a completed run
    rows: list[Row]

    @property
    def title(self) -> str:
        guarantee = "no run completed" if self.guarantee is None else str(self.guarantee)
        splits = {run.config.data.score_on for row in self.rows for run in row.runs}
        scored = "scored on validation rows" if "validation" in splits else ""
        name = metric_name(self.rows)
        metric = name * (name != "accuracy")
        return "; ".join(filter(None, [metric, spelt(self.setting), guarantee, scored]))

    def leader(self, score: Score) -> Row | None:
        """The best federated row among those with the most seeds: a missing seed may be hard."""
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
        Block(setting, guarantee, sorted(by_guarantee[guarantee], key=_rank))
        for setting, by_guarantee in grouped.items()
        for guarantee in sorted(by_guarantee, key=lambda g: (g is None, g))
    ]


def metric_of(rows: Iterable[Row]) -> str:
    return next((run.metric for row in rows for run in row.runs + row.unfinished), "accuracy")


def metric_name(rows: Sequence[Row]) -> str:
    metric = metric_of(rows)
    names = {score_names(problem_in(run.result))[metric] for row in rows for run in row.runs}
    return names.pop() if len(names) == 1 else METRICS[metric]


def _rank(row: Row) -> tuple[float, ...]:
    """Global models are ranked among themselves, and then the strategies without one."""
    spreads = GLOBAL.spread(row), CLIENTS.spread(row)
    return tuple(-spread.mean if spread else math.inf for spread in spreads)
