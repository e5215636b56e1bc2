"""A run's precision, recall and F1 for each label."""

from dataclasses import dataclass

import numpy as np

from fedsyn.report.rows import ReportedRun
from fedsyn.runs.breakdown import confusion_outcomes, label_scores
from fedsyn.runs.scores import problem_in, score_names

MAX_MATRIX, MAX_CLASSES = 12, 100


@dataclass(frozen=True)
class Classes:
    scores: str
    header: list[str]
    lines: list[list[str]]

    @classmethod
    def of(cls, run: ReportedRun) -> "Classes | None":
        """Of many labels, list those with the lowest F1. With few, add any confusion matrix."""
        matrix, labels = run.folder.read_confusion() or [], run.result["data"]["labels"]
        if (
            outcomes := confusion_outcomes(matrix) if matrix else run.folder.read_outcomes()
        ) is None:
            return None
        rows, precision, recall, f1 = label_scores(outcomes)
        shown = np.sort(np.argsort(np.where(rows, f1, 2), kind="stable")[:MAX_CLASSES])
        columns = range(len(matrix) if len(matrix) <= MAX_MATRIX else 0)
        lines = [
            [labels[y], f"{rows[y]:,}"]
            + ["" if np.isnan(own[y]) else f"{own[y]:.3f}" for own in (precision, recall, f1)]
            + [f"{matrix[y][other]:,}" for other in columns]
            for y in shown
        ]
        header = ["Label", "Rows", "Precision", "Recall", "F1"]
        header += [f"Taken for {labels[y]}" for y in columns]
        names = score_names(problem_in(run.result))
        scores = (f"{name} {run.result[k]:.3f}" for k, name in names.items() if k in run.result)
        cut = f"; the {len(shown)} hardest of {len(labels):,} labels" * (len(shown) < len(labels))
        return cls(", ".join(scores) + cut, header, lines)
