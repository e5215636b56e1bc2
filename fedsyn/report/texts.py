"""What a run's generator wrote: how varied it was, and a sample."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from fedsyn.runs.folder import Record, RunFolder

# The share of distinct pairs falls as texts are added, so each round is measured on as many.
MEASURED_TEXTS = 500
SHOWN_TEXTS = 8


@dataclass(frozen=True)
class Writing:
    diversity: dict[int, float]  # by round
    samples: list[Record]  # of the last round, with the labels taking turns

    @classmethod
    def of(cls, folder: RunFolder) -> "Writing":
        rounds: dict[int, list[Record]] = defaultdict(list)
        for record in folder.read_texts():
            if len(rounds[record["round"]]) < MEASURED_TEXTS:
                rounds[record["round"]].append(record)
        diversity = {n: distinct_pairs(list(map(text_of, own))) for n, own in rounds.items()}
        seen: Counter[str] = Counter()

        def turn(record: Record) -> int:
            seen[record["label"]] += 1
            return seen[record["label"]]

        return cls(diversity, sorted(rounds[max(rounds, default=0)], key=turn)[:SHOWN_TEXTS])


def text_of(record: Record) -> str:
    return " | ".join(record[key] for key in ("text", "text_pair") if key in record)


def distinct_pairs(texts: Sequence[str]) -> float:
    """Distinct-2: the share of all pairs of neighbouring words that differ."""
    pairs = [pair for text in texts for pair in pairwise(text.lower().split())]
    return len(set(pairs)) / len(pairs) if pairs else 0.0
