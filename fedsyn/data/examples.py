"""Labelled texts, and the task they make up."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

Text = tuple[str, ...]  # one sentence, or the two of a pair


@dataclass(frozen=True)
class Examples:
    texts: list[Text]
    labels: np.ndarray  # positions in the task's label names
    persons: np.ndarray | None = None  # a number for whom each row is about, if that is known

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, rows: Iterable[int]) -> "Examples":
        chosen = list(rows)
        persons = None if self.persons is None else self.persons[chosen]
        return Examples([self.texts[row] for row in chosen], self.labels[chosen], persons)

    def fingerprint(self) -> str:
        columns = [c.tolist() for c in (self.labels, self.persons) if c is not None]
        return hashlib.sha256(json.dumps([self.texts, *columns]).encode()).hexdigest()


@dataclass(frozen=True)
class Task:
    builtin: str | None  # the built-in task whose labels and prompt apply, if any
    text_columns: list[str]
    label_names: list[str]
    train: Examples
    tests: dict[str, Examples]  # by the suffix their metrics carry: "" for the main test set
    notes: list[str]  # what was skipped or assumed on the way

    @property
    def test(self) -> Examples:
        return self.tests[""]
