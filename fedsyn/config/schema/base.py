"""The base class and the field types of every table of settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_serializer


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def as_names(value: Any) -> Any:
    return [str(item) if type(item) is int else item for item in as_list(value)]


Count = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(as_names), Field(min_length=1)]
File = Annotated[Path, Field(strict=False)]


class Settings(BaseModel):
    """A frozen table of settings: kebab-case keys, no unknown ones, and no silent conversions."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    # These keys' defaults depend on the run. While unset, they are left out of a dumped table.
    SITUATIONAL: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _without_unsettled(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        unset = set(self.SITUATIONAL) - self.model_fields_set
        return {key: own for key, own in dump(self).items() if key.replace("-", "_") not in unset}

    def as_table(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)
