"""Control codes. Each combination of a label and attribute values is one histogram cell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsyn.config.schema import DataConfig
from fedsyn.data.examples import Examples
from fedsyn.utils.errors import InputError

MAX_CELLS = 10_000


@dataclass(frozen=True)
class Codes:
    columns: dict[str, list[str]]  # each column's public values, with the label first

    @classmethod
    def of(cls, data: DataConfig, labels: Sequence[str]) -> "Codes":
        codes = cls({data.label_columns[0]: list(labels), **data.attributes})
        if len(codes) > MAX_CELLS:
            raise InputError(
                f"The label and data.attributes have {len(codes):,} combinations, and the most is "
                f"{MAX_CELLS:,}. List fewer."
            )
        return codes

    def __len__(self) -> int:
        return math.prod(self._shape)

    def cells_of(self, examples: Examples) -> np.ndarray:
        return np.asarray(np.ravel_multi_index(tuple(examples.label_columns.T), self._shape))

    def values(self, cell: int) -> dict[str, str]:
        places = zip(self.columns.items(), np.unravel_index(cell, self._shape), strict=True)
        return {column: names[place] for (column, names), place in places}

    def prompt(self, cell: int) -> str:
        return "\t".join(self.values(cell).values()) + "\n\n"

    @property
    def _shape(self) -> list[int]:
        return [len(names) for names in self.columns.values()]
