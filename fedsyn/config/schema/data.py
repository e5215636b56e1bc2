"""[data] and [partition]."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from fedsyn.config.schema.base import Count, File, Name, Names, NonNegativeInt, Positive, Settings
from fedsyn.utils.plugins import is_plugin

NO_ROWS = "set data.name to a built-in task, or data.train to your own file"
# These belong to a method. Runs that differ in another key of [data] were set different problems.
METHODS_DATA_KEYS = (
    "data.max-length",
    "data.keep",
    "data.public",
    "data.image-size",
    "data.channels",
)


class DataConfig(Settings):
    """[The task and its files](data.md)."""

    name: Name | None = None
    """A [built-in task](data.md#built-in-tasks), of texts or of [images](images.md)."""
    train: File | None = None
    """Your own file; it replaces the task's rows, test rows included."""
    sites: Annotated[list[File], Field(min_length=1)] | None = None
    """In place of `train` and the partition, a file for each client; needs `labels` and `test`."""
    test: File | None = None
    """A held-out file; otherwise the task's test set, or a seeded, stratified split."""
    validation: File | None = None
    """A file of validation rows; otherwise they are cut from the training rows."""
    public: File | None = None
    """Unlabelled texts for [`fedmd` and `feddf`](strategies.md#fedmd-and-feddf) to share."""
    text: Annotated[Names, Field(max_length=2)] | None = None
    """One column, or a list of two for pairs. Unset: the task's, or `text`."""
    label: Name | None = None
    """The label's column. Unset: `label`."""
    labels: Annotated[Names, Field(min_length=2)] | None = None
    """The label names, in order; a file may give them by number, from 0. Unset: those of the
    training rows."""
    attributes: dict[Name, Annotated[Names, Field(min_length=2)]] = {}
    """Further label columns and their values, for
    [`dp-synthetic-text`](centralized.md#dp-synthetic-text)."""
    max_length: Annotated[int, Field(ge=8)] = 128
    """In tokens; longer texts are cut."""
    keep: Literal["head", "head-and-tail"] = "head"
    """What a classifier keeps of a longer text: its start, or half from each end. Not for pairs."""
    image_size: Annotated[int, Field(ge=8, le=2048)] | None = None
    """Pictures are cropped to their central square, and resized to this. Unset: the test pictures'
    median shorter side, up to 224."""
    channels: Literal[1, 3] | None = None
    """Of pictures. Unset: those of the test pictures."""
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    """Threads that decode a batch of pictures."""
    limit: Count | None = None
    """A seeded subsample of the training rows; of a private file, about that many units."""
    test_limit: Count | None = None
    """Likewise, of each test set."""
    public_test: bool = False
    """Lets a [private run](privacy.md) take test and validation rows from its training file, and so
    gives those rows up."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of each class that such a split holds out."""
    test_seed: NonNegativeInt | None = None
    """Of that split. Unset: `seed`. [A sweep](sweeps.md#validation-rows) fixes it."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share that such a cut holds out."""
    score_on: Literal["test", "validation"] = "test"
    """Which rows are scored; [sweeps](sweeps.md#validation-rows) use `validation`."""

    @field_validator("label", mode="before")
    @classmethod
    def _is_one_column(cls, label: Any) -> Any:
        if isinstance(label, list):
            raise ValueError("a row has exactly one label, so name one column")
        return label

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not (self.name or self.train or self.sites or self.labels):
            raise ValueError(NO_ROWS)
        if self.sites and (self.train or self.limit or self.score_on == "validation"):
            raise ValueError("sites are used whole, so leave out train, limit and score-on")
        if self.sites and not (self.labels and self.test):
            raise ValueError("with sites, give data.labels and a common data.test")
        if self.validation and self.validation in (self.train, self.test):
            raise ValueError("validation must be a file of its own; leave it out to cut one")
        return self

    @property
    def is_own(self) -> bool:
        """Whether the training rows are the user's, and not a public task's."""
        return bool(self.train or self.sites) or is_plugin(self.name or "")

    @property
    def labelled_files(self) -> list[Path]:
        """Those that a run reads."""
        validation = self.validation if self.score_on == "validation" else None
        return list(filter(None, (self.train, *(self.sites or ()), self.test, validation)))


class PartitionConfig(Settings):
    """[How rows are dealt to simulated clients](data.md#partitions)."""

    kind: Literal["dirichlet", "iid", "quantity"] = "dirichlet"
    """Skewed by label, equal random parts, or skewed by size alone."""
    alpha: Positive = 1.0
    """Of the Dirichlet draws; lower is more skewed."""
    column: Name | None = None
    """Each value of this column is a client. It replaces `kind`, `alpha` and `clients.count`."""
    values: Names | None = None
    """That column's values, in the clients' order. A private run cannot read them from its rows."""
