"""The `vllm` back end: a vLLM server samples, and this process trains a copy of its model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedsyn.generation.backend import Backend, Chat, Completion
from fedsyn.generation.chat import continuation, encode_chat, end_of_turn_tokens
from fedsyn.generation.served import probes
from fedsyn.generation.served.adapters import Adapters
from fedsyn.generation.served.endpoint import Endpoint, Json, Refused
from fedsyn.models.hub import load_generation_config, load_model_config, load_tokenizer
from fedsyn.utils.errors import RunError
from fedsyn.utils.seeds import derive_seed

# This requires one line with a letter or digit, so a pair's sentence cannot be left empty.
SENTENCE = r"[^\n]*[^\x00-/:-@\[-`{-\x7f][^\n]*\n*"


def stop_tokens(model: str, tokenizer: Any) -> list[int]:
    """vLLM refuses a token beyond the model's outputs, such as a tokenizer may have for images."""
    outputs = load_model_config(model).get_text_config().vocab_size
    endings = end_of_turn_tokens(tokenizer, load_generation_config(model))
    return sorted(token for token in endings if token < outputs)


class VllmBackend(Backend):
    def __init__(self, endpoint: Endpoint, context: int, pairs: bool) -> None:
        self.endpoint, self.settings = endpoint, endpoint.settings
        self.tokenizer = load_tokenizer(self.settings.model)
        self.adapters: Adapters | None = None
        self._context = context
        self._model: Any = None
        self._sampling = self._sampling_fields(pairs)
        self._base = self._check_server()

    def enable_adapters(self, adapters: Adapters, model: Any) -> None:
        """Prepare to serve adapters for `model`, which must have the server's weights."""
        probes.check_same_weights(self.endpoint, self._base, self.tokenizer, model)
        self.adapters, self._model = adapters, model

    def load_adapter(self, save: Callable[[Path], None]) -> None:
        assert self.adapters
        if self.adapters.current is None:
            probes.check_applies_adapter(self.adapters, self.tokenizer, self._model, save)
        self.adapters.publish(save)

    def complete(
        self, chats: Sequence[Chat], seed: int, advance: Callable[[int], None]
    ) -> list[Completion]:
        encoded = {chat: encode_chat(self.tokenizer, chat) for chat in set(chats)}
        prompts = [encoded[chat] for chat in chats]
        model = self.adapters.current if self.adapters else self._base
        # Each text needs its own seed, or equal prompts would get the same text.
        bodies = [
            {"model": model, "prompt": prompt, "seed": derive_seed(seed, row), **self._sampling}
            for row, prompt in enumerate(prompts)
        ]
        try:
            answers = self.endpoint.ask_all("completions", bodies, advance)
        except Refused as refusal:
            if refusal.status != 404 or self.adapters is None:
                raise
            # A server that has restarted has forgotten the adapter, and may have changed.
            self._check_server()
            self.adapters.load()
            answers = self.endpoint.ask_all("completions", bodies)
        return list(map(self._completion, prompts, answers))

    def _check_server(self) -> str:
        model = probes.served_name(self.endpoint, self._context)
        probes.check_tokenizer(self.endpoint, model, self.tokenizer)
        probes.check_ngram_plugin(self.endpoint, model, self.tokenizer)
        return model

    def _sampling_fields(self, pairs: bool) -> Json:
        """Give every setting, since the server takes missing ones from the model's defaults."""
        settings = self.settings
        return {
            "max_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "top_k": settings.top_k,
            "top_p": settings.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "vllm_xargs": {"no_repeat_ngram_size": settings.no_repeat_ngram_size},
            "stop": ["\n"],
            "stop_token_ids": stop_tokens(settings.model, self.tokenizer),
            "logprobs": 0,
            "return_token_ids": True,
            **({"structured_outputs": {"regex": SENTENCE}} if pairs else {}),
        }

    def _completion(self, prompt: list[int], answer: Json) -> Completion:
        choice = probes.choice_in(self.endpoint, answer)
        if choice.get("finish_reason") not in ("stop", "length") or not choice.get("token_ids"):
            raise RunError(f"{self.endpoint.name} broke off a text. See its log.")
        token_ids, log_probs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        text = continuation(self.tokenizer, prompt, token_ids)
        return Completion(text, prompt, token_ids, sum(log_probs))
