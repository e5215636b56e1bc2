"""Nested tables, as TOML gives them."""

from collections.abc import Iterator
from typing import Any

import tomli_w

TomlTable = dict[str, Any]


def merge(base: TomlTable, over: TomlTable) -> TomlTable:
    merged = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_tables else value
    return merged


def without(table: TomlTable, keys: TomlTable) -> TomlTable:
    return {
        key: without(value, keys[key]) if key in keys else value
        for key, value in table.items()
        if key not in keys or (isinstance(value, dict) and isinstance(keys[key], dict))
    }


def dotted(table: TomlTable, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted key."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def as_override(table: TomlTable) -> str:
    """Write a table that holds one value as KEY=VALUE."""
    ((key, value),) = table.items()
    key = tomli_w.dumps({key: 0}).removesuffix(" = 0\n")
    if isinstance(value, dict):
        return f"{key}.{as_override(value)}"
    return f"{key}={spell(value)}"


def spell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(spell, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{spell(k)} = {spell(v)}' for k, v in value.items())}}}"
    return tomli_w.dumps({"_": value}).partition("=")[2].strip()
