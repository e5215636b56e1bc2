"""Prompts: a template whose label, attributes and opening words vary from text to text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedsyn.config.schema import PromptConfig
from fedsyn.generation.backend import Chat
from fedsyn.utils.errors import InputError, listing, suggest

PLACEHOLDER = re.compile(r"\{([\w-]+)\}")
EXAMPLES_SHOWN = 2


@dataclass(frozen=True)
class Prompts:
    system: str
    user: str
    labels: list[str]  # These replace {label}, and are indexed by label id.
    attributes: dict[str, list[str]]
    openings: list[str]
    parts: list[str]  # These name a pair's two sentences. Single texts have none.
    lead: str = ""
    examples: Sequence[str] = ()
    continues_texts: bool = False  # If true, a reply may start with half of an earlier text.

    @classmethod
    def of(cls, config: PromptConfig, label_names: Sequence[str], sentences: int) -> "Prompts":
        """Build the prompts from a complete config, and check them against the task."""
        system, user, attributes = config.system or "", config.user or "", config.attributes or {}
        wording = config.labels or {}
        for name in wording.keys() - set(label_names):
            raise InputError(
                f"prompt.labels names {name!r}, which is not a label. {suggest(name, label_names)}"
            )
        used = set(PLACEHOLDER.findall(f"{system}\n{user}\n{config.lead or ''}"))
        if "label" not in used:
            raise InputError("prompt.user never says which label to write for; put {label} in it.")
        for name in used - {"label", *attributes}:
            raise InputError(
                f"The prompt uses {{{name}}}, but prompt.attributes has no list of that name. "
                + suggest(name, ["label", *attributes])
            )
        parts = config.parts or []
        if len(parts) != (2 if sentences == 2 else 0):
            raise InputError(
                f"prompt.parts lists {listing(parts) or 'nothing'}, but the task has {sentences} "
                "text column(s). Give two names for a pair, and none for single texts."
            )
        return cls(
            system=system,
            user=user,
            labels=[wording.get(name, name) for name in label_names],
            attributes={name: attributes[name] for name in sorted(used - {"label"})},
            openings=config.openings or [""],
            parts=parts,
            lead=config.lead or "",
            examples=[" ".join(example.split()) for example in config.examples or ()],
        )

    @property
    def sentences(self) -> int:
        return len(self.parts) or 1

    def draw(self, label: int, random: np.random.Generator) -> Chat:
        return self._fill(
            self.labels[label], lambda options: options[random.integers(len(options))]
        )

    def longest(self) -> Chat:
        return self._fill(max(self.labels, key=len), lambda options: max(options, key=len))

    def ask_for_next(self, chat: Chat, written: Sequence[str]) -> Chat:
        """Return the chat that asks for a text's next sentence, after those already `written`.

        The names of a pair's parts are prefilled, so even a small model keeps to the format.
        """
        if not self.parts:
            return chat
        lines = [
            f"{part}: {text}".rstrip() for part, text in zip(self.parts, written, strict=False)
        ]
        opening = "" if written else chat.reply
        lines.append(f"{self.parts[len(written)]}: {opening}".rstrip())
        return replace(chat, reply="\n".join(lines))

    def _fill(self, label: str, pick: Callable[[list[str]], str]) -> Chat:
        values = {name: pick(options) for name, options in self.attributes.items()}
        values["label"] = label
        system, user, lead = (
            PLACEHOLDER.sub(lambda m: values[m[1]], t) for t in (self.system, self.user, self.lead)
        )
        opening, unshown, shown = pick(self.openings).rstrip(), list(self.examples), ""
        for _ in range(min(EXAMPLES_SHOWN, len(unshown))):
            unshown.remove(example := pick(unshown))
            shown += f'- "{example}"\n'
        return Chat(system, user, opening, f"{shown}\n{lead}" if shown else lead)
