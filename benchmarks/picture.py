"""Draws the README's picture from the table of strategies in docs/benchmarks.md."""

import re
from pathlib import Path

from fedsyn.report.drawing import Chart, Panel, Series, render, styles_of

DOCS = Path(__file__).parents[1] / "docs"
BETWEEN_BARS = 0.03


def table():
    """Each row's cells, for the federated strategies that have a global model."""
    page = (DOCS / "benchmarks.md").read_text()
    first = re.search(r"(?m)^\| Strategy \| α.*\n(^\|.*\n)+", page)[0]
    rows = [line.split("|")[1:-1] for line in first.splitlines()[2:]]
    return [row for row in rows if "±" in row[1] and "`central`" not in row[0]]


def main():
    rows, by_bytes, by_skew = table(), [], []
    for place, (name, mild, _, skewed, _, sent) in enumerate(rows):
        label = name.split("`")[1] + (", ε ≤ 8 per client" if "ε" in name else "")
        cells = mild, mild if "the same run" in skewed else skewed
        means, deviations = ([float(cell.split()[word]) for cell in cells] for word in (0, 2))
        size = 0 if "nothing" in sent else float(sent.strip().removesuffix("MB")) * 1e6
        shift = (place - (len(rows) - 1) / 2) * BETWEEN_BARS
        by_bytes.append(Series(label, [size], means[:1], deviations[:1]))
        by_skew.append(Series(label, [shift, 1 + shift], means, deviations))
    panels = [
        Panel(
            "Global model: partition.alpha = 1",
            "sent by all clients",
            "accuracy",
            by_bytes,
            "bytes",
        ),
        Panel(
            "Global model, as the skew grows",
            "partition.alpha",
            "accuracy",
            by_skew,
            ticks=["1", "0.1"],
        ),
    ]
    chart = Chart("sst2", "", "", panels)
    (DOCS / "sst2.png").write_bytes(render(chart, styles_of([chart]), ["png"])["png"])


if __name__ == "__main__":
    main()
