"""The learning curves of centralized runs, side by side whatever their ε."""

from collections.abc import Sequence
from statistics import fmean

from fedsyn.privacy.accounting import round_up
from fedsyn.report.drawing import Chart, Panel, Series
from fedsyn.report.rows import Row
from fedsyn.report.statistics import Spread
from fedsyn.runs.folder import Record


def curves_of(rows: Sequence[Row]) -> dict[str, Record]:
    """Each scored round's means over seeds, and its largest ε, which is null without privacy."""
    curves = {}
    for name, row in _named(rows).items():
        rounds = _rounds(row)
        curves[name] = {
            "round": [own[0]["round"] for own in rounds],
            "loss": [fmean(r["test_loss"] for r in own) for own in rounds],
            "acc": [fmean(r["accuracy"] for r in own) for own in rounds],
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
    panels = [
        Panel("Test loss", "round", "loss", [series(*entry, "test_loss") for entry in named]),
        Panel("Accuracy", "round", "accuracy", [series(*entry, "accuracy") for entry in named]),
    ]
    caption = "Centralized runs. The loss is on the test rows: the training loss has no noise."
    return Chart.of("loss-and-accuracy", "Loss and accuracy", caption, panels)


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
    return [records for records in rounds if records[0]["accuracy"] is not None]
