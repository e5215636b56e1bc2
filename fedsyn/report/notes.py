"""The notes and caveats below a report's table."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fedsyn.report.gathering import own_settings
from fedsyn.report.rows import ReportedRun, Row, Setting, spelt
from fedsyn.report.verdict import metric_name, metric_of
from fedsyn.runs.composition import spent_total
from fedsyn.utils.errors import listing


def reading_notes(rows: Sequence[Row]) -> list[str]:
    kinds = _on_scores, _on_privacy, _on_differences, _on_missing_runs, _from_runs
    return list(dict.fromkeys(note for kind in kinds for note in kind(rows)))


def _on_scores(rows: Sequence[Row]) -> Iterator[str]:
    runs = _runs(rows)
    if any(len(row.runs) > 1 for row in rows):
        name = metric_name(rows)
        yield f"A score is the {name} after the last round: mean ± standard deviation over seeds."
    if len(rows) > 1:
        yield (
            "A gap is to the block's best federated strategy, paired by seed, "
            "with its 95% interval. ≈ marks one within the noise. Intervals are not corrected "
            "for there being several, and blocks are not ranked against each other."
        )
    if any(run.has_clients and run.result["global_model"] for run in runs):
        yield "A client's score is its own model's, before any averaging of weights."
    if metric_of(rows) == "r2":
        yield "R² is 1 without any error, 0 for always answering the mean, and negative if worse."
    if runs and metric_of(rows) == "accuracy":
        fewest = min(run.result["data"]["test_rows"] for run in runs)
        yield (
            f"On {fewest:,} rows, a score has a standard error of up to "
            f"{0.5 / math.sqrt(fewest):.3f}, which seeds that share those rows do not show."
        )


def _on_privacy(rows: Sequence[Row]) -> Iterator[str]:
    if any(row.guarantee.unit for row in rows):
        yield "ε is the most that any client, or a trusted server, spent in one run."
    yield from spent_total(
        run.folder for row in rows for run in row.runs + row.unfinished + row.repeats
    )
    if any(run.result.get("privacy", {}).get("sizes_disclosed") for run in _runs(rows)):
        yield "Where ε is per example or person, it does not cover the clients' disclosed sizes."


def _on_differences(rows: Sequence[Row]) -> Iterator[str]:
    firsts: dict[tuple[Setting, int], ReportedRun] = {}
    for row in rows:
        if own := own_settings(row, rows):
            yield f"Unlike the others, {row.name} has {spelt(own)}."
        if not all(r.has_rows_of(firsts.setdefault((row.setting, r.seed), r)) for r in row.runs):
            yield "The data changed between these runs. Those on different rows are not paired."
    if len({run.versions for run in _runs(rows)}) > 1:
        yield "These runs did not all use the same code and package versions."


def _on_missing_runs(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        who = row.full_name()
        if row.unfinished and row.runs:
            yield f"{who}: seed {listing(run.seed for run in row.unfinished)} did not complete."
        if row.repeats:
            repeats = listing(run.folder.path.name for run in row.repeats)
            yield f"{who}: left out as repeats of a seed: {repeats}."


def _from_runs(rows: Sequence[Row]) -> Iterator[str]:
    """Yield the runs' own notes, each with the strategy, setting or seed that it concerns."""
    everyone = [(row.name, spelt(row.setting), f"seed {r.seed}") for row in rows for r in row.runs]
    sources: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for who, run in zip(everyone, _runs(rows), strict=True):
        for note in run.result["notes"]:
            sources[note].append(who)
    varied = [len(set(values)) > 1 for values in zip(*everyone, strict=True)]
    for note, own in sources.items():
        sides = zip(zip(*own, strict=True), varied, strict=True)
        where = ", ".join(values[0] for values, varies in sides if varies and len(set(values)) == 1)
        yield f"{where}: {note}" if where else note


def _runs(rows: Sequence[Row]) -> list[ReportedRun]:
    return [run for row in rows for run in row.runs]
