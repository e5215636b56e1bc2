"""The interface of a back end, which samples from the generator wherever its model runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

COLONS = (":", "\N{FULLWIDTH COLON}")  # A line that ends with one only announces a text.


@dataclass(frozen=True)
class Chat:
    """A prompt, with the beginning of a reply for the model to continue."""

    system: str
    user: str
    reply: str
    lead: str = ""  # This precedes the reply, but is not part of the generated text.


@dataclass(frozen=True)
class GuidedChat(Chat):
    """A control code, with what steers sampling towards its label."""

    negative: Chat = field(kw_only=True)  # Classifier-free guidance moves away from this prompt.
    label: int = field(kw_only=True)  # This is its row of the token bias.


@dataclass(frozen=True)
class Completion:
    """One sampled line. Its tokens include the one that ended it; its text does not."""

    text: str
    prompt_ids: list[int]
    token_ids: list[int]
    log_prob: float  # It is summed over `token_ids`, before temperature, top-k and top-p.
    whole: bool = False  # If true, the text is a whole sentence and does not continue the reply.


# A trace holds the completions of one synthetic text, one per sentence.
Trace = Sequence[Completion]
Preference = tuple[Trace, Trace]  # The preferred text comes first.


class Backend(Protocol):
    precision: str | None = None  # It samples in this, such as "int8", if that is known.

    def complete(
        self, chats: Sequence[Chat], seed: int, advance: Callable[[int], None]
    ) -> list[Completion]:
        """Continue each reply to the end of its line, and report progress to `advance`."""

    def load_adapter(self, save: Callable[[Path], None]) -> None:
        """Sample from now on with the adapter that `save` writes to a folder.

        The default does nothing, which suits a back end that shares its model with the trainer.
        """
        return
