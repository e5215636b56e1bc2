"""Sampling with a frozen model's matrix products in 8-bit integers, on x86 processors.

Weights have a scale for each output and activations one for each token, so the texts of a batch do
not affect each other's precision. Both are first multiplied by a block-diagonal Hadamard matrix,
which leaves their product as it is but spreads out the few huge activations (QuaRot, Ashkboos et
al. 2024). Adapters are not quantized.

Rounding to integers amplifies a change in a float's last digit until another token is sampled. So
that a text depends neither on its batch nor on the threads, whatever would sum in an order that
follows from those is computed in float64.
"""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from fedsyn.generation.attention import attends_by_group

BLOCK = 64
HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / math.sqrt(BLOCK)
LARGEST, ZERO_POINT = 127, 128
MIN_WIDTH = 128  # In a narrower layer, quantizing costs more than it saves.
MAX_DIVERGENCE = 0.02  # It is in nats a token, from the model in float32.
PROBE = (
    "The committee met on Tuesday to discuss the new library. Most of its members liked the plan, "
    'although two of them thought that it would cost too much. "Why not wait until next year?" one '
    "asked. I told her that the roof was leaking, and that 300 books had already been lost."
)

_last = threading.local()


class Int8Linear:
    def __init__(self, layer: nn.Linear, reads_prompts: bool = True) -> None:
        rotated = _rotated(layer.weight.detach())
        # AVX2 adds two neighbouring products in 16 bits, which must not overflow.
        scales = torch.maximum(_scales(rotated), _scales(rotated[:, ::2] + rotated[:, 1::2]))
        integers = rotated.div_(scales).round_().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(integers, None)
        self.layer, self.scales, self.reads_prompts = layer, scales[:, 0], reads_prompts
        self.zero_points = torch.zeros(len(scales), dtype=torch.long)

    def __call__(self, inputs: Tensor) -> Tensor:
        integers, scales = _quantized(inputs)
        weights = self.packed, self.scales, self.zero_points
        outputs = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, ZERO_POINT, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        outputs = outputs.mul_(scales).view(*inputs.shape[:-1], -1)
        if self.reads_prompts and inputs.dim() == 3 and inputs.shape[1] > 1:
            # A prompt's first token has by far the largest activations, and all others read it.
            # Unlike a matrix product, this sums in the same order on any number of threads.
            outputs[0, 0] = (self.layer.weight * inputs[0, 0]).sum(1)
        return outputs if self.layer.bias is None else outputs.add_(self.layer.bias)


Forwards = Mapping[nn.Module, Callable[..., Any]]  # Each takes the place of its module's own.


def is_supported() -> bool:
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_vectors and torch.backends.mkldnn.is_available()


@torch.no_grad()
def quantize(model: Any, tokenizer: Any) -> Forwards:
    """Return 8-bit copies of its layers, or none if they would be slow or change its predictions.

    Call this before the model gets an adapter.
    """
    if not (is_supported() and model.device.type == "cpu" and model.dtype == torch.float32):
        return {}
    if not attends_by_group(model):  # No other attention can be computed in float64.
        return {}
    head = model.get_output_embeddings()  # It reads only the last token of each prompt.
    layers = {own: Int8Linear(own, own is not head) for own in model.modules() if _is_worth_it(own)}
    if not layers:
        return {}
    limit = getattr(model.config, "max_position_embeddings", None)
    probe = torch.tensor([tokenizer.encode(PROBE)[:limit]])
    return layers if divergences(model, layers, probe).mean() <= MAX_DIVERGENCE else {}


def batch_invariant(model: Any, layers: Forwards) -> Forwards:
    """Add attention, activations and the other linear layers, such as adapters, in float64."""
    if not layers:
        return {}
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for name, module in model.named_modules():
        if name.endswith(".self_attn"):
            forwards[module] = partial(module.forward, in_float64=True)
        elif name.endswith(".act_fn"):
            forwards[module] = partial(_in_float64, module.forward)
        elif isinstance(module, LoraLinear) and _is_untrained(module):
            forwards[module] = module.base_layer
        elif isinstance(module, nn.Linear) and module not in layers:
            tensors = {key: own.detach().double() for key, own in module.named_parameters()}
            forwards[module] = partial(_in_float64, partial(F.linear, **tensors))
    return {**forwards, **layers}


@contextmanager
def using(layers: Forwards) -> Iterator[None]:
    for layer, copy in layers.items():
        vars(layer)["forward"] = copy
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


@torch.no_grad()
def divergences(model: Any, layers: Forwards, tokens: Tensor) -> Tensor:
    """Return the KL divergence of each next-token distribution from that in float32."""
    exact = model(tokens, use_cache=False).logits.flatten(0, 1).log_softmax(-1)
    with using(layers):
        rounded = model(tokens, use_cache=False).logits.flatten(0, 1).log_softmax(-1)
    return F.kl_div(rounded, exact, reduction="none", log_target=True).sum(-1)


def _is_worth_it(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Linear
        and layer.in_features % BLOCK == 0
        and min(layer.in_features, layer.out_features) >= MIN_WIDTH
    )


def _is_untrained(layer: LoraLinear) -> bool:
    """LoRA's B starts at zero, so until the first update its products add nothing."""
    return not any(weight.any() for weight in layer.lora_B.parameters())


def _in_float64(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    return function(inputs.double()).to(inputs.dtype)


def _rotated(rows: Tensor) -> Tensor:
    return (rows.reshape(-1, BLOCK) @ HADAMARD).view(-1, rows.shape[-1])


def _scales(rows: Tensor) -> Tensor:
    """Return the value of one integer step in each row."""
    return rows.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(LARGEST)


def _quantized(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The last result is kept, since a layer's queries, keys and values have the same input."""
    if getattr(_last, "inputs", None) is not inputs:
        scales = _scales(rotated := _rotated(inputs))
        # The conversion rounds down. It is much faster by way of int16.
        integers = rotated.div_(scales).add_(ZERO_POINT + 0.5).to(torch.int16).to(torch.uint8)
        _last.inputs, _last.quantized = inputs, (integers, scales)
    return _last.quantized
