"""Turning a table into typed settings, with one readable error if it does not fit."""

from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedsyn.config.schema import Settings
from fedsyn.utils.errors import InputError, suggest

S = TypeVar("S", bound=Settings)


def validate(schema: type[S], table: Any, prefix: str = "") -> S:
    """`prefix` is where the table stands in the config, such as "strategy.fedstg."."""
    try:
        return schema.model_validate(table, by_name=False)
    except ValidationError as error:
        first = min(error.errors(), key=_relevance)
        raise InputError(_explain(first, schema, prefix)) from None


def check_keys(schema: type[Settings], table: Any, prefix: str) -> None:
    """Check only for unknown keys, because the table is not complete."""
    try:
        schema.model_validate(table, by_name=False)
    except ValidationError as error:
        for problem in error.errors():
            if problem["type"] in ("extra_forbidden", "model_type"):
                raise InputError(_explain(problem, schema, prefix)) from None


def _relevance(problem: ErrorDetails) -> tuple[bool, bool]:
    """Rank unknown keys first, since they cause other errors, and union mismatches last."""
    is_table_for_word = problem["type"] == "literal_error" and isinstance(problem["input"], dict)
    return problem["type"] != "extra_forbidden", is_table_for_word


def _explain(problem: ErrorDetails, schema: type[Settings], prefix: str) -> str:
    # Pydantic adds the members of a union, such as dict[str,float], to the location.
    parts = (part for part in problem["loc"] if isinstance(part, str) and "[" not in part[1:])
    key = (prefix + ".".join(parts)).rstrip(".")
    match problem["type"]:
        case "extra_forbidden":
            known = list(_keys(schema, prefix))
            # A right key in the wrong table is as common as a misspelt one.
            misplaced = [k for k in known if k.split(".")[-1] == problem["loc"][-1]]
            word = misplaced[0] if len(misplaced) == 1 else key
            hint = suggest(word, misplaced or known) if known else "This table takes no keys."
            return f"Unknown key {key!r}. {hint}"
        case "missing":
            return f"The key {key!r} is missing; add it to the config."
        case "value_error":
            return f"{key}: {problem['msg'].removeprefix('Value error, ')}.".removeprefix(": ")
        case "model_type":
            return f"{key} is {problem['input']!r}, but should be a table: write [{key}]."
        case _:
            return f"{key} is {problem['input']!r}, but {problem['msg'].removeprefix('Input ')}."


def _keys(annotation: Any, prefix: str) -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        for field in annotation.model_fields.values():
            yield f"{prefix}{field.alias}"
            yield from _keys(field.annotation, f"{prefix}{field.alias}.")
    for inner in get_args(annotation):
        yield from _keys(inner, prefix)
