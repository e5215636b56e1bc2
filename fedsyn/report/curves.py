"""The learning curves of centralized runs, side by side whatever their ε."""

from collections.abc import Sequence
from statistics import fmean

from fedsyn.config.schema import METRICS
from fedsyn.privacy.accounting import round_up
from fedsyn.report.drawing import Chart, Panel, Series, capital
from fedsyn.report.rows import Row
from fedsyn.report.statistics import Spread
from fedsyn.runs.folder import Record
from fedsyn.runs.scores import metric_in


def curves_of(rows: Sequence[Row]) -> dict[str, Record]:
    """Each scored round's means over seeds, and its largest ε, which is null without privacy."""
    curves = {}
    for name, row in _named(rows).items():
        rounds, metric = _rounds(row), _metric(row)
        curves[name] = {
            "round": [own[0]["round"] for own in rounds],
            "loss": [fmean(r["test_loss"] for r in own) for own in rounds],
            metric.replace("accuracy", "acc"): [fmean(r[metric] for r in own) for own in rounds],
            "ep": [max(r["epsilon"] for r in own) if row.is_private else None for own in rounds],
            "sigma": [own[0].get("noise_multiplier") for own in rounds],
        }
    return curves


def loss_and_accuracy(rows: Sequence[Row]) -> Chart:
    def series(name: str, row: Row, key: str) -> Series:
        spent = f"ε = {round_up(row.epsilon_spent or 0, 2)} per {row.guarantee.unit}"
        points = {own[0]["round"]: Spread.of(r[key] for r in own) for own in _rounds(row)}
        return Series.of(f"{name}, {spent if row.is_private else 'not private'}", points)

    named = _named(rows).items()
    metric = next((_metric(row) for _, row in named), "accuracy")
    name, scored = METRICS[metric], [entry for entry in named if _metric(entry[1]) == metric]
    panels = [
        Panel("Test loss", "round", "loss", [series(*entry, "test_loss") for entry in named]),
        Panel(capital(name), "round", name, [series(*entry, metric) for entry in scored]),
    ]
    caption = "Centralized runs. The loss is on the test rows: the training loss has no noise."
    return Chart.of("loss-and-accuracy", f"Loss and {name}", caption, panels)


def _named(rows: Sequence[Row]) -> dict[str, Row]:
    """Name the centralized rows by the one value in which they differ, or else in full."""
    pooled = [
        row for row in rows if row.is_pooled and all("test_loss" in r.result for r in row.runs)
    ]
    short = {row.variant[0][1]: row for row in pooled if len(row.variant) == 1}
    if len(short) == len(pooled) and len({(row.strategy, row.setting) for row in pooled}) == 1:
        return short
    return {row.full_name(): row for row in pooled}


def _rounds(row: Row) -> list[tuple[Record, ...]]:
    rounds = zip(*(run.metrics for run in row.runs), strict=True)
    return [records for records in rounds if records[0][_metric(row)] is not None]


def _metric(row: Row) -> str:
    return metric_in(row.runs[0].result)
