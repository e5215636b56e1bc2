"""Expanding `--strategies` and `--vary` into a config for each strategy and setting."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from fedsyn.config.load import load_config
from fedsyn.config.schema import RUNTIME_ONLY_KEYS, Config
from fedsyn.utils.errors import InputError

MAX_CELLS = 10_000
# A list, a table or a string in quotes keeps its commas.
VALUE = re.compile(r"""(?:\[[^\]]*\]|\{[^}]*\}|"[^"]*"|'[^']*'|[^,])+""")


@dataclass(frozen=True)
class Variant:
    strategy: str
    setting: tuple[tuple[str, str], ...]

    def __str__(self) -> str:
        return ", ".join([self.strategy, *map("=".join, self.setting)])


def load_grid(
    source: str, overrides: Sequence[str], strategies: str | None, vary: Sequence[str], seeds: int
) -> dict[Variant, Config]:
    names = _values("--strategies", strategies) if strategies is not None else [""]
    axes = _axes(vary)
    if (cells := len(names) * seeds * math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise InputError(f"That makes {cells:,} cells, and the most is {MAX_CELLS:,}; vary less.")
    configs = {}
    for name, *values in product(names, *axes.values()):
        setting = tuple(zip(axes, values, strict=True))
        chosen = [f"strategy.name={name}"] if name else []
        config = load_config(source, [*overrides, *map("=".join, setting), *chosen])
        configs[Variant(config.strategy.name, setting)] = config
    return configs


def _axes(vary: Sequence[str]) -> dict[str, list[str]]:
    axes = {}
    for axis in vary:
        key, equals, values = (part.strip() for part in axis.partition("="))
        if not equals:
            raise InputError("--vary takes KEY=VALUE,VALUE, such as partition.alpha=1,0.1.")
        if option := {"seed": "--seeds", "strategy.name": "--strategies"}.get(key):
            raise InputError(f"Use {option} to vary {key}.")
        table, _, name = key.replace("-", "_").partition(".")
        if (runtime_only := RUNTIME_ONLY_KEYS.get(table, ())) is True or name in runtime_only:
            raise InputError(f"{key} changes where or how fast a run goes, not its result; set it.")
        if key in axes:
            raise InputError(f"--vary names {key} twice; list all its values at once.")
        axes[key] = _values(f"--vary {key}", values)
    return axes


def _values(option: str, listed: str) -> list[str]:
    values = [value.strip() for value in VALUE.findall(listed) if value.strip()]
    if not values or len(set(values)) < len(values):
        raise InputError(f"{option} needs values with commas between them, each once.")
    return values
