"""The `openai` back end: a frozen generator on any server with OpenAI's chat completions."""

from collections.abc import Callable, Sequence

from fedsyn.generation.backend import COLONS, Backend, Chat, Completion
from fedsyn.generation.served.endpoint import Endpoint, Json, Refused
from fedsyn.utils.errors import InputError, RunError
from fedsyn.utils.seeds import derive_seed

SEEDS = 2**31  # Some servers reject larger seeds.


class OpenAIBackend(Backend):
    """This API cannot prefill a reply, so the prompt asks the model to begin with the opening."""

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
        replies = zip(map(self._content, answers), chats, strict=True)
        texts = [sentence_in(reply, chat, self.parts) for reply, chat in replies]
        return [Completion(text, [], [], 0.0, whole=True) for text in texts]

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
            content = answer["choices"][0]["message"]["content"] or ""
            if isinstance(content, list):  # Some servers send parts, of which some are not text.
                content = "".join(part["text"] for part in content if part["type"] == "text")
            return content.encode(errors="ignore").decode()  # JSON can hold half a character.
        except (AttributeError, LookupError, TypeError):
            raise RunError(
                f"{self.endpoint.name} does not answer with a chat completion; check generator.url."
            ) from None


def sentence_in(reply: str, chat: Chat, parts: Sequence[str]) -> str:
    """Find the requested sentence, skipping any preamble or repeat of a pair's first sentence."""
    lines = [line for raw in reply.splitlines() if (line := raw.replace("**", "").strip())]
    if parts:
        name = f"{parts[chat.reply.count(chr(10))]}:"
        named = [line[len(name) :] for line in lines if line.lower().startswith(name.lower())]
        others = tuple(f"{part.lower()}:" for part in parts)
        lines = [line for line in named if line] or [
            line for line in lines if not line.lower().startswith(others)
        ]
    return next((line for line in lines if not line.endswith(COLONS)), "")
