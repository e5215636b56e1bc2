"""The generator that strategies use: it writes texts for labels and learns from feedback."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedsyn.config.schema import GeneratorConfig
from fedsyn.data.examples import Text
from fedsyn.generation.backend import COLONS, Backend, Chat, Completion, Preference, Trace
from fedsyn.generation.prompts import Prompts
from fedsyn.utils.errors import RunError
from fedsyn.utils.seeds import derive_seed, random_stream
from fedsyn.utils.words import is_vowel_sign

if TYPE_CHECKING:  # Importing peft takes seconds.
    from fedsyn.generation.reward import RewardTrainer

QUOTES = '"“”„«»「」『』'
FEWEST_DISTINCT = 4
# A model that wants to end and may not, under `min-new-tokens`, can repeat one sign instead.
DEGENERATE = re.compile(r"([^\w\s])\1{7}")
# The pattern is narrow, because "I can't log in" is a valid support ticket.
REFUSAL = re.compile(
    r"\bas an? (ai|language model)\b|\bI(.m| am) (just |only )?an? (ai|(large )?language model)\b"
    r"|\bI(.m| am)? ?(can.?not|can.t|won.t|will not|unable to|not able to) "
    r"(assist|comply|fulfill?|help (you )?with th|(provide|generate|write|create) (you )?"
    r"(th(at|is)\W*$|such|content|(an? |any )?example))"
    r"|\bals (KI|(KI-)?Sprachmodell)(?![\w-])|\ben tant qu.(IA|e modèle de langage)\b"
    r"|\bcomo (una? )?modelo de (lenguaje|linguagem)\b|\bкак языковая модель"  # noqa: RUF001
    r"|作为一?个?(AI|人工智能|语言模型)|(AI|言語モデル)として",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Sample:
    """A generated text with its label."""

    text: Text
    label: int
    trace: Trace
    request: int = 0  # This is its index among the requested texts.

    @property
    def perplexity(self) -> float:
        tokens = sum(len(completion.token_ids) for completion in self.trace)
        return math.exp(-sum(completion.log_prob for completion in self.trace) / tokens)


def labels_of(samples: Sequence[Sample]) -> Tensor:
    return torch.tensor([sample.label for sample in samples], dtype=torch.long)


def replacement_cap(settings: GeneratorConfig) -> int:
    """Return how many unusable texts a round may replace."""
    return math.floor(round(settings.max_replaced * settings.texts_per_round, 9))


@dataclass
class Tally:
    """A round's counts of texts, where generated = kept + replaced + dropped."""

    generated: int = 0
    kept: int = 0
    replaced: int = 0
    dropped: int = 0


class _Novelty:
    """Rejects empty texts, refusals, and duplicates up to case and punctuation."""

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
        return tuple(
            "".join(own for own in sentence.casefold() if own.isalnum() or is_vowel_sign(own))
            for sentence in text
        )


class Generator:
    """Without a `trainer`, the generator is frozen."""

    def __init__(
        self,
        backend: Backend,
        prompts: Prompts,
        settings: GeneratorConfig,
        trainer: "RewardTrainer | None" = None,
    ) -> None:
        self.backend, self.prompts, self.trainer = backend, prompts, trainer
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
        """Write up to `count` texts. Labels and chats that are not given are drawn uniformly.

        An unusable text is replaced by one of the same label until the round's cap is reached.
        If `known` texts are given, duplicates and refusals count as unusable too.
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
            written = self._attempt(asked, own_seed, report)
            failed = []
            for place, (text, trace) in zip(places, written, strict=True):
                if is_usable(text):
                    samples.append(Sample(text, labels[place], trace, place))
                else:
                    failed.append(place)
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
        """Train the adapter by policy gradient, on texts written since its last update."""
        self._trainer.update([sample.trace for sample in samples], rewards, seed, advance)
        if samples:
            self.backend.load_adapter(self._trainer.save)

    def prefer(
        self, pairs: Sequence[Preference], beta: float, seed: int, advance: Callable[[int], None]
    ) -> None:
        """Train the adapter by direct preference optimisation (DPO)."""
        self._trainer.prefer(pairs, beta, seed, advance)
        if pairs:
            self.backend.load_adapter(self._trainer.save)

    def end_round(self) -> Tally:
        tally, self.tally = self.tally, Tally()
        if tally.generated and not tally.kept:
            raise RunError(
                f"None of the round's {tally.generated} generated texts was usable. Start the "
                "generator's reply with prompt.openings, or choose another generator.model."
            )
        return tally

    def save(self, folder: Path) -> None:
        """Write the adapter, if there is one, in peft's format."""
        if self.trainer:
            self.trainer.save(folder)

    def state_dict(self) -> dict[str, Any]:
        return self.trainer.state_dict() if self.trainer else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trainer.load_state_dict(state)
        self.backend.load_adapter(self._trainer.save)

    @property
    def _trainer(self) -> "RewardTrainer":
        if self.trainer is None:
            raise ValueError(
                'The generator is frozen; its strategy needs Spec(generator="trained").'
            )
        return self.trainer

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
    """Strip the quotes around a sentence. Return "" if the model wrote no sentence."""
    says_something = any(character.isalnum() for character in completion.text)
    is_preamble = line.endswith(COLONS)  # An example is "Here is a review:".
    if not says_something or is_preamble or DEGENERATE.search(completion.text):
        return ""
    # The limit on tokens can cut a character of several bytes in two.
    return line.rstrip("\N{REPLACEMENT CHARACTER}").strip(QUOTES + " \N{NO-BREAK SPACE}")
