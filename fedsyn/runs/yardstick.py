"""The baselines that a model should beat: the best constant answer, and training alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsyn.config.schema import ProblemName
from fedsyn.runs.folder import Record
from fedsyn.runs.scores import metric_in, problem_in
from fedsyn.utils.errors import listing

LOSS = 0.005  # a smaller drop in the score does not count as worse than training alone
FIELDS = {
    "single-label": "commonest_label",
    "multi-label": "commonest_labels",
    "regression": "mean_value",
}


def constant_answer(problem: ProblemName, names: Sequence[str], labels: np.ndarray) -> Record:
    """Return the result's field for the best constant answer on the scored, public rows."""
    best = {"single-label": _commonest, "multi-label": _best_set, "regression": _mean}[problem]
    return {FIELDS[problem]: best(names, labels) if len(labels) else None}


def _commonest(names: Sequence[str], labels: np.ndarray) -> Record:
    counts = np.bincount(labels)
    return {"label": names[int(counts.argmax())], "accuracy": int(counts.max()) / len(labels)}


def _best_set(names: Sequence[str], labels: np.ndarray) -> Record:
    """Of all sets of one size, the commonest labels have the highest micro-F1."""
    counts = labels.sum(0)
    order, sizes = np.argsort(-counts, kind="stable"), np.arange(1, len(counts) + 1)
    f1 = 2 * counts[order].cumsum() / (sizes * len(labels) + counts.sum())
    return {"labels": [names[y] for y in order[: f1.argmax() + 1]], "micro_f1": float(f1.max())}


def _mean(names: Sequence[str], values: np.ndarray) -> Record:
    errors = {"rmse": float(values.std()), "mae": float(np.abs(values - values.mean()).mean())}
    return {"value": float(values.mean()), "r2": 0.0, **errors}


@dataclass(frozen=True)
class Constant:
    """A result's constant answer, as it is shown."""

    title: str
    answer: str
    quoted: str
    scores: Record

    @classmethod
    def of(cls, problem: ProblemName, result: Record) -> "Constant | None":
        if not (own := result.get(FIELDS[problem])):
            return None
        title = FIELDS[problem].replace("_", " ")
        if problem == "regression":
            return cls(title, f"{own['value']:,.6g}", f"the mean, {own['value']:,.6g}", own)
        if problem == "multi-label":
            return cls(title, quoted := listing(map(repr, own["labels"]), most=4), quoted, own)
        return cls(title, own["label"], repr(own["label"]), own)


def of_sampled(result: Record) -> str:
    """Return the words to add to a figure about the clients, if only some of them were scored."""
    return f" of {count:,} sampled" if (count := result.get("clients_scored")) else ""


def shortfalls(result: Record) -> list[str]:
    """Return a sentence for each baseline that the run has not beaten."""
    metric, constant, found = metric_in(result), Constant.of(problem_in(result), result), []
    if (score := result[metric]) is None:
        return []
    among = of_sampled(result)
    who = "The global model" if result["global_model"] else f"The clients' mean{among}"
    alone = f"{metric}_alone"
    if constant and score <= constant.scores[metric]:
        found.append(
            f"{who} ({score:.3f}) does not beat always answering {constant.quoted} "
            f"({constant.scores[metric]:.3f})."
        )
    measured = [client for client in result["clients"] if alone in client]
    better = [c for c in measured if result["global_model"] and c[alone] >= score]
    if better:
        best = max(client[alone] for client in better)
        found.append(
            f"{who} ({score:.3f}) does not beat client(s) {listing(c['id'] for c in better)}"
            f"{among} training alone (up to {best:.3f})."
        )
    own = [client for client in measured if client[metric] is not None]
    if worse := [c["id"] for c in own if c[metric] < c[alone] - LOSS]:
        found.append(
            f"The own model of client(s) {listing(worse)}{among} is worse than training alone."
        )
    return found
