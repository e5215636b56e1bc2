"""Which scores each kind of problem has, and how they are named and written."""

from collections.abc import Iterable

from fedsyn.config.schema import MAIN_METRICS, METRICS, ProblemName
from fedsyn.runs.folder import Record
from fedsyn.utils.errors import InputError, listing

ERRORS = {"rmse": "RMSE", "mae": "MAE"}  # in the label's own units, so they rank no runs
RANKING = {
    "single-label": ("accuracy", "f1", "macro_f1", "auroc", "auprc"),
    "multi-label": ("micro_f1", "macro_f1", "micro_ap", "macro_ap", "accuracy"),
    "regression": ("r2", "pearson", "spearman"),
}
IN_TABLES = {
    "single-label": ("accuracy", "f1"),
    "multi-label": ("micro_f1", "macro_f1"),
    "regression": ("r2", *ERRORS),
}


def problem_in(result: Record) -> ProblemName:
    """A run of an earlier release does not say, and is single-label."""
    return result["data"].get("problem", "single-label")


def metric_in(result: Record) -> str:
    return MAIN_METRICS[problem_in(result)]


def score_names(problem: ProblemName) -> dict[str, str]:
    names = {key: METRICS[key] for key in RANKING[problem]}
    if problem == "multi-label":
        names["accuracy"] = "subset accuracy"  # a row counts only if all its labels are right
    return names | ERRORS if problem == "regression" else names


def score_text(key: str, value: float) -> str:
    """An error may be in thousands or in millionths."""
    if not key.startswith(tuple(ERRORS)):
        return f"{value:.3f}"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def named_scores(problem: ProblemName, scores: Record) -> list[list[str]]:
    """Return the name and the value of each score that is there."""
    names = score_names(problem) | {"calibration_error": "expected calibration error"}
    known = (key for key in names if scores.get(key) is not None)
    return [[names[key], score_text(key, scores[key])] for key in known]


def ranking_metric(problems: Iterable[ProblemName], asked: str | None, key: str) -> str:
    """Return the metric that was `asked` for by `key`, or else the problems' main one."""
    kinds = list(dict.fromkeys(problems)) or ["single-label"]
    shared = [name for name in RANKING[kinds[0]] if all(name in RANKING[k] for k in kinds)]
    if len(kinds) > 1 and asked not in shared:
        fix = f", or set {key} to one of {listing(shared)}" if shared else ""
        raise InputError(f"These runs are {' and '.join(kinds)}; take each kind by itself{fix}.")
    if asked and asked not in (*shared, f"client_{shared[0]}_mean"):
        raise InputError(f"A {kinds[0]} run has no {asked}; set {key} to one of {listing(shared)}.")
    return asked or MAIN_METRICS[kinds[0]]
