"""The diversity of a run's synthetic texts, and a sample of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from fedsyn.runs.folder import Record, RunFolder
from fedsyn.utils.words import split_words

# Distinct-2 falls as texts are added, so every round is measured on the same number.
MEASURED_TEXTS = 500
SHOWN_TEXTS = 8
# Control characters but tabs and line feeds, overrides of the direction, and lone surrogates.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class GeneratedTexts:
    diversity: dict[int, float]  # by round
    samples: list[Record]  # from the last round, alternating between the labels

    @classmethod
    def of(cls, folder: RunFolder) -> "GeneratedTexts":
        rounds: dict[int, list[Record]] = defaultdict(list)
        for record in folder.read_texts():
            if len(rounds[record["round"]]) < MEASURED_TEXTS:
                rounds[record["round"]].append(record)
        diversity = {n: distinct_pairs(list(map(text_of, own))) for n, own in rounds.items()}
        seen: Counter[str] = Counter()

        def turn(record: Record) -> int:
            seen[record["label"]] += 1
            return seen[record["label"]]

        samples = sorted(rounds[max(rounds, default=0)], key=turn)[:SHOWN_TEXTS]
        return cls(diversity, list(map(_harmless, samples)))


def _harmless(record: Record) -> Record:
    return {k: UNSAFE.sub(" ", v) if isinstance(v, str) else v for k, v in record.items()}


def text_of(record: Record) -> str:
    return " | ".join(record[key] for key in ("text", "text_pair") if key in record)


def distinct_pairs(texts: Sequence[str]) -> float:
    """Distinct-2, the fraction of word bigrams that are distinct."""
    pairs = [pair for text in texts for pair in pairwise(split_words(text.lower()))]
    return len(set(pairs)) / len(pairs) if pairs else 0.0
