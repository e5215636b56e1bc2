"""Control codes. Each combination of a label and attribute values is one histogram cell."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedsyn.config.schema import PAPER_CODE, Config
from fedsyn.data.examples import Examples
from fedsyn.utils.errors import InputError

MAX_CELLS = 10_000


@dataclass(frozen=True)
class Codes:
    columns: dict[str, list[str]]  # each column's public values, with the label first
    template: str = PAPER_CODE  # as in `generator.control-code`
    wording: Mapping[str, str] = field(default_factory=dict)  # as in `prompt.labels`

    @classmethod
    def of(cls, config: Config, labels: Sequence[str]) -> "Codes":
        columns = {config.data.label_columns[0]: list(labels), **config.data.attributes}
        codes = cls(columns, config.generator.control_code, config.prompt.labels or {})
        if len(codes) > MAX_CELLS:
            raise InputError(
                f"The label and data.attributes have {len(codes):,} combinations, and the most is "
                f"{MAX_CELLS:,}. List fewer."
            )
        return codes

    def __len__(self) -> int:
        return math.prod(self._shape)

    @property
    def labels(self) -> list[str]:
        return next(iter(self.columns.values()))

    def cells_of(self, examples: Examples) -> np.ndarray:
        return np.asarray(np.ravel_multi_index(tuple(examples.label_columns.T), self._shape))

    def values(self, cell: int) -> dict[str, str]:
        places = zip(self.columns.items(), np.unravel_index(cell, self._shape), strict=True)
        return {column: names[place] for (column, names), place in places}

    def prompt(self, cell: int) -> str:
        """It never ends in a space, since tokenizers attach that to the next word."""
        label, *attributes = self.values(cell).values()
        if self.template == PAPER_CODE:
            return "\t".join([label, *attributes]) + "\n\n"
        words = [self.wording.get(label, label), *attributes]
        return self.template.replace("{label}", ", ".join(words).replace("_", " ")).rstrip(" ")

    def prompts(self) -> list[str]:
        return [self.prompt(cell) for cell in range(len(self))]

    @property
    def _shape(self) -> list[int]:
        return [len(names) for names in self.columns.values()]
