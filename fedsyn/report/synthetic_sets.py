"""The table of synthetic data sets: what each teaches, and how far it lies from real text."""

from collections.abc import Sequence
from pathlib import Path

from fedsyn.report.rows import Row
from fedsyn.report.statistics import Spread
from fedsyn.report.verdict import GLOBAL
from fedsyn.runs.folder import Record

DISTANCES = ("frechet_distance", "frechet_distance_real")
HEADER = [
    *("Strategy", "Guarantee", "Texts", GLOBAL.title),
    *("Distance to real", "Real to real", "Sample size", "Embedder"),
]


def measured(row: Row) -> list[Record]:
    return [run.result["synthetic_set"] for run in row.runs if "synthetic_set" in run.result]


def distance_spreads(row: Row) -> dict[str, Spread | None]:
    return {key: Spread.of(own[key] for own in measured(row)) for key in DISTANCES}


def table_rows(rows: Sequence[Row]) -> list[list[str]]:
    return [
        [
            *(row.full_name(), str(row.guarantee), _span(sets, "texts")),
            str(GLOBAL.spread(row) or ""),
            *map(str, distance_spreads(row).values()),
            *(_span(sets, "sample_size"), Path(sets[0]["embedder"]).name),
        ]
        for row in rows
        if (sets := measured(row))
    ]


def _span(sets: Sequence[Record], key: str) -> str:
    counts = [own[key] for own in sets]
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
