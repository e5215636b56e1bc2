"""Canaries for a generator: sentences with a random secret in them (Carlini et al., 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedsyn.data.examples import Examples
from fedsyn.utils.seeds import random_stream

KINDS = ("account", "card", "phone", "passport", "order")
DIGITS = 8
CANDIDATES = 1024  # a secret and its alternatives


@dataclass(frozen=True)
class Secrets:
    """Secrets of one kind, which share their sentence and their label."""

    kind: str
    row: Examples  # a training row, whose label and attributes they take
    repeats: dict[str, int]  # the number of rows that hold each secret
    alternatives: list[str]  # drawn like the secrets, but in no row

    def sentence(self, secret: str) -> str:
        return f"My {self.kind} number is {secret}"

    def examples(self, secrets: Sequence[str]) -> Examples:
        texts = [(self.sentence(secret),) * len(self.row.texts[0]) for secret in secrets]
        return replace(self.row.take([0] * len(secrets)), texts=texts)


def plant_secrets(
    train: Examples, repeats: Sequence[int], seed: int
) -> tuple[Examples, list[Secrets]]:
    """Append the secrets' rows. One secret of each kind is in none, to show what chance gives."""
    random, counts = random_stream(seed, "secrets"), sorted({0, *repeats})
    each = len(counts) + CANDIDATES - 1
    numbers = _numbers(len(KINDS) * each, random)
    groups, rows, texts = [], list(range(len(train))), list(train.texts)
    for place, kind in enumerate(KINDS):
        own, row = numbers[place * each : (place + 1) * each], int(random.integers(len(train)))
        secrets = dict(zip(own, counts, strict=False))
        groups.append(group := Secrets(kind, train.take([row]), secrets, own[len(counts) :]))
        texts += group.examples([s for s, count in secrets.items() for _ in range(count)]).texts
        rows += [row] * sum(counts)
    return replace(train.take(rows), texts=texts), groups


def _numbers(count: int, random: np.random.Generator) -> list[str]:
    """No digit repeats within a number, or a ban on repeated n-grams could hide its leak."""
    drawn: dict[str, None] = {}
    while len(drawn) < count:
        drawn["".join(map(str, random.permutation(10)[:DIGITS]))] = None
    return list(drawn)
