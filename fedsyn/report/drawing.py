"""Charts as plain data, and Matplotlib's rendering of them."""

import io
import math
import textwrap
import warnings
from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FixedLocator, MaxNLocator

from fedsyn.report.statistics import Spread
from fedsyn.utils.errors import printable

MAX_PANELS = 24
MAX_MARKED_ROUNDS = 20
MAX_DOTS = 500
MAX_POINTS = 1000
COLOURS = [
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#222222", "#882255", "#999933", "#332288", "#888888"),
]
MARKERS = "osD^vPX<>*hp"  # one more than the colours, so that the pairs do not soon repeat
# The time at which a private run ended would tell how long it took.
WITHOUT_TIME = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
STYLE: Any = {
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "legend.frameon": False,
    "lines.markersize": 5.5,
    "grid.color": "#e8e8e8",
    "text.parse_math": False,  # a label may hold dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "fedsyn",
    "pdf.fonttype": 42,  # publishers refuse Type 3
}

Styles = Mapping[str, dict[str, Any]]


@dataclass(frozen=True)
class Series:
    label: str
    x: list[float]
    y: list[float]
    deviation: list[float]

    @classmethod
    def of(cls, label: str, points: Mapping[Any, Spread | None]) -> "Series":
        known = [(x, spread) for x in sorted(points) if (spread := points[x])]
        means, deviations = [s.mean for _, s in known], [s.deviation or 0.0 for _, s in known]
        return cls(_short(label), [x for x, _ in known], means, deviations)


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    kind: Literal["lines", "bytes", "bars", "dots", "scatter"] = "lines"
    ticks: Sequence[str] = ()  # names for x = 0, 1, ...


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    panels: list[Panel]

    @classmethod
    def of(cls, name: str, title: str, caption: str, panels: Iterable[Panel]) -> "Chart":
        """Build a chart, leaving out empty series and panels."""
        trimmed = (replace(p, series=[s for s in p.series if s.x]) for p in panels)
        kept = [panel for panel in trimmed if panel.series]
        if len(kept) > MAX_PANELS:
            caption += f" Only the first {MAX_PANELS} of {len(kept)} panels are drawn."
        return cls(name, title, caption, kept[:MAX_PANELS])


def styles_of(charts: Iterable[Chart]) -> Styles:
    """A strategy keeps its colour and marker in every chart."""
    panels = (panel for chart in charts for panel in chart.panels if panel.kind != "bars")
    unused = ({"color": c, "marker": m} for c, m in zip(cycle(COLOURS), cycle(MARKERS)))
    styles: dict[str, dict[str, Any]] = {}
    for label in dict.fromkeys(series.label for panel in panels for series in panel.series):
        # A strategy's label carries its guarantee in earlier charts, but not in the one against ε.
        twin = next((other for other in styles if other.startswith(f"{label}, ε")), None)
        styles[label] = styles[twin] if twin else next(unused)
    return styles


def render(chart: Chart, styles: Styles, formats: Sequence[str]) -> dict[str, bytes]:
    files = {format: io.BytesIO() for format in formats}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = _figure(chart, styles)
        for format, file in files.items():
            figure.savefig(file, format=format, dpi=150, metadata=WITHOUT_TIME.get(format))
            figure.set_layout_engine("none")  # it is slow, and once is enough
    return {format: file.getvalue() for format, file in files.items()}


def _figure(chart: Chart, styles: Styles) -> Figure:
    columns = min(2, len(chart.panels))
    rows = math.ceil(len(chart.panels) / columns)
    figure = Figure((5.4 * columns + 0.6, 3.1 * rows + 0.5), layout="constrained")
    legend: dict[str, Any] = {}
    first_of: dict[tuple[str, str], Axes] = {}
    for place, panel in enumerate(chart.panels, 1):
        # Panels of one quantity share its scale, so that the eye can compare them.
        first = first_of.get((panel.x_label, panel.y_label))
        shared = {"dots": {"sharex": first}, "bytes": {"sharex": first, "sharey": first}}
        axes = figure.add_subplot(rows, columns, place, **shared.get(panel.kind, {"sharey": first}))
        first_of.setdefault((panel.x_label, panel.y_label), axes)
        axes.set_title(textwrap.fill(_short(panel.title, 180), 64))
        axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
        draw = {"lines": _lines, "bytes": _bytes, "bars": _bars, "dots": _dots, "scatter": _scatter}
        legend |= draw[panel.kind](axes, panel, styles)
    if legend:
        across = max(1, min(3 * columns, 62 * columns // (max(map(len, legend)) + 6)))
        figure.set_figheight(figure.get_figheight() + 0.2 * (math.ceil(len(legend) / across) - 1))
        handles, blanks = list(legend.values()), ["-"] * len(legend)
        entries = figure.legend(handles, blanks, loc="outside lower center", ncols=across)
        for text, label in zip(entries.get_texts(), legend, strict=True):
            text.set_text(label)  # Matplotlib would drop a label that starts with an underscore
    return figure


def _lines(axes: Axes, panel: Panel, styles: Styles) -> dict[str, Any]:
    if panel.ticks:
        axes.set_xticks(range(len(panel.ticks)), panel.ticks)
        axes.set_xlim(-0.4, len(panel.ticks) - 0.6)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _points(axes, panel, styles)


def _bytes(axes: Axes, panel: Panel, styles: Styles) -> dict[str, Any]:
    axes.set_xscale("symlog", linthresh=1000, linscale=0.6)  # some strategies send nothing
    ticks = [0, *(10.0**power for power in range(3, 16, 2))]
    axes.xaxis.set_major_locator(FixedLocator(ticks))
    # Extend the axis to a tick on either side. Around a single value it would have no width.
    places = [bisect(ticks, x, hi=len(ticks) - 1) for series in panel.series for x in series.x]
    axes.update_datalim([(ticks[n - side], 0) for n in places for side in (0, 1)], updatey=False)
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    return _points(axes, panel, styles)


def _points(axes: Axes, panel: Panel, styles: Styles) -> dict[str, Any]:
    drawn = {}
    for series in panel.series:
        every = math.ceil(len(series.x) / MAX_MARKED_ROUNDS)
        style: Any = dict(styles[series.label], markevery=every, errorevery=every, elinewidth=0.7)
        bars = axes.errorbar(series.x, series.y, series.deviation, **style)
        drawn[series.label] = bars.lines[0]
    return drawn


def _bars(axes: Axes, panel: Panel, styles: Styles) -> dict[str, Any]:
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    axes.grid(False, axis="x")
    drawn, bottom = {}, np.zeros(len(panel.series[0].x))
    for series, colour in zip(panel.series, cycle(COLOURS)):
        drawn[series.label] = axes.bar(series.x, series.y, bottom=bottom, color=colour)
        bottom = bottom + series.y
    return drawn


def _dots(axes: Axes, panel: Panel, styles: Styles) -> dict[str, Any]:
    for line, series in enumerate(panel.series):
        places = np.linspace(0, len(series.y) - 1, min(len(series.y), MAX_DOTS)).round()
        scores = np.sort(series.y)[places.astype(int)]
        heights = line + np.random.default_rng(0).uniform(-0.22, 0.22, len(scores))
        axes.scatter(scores, heights, 16, alpha=0.65, linewidths=0, **styles[series.label])
    axes.set_yticks(range(len(panel.series)), [series.label for series in panel.series])
    axes.set_ylim(len(panel.series) - 0.4, -0.6)
    return {}


def _scatter(axes: Axes, panel: Panel, styles: Styles) -> dict[str, Any]:
    """Draw a sample of the points, and the line on which both values are equal."""
    for series in panel.series:
        chosen = np.random.default_rng(0).permutation(len(series.x))[:MAX_POINTS]
        x, y = np.array([series.x, series.y])[:, chosen]
        axes.scatter(x, y, 12, alpha=0.45, linewidths=0, **styles[series.label])
        ends = [x.min(), x.max()]
        axes.plot(ends, ends, color="#222222", linewidth=0.8, linestyle="--")
    return {}


def capital(words: str) -> str:
    return words[0].upper() + words[1:]


def _short(text: str, most: int = 60) -> str:
    """Long texts are mostly paths, which differ at their ends."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 - most + 1 :]}"
