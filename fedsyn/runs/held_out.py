"""The table of what each client's held-out rows say of the federation."""

import math
from dataclasses import dataclass

from fedsyn.runs.folder import Record
from fedsyn.runs.scores import metric_in, problem_in, score_names

MODELS = {"global": "global model", "own": "own model", "alone": "training alone"}
MAX_LISTED = 50  # A table of clients has at most this many lines.


@dataclass(frozen=True)
class HeldOut:
    header: list[str]
    lines: list[list[str]]
    verdict: str

    @classmethod
    def of(cls, result: Record, by_client: dict[str, Record]) -> "HeldOut | None":
        """List the clients from the one that gains least."""
        metric = metric_in(result)
        scores = {id: {m: own[m][metric] for m in own} for id, own in by_client.items() if own}
        if not scores:
            return None
        shown = [model for model in MODELS if any(model in own for own in scores.values())]
        gains = {
            model: {
                id: s[model] - s["alone"] for id, s in scores.items() if {model, "alone"} <= {*s}
            }
            for model in (shown[:-1] if "alone" in shown else [])
        }
        # The model that decides is fixed beforehand, since the better of two would flatter.
        first, deciding = shown[0], gains.get(shown[0])
        ranked = deciding or {id: own[first] for id, own in scores.items() if first in own}
        order = sorted(scores, key=lambda id: ranked.get(id, math.inf))
        lines = [
            [f"client {id}", _rows(by_client[id])]
            + [f"{scores[id][model]:.3f}" if model in scores[id] else "" for model in shown]
            + [f"{own[id]:+.3f}" if id in own else "" for own in gains.values()]
            for id in order[:MAX_LISTED]
        ]
        name, worst = score_names(problem_in(result))[metric], order[0]
        header = [f"{name} on held-out rows", "rows", *map(MODELS.__getitem__, shown)]
        verdict = f"Client {worst} scores lowest."
        if deciding:
            verdict = (
                f"For {sum(gain > 0 for gain in deciding.values())} of {len(deciding)} client(s), "
                f"the {MODELS[first]} beats training alone. The worst off is client {worst}, at "
                f"{deciding[worst]:+.3f}."
            )
        return cls(header + [f"gain, {model}" for model in gains], lines, verdict)


def _rows(scores: Record) -> str:
    """The first release's sites did not count them."""
    return next((f"{own['rows']:,.0f}" for own in scores.values() if "rows" in own), "")
