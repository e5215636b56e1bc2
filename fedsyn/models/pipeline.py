"""The pooling, prompt and dense layers that sentence-transformers stores beside an encoder.

The files are read here and not by that library, which would import the classes that they name.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsyn.models.hub import find_file
from fedsyn.utils.errors import InputError, listing
from fedsyn.utils.files import write_json

POOLINGS = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.ReLU, nn.Tanh, nn.GELU)}
MODULES, PROMPTS = "modules.json", "config_sentence_transformers.json"
ENCODER, WEIGHTS = "sentence_bert_config.json", "model.safetensors"


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1)


class Dense(nn.Module):
    """A linear layer and its activation. Its tensors are buffers, so they never train."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, activation: str = "Identity") -> None:
        super().__init__()
        self.register_buffer("weight", weight.float().contiguous())
        self.register_buffer("bias", bias.float().contiguous())
        self.activation = ACTIVATIONS[activation]()

    def forward(self, vectors: Tensor) -> Tensor:
        return self.activation(F.linear(vectors, self.weight, self.bias))


@dataclass(frozen=True)
class Pipeline:
    """A model without sentence-transformers' files is mean-pooled, as in that library."""

    pooling: str = "mean"
    layers: Sequence[nn.Module] = ()
    prompt: str = ""  # It is put before every text.
    lower_case: bool = False

    @classmethod
    def read(cls, name: str) -> "Pipeline":
        if not (modules := _json(name, MODULES)):
            return cls()
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        is_plain = kinds[:2] == ["Transformer", "Pooling"] and not modules[0]["path"]
        if not (is_plain and set(kinds[2:]) <= {"Dense", "Normalize"}):
            raise _unsupported(name, f"the modules {listing(kinds)}")
        prompts = _json(name, PROMPTS) or {}
        prompt = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), "")
        layers = [
            _read_dense(name, module["path"]) if kind == "Dense" else Normalize()
            for kind, module in zip(kinds[2:], modules[2:], strict=True)
        ]
        lower_case = bool((_json(name, ENCODER) or {}).get("do_lower_case"))
        return cls(_read_pooling(name, modules[1]["path"], prompt), layers, prompt, lower_case)

    def write(self, folder: Path, width: int, max_length: int) -> None:
        """Write the layout that every version of sentence-transformers reads."""
        kinds = ["Transformer", "Pooling", *(type(layer).__name__ for layer in self.layers)]
        paths = [f"{place}_{kind}" if place else "" for place, kind in enumerate(kinds)]
        modules = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(zip(paths, kinds, strict=True))
        ]
        write_json(folder / MODULES, modules)
        encoder = {"max_seq_length": max_length, "do_lower_case": self.lower_case}
        write_json(folder / ENCODER, encoder)
        prompts = {"prompts": {"default": self.prompt}, "default_prompt_name": "default"}
        write_json(folder / PROMPTS, prompts if self.prompt else {})
        modes = {key: mode == self.pooling for mode, key in POOLINGS.items()}
        write_json(folder / paths[1] / "config.json", {"word_embedding_dimension": width, **modes})
        for layer, path in zip(self.layers, paths[2:], strict=True):
            if isinstance(layer, Dense):
                _write_dense(layer, folder / path)

    def pool(self, states: Tensor, mask: Tensor) -> Tensor:
        """Pool [texts, tokens, width], padded on the right, to [texts, width]."""
        if self.pooling == "cls":
            return states[:, 0]
        if self.pooling == "lasttoken":
            return states[torch.arange(len(states)), mask.sum(1) - 1]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _read_pooling(name: str, path: str, prompt: str) -> str:
    settings = _json(name, f"{path}/config.json")
    if settings is None:
        raise InputError(f"The embedder {name!r} has no {path}/config.json; restore it.")
    known = {key: mode for mode, key in POOLINGS.items()}
    flags = [known.get(k, k) for k, on in settings.items() if k.startswith("pooling_mode_") and on]
    declared = settings.get("pooling_mode") or flags or "mean"
    modes = [declared] if isinstance(declared, str) else declared
    if len(modes) > 1 or modes[0] not in POOLINGS:
        raise _unsupported(name, f"the pooling {listing(modes)}")
    if prompt and not settings.get("include_prompt", True):
        raise _unsupported(name, "a pooling that leaves out its prompt")
    return modes[0]


def _read_dense(name: str, path: str) -> Dense:
    settings, file = _json(name, f"{path}/config.json"), find_file(name, f"{path}/{WEIGHTS}")
    if not (settings and file):
        raise _unsupported(name, f"a dense layer without {path}/{WEIGHTS} or its config.json")
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    reads = settings.get("module_input_name", "sentence_embedding")
    if activation not in ACTIVATIONS or settings.get("use_residual") or "token" in reads:
        raise _unsupported(name, f"a dense layer of another kind ({path})")
    tensors = safetensors.torch.load_file(file)
    weight = tensors["linear.weight"]
    return Dense(weight, tensors.get("linear.bias", torch.zeros(len(weight))), activation)


def _write_dense(layer: Dense, folder: Path) -> None:
    kind, (outputs, inputs) = type(layer.activation), layer.weight.shape
    sizes = {"in_features": inputs, "out_features": outputs, "bias": True}
    activation = {"activation_function": f"{kind.__module__}.{kind.__name__}"}
    write_json(folder / "config.json", sizes | activation)
    tensors = {f"linear.{key}": tensor for key, tensor in layer.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / WEIGHTS)


def _json(name: str, file: str) -> Any:
    found = find_file(name, file)
    try:
        return found and json.loads(found.read_text(encoding="utf-8"))
    except ValueError:
        raise InputError(f"The {file} of {name!r} is not valid JSON; restore it.") from None


def _unsupported(name: str, what: str) -> InputError:
    return InputError(
        f"The embedder {name!r} has {what}, which fedsyn cannot compute. Choose one with mean, "
        "first-token or last-token pooling, such as intfloat/e5-small-v2."
    )
