"""The table of what each client's held-out rows say of the federation."""

from dataclasses import dataclass

from fedsyn.runs.folder import Record
from fedsyn.runs.scores import metric_in, problem_in, score_names

MODELS = {"global": "global model", "own": "own model", "alone": "training alone"}
MAX_CLIENTS = 50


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
        gains = {id: gain for id, own in scores.items() if (gain := _gain(own)) is not None}
        order = sorted(scores, key=lambda id: (gains.get(id, 1e9), max(scores[id].values())))
        shown = [model for model in MODELS if any(model in own for own in scores.values())]
        lines = [
            [f"client {id}", _rows(by_client[id])]
            + [f"{scores[id][m]:.3f}" if m in scores[id] else "" for m in shown]
            + ([f"{gains[id]:+.3f}" if id in gains else ""] if gains else [])
            for id in order[:MAX_CLIENTS]
        ]
        name = score_names(problem_in(result))[metric]
        header = [f"{name} on held-out rows", "rows", *(MODELS[m] for m in shown)]
        worst = order[0]
        if not gains:
            return cls(header, lines, f"Client {worst} scores lowest.")
        verdict = (
            f"{sum(gain > 0 for gain in gains.values())} of {len(gains)} client(s) gain over "
            "training alone, with the better of the models that they get. The worst off is client "
            f"{worst}, at {gains[worst]:+.3f}."
        )
        return cls([*header, "gain"], lines, verdict)


def _gain(scores: dict[str, float]) -> float | None:
    federated = [score for model, score in scores.items() if model != "alone"]
    return max(federated) - scores["alone"] if federated and "alone" in scores else None


def _rows(scores: Record) -> str:
    """The first release's sites did not count them."""
    return next((f"{own['rows']:,.0f}" for own in scores.values() if "rows" in own), "")
