"""[generator] and [prompt]."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from fedsyn.config.schema.base import (
    Count,
    File,
    Name,
    Names,
    NonNegative,
    NonNegativeInt,
    Positive,
    Settings,
    Share,
)

MAX_EXAMPLES = 100
_KEY_ADVICE = "since the config is saved with the run; keys come from the environment"


class GeneratorConfig(Settings):
    """The language model that writes the synthetic texts."""

    backend: Literal["transformers", "vllm", "openai"] = "transformers"
    """In the server's process, or [on a server of its own](vllm.md)."""
    model: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A causal language model."""
    texts_per_round: Count = 512
    """How many it writes."""
    max_replaced: NonNegative = 0.5
    """A round's cap on replacements, as a share of `texts-per-round`."""
    batch_size: Count = 256
    """Texts sampled at once, or requests in flight; lower it to save memory."""
    cache: File | None = None
    """A folder in which runs share an untrained generator's texts; `compare` and `sweep` bring
    their own."""
    from_run: File | None = None
    """An earlier run that [`dp-synthetic-text`](centralized.md#dp-synthetic-text) takes up."""
    tuning_length: Annotated[int, Field(ge=8)] | None = None
    """Tokens of a row that `dp-synthetic-text` learns. Unset: `data.max-length`."""

    max_new_tokens: Count = 100
    """Per sentence."""
    temperature: Positive = 0.8
    """Of sampling."""
    top_k: NonNegativeInt = 50
    """0 for none, which is slower."""
    top_p: Share = 0.9
    """Of sampling; 1 for none."""
    no_repeat_ngram_size: NonNegativeInt = 3
    """Counts the prompt too, as transformers does; 0 for none."""

    learning_rate: Positive = 3e-6
    """Of the adapter."""
    train_batch_size: Count = 16
    """Texts per reward step."""
    max_grad_norm: Positive = 10.0
    """Of a reward step."""
    clip_range: Positive = 0.2
    """Of the probability ratio in off-policy steps."""
    lora_rank: Count = 16
    """Of the adapter."""
    lora_alpha: Count = 32
    """Of the adapter."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Of the adapter."""
    lora_modules: Names | None = None
    """Names of the layers to adapt. Unset: the query and the value."""
    micro_batch_tokens: Count = 512
    """Generated tokens whose logits a step holds at once."""
    gradient_checkpointing: bool | None = None
    """Recompute activations instead of keeping them. Unset: on a GPU."""

    url: Name | None = None
    """A running server, with or without `/v1`."""
    served_name: Name | None = None
    """The server's name for the model, if it is not `model`."""
    api_key_variable: Name | None = None
    """The environment variable with the key; a key in a config is refused. Unset: `VLLM_API_KEY`,
    or `OPENAI_API_KEY`."""
    timeout: Positive = 600.0
    """Seconds for one request, queueing included."""
    outage: Positive = 30.0
    """Seconds for which a server may be gone."""
    adapter_folder: File | None = None
    """Where adapters are handed over. Unset: the run folder."""
    adapter_folder_on_server: Annotated[str, Field(pattern="^/")] | None = None
    """That folder as the server sees it, if its path differs."""
    executable: Name | None = None
    """What to start, if there is no `url`. Unset: `vllm` on `PATH`."""
    serve_arguments: list[str] = []
    """More arguments for `vllm serve`, which win over fedsyn's."""
    start_timeout: Positive = 1800.0
    """Seconds for vLLM to download and load the model."""
    request_fields: dict[str, JsonValue] = {}
    """`openai` only: a table added to each request, such as `{ top_k = 50 }`."""

    @field_validator("url")
    @classmethod
    def _is_a_plain_address(cls, url: str) -> str:
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError(f"it may hold no password or query, {_KEY_ADVICE}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give an address such as http://127.0.0.1:8000")
        return url

    @field_validator("serve_arguments")
    @classmethod
    def _holds_no_key(cls, arguments: list[str]) -> list[str]:
        if any(a.replace("_", "-").startswith(("--api-key", "--hf-token")) for a in arguments):
            raise ValueError(f"it may hold no key or token, {_KEY_ADVICE}")
        return arguments

    @field_validator("api_key_variable")
    @classmethod
    def _names_a_variable(cls, name: str) -> str:
        if not re.fullmatch("[A-Z_][A-Z0-9_]*", name):
            raise ValueError("give the name of an environment variable, in capitals, not the key")
        return name

    @model_validator(mode="after")
    def _has_one_server(self) -> Self:
        if self.backend == "transformers" and (self.url or self.executable):
            raise ValueError('a url or an executable needs generator.backend = "vllm" or "openai"')
        if self.backend == "openai" and not self.url:
            raise ValueError('the "openai" back end needs generator.url')
        if self.url and self.executable:
            raise ValueError("set either url, for a running server, or executable, to start one")
        if self.request_fields and self.backend != "openai":
            raise ValueError('request-fields is only for the "openai" back end')
        return self


class PromptConfig(Settings):
    """[What the generator is asked](configuration.md#prompts). What is unset comes from the
    task."""

    system: str | None = None
    """The system line; `""` for none."""
    user: Name | None = None
    """The request; it or `system` must hold `{label}`."""
    labels: dict[str, Name] | None = None
    """What stands for `{label}`, by label name; otherwise the name itself."""
    attributes: dict[str, Names] | None = None
    """Lists from which each other `{name}` is drawn, anew for every text."""
    lead: str | None = None
    """What the reply starts with, before the text. It may hold `{label}` and other names."""
    examples: Annotated[Names, Field(max_length=MAX_EXAMPLES)] | None = None
    """Public texts of the right kind. Two are drawn for each reply, and listed before `lead`."""
    openings: list[str] | None = None
    """Words to start the reply with, one drawn per text; they become part of the text."""
    parts: Names | None = None
    """For pairs: the two sentences' names, such as `["Premise", "Hypothesis"]`."""
