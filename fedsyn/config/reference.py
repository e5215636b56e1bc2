"""The reference of all keys, made from the config's classes: `fedsyn keys` and docs/keys.md."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from fedsyn.config.schema import Config, Settings
from fedsyn.config.tables import spell

INTRODUCTION = """# Every key

`fedsyn keys` prints this page from the config's classes. [Configuration](configuration.md) says how
files and overrides combine. A strategy's own keys are [on its page](strategies.md). A default
with † [follows the situation](configuration.md#defaults-that-follow-the-situation)."""
FOLLOWS = " †"
SIGNS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
WORDS = {int: "whole number", float: "number", bool: "true or false", str: "text"}


def reference() -> str:
    sections = [INTRODUCTION, "## Top level", _table(Config)]
    for field in Config.model_fields.values():
        if table := _table_in(field.annotation):
            sections += [f"## [{field.alias}]", inspect.getdoc(table) or "", _table(table)]
    return "\n\n".join(sections) + "\n"


def _table(settings: type[Settings]) -> str:
    meanings = dict(pair for base in reversed(settings.__mro__) for pair in _meanings(base))
    lines = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for name, field in settings.model_fields.items():
        if not _table_in(field.annotation):
            takes = _takes(field.annotation, field.metadata)
            default = _default(field) + FOLLOWS * (name in settings.SITUATIONAL)
            lines.append(f"| `{field.alias}` | {takes} | {default.strip()} | {meanings[name]} |")
    return "\n".join(lines)


def _meanings(settings: type) -> Iterator[tuple[str, str]]:
    """The string beneath each field. Pydantic could read them, but would at every start."""
    if issubclass(settings, Settings):
        definition: Any = ast.parse(inspect.getsource(settings)).body[0]
        for field, below in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                yield ast.unparse(field.target), " ".join(ast.literal_eval(below.value).split())


def _table_in(annotation: Any) -> type[Settings] | None:
    options = get_args(annotation) if NoneType in get_args(annotation) else [annotation]
    return next((o for o in options if type(o) is type(Settings) and issubclass(o, Settings)), None)


def _takes(annotation: Any, constraints: list[Any]) -> str:
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        more = [c for own in inner[1:] for c in getattr(own, "metadata", [own])]
        return _takes(inner[0], constraints + more)
    if origin is Literal:
        return ", ".join(f"`{option}`" for option in inner)
    if origin in (list, dict):
        return "list" if origin is list else "table"
    if inner:
        return " or ".join(_takes(own, constraints) for own in inner if own is not NoneType)
    limits = [
        f"{sign} {getattr(c, key):,g}"
        for c in constraints
        for key, sign in SIGNS.items()
        if hasattr(c, key)
    ]
    return " ".join([WORDS.get(annotation, "path"), ", ".join(limits)]).strip()


def _default(field: FieldInfo) -> str:
    value = field.default
    if isinstance(value, list):
        value = [getattr(item, "name", item) for item in value]
    return "" if value in (None, [], {}) else f"`{spell(value)}`"
