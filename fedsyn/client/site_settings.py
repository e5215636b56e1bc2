"""A site's node config. docs/deployment.md describes every key."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedsyn.config.load import read_toml
from fedsyn.config.schema import (
    Count,
    DataConfig,
    File,
    Name,
    Names,
    NonNegativeInt,
    Positive,
    ProblemName,
    Settings,
)
from fedsyn.config.validate import validate
from fedsyn.utils.errors import InputError, Misconfigured

FILE = "site.toml"
PATHS = ("data", "test", "models", "state_folder")
NO_WEIGHTS = "It does not send weights. Its operator can allow that with send-weights = true."
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def _from_json(value: Any) -> Any:
    """Flower's node config has no lists, so a list arrives as JSON text."""
    return json.loads(value) if isinstance(value, str) and value.startswith("[") else value


Listed = Annotated[Names, BeforeValidator(_from_json)]


class SiteSettings(Settings):
    id: NonNegativeInt
    server: Name | None = None  # host:port, for `fedsyn site start`
    data: File
    test: File | None = None
    text: Name = "text"
    text_pair: Name | None = None
    encoding: Name | None = None
    problem: ProblemName = "single-label"
    label: Annotated[Name | list[Name], BeforeValidator(_from_json)] = "label"
    label_separator: Name | None = None
    unlabelled: Listed | None = None
    labels: Listed | None = None  # the labels that its rows may have
    unit_column: Name | None = None
    public_size: Count | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: Count | None = None
    state_folder: File = Path("state")
    model: Name | None = None
    models: File | None = None

    max_epsilon: Positive | None = None
    max_delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    limit_applies_to: Literal["own-noise", "shared-noise"] = "own-noise"
    public_start: bool = False
    plugins: Listed | None = None
    own_code: bool = True  # submitted code could ignore every rule
    allow_non_private: bool = False
    send_weights: bool = True
    release_scores: bool = False

    @model_validator(mode="after")
    def _has_both_limits(self) -> Self:
        if (self.max_epsilon is None) != (self.max_delta is None):
            raise ValueError("give max-epsilon and max-delta together")
        return self

    @classmethod
    def of(cls, table: Mapping[str, Any], folder: Path) -> "SiteSettings":
        """Relative paths start from `folder`."""
        settings = validate(cls, dict(table), "site.")
        paths = {key: folder / p.expanduser() for key in PATHS if (p := getattr(settings, key))}
        own = settings.model and folder / Path(settings.model).expanduser()
        model = {"model": str(own)} if own and own.is_dir() else {}
        test = paths.get("test", Path())
        if settings.release_scores and test.resolve() == paths["data"].resolve():
            raise InputError("ε does not cover released scores, so site.test cannot be site.data.")
        return settings.model_copy(update=paths | model)

    def as_node_config(self) -> dict[str, Any]:
        return {k: json.dumps(v) if isinstance(v, list) else v for k, v in self.as_table().items()}

    def check_complete(self) -> None:
        lists_labels = self.labels or isinstance(self.label, list) or self.problem == "regression"
        if self.has_limit and not (lists_labels and self.models):
            raise Misconfigured(
                "A site with a limit must list its `labels` and name a folder of `models`. Else a "
                "run's own labels or tokenizer could probe the rows without spending ε."
            )

    @classmethod
    def read(cls, folder: Path) -> "SiteSettings":
        return cls.of(read_toml(folder / FILE), folder.resolve())

    @property
    def has_limit(self) -> bool:
        return self.max_epsilon is not None

    @property
    def runs_own_code(self) -> bool:
        return self.own_code

    @property
    def needs_privacy(self) -> bool:
        return self.has_limit or not self.allow_non_private

    @property
    def unit(self) -> str:
        return "person" if self.unit_column else "example"

    @property
    def text_columns(self) -> list[str]:
        return [self.text, self.text_pair] if self.text_pair else [self.text]

    def allows_plugin(self, name: str) -> bool:
        if self.plugins is None:
            is_flowers = name.partition(":")[0] == "flwr.serverapp.strategy"  # always installed
            return not self.has_limit and (is_flowers or not self.own_code)
        return name in self.plugins

    def data_for(self, public: DataConfig) -> DataConfig:
        """Files and columns come from the site's settings, never from the server."""
        own: dict[str, Any] = {"train": self.data, "test": self.test, "text": self.text_columns}
        if public.problem != self.problem:
            raise Misconfigured(f"The run is {public.problem}, and its `problem` is not.")
        listed = self.labels or (self.label if isinstance(self.label, list) else public.labels)
        return DataConfig.model_construct(
            labels=None if self.problem == "regression" else listed,
            problem=public.problem,
            range=public.range,
            encoding=self.encoding,
            label_separator=self.label_separator,
            unlabelled=self.unlabelled or [],
            max_length=public.max_length,
            keep=public.keep,
            label=self.label,
            **own,
        )

    def copy_of(self, name: str) -> str:
        """Look for a model that the server names in `models` or on the hub, and nowhere else."""
        is_on_hub = _HUB_NAME.fullmatch(name) is not None
        for place in (name, Path(name).name) if self.models else ():
            if _HUB_NAME.fullmatch(place) and self.models and (self.models / place).is_dir():
                return str(self.models / place)
        if self.has_limit or not is_on_hub or Path(name).exists():
            raise Misconfigured(
                f"It has no copy of the model {Path(name).name!r}. Put one of that name in the "
                "folder that its `models` names."
            )
        return name
