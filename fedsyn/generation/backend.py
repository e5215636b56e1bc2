"""What a generator's back end must do, wherever its model runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor


@dataclass(frozen=True)
class Chat:
    """A request, and the beginning of its answer for the model to carry on."""

    system: str
    user: str
    reply: str
    lead: str = ""  # stands before the reply, and is no part of a text


@dataclass(frozen=True)
class Completion:
    """One sampled line. Its tokens include the one that ended it; its text does not."""

    text: str
    prompt_ids: list[int]
    token_ids: list[int]
    log_prob: float  # of `token_ids` together, before temperature, top-k and top-p
    whole: bool = False  # the text is all of its sentence, and does not carry on the reply


# The completions that one synthetic text is made of: one per sentence.
Trace = Sequence[Completion]
Preference = tuple[Trace, Trace]  # the better and the worse, of one prompt


class Backend(Protocol):
    def complete(
        self, chats: Sequence[Chat], seed: int, advance: Callable[[int], None]
    ) -> list[Completion]:
        """Carry each reply on to the end of its line, telling `advance` of the progress."""

    def reinforce(
        self, traces: Sequence[Trace], rewards: Tensor, seed: int, advance: Callable[[int], None]
    ) -> None:
        """Train the adapter on texts sampled since its last update; later samples use it."""

    def prefer(
        self, pairs: Sequence[Preference], beta: float, seed: int, advance: Callable[[int], None]
    ) -> None:
        """The same, by direct preference optimisation."""

    def save(self, folder: Path) -> None:
        """Write the adapter in peft's format, if it has been trained."""

    def state_dict(self) -> dict[str, Any]:
        """The adapter and its optimizer; empty until they have been trained."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a state that is not empty."""
