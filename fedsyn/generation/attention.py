"""Grouped-query attention for a CPU, where reading the KV cache takes much of a decoding step."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import eager_mask

NAME = "grouped"
PLAIN_ATTENTION = ("llama", "qwen2", "qwen3")  # They use plain scaled dot-product attention.
CONVERTED_AT_ONCE = 2**16  # A larger copy would get fresh memory each time, which is slow.

# It holds the keys and values of each layer, as [heads, tokens, width].
SharedPrefix = Sequence[tuple[Tensor, Tensor]]


def attend_by_group(model: Any) -> None:
    """Give the model this attention, if its own computes the same."""
    if model.config.model_type in PLAIN_ATTENTION:
        transformers.AttentionInterface.register(NAME, _attend)
        transformers.AttentionMaskInterface.register(NAME, eager_mask)
        model.set_attn_implementation(NAME)


def attends_by_group(model: Any) -> bool:
    """If so, its forward pass takes the arguments `in_float64` and `shared_prefix`."""
    return model.config._attn_implementation == NAME


def _attend(
    layer: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scaling: float,
    in_float64: bool = False,
    shared_prefix: SharedPrefix = (),
    **_: Any,
) -> tuple[Tensor, None]:
    """The KV cache is not copied for each query head, nor `shared_prefix` for each row.

    Every row sees the shared prefix before its own keys, which alone `mask` covers.
    """
    dtype = torch.float64 if in_float64 else queries.dtype
    by_head, by_group = (*queries.shape[:3], -1), (*keys.shape[:2], -1)
    grouped = (queries * scaling).to(dtype).reshape(*by_group, queries.shape[3])
    scores = _product(grouped, keys.mT).view(by_head).add_(mask).view(*by_group, keys.shape[2])
    if shared_prefix:
        shared_keys, shared_values = (own.to(dtype) for own in shared_prefix[layer.layer_idx])
        scores = torch.cat([torch.einsum("bhqd,hkd->bhqk", grouped, shared_keys), scores], -1)
    weights = scores.softmax(-1, dtype=torch.promote_types(dtype, torch.float32)).to(dtype)
    on_prefix, on_own = weights.tensor_split([-keys.shape[2]], -1)
    mixed = _product(on_own, values)
    if shared_prefix:
        mixed += torch.einsum("bhqk,hkd->bhqd", on_prefix, shared_values)
    return mixed.to(values.dtype).view(by_head).transpose(1, 2), None


def _product(left: Tensor, cached: Tensor) -> Tensor:
    """Where `left` is more precise, convert only a few rows of the KV cache at a time."""
    if left.dtype == cached.dtype:
        return left @ cached
    rows = max(CONVERTED_AT_ONCE // cached[0].numel(), 1)
    parts = zip(left.split(rows), cached.split(rows), strict=True)
    return torch.cat([few @ others.to(left.dtype) for few, others in parts])
