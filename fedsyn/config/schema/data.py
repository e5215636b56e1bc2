"""[data] and [partition]."""

from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from fedsyn.config.schema.base import (
    Count,
    File,
    Name,
    Names,
    NonNegativeInt,
    Positive,
    Settings,
    as_names,
)
from fedsyn.utils.plugins import is_plugin

ProblemName = Literal["single-label", "multi-label", "regression"]
PROBLEMS: tuple[ProblemName, ...] = get_args(ProblemName)
MAIN_METRICS = {"single-label": "accuracy", "multi-label": "micro_f1", "regression": "r2"}

NO_ROWS = "set data.name to a built-in task, or data.train to your own file"
# These keys are part of a method. Runs that differ in any other key of [data] are not comparable.
METHODS_DATA_KEYS = (
    "data.max-length",
    "data.keep",
    "data.public",
    "data.image-size",
    "data.channels",
)


class DataConfig(Settings):
    """These keys choose [the task and its files](data.md)."""

    SITUATIONAL = ("keep",)  # A run that began by truncating texts resumes so.

    name: Name | None = None
    """This names a built-in task, such as `sst2`."""
    train: File | None = None
    """Your own training file or image folder replaces the task's rows."""
    sites: Annotated[list[File], Field(min_length=1)] | None = None
    """This lists one file per client, in place of `train`. It needs `labels` and `test`."""
    test: File | None = None
    """This file replaces the task's test set or a stratified split."""
    validation: File | None = None
    """This file replaces the validation split."""
    public: File | None = None
    """`fedmd` and `feddf` distil on this file's texts instead of generated ones."""
    text: Annotated[Names, Field(max_length=2)] | None = None
    """This names the text column, or two for pairs. Unset, it is the task's, or `text`."""
    encoding: Name | None = None
    """Files that are not Unicode have this encoding, such as `cp1251`."""
    problem: ProblemName = "single-label"
    """The task is `single-label`, `multi-label` or `regression`."""
    label: Name | Annotated[list[Name], Field(min_length=2)] | None = None
    """This names the label column, or one 0/1 column for each label. Unset, it is `label`."""
    label_separator: Name | None = None
    """This stands between a cell's labels."""
    unlabelled: Annotated[list[str], BeforeValidator(as_names)] = []
    """Rows with these labels, such as `-`, are skipped."""
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """These public bounds scale a regression task's values. Unset, they are the training rows'."""
    labels: Annotated[Names, Field(min_length=2)] | None = None
    """This lists the labels, which a file may then number from 0. A private run requires it."""
    attributes: dict[Name, Annotated[Names, Field(min_length=2)]] = {}
    """This table maps further label columns to their values, for the control codes."""
    max_length: Annotated[int, Field(ge=8)] = 128
    """A model reads this many tokens at a time."""
    keep: Literal["all", "head", "head-and-tail"] = "all"
    """It reads `all` of a longer text, its `head`, or its `head-and-tail`."""
    image_size: Annotated[int, Field(ge=8, le=2048)] | None = None
    """Images are centre-cropped and resized to this side. Unset, it is the test images' median, up
    to 224."""
    channels: Literal[1, 3] | None = None
    """Images are read as grey (`1`) or colour (`3`). Unset, the test images decide."""
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    """This many threads decode each batch of images."""
    limit: Count | None = None
    """Training uses this many random rows (approximately, if private)."""
    test_limit: Count | None = None
    """Each test set is subsampled to this many rows."""
    public_test: bool = False
    """If true, a private run may take unprotected test and validation rows from its training
    file."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """Without a test set, this fraction of each class is held out."""
    test_seed: NonNegativeInt | None = None
    """This seeds the test split. Unset, it is `seed`."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """Without a validation file, this fraction is held out."""
    score_on: Literal["test", "validation"] = "test"
    """Models are scored on the `test` rows or, as in sweeps, the `validation` rows."""

    @model_validator(mode="after")
    def _fits_the_problem(self) -> Self:
        if self.problem != "multi-label" and (self.label_separator or len(self.label_columns) > 1):
            raise ValueError('for several labels to a row, set problem = "multi-label"')
        if self.range and not (self.problem == "regression" and self.range[0] < self.range[1]):
            raise ValueError('range is [lowest, highest], and needs problem = "regression"')
        if self.problem == "regression" and self.labels:
            raise ValueError("a regression task has no labels to list; give its range")
        if self.problem != "single-label" and (self.attributes or (self.name and not self.train)):
            raise ValueError("built-in tasks and attributes are single-label; leave out problem")
        return self

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not (self.name or self.train or self.sites or self.public_labels):
            raise ValueError(NO_ROWS)
        if self.sites and (self.train or self.limit or self.score_on == "validation"):
            raise ValueError("sites are used whole, so leave out train, limit and score-on")
        if self.sites and not (self.public_labels and self.test):
            raise ValueError(f"with sites, give {self.labels_key} and a common data.test")
        if self.validation and self.validation in (self.train, self.test):
            raise ValueError("validation must be a file of its own; leave it out for a split")
        return self

    @property
    def label_columns(self) -> list[str]:
        return self.label if isinstance(self.label, list) else [self.label or "label"]

    @property
    def public_labels(self) -> list[str] | None:
        """The names of a model's outputs, if the config tells all about them without any row."""
        return self.labels or (self.label_columns if self.range or self.label_columns[1:] else None)

    @property
    def bounds(self) -> tuple[float, float] | None:
        return (self.range[0], self.range[1]) if self.range else None

    @property
    def labels_key(self) -> str:
        """The key that makes the labels public."""
        return "data.range" if self.problem == "regression" else "data.labels"

    @property
    def is_own(self) -> bool:
        """Whether the training rows are the user's own, and not those of a built-in task."""
        return bool(self.train or self.sites) or is_plugin(self.name or "")

    @property
    def labelled_files(self) -> list[Path]:
        """The labelled files that a run reads."""
        validation = self.validation if self.score_on == "validation" else None
        return list(filter(None, (self.train, *(self.sites or ()), self.test, validation)))


class PartitionConfig(Settings):
    """These keys divide rows among simulated clients."""

    kind: Literal["dirichlet", "iid", "quantity"] = "dirichlet"
    """`dirichlet` skews the clients' labels (non-IID), `quantity` skews only their sizes, and `iid`
    makes equal random parts."""
    alpha: Positive = 1.0
    """A lower Dirichlet concentration gives more skew."""
    column: Name | None = None
    """Each value of this column becomes a client, replacing `kind` and `clients.count`."""
    values: Names | None = None
    """This lists that column's values in client order."""
