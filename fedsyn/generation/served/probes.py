"""Checks of a vLLM server before its first use, since it silently ignores what it cannot do."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsyn.generation.backend import Completion
from fedsyn.generation.reward import token_log_probs
from fedsyn.generation.served.adapters import Adapters
from fedsyn.generation.served.endpoint import Endpoint, Json
from fedsyn.generation.served.launch import PLUGIN, PLUGIN_FOLDER
from fedsyn.utils.errors import InputError, RunError, listing

PROBE = "The 1,204 naïve critics didn't agree:\n“so what?”"
# This is in nats per token. Rounding to bfloat16 stays below it; other weights differ by more.
MAX_DISAGREEMENT = 0.15
# A random adapter grows through these deviations until it changes the model by this many nats.
DEVIATIONS, CLEAR_EFFECT = [0.02 * 2**doublings for doublings in range(9)], 0.6


def served_name(endpoint: Endpoint, context: int) -> str:
    """Find the name under which the server offers our model."""
    settings = endpoint.settings
    listed = endpoint.ask("models", patience=0)
    if not (isinstance(listed, dict) and isinstance(listed.get("data"), list)):
        raise InputError(f"{endpoint.name} does not list models as vLLM does; check generator.url.")
    cards = [card for card in listed["data"] if not card.get("parent")]  # Adapters have a parent.
    wanted = settings.served_name or settings.model
    card = next((card for card in cards if wanted in (card["id"], card.get("root"))), None)
    if card is None:
        raise InputError(
            f"{endpoint.name} serves {listing(card['id'] for card in cards)}, not {wanted!r}. "
            "Correct generator.model or, if that is the same model, set generator.served-name."
        )
    if (card.get("max_model_len") or context) < context:
        raise InputError(
            f"{endpoint.name} reads {card['max_model_len']} tokens, and would cut texts short. "
            f"Start it with --max-model-len {context}, or lower generator.max-new-tokens."
        )
    return card["id"]


def check_tokenizer(endpoint: Endpoint, model: str, tokenizer: Any) -> None:
    choice = _complete(endpoint, model, prompt=PROBE, add_special_tokens=False)
    if choice["prompt_token_ids"] != tokenizer.encode(PROBE, add_special_tokens=False):
        raise InputError(
            f"{endpoint.name} has another tokenizer than generator.model "
            f"{endpoint.settings.model!r}. Name the model that it serves."
        )


def check_ngram_plugin(endpoint: Endpoint, model: str, tokenizer: Any) -> None:
    """Bias the model to repeat an n-gram of its prompt, which the plug-in must prevent."""
    size = endpoint.settings.no_repeat_ngram_size
    token = tokenizer.encode("the", add_special_tokens=False)[-1]
    request: Json = {"logit_bias": {token: 100}, "vllm_xargs": {"no_repeat_ngram_size": size}}
    request["prompt"] = [token] * size
    if size and _complete(endpoint, model, **request)["token_ids"] == [token]:
        raise InputError(
            f"{endpoint.name} ignores generator.no-repeat-ngram-size. Set that to 0, or put "
            f"{PLUGIN_FOLDER / 'fedsyn_ngram.py'} on the server's PYTHONPATH and start it with "
            f"--logits-processors {PLUGIN}."
        )


def check_same_weights(endpoint: Endpoint, model: str, tokenizer: Any, ours: Any) -> None:
    """The reward's gradient is only right if we train the model that wrote the texts."""
    completion, served = _sample(endpoint, model, tokenizer)
    gap = _gap(_log_probs(ours, completion), served)
    if not gap <= MAX_DISAGREEMENT:
        raise InputError(
            f"The log-probabilities of {endpoint.settings.model!r} differ from those served by "
            f"{gap:.2f} a token. Serve the same weights, unquantized, and without --logprobs-mode."
        )


def check_applies_adapter(
    adapters: Adapters, tokenizer: Any, ours: Any, save: Callable[[Path], None]
) -> None:
    """Serve random weights in each kind of adapted layer, since vLLM skips some kinds."""
    endpoint, ids = adapters.endpoint, tokenizer.encode(PROBE)
    text = Completion("", ids[:1], ids[1:], 0.0)
    unchanged = _log_probs(ours, text)
    for kind, matrices in _adapted_layers(ours).items():
        for deviation in DEVIATIONS:
            with _perturbed(matrices, deviation):
                if _gap(_log_probs(ours, text), unchanged) >= CLEAR_EFFECT:
                    break
        with _perturbed(matrices, deviation):
            adapters.publish(save)
            completion, served = _sample(endpoint, str(adapters.current), tokenizer)
            expected = _log_probs(ours, completion)
        effect = _gap(expected, _log_probs(ours, completion))
        if not _gap(expected, served) <= max(MAX_DISAGREEMENT, effect / 3):
            raise InputError(
                f"{endpoint.name} does not apply the adapter's {kind} as we do, so the reward "
                f"would train another model than writes the texts. Leave {kind} out of "
                'generator.lora-modules, or set generator.backend = "transformers".'
            )


def choice_in(endpoint: Endpoint, answer: Any) -> Json:
    try:
        return dict(answer["choices"][0])
    except (LookupError, TypeError, ValueError):
        raise RunError(
            f"{endpoint.name} does not answer with a completion; check generator.url."
        ) from None


def _adapted_layers(model: Any) -> dict[str, list[Tensor]]:
    """Group by layer name the matrix of each LoRA pair that starts at zero."""
    kinds = defaultdict(list)
    for name, parameter in model.named_parameters():
        layer, _, matrix = name.partition(".lora_")
        if matrix.startswith(("B.", "embedding_A.")):
            kinds[layer.rpartition(".")[2]].append(parameter.data)
    return kinds


@contextmanager
def _perturbed(matrices: list[Tensor], deviation: float) -> Iterator[None]:
    random, before = torch.Generator().manual_seed(0), [matrix.clone() for matrix in matrices]
    try:
        for matrix in matrices:
            matrix.add_(torch.randn(matrix.shape, generator=random).to(matrix), alpha=deviation)
        yield
    finally:
        for matrix, original in zip(matrices, before, strict=True):
            matrix.copy_(original)


def _sample(endpoint: Endpoint, model: str, tokenizer: Any) -> tuple[Completion, Tensor]:
    """Return a text, with the log-probabilities that the server gives its tokens."""
    prompt = tokenizer.encode(PROBE)
    # A high temperature samples unlikely tokens, on which two models disagree the most.
    request = {"temperature": 2.0, "seed": 0, "max_tokens": 16, "ignore_eos": True, "logprobs": 0}
    choice = _complete(endpoint, model, prompt=prompt, **request)
    served = torch.tensor(choice["logprobs"]["token_logprobs"])
    return Completion("", prompt, choice["token_ids"], 0.0), served


@torch.no_grad()
def _log_probs(model: Any, completion: Completion) -> Tensor:
    return token_log_probs(model, [completion])[0].cpu()


def _gap(some: Tensor, others: Tensor) -> float:
    return (some - others).abs().mean().item()


def _complete(endpoint: Endpoint, model: str, **request: Any) -> Json:
    body = {"model": model, "max_tokens": 1, "temperature": 0, "return_token_ids": True, **request}
    choice = choice_in(endpoint, endpoint.ask("completions", body))
    if not choice.get("token_ids"):
        raise InputError(
            f"{endpoint.name} returns no token ids, so it is not vLLM 0.32 or newer. For a frozen "
            'generator on another server, set generator.backend = "openai".'
        )
    return choice
