"""Labelled texts or images, and the task that they make up."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from fedsyn.config.schema import MAIN_METRICS, ProblemName

if TYPE_CHECKING:
    from fedsyn.data.images.pixels import ImageFormat, Images

VALIDATION = "validation"  # the validation set's key in `Task.tests`
VALUE_STRATA = 5  # equal parts of a regression task's range

Text = tuple[str, ...]  # one sentence, or the two of a pair


@dataclass(frozen=True)
class Examples:
    texts: list[Text]
    labels: np.ndarray  # positions in the label names; or booleans, [rows, labels]; or real values
    persons: np.ndarray | None = None  # each row's person, under user-level DP
    images: "Images | None" = None  # if set, `texts` only holds their names
    attributes: np.ndarray | None = None  # [rows, data.attributes]: positions among their values
    owners: np.ndarray | None = None  # positions in the task's holders, if a column names them
    sites: np.ndarray | None = None  # positions in `data.sites`
    names: Sequence[str] = ()  # the persons' names, indexed by `persons`
    strata: np.ndarray | None = None  # stands in for a class, unless the task is single-label

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, rows: Iterable[int]) -> "Examples":
        chosen = list(rows)
        columns = self.persons, self.attributes, self.owners, self.sites, self.strata
        persons, attributes, owners, sites, strata = (
            c if c is None else c[chosen] for c in columns
        )
        images = None if self.images is None else self.images.take(chosen)
        texts = [self.texts[row] for row in chosen]
        labels = self.labels[chosen]
        return Examples(
            texts, labels, persons, images, attributes, owners, sites, self.names, strata
        )

    @property
    def classes(self) -> np.ndarray:
        """Each row's class or stratum, by which rows are split and partitioned."""
        return self.labels if self.strata is None else self.strata

    def label_counts(self, labels: int) -> np.ndarray:
        """Count the rows under each label. The one label of a regression task has them all."""
        if self.labels.ndim == 2:
            return self.labels.sum(0)
        is_real = self.labels.dtype.kind == "f"
        return np.array([len(self)]) if is_real else np.bincount(self.labels, minlength=labels)

    @property
    def label_columns(self) -> np.ndarray:
        """The label and the attributes, as one column each."""
        return np.column_stack([c for c in (self.labels, self.attributes) if c is not None])

    @property
    def inputs(self) -> "list[Text] | Images":
        """The texts or images that a classifier's `tokenize` takes."""
        return self.texts if self.images is None else self.images

    def fingerprint(self) -> str:
        own = self.labels, self.persons, self.attributes, self.owners
        columns = [c.tolist() for c in own if c is not None]
        return hashlib.sha256(json.dumps([self.texts, *columns]).encode()).hexdigest()


NO_EXAMPLES = Examples([], np.zeros(0, dtype=np.int64))


@dataclass(frozen=True)
class Task:
    builtin: str | None  # the built-in task whose labels and prompt apply, if any
    text_columns: list[str]
    label_names: list[str]
    train: Examples
    tests: dict[str, Examples]  # by the suffix their metrics carry: "" for the main test set
    notes: list[str]  # what was skipped or assumed while reading
    holders: tuple[str, ...] = ()  # the values of `partition.column`
    # These notes on skipped rows reveal nothing of the others, and only the data holder sees them.
    left_out: list[str] = field(default_factory=list)
    person_columns: tuple[str, ...] = ()  # unused columns whose names suggest persons
    problem: ProblemName = "single-label"
    bounds: tuple[float, float] | None = None  # the range of a regression task's values
    is_cut: bool = False  # whether the scored rows were held out of the training data

    @property
    def metric(self) -> str:
        return MAIN_METRICS[self.problem]

    @property
    def strata(self) -> int:
        """The number of values that `Examples.classes` can take."""
        return (
            VALUE_STRATA
            if self.bounds
            else len(self.label_names) + (self.problem != "single-label")
        )

    @property
    def test(self) -> Examples:
        return self.tests[""]

    @property
    def format(self) -> "ImageFormat | None":
        """The format of the images, or None for a text task."""
        return None if self.train.images is None else self.train.images.decoder.format
