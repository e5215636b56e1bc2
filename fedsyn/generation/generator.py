"""The generator as a strategy sees it: labels in, usable texts out, and a reward to learn from."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fedsyn.config.schema import GeneratorConfig
from fedsyn.data.examples import Text
from fedsyn.generation.backend import Backend, Chat, Completion, Trace
from fedsyn.generation.prompts import Prompts
from fedsyn.utils.errors import RunError
from fedsyn.utils.seeds import derive_seed, random_stream

QUOTES = '"“”'
FEWEST_DISTINCT = 4
# Narrow, since "I can't log in" is a fine support ticket.
REFUSAL = re.compile(
    r"\bas an? (ai|language model)\b|\bI(.m| am) (just |only )?an? (ai|(large )?language model)\b"
    r"|\bI(.m| am)? ?(can.?not|can.t|won.t|will not|unable to|not able to) "
    r"(assist|comply|fulfill?|help (you )?with th|(provide|generate|write|create) (you )?"
    r"(th(at|is)\W*$|such|content|(an? |any )?example))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Sample:
    """A text stays in one piece with its label, so dropping one can never shift the other."""

    text: Text
    label: int
    trace: Trace
    request: int = 0  # its place among the texts that were asked for


def labels_of(samples: Sequence[Sample]) -> Tensor:
    return torch.tensor([sample.label for sample in samples], dtype=torch.long)


def replacement_cap(settings: GeneratorConfig) -> int:
    """How many unusable texts a round may generate again."""
    return math.floor(round(settings.max_replaced * settings.texts_per_round, 9))


@dataclass
class Tally:
    """A round's generations: generated = kept + replaced + dropped."""

    generated: int = 0
    kept: int = 0
    replaced: int = 0
    dropped: int = 0


class _Novelty:
    """Tells whether a text is usable, no refusal, and new but for case and punctuation."""

    def __init__(self, known: Iterable[Text]) -> None:
        self._seen = set(map(self._key, known))

    def __call__(self, text: Text) -> bool:
        if not all(text) or any(map(REFUSAL.search, text)) or self._key(text) in self._seen:
            return False
        self._seen.add(self._key(text))
        return True

    @property
    def distinct(self) -> int:
        return len(self._seen)

    @staticmethod
    def _key(text: Text) -> Text:
        return tuple("".join(filter(str.isalnum, sentence.casefold())) for sentence in text)


class Generator:
    def __init__(self, backend: Backend, prompts: Prompts, settings: GeneratorConfig) -> None:
        self.backend = backend
        self.prompts = prompts
        self.replacement_cap = replacement_cap(settings)
        self.tally = Tally()

    def write(
        self,
        count: int,
        seed: int,
        advance: Callable[[int], None] = lambda texts: None,
        labels: list[int] | None = None,
        chats: list[Chat] | None = None,
        known: Iterable[Text] | None = None,
    ) -> list[Sample]:
        """Up to `count` texts, for those labels and chats, or else for ones drawn uniformly.

        An unusable text is replaced by one of the same label until the round's cap is reached.
        Given the texts that are `known`, duplicates and refusals are unusable too.
        """
        is_usable = all if known is None else _Novelty(known)
        labels = labels or (
            random_stream(seed, "labels").integers(len(self.prompts.labels), size=count).tolist()
        )
        samples: list[Sample] = []
        places, attempt = list(range(len(labels))), 0
        while places:
            # Replacements come on top of `count`, so they are not reported as progress.
            report = advance if attempt == 0 else lambda texts: None
            own_seed = derive_seed(seed, attempt)
            random = random_stream(own_seed, "prompts")
            asked = [chats[p] if chats else self.prompts.draw(labels[p], random) for p in places]
            written = [
                Sample(text, labels[place], trace, place)
                for place, (text, trace) in zip(
                    places, self._attempt(asked, own_seed, report), strict=True
                )
            ]
            failed = []
            for sample in written:
                if is_usable(sample.text):
                    samples.append(sample)
                else:
                    failed.append(sample.request)
            places = failed[: self.replacement_cap - self.tally.replaced]
            self.tally.generated += len(written)
            self.tally.replaced += len(places)
            self.tally.dropped += len(failed) - len(places)
            attempt += 1
        self.tally.kept += len(samples)
        if isinstance(is_usable, _Novelty) and is_usable.distinct < min(count, FEWEST_DISTINCT):
            raise RunError(
                f"The generator wrote only {is_usable.distinct} distinct usable text(s); the rest "
                "were duplicates, refusals or empty. See what `fedsyn preview` shows, and change "
                "[prompt], generator.temperature or generator.model."
            )
        return samples

    def reinforce(
        self,
        samples: Sequence[Sample],
        rewards: Tensor,
        seed: int,
        advance: Callable[[int], None] = lambda texts: None,
    ) -> None:
        self.backend.reinforce([sample.trace for sample in samples], rewards, seed, advance)

    def end_round(self) -> Tally:
        tally, self.tally = self.tally, Tally()
        if tally.generated and not tally.kept:
            raise RunError(
                f"None of the round's {tally.generated} generated texts was usable. Start the "
                "generator's reply with prompt.openings, or choose another generator.model."
            )
        return tally

    def save(self, folder: Path) -> None:
        self.backend.save(folder)

    def _attempt(
        self, chats: list[Chat], seed: int, advance: Callable[[int], None]
    ) -> list[tuple[Text, Trace]]:
        lines: list[list[str]] = [[] for _ in chats]
        traces: list[list[Completion]] = [[] for _ in chats]
        for sentence in range(self.prompts.sentences):
            requests = list(map(self.prompts.ask_for_next, chats, lines))
            completions = self.backend.complete(requests, derive_seed(seed, sentence), advance)
            for row, completion in enumerate(completions):
                opening = chats[row].reply if sentence == 0 and not completion.whole else ""
                lines[row].append((opening + completion.text).strip())
                traces[row].append(completion)
        pairs = zip(lines, traces, strict=True)
        return [(tuple(map(_clean, written, trace)), trace) for written, trace in pairs]


def _clean(line: str, completion: Completion) -> str:
    """The sentence without the quotes around it, or "" if the model wrote none."""
    says_something = any(character.isalnum() for character in completion.text)
    is_preamble = line.endswith(":")  # "Here is an example:", with the example on the next line
    return line.strip(QUOTES + " ") if says_something and not is_preamble else ""
