"""How a run's model does on each class, from its confusion matrix."""

from dataclasses import dataclass

import numpy as np

from fedsyn.config.schema import METRICS
from fedsyn.report.rows import ReportedRun

MAX_MATRIX, MAX_CLASSES = 12, 100


@dataclass(frozen=True)
class Classes:
    scores: str
    header: list[str]
    lines: list[list[str]]

    @classmethod
    def of(cls, run: ReportedRun) -> "Classes | None":
        """The hardest classes, if there are many; and with few, what each was taken for."""
        if (stored := run.folder.read_confusion()) is None:
            return None
        counts, labels = np.array(stored), run.result["data"]["labels"]
        hits, true, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)
        f1 = 2 * hits / np.maximum(true + predicted, 1)
        shown = np.sort(np.argsort(np.where(true, f1, 2), kind="stable")[:MAX_CLASSES])
        columns = range(len(labels)) if len(labels) <= MAX_MATRIX else range(0)
        lines = [
            [labels[y], f"{true[y]:,}", _share(hits[y], predicted[y]), _share(hits[y], true[y])]
            + [_share(2 * hits[y], true[y] + predicted[y])]
            + [f"{counts[y, other]:,}" for other in columns]
            for y in shown
        ]
        header = ["Label", "Rows", "Precision", "Recall", "F1"]
        scores = (
            f"{name} {run.result[key]:.3f}" for key, name in METRICS.items() if key in run.result
        )
        cut = f"; the {len(shown)} hardest of {len(labels):,} labels" * (len(shown) < len(labels))
        return cls(
            ", ".join(scores) + cut, header + [f"Taken for {labels[y]}" for y in columns], lines
        )


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.3f}" if whole else ""
