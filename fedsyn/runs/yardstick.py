"""The baselines that a model should beat: the commonest label, and each client training alone."""

import numpy as np

from fedsyn.data.examples import Task
from fedsyn.runs.folder import Record
from fedsyn.utils.errors import listing

LOSS = 0.005  # a smaller drop in accuracy does not count as worse than training alone


def commonest_label(task: Task) -> Record | None:
    """Return the best constant answer on the scored rows, which are public."""
    if not len(task.test):
        return None
    counts = np.bincount(task.test.labels)
    accuracy = int(counts.max()) / len(task.test)
    return {"label": task.label_names[counts.argmax()], "accuracy": accuracy}


def shortfalls(result: Record) -> list[str]:
    """Return a sentence for each baseline that the run has not beaten."""
    accuracy, commonest, found = result["accuracy"], result.get("commonest_label"), []
    if accuracy is None:
        return []
    who = "The global model" if result["global_model"] else "The clients' mean"
    if commonest and accuracy <= commonest["accuracy"]:
        found.append(
            f"{who} ({accuracy:.3f}) does not beat always answering {commonest['label']!r} "
            f"({commonest['accuracy']:.3f})."
        )
    measured = [client for client in result["clients"] if "accuracy_alone" in client]
    better = [c for c in measured if result["global_model"] and c["accuracy_alone"] >= accuracy]
    if better:
        best = max(client["accuracy_alone"] for client in better)
        found.append(
            f"{who} ({accuracy:.3f}) does not beat client(s) {listing(c['id'] for c in better)} "
            f"training alone (up to {best:.3f})."
        )
    own = [client for client in measured if client["accuracy"] is not None]
    if worse := [c["id"] for c in own if c["accuracy"] < c["accuracy_alone"] - LOSS]:
        found.append(f"The own model of client(s) {listing(worse)} is worse than training alone.")
    return found
