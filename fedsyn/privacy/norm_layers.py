"""Per-sample gradients of LayerNorm and RMSNorm.

Opacus's LayerNorm rule needs a bias, and it knows none of the RMSNorm classes of transformers,
where each family has its own.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


def is_norm(layer: nn.Module) -> bool:
    return type(layer) is nn.LayerNorm or _is_rms_norm(layer)


def norm_gradients(layer: nn.Module, inputs: Tensor, grad_output: Tensor) -> dict[Tensor, Tensor]:
    """Gemma scales by 1 + weight, which has the same gradient."""
    weight, bias = layer.get_parameter("weight"), getattr(layer, "bias", None)
    normalize = F.layer_norm if type(layer) is nn.LayerNorm else F.rms_norm

    def by_row(values: Tensor) -> Tensor:
        return values.reshape(len(values), -1, *weight.shape).sum(1)

    found: dict[Tensor, Tensor] = {}
    if weight.requires_grad:
        normalized = normalize(inputs, list(weight.shape), eps=_epsilon(layer))
        found[weight] = by_row(normalized * grad_output)
    if bias is not None and bias.requires_grad:
        found[bias] = by_row(grad_output)
    return found


def _is_rms_norm(layer: nn.Module) -> bool:
    """A name proves nothing, but `validate_module.py` checks the rule against autograd."""
    names = [name for name, _ in layer.named_parameters()]
    is_named_so = type(layer).__name__.endswith(("RMSNorm", "T5LayerNorm"))
    return is_named_so and names == ["weight"] and _epsilon(layer) is not None


def _epsilon(layer: nn.Module) -> Any:
    return getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
