"""The `vllm` back end: a server samples, and a copy of the model in this process learns."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fedsyn.generation.backend import Chat, Completion, Preference, Trace
from fedsyn.generation.chat import continuation, encode_chat, end_of_turn_tokens
from fedsyn.generation.reward import RewardTrainer
from fedsyn.generation.served import probes
from fedsyn.generation.served.adapters import Adapters
from fedsyn.generation.served.endpoint import Endpoint, Json, Refused
from fedsyn.models.hub import load_generation_config, load_tokenizer
from fedsyn.utils.errors import RunError
from fedsyn.utils.seeds import derive_seed

# One line that says something. We write the names of a pair's parts, and this does the rest.
SENTENCE = r"[^\n]*[^\x00-/:-@\[-`{-\x7f][^\n]*\n*"


class VllmBackend:
    def __init__(self, endpoint: Endpoint, context: int, pairs: bool) -> None:
        """A frozen generator, on a server that has passed its checks."""
        self.endpoint, self.settings = endpoint, endpoint.settings
        self.tokenizer = load_tokenizer(self.settings.model)
        self.trainer: RewardTrainer | None = None
        self.adapters: Adapters | None = None
        self._context = context
        self._sampling = self._sampling_fields(pairs)
        self._base = self._check_server()

    def train_with(self, trainer: RewardTrainer, adapters: Adapters) -> None:
        """Publishing the untrained adapter shows now whether later ones would be taken."""
        probes.check_same_weights(self.endpoint, self._base, self.tokenizer, trainer.model)
        self.trainer, self.adapters = trainer, adapters
        adapters.publish(trainer.save)

    def complete(
        self, chats: Sequence[Chat], seed: int, advance: Callable[[int], None]
    ) -> list[Completion]:
        encoded = {chat: encode_chat(self.tokenizer, chat) for chat in set(chats)}
        prompts = [encoded[chat] for chat in chats]
        model = self.adapters.current if self.adapters else self._base
        # A request and a seed for each text: under one seed, like prompts get the same text.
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

    def reinforce(
        self, traces: Sequence[Trace], rewards: Tensor, seed: int, advance: Callable[[int], None]
    ) -> None:
        if self.trainer is None or self.adapters is None:
            raise ValueError("This generator is frozen; its strategy must set trains_generator.")
        if traces:
            self.trainer.update(traces, rewards, seed, advance)
            self.adapters.publish(self.trainer.save)

    def prefer(
        self, pairs: Sequence[Preference], beta: float, seed: int, advance: Callable[[int], None]
    ) -> None:
        if self.trainer is None or self.adapters is None:
            raise ValueError("This generator is frozen; its strategy must set trains_generator.")
        if pairs:
            self.trainer.prefer(pairs, beta, seed, advance)
            self.adapters.publish(self.trainer.save)

    def save(self, folder: Path) -> None:
        if self.trainer is not None:
            self.trainer.save(folder)

    def state_dict(self) -> dict[str, Any]:
        return self.trainer.state_dict() if self.trainer else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert self.trainer and self.adapters
        self.trainer.load_state_dict(state)
        self.adapters.publish(self.trainer.save)

    def _check_server(self) -> str:
        model = probes.served_name(self.endpoint, self._context)
        probes.check_tokenizer(self.endpoint, model, self.tokenizer)
        probes.check_ngram_plugin(self.endpoint, model, self.tokenizer)
        return model

    def _sampling_fields(self, pairs: bool) -> Json:
        """Every setting, since the server fills a gap from the model's own defaults."""
        settings = self.settings
        endings = end_of_turn_tokens(self.tokenizer, load_generation_config(settings.model))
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
            "stop_token_ids": sorted(endings),
            "logprobs": 0,
            "return_token_ids": True,
            **({"structured_outputs": {"regex": SENTENCE}} if pairs else {}),
        }

    def _completion(self, prompt: list[int], answer: Json) -> Completion:
        choice = answer["choices"][0]
        if choice["finish_reason"] not in ("stop", "length") or not choice["token_ids"]:
            raise RunError(f"{self.endpoint.name} broke off a text. See its log.")
        token_ids, log_probs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        text = continuation(self.tokenizer, prompt, token_ids)
        return Completion(text, prompt, token_ids, sum(log_probs))
