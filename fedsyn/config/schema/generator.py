"""[generator] and [prompt]."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator, model_validator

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
PAPER_CODE = "paper"
_KEY_ADVICE = "since the config is saved with the run; keys come from the environment"


class GeneratorConfig(Settings):
    """These keys describe the writer of synthetic texts."""

    SITUATIONAL = ("control_code", "int8")

    backend: Literal["transformers", "vllm", "openai"] = "transformers"
    """The generator runs on `transformers`, `vllm` or, frozen, an `openai`-compatible server."""
    model: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """This names a causal language model."""
    texts_per_round: Count = 512
    """The generator writes this many texts a round."""
    max_replaced: NonNegative = 0.5
    """Unusable texts are generated again, up to this fraction of `texts-per-round`."""
    batch_size: Count = 256
    """This many texts are sampled at once."""
    int8: bool = True
    """Unless it is false, `transformers` samples in 8-bit integers on x86 processors, if that
    barely changes the model's predictions. Reward training then uses any native bfloat16."""
    cache: File | None = None
    """Runs reuse an untrained generator's texts through this folder."""
    from_run: File | None = None
    """Texts come from the generator that was fine-tuned in this run folder."""
    control_code: Name = "Text ({label}):"
    """In fine-tuning, this precedes each text. `{label}` is the label's wording and any attributes.
    `paper` gives the codes and loss of Yue et al."""
    tuning_length: Annotated[int, Field(ge=8)] | None = None
    """Fine-tuning reads this many tokens of each row. Unset, it is `data.max-length`."""

    max_new_tokens: Count = 100
    """A generated sentence ends after at most this many tokens."""
    temperature: Positive = 0.8
    """A higher sampling temperature gives more varied texts."""
    top_k: NonNegativeInt = 50
    """Sampling keeps this many of the likeliest tokens, or all if it is 0."""
    top_p: Share = 0.9
    """Sampling keeps the likeliest tokens up to this total probability."""
    guidance: NonNegative = 0.0
    """A fine-tuned generator's logits move this much further from those under another label's code
    (classifier-free guidance). It doubles the work, and needs `transformers`."""
    token_bias: NonNegative = 0.0
    """Clients also count each label's tokens, within ε, and the logits gain this multiple of a
    token's pointwise mutual information with the label. It needs `transformers`."""
    min_new_tokens: NonNegativeInt = 0
    """A generated sentence cannot end within this many tokens. It needs `transformers`."""
    no_repeat_ngram_size: NonNegativeInt = 3
    """No n-gram of this length may repeat, counting the prompt. 0 allows repeats."""

    learning_rate: Positive = 3e-6
    """The generator's LoRA adapter trains with this learning rate."""
    train_batch_size: Count = 16
    """Each of its steps uses this many texts."""
    max_grad_norm: Positive = 10.0
    """Its gradient is clipped to this norm."""
    clip_range: Positive = 0.2
    """Off-policy steps clip the probability ratio to 1 ± this value, as in PPO."""
    lora_rank: Count = 16
    """This is the adapter's rank."""
    lora_alpha: Count = 32
    """This is its scale α."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """This is its dropout probability."""
    lora_modules: Names | None = None
    """It adapts these layers, or else query and value."""
    micro_batch_tokens: Count = 512
    """Training takes at most this many tokens in a pass."""
    gradient_checkpointing: bool | None = None
    """If true, training recomputes activations to save memory. Unset, it does on a GPU."""

    url: Name | None = None
    """This is a running generator server's address."""
    served_name: Name | None = None
    """This is that server's name for `model`, if different."""
    api_key_variable: Name | None = None
    """This environment variable holds the API key. Unset, it is `VLLM_API_KEY` or
    `OPENAI_API_KEY`."""
    timeout: Positive = 600.0
    """One request may take this many seconds, including queueing."""
    outage: Positive = 30.0
    """Requests to an unreachable server are retried for this many seconds."""
    adapter_folder: File | None = None
    """vLLM loads trained adapters from this shared folder instead of the run folder."""
    adapter_folder_on_server: Annotated[str, Field(pattern="^/")] | None = None
    """This is its path on vLLM's machine, if different."""
    executable: Name | None = None
    """Without `url`, fedsyn starts this program, or else `vllm`."""
    serve_arguments: list[str] = []
    """These arguments to `vllm serve` override fedsyn's own."""
    start_timeout: Positive = 1800.0
    """vLLM may take this many seconds to download and load the model."""
    request_fields: dict[str, JsonValue] = {}
    """The `openai` back end adds this table to each request."""

    @field_validator("control_code")
    @classmethod
    def _names_the_label(cls, code: str) -> str:
        if code != PAPER_CODE and re.findall(r"\{[\w-]*\}", code) != ["{label}"]:
            raise ValueError(f'put {{label}} in it once and no other name, or give "{PAPER_CODE}"')
        return code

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
        is_steered = self.guidance or self.token_bias or self.min_new_tokens
        if is_steered and self.backend != "transformers":
            raise ValueError(
                'guidance, token-bias and min-new-tokens are only for the "transformers" back end'
            )
        if self.request_fields and self.backend != "openai":
            raise ValueError('request-fields is only for the "openai" back end')
        return self


class PromptConfig(Settings):
    """These keys override the task's prompt."""

    system: str | None = None
    """This is the system message, or `""` for none."""
    user: Name | None = None
    """This is the user message. It or `system` must contain `{label}`."""
    labels: dict[str, Name] | None = None
    """This table gives each label the words that replace `{label}`."""
    attributes: dict[str, Names] | None = None
    """Every other `{name}` is drawn, for each text, from its list in this table."""
    lead: str | None = None
    """These words start the reply, but not the text. They may contain `{label}`."""
    examples: Annotated[Names, Field(max_length=MAX_EXAMPLES)] | None = None
    """Two of these public example texts are drawn for each reply, and precede `lead`."""
    openings: list[str] | None = None
    """Each text begins with one of these."""
    parts: Names | None = None
    """This names the two sentences of a pair, as in `["Premise", "Hypothesis"]`."""
