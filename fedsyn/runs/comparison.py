"""comparison.json: which run stands for each strategy, setting and seed."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fedsyn.utils.files import read_versioned, write_json

FORMAT = 1
RECORD = "comparison.json"


@dataclass(frozen=True)
class Cell:
    strategy: str
    setting: dict[str, Any]  # the keys that vary, with their values as text
    seed: int
    run: str  # its folder, relative to the comparison's
    files: dict[str, str] = field(default_factory=dict)  # the data files, which may have moved
    overruled: dict[str, Any] = field(default_factory=dict)  # values that the strategy replaced


def write_cells(out: Path, cells: list[Cell]) -> None:
    write_json(out / RECORD, {"format": FORMAT, "cells": [asdict(cell) for cell in cells]})


def read_cells(out: Path) -> list[Cell]:
    return [Cell(**cell) for cell in read_versioned(out / RECORD, FORMAT, "a comparison")["cells"]]
