"""Training an adapter with the frozen model's matrix products in bfloat16, on a CPU that has it.

All else stays in float32. Autocast would convert every frozen weight anew in every pass.
"""

from collections.abc import Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsyn.generation.int8 import Forwards
from fedsyn.runtime.arithmetic import cpu_capabilities


def in_bfloat16(layers: Iterable[nn.Module]) -> Forwards:
    """Return rounded copies of frozen linear layers, or none if the CPU would emulate them."""
    if not cpu_capabilities().get("avx512_bf16"):
        return {}
    return {
        layer: partial(_linear, **{name: own.bfloat16() for name, own in layer.named_parameters()})
        for layer in layers
    }


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(inputs.to(torch.bfloat16), weight, bias).to(inputs.dtype)
