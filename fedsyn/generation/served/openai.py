"""The `openai` back end: a frozen generator on any server with OpenAI's chat completions."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from fedsyn.generation.backend import Chat, Completion, Preference, Trace
from fedsyn.generation.served.endpoint import Endpoint, Json, Refused
from fedsyn.utils.errors import InputError, RunError
from fedsyn.utils.seeds import derive_seed

SEEDS = 2**31  # the most that every server takes


class OpenAIBackend:
    """The protocol cannot begin a model's reply for it, so the beginning is asked for instead."""

    def __init__(self, endpoint: Endpoint, parts: Sequence[str]) -> None:
        self.endpoint, self.settings = endpoint, endpoint.settings
        self.parts = parts
        probe = self._request(Chat("", "Say hello.", ""), seed=0) | {"max_tokens": 1}
        try:
            self._content(endpoint.ask("chat/completions", probe, patience=0))
        except Refused as refusal:
            raise InputError(
                f"{refusal} Check generator.url, generator.model and generator.request-fields."
            ) from None

    def complete(
        self, chats: Sequence[Chat], seed: int, advance: Callable[[int], None]
    ) -> list[Completion]:
        first = derive_seed(seed)
        bodies = [self._request(chat, (first + row) % SEEDS) for row, chat in enumerate(chats)]
        answers = self.endpoint.ask_all("chat/completions", bodies, advance)
        return [
            Completion(
                sentence_in(self._content(answer), chat, self.parts), [], [], 0.0, whole=True
            )
            for chat, answer in zip(chats, answers, strict=True)
        ]

    def reinforce(
        self, traces: Sequence[Trace], rewards: Tensor, seed: int, advance: Callable[[int], None]
    ) -> None:
        raise ValueError("This generator is frozen; its strategy must set trains_generator.")

    def prefer(
        self, pairs: Sequence[Preference], beta: float, seed: int, advance: Callable[[int], None]
    ) -> None:
        raise ValueError("This generator is frozen; its strategy must set trains_generator.")

    def save(self, folder: Path) -> None:
        """There is no adapter."""

    def state_dict(self) -> Json:
        return {}

    def load_state_dict(self, state: Json) -> None:
        """Nor any state."""

    def _request(self, chat: Chat, seed: int) -> Json:
        *written, beginning = chat.reply.split("\n")
        lines = [chat.user, *filter(None, [chat.lead.strip()])]
        lines += ["You have written:", *written] if written else []
        lines.append(f"Reply with {'the next' if written else 'one'} line only.")
        lines += [f"Begin it with: {beginning}"] if beginning else []
        turns = {"system": chat.system, "user": "\n".join(lines)}
        return {
            "model": self.settings.served_name or self.settings.model,
            "messages": [{"role": role, "content": text} for role, text in turns.items() if text],
            "max_tokens": self.settings.max_new_tokens,
            "temperature": self.settings.temperature,
            "top_p": self.settings.top_p,
            "seed": seed,
            **self.settings.request_fields,
        }

    def _content(self, answer: Json) -> str:
        try:
            return answer["choices"][0]["message"]["content"] or ""
        except (KeyError, IndexError, TypeError):
            raise RunError(
                f"{self.endpoint.name} does not answer with a chat completion; check generator.url."
            ) from None


def sentence_in(reply: str, chat: Chat, parts: Sequence[str]) -> str:
    """The sentence that was asked for, past any preamble or repeat of the pair's first one."""
    lines = [line for raw in reply.splitlines() if (line := raw.replace("**", "").strip())]
    if parts:
        name = f"{parts[chat.reply.count(chr(10))]}:"
        named = [line[len(name) :] for line in lines if line.lower().startswith(name.lower())]
        others = tuple(f"{part.lower()}:" for part in parts)
        lines = [line for line in named if line] or [
            line for line in lines if not line.lower().startswith(others)
        ]
    return next((line for line in lines if not line.endswith(":")), "")
