"""A run's per-class precision, recall and F1, from its confusion matrix."""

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
        """Of many classes, list those with the lowest F1. With few, add the confusion matrix."""
        from sklearn.metrics import precision_recall_fscore_support

        if (stored := run.folder.read_confusion()) is None:
            return None
        counts, labels = np.array(stored), run.result["data"]["labels"]
        cells = counts.nonzero()  # pairs of a true and a predicted label
        precision, recall, f1, rows = precision_recall_fscore_support(
            *cells, labels=range(len(labels)), sample_weight=counts[cells], zero_division=np.nan
        )
        shown = np.sort(np.argsort(np.where(rows, f1, 2), kind="stable")[:MAX_CLASSES])
        columns = range(len(labels)) if len(labels) <= MAX_MATRIX else range(0)
        lines = [
            [labels[y], f"{rows[y]:,.0f}"]
            + ["" if np.isnan(own[y]) else f"{own[y]:.3f}" for own in (precision, recall, f1)]
            + [f"{counts[y, other]:,}" for other in columns]
            for y in shown
        ]
        header = ["Label", "Rows", "Precision", "Recall", "F1"]
        header += [f"Taken for {labels[y]}" for y in columns]
        scores = (f"{name} {run.result[k]:.3f}" for k, name in METRICS.items() if k in run.result)
        cut = f"; the {len(shown)} hardest of {len(labels):,} labels" * (len(shown) < len(labels))
        return cls(", ".join(scores) + cut, header, lines)
