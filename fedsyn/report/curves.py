"""The learning curves of centralized runs, side by side whatever their ε."""

from collections.abc import Sequence
from statistics import fmean

from fedsyn.privacy.accounting import round_up
from fedsyn.report.drawing import Chart, Panel, Series
from fedsyn.report.rows import Row
from fedsyn.report.statistics import Spread
from fedsyn.report.verdict import epsilon_of, full_name, is_private
from fedsyn.runs.folder import Record


def curves_of(rows: Sequence[Row]) -> dict[str, Record]:
    """Each scored round's means over seeds, and its largest ε, which is null without privacy."""
    return {
        name: {
            "round": [records[0]["round"] for records in _rounds(row)],
            "loss": [fmean(r["test_loss"] for r in records) for records in _rounds(row)],
            "acc": [fmean(r["accuracy"] for r in records) for records in _rounds(row)],
            "ep": [
                max(r["epsilon"] for r in records) if is_private(row) else None
                for records in _rounds(row)
            ],
            "sigma": [records[0].get("noise_multiplier") for records in _rounds(row)],
        }
        for name, row in _named(rows).items()
    }


def loss_and_accuracy(rows: Sequence[Row]) -> Chart:
    def series(name: str, row: Row, key: str) -> Series:
        spent = f"ε = {round_up(epsilon_of(row) or 0, 2)} per {row.guarantee.unit}"
        points = {own[0]["round"]: Spread.of(r[key] for r in own) for own in _rounds(row)}
        return Series.of(f"{name}, {spent if is_private(row) else 'not private'}", points)

    panels = [
        Panel(title, "round", unit, [series(*entry, key) for entry in _named(rows).items()])
        for title, unit, key in (
            ("Test loss", "loss", "test_loss"),
            ("Accuracy", "accuracy", "accuracy"),
        )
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
    return {full_name(row): row for row in pooled}


def _rounds(row: Row) -> list[tuple[Record, ...]]:
    rounds = zip(*(run.metrics for run in row.runs), strict=True)
    return [records for records in rounds if records[0]["accuracy"] is not None]
