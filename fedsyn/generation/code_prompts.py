"""The prompts of a fine-tuned generator, which are its control codes and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsyn.generation.backend import Chat, GuidedChat
from fedsyn.generation.prompts import Prompts


@dataclass(frozen=True)
class CodePrompts(Prompts):
    codes: Sequence[Sequence[str]] = ()  # by label, one for each combination of attributes
    shares: Sequence[Sequence[float]] = ()  # how often each of those is drawn
    label_ids: Sequence[int] = ()  # each label's place among those that the generator learnt

    @classmethod
    def among(
        cls,
        labels: list[str],
        codes: Sequence[Sequence[str]],
        shares: Sequence[Sequence[float]],
        label_ids: Sequence[int],
    ) -> "CodePrompts":
        return cls("", "", labels, {}, [""], [], codes=codes, shares=shares, label_ids=label_ids)

    def draw(self, label: int, random: np.random.Generator) -> Chat:
        """The negative prompt has another label, drawn uniformly."""
        labels = len(self.codes)
        own, other = (
            self.codes[y][random.choice(len(self.codes[y]), p=self.shares[y])]
            for y in (label, (label + int(random.integers(1, max(labels, 2)))) % labels)
        )
        negative = Chat("", "", "", other)
        return GuidedChat("", "", "", own, negative=negative, label=self.label_ids[label])

    def longest(self) -> Chat:
        return Chat("", "", "", lead=max((code for own in self.codes for code in own), key=len))
