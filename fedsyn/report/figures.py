"""What each figure shows. drawing.py decides how it looks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from fedsyn.report.curves import loss_and_accuracy
from fedsyn.report.drawing import MAX_POINTS, Chart, Panel, Series, capital
from fedsyn.report.rows import ReportedRun, Row, Setting, spelt
from fedsyn.report.statistics import Spread
from fedsyn.report.texts import MEASURED_TEXTS
from fedsyn.report.verdict import CLIENTS, GLOBAL, Score, client_scores, metric_name
from fedsyn.runs.scores import IN_TABLES, named_scores, problem_in
from fedsyn.utils.errors import printable

MAX_BARS = 50
MAX_LABELS = 10

K = TypeVar("K")
Measure = Callable[[ReportedRun], Mapping[int, float | None]]  # a run's values by round


def charts_of(rows: Sequence[Row]) -> list[Chart]:
    rows = [row for row in rows if row.runs]
    settings = _grouped(rows, lambda row: row.setting)
    metric = metric_name(rows)
    charts = [
        _by_round(settings, metric),
        loss_and_accuracy(rows if all(row.is_pooled for row in rows) else []),
        _by_epsilon(rows, metric),
        _by_bytes(settings, metric),
        _label_mix(settings),
        _clients(settings, metric),
        _predicted_against_true(settings),
        _generator(settings),
    ]
    return [chart for chart in charts if chart.panels]


def _by_round(settings: Mapping[Setting, list[Row]], metric: str) -> Chart:
    def scores(score: Score) -> Measure:
        return lambda run: {record["round"]: score.read(run, record) for record in run.metrics}

    panels = [
        Panel(_title(score.title, setting), "round", metric, _curves(rows, scores(score)))
        for setting, rows in settings.items()
        for score in (GLOBAL, CLIENTS)
    ]
    caption = "Means over seeds, with bars of one standard deviation."
    return Chart.of("accuracy-by-round", f"{capital(metric)} by round", caption, panels)


def _by_epsilon(rows: Sequence[Row], metric: str) -> Chart:
    def others(keys: Setting) -> Setting:
        return tuple(k for k in keys if k[0] not in ("privacy.epsilon", "privacy.noise-multiplier"))

    panels = []
    for setting, group in _grouped(rows, lambda row: others(row.setting)).items():
        private = [row for row in group if row.is_private]
        for kind, of_kind in _grouped(private, lambda row: row.guarantee.kind).items():
            lines = _grouped(of_kind, lambda row: (row.strategy, others(row.variant)))
            for row in (row for row in group if not row.guarantee.unit):
                lines.get((row.strategy, others(row.variant)), []).append(row)
            budgets = sorted({row.guarantee.epsilon for row in of_kind})
            has_plain = any(not row.guarantee.unit for line in lines.values() for row in line)
            ticks = [f"{budget:g}" for budget in budgets] + ["no privacy"] * has_plain
            for score in (GLOBAL, CLIENTS):
                series = []
                for (strategy, variant), line in lines.items():
                    points = {_place(row, budgets): score.spread(row) for row in line}
                    series.append(Series.of(Row(strategy, (), variant).name, points))
                title = _title(score.title, setting)
                panels.append(Panel(title, f"ε {kind}", metric, series, ticks=ticks))
    caption = "Each privacy unit has panels of its own, since their ε do not mean the same."
    return Chart.of("accuracy-by-epsilon", f"{capital(metric)} against ε", caption, panels)


def _by_bytes(settings: Mapping[Setting, list[Row]], metric: str) -> Chart:
    def points(score: Score, rows: Sequence[Row]) -> list[Series]:
        return [
            Series.of(_label(row, rows), {row.mean("bytes_up"): score.spread(row)})
            for row in rows
            if not row.is_pooled
        ]

    panels = [
        Panel(_title(s.title, setting), "sent by all clients", metric, points(s, rows), "bytes")
        for setting, rows in settings.items()
        for s in (GLOBAL, CLIENTS)
    ]
    caption = "Over the whole run. Centralized strategies are left out."
    return Chart.of("accuracy-by-bytes", f"{capital(metric)} against bytes", caption, panels)


def _label_mix(settings: Mapping[Setting, list[Row]]) -> Chart:
    panels = []
    for setting, rows in settings.items():
        for run in (run for row in rows for run in row.runs if run.has_clients):
            problem = problem_in(run.result)
            if problem != "regression" and (counts := run.folder.read_label_counts()):
                names = run.result["data"]["labels"]
                kept = MAX_LABELS - 1 if len(names) > MAX_LABELS else len(names)
                stacks = [[*own[:kept], sum(own[kept:])] for own in counts[:MAX_BARS]]
                names = names[:kept] + (["all others"] if kept < len(names) else [])
                series = [
                    Series.of(name, {c: Spread(own[label], None) for c, own in enumerate(stacks)})
                    for label, name in enumerate(names)
                ]
                title = _title(f"Seed {run.seed}", setting)
                unit = "labels of training rows" if problem == "multi-label" else "training rows"
                panels.append(Panel(title, "client", unit, series, "bars"))
                break
    caption = f"The first {MAX_BARS} clients at most. A private run does not record its labels."
    return Chart.of("label-mix", "The partition's label mix", caption, panels)


def _clients(settings: Mapping[Setting, list[Row]], metric: str) -> Chart:
    def dots(row: Row, rows: Sequence[Row]) -> Series:
        scores = [score for run in row.runs for score in client_scores(run, run.result)]
        return Series.of(_label(row, rows), {n: Spread(s, None) for n, s in enumerate(scores)})

    panels = [
        Panel(spelt(setting), metric, "", [dots(row, rows) for row in rows], "dots")
        for setting, rows in settings.items()
    ]
    caption = "A dot for each client and seed: its own model's score on the common test rows."
    return Chart.of("clients", "Each client", caption, panels)


def _predicted_against_true(settings: Mapping[Setting, list[Row]]) -> Chart:
    panels = []
    for row in (row for rows in settings.values() for row in rows):
        if values := (run := row.runs[0]).folder.read_values():
            true, predicted = map(list, zip(*values, strict=True))
            series = replace(Series.of(_label(row, settings[row.setting]), {}), x=true, y=predicted)
            shown = {key: run.result[key] for key in IN_TABLES["regression"]}
            scores = ", ".join(map(" ".join, named_scores("regression", shown)))
            title = f"{row.full_name(f'seed {run.seed}')}: {scores}"
            name = printable(run.result["data"]["labels"][0])[:30]
            panels.append(Panel(title, f"true {name}", f"predicted {name}", [series], "scatter"))
    caption = (
        f"The global model on up to {MAX_POINTS:,} of the scored rows; values.csv in its run "
        "folder has them all. An exact prediction lies on the dashed line."
    )
    return Chart.of("predicted-against-true", "Predicted against true", caption, panels)


def _generator(settings: Mapping[Setting, list[Row]]) -> Chart:
    measures: dict[tuple[str, str], Measure] = {
        ("Reward", "mean reward"): lambda run: {r["round"]: r.get("reward") for r in run.metrics},
        ("Diversity", "distinct word pairs"): lambda run: run.texts.diversity,
    }
    panels = [
        Panel(_title(title, setting), "round", unit, _curves(rows, measure))
        for setting, rows in settings.items()
        for (title, unit), measure in measures.items()
    ]
    caption = (
        "Diversity (distinct-2) is the fraction of word bigrams that are distinct, in a round's "
        f"first {MEASURED_TEXTS} texts. Strategies that share a frozen generator's texts coincide."
    )
    return Chart.of("generator", "The generator", caption, panels)


def _curves(rows: Sequence[Row], measure: Measure) -> list[Series]:
    series = []
    for row in rows:
        values: dict[float, list[float]] = defaultdict(list)
        for run in row.runs:
            for number, value in measure(run).items():
                values[number] += [] if value is None else [value]
        series.append(Series.of(_label(row, rows), {n: Spread.of(v) for n, v in values.items()}))
    return series


def _label(row: Row, neighbours: Sequence[Row]) -> str:
    """The row's name, with its guarantee if it is drawn beside rows that have another."""
    guarantee = row.guarantee
    if not guarantee.unit or all(other.guarantee == guarantee for other in neighbours):
        return row.name
    if guarantee.in_name_only:
        return f"{row.name}, ε void"
    return f"{row.name}, ε ≤ {guarantee.epsilon:g} per {guarantee.unit}"


def _place(row: Row, budgets: list[float]) -> int:
    return budgets.index(row.guarantee.epsilon) if row.guarantee.unit else len(budgets)


def _title(what: str, setting: Setting) -> str:
    return f"{what}: {spelt(setting)}" if setting else what


def _grouped(rows: Iterable[Row], key: Callable[[Row], K]) -> dict[K, list[Row]]:
    groups: dict[K, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups
