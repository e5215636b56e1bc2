"""Grouped-query attention for a CPU, where reading the KV cache takes much of a decoding step."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.masking_utils import eager_mask

NAME = "grouped"
PLAIN_ATTENTION = ("llama", "qwen2", "qwen3")  # They use plain scaled dot-product attention.


def attend_by_group(model: Any) -> None:
    """Give the model this attention, if its own computes the same."""
    if model.config.model_type in PLAIN_ATTENTION:
        transformers.AttentionInterface.register(NAME, _attend)
        transformers.AttentionMaskInterface.register(NAME, eager_mask)
        model.set_attn_implementation(NAME)


def attends_by_group(model: Any) -> bool:
    """If so, its forward pass takes the arguments `in_float64` and `reserved`."""
    return model.config._attn_implementation == NAME


def _attend(
    layer: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scaling: float,
    in_float64: bool = False,
    reserved: Sequence[Sequence[Tensor]] = (),
    **_: Any,
) -> tuple[Tensor, None]:
    """The KV cache is not copied for each query head.

    A decoding step gives `reserved`: each layer's whole buffers, of which `keys` and `values` are
    the filled part. Those of the keys must be stored transposed.
    """
    dtype = torch.float64 if in_float64 else queries.dtype
    by_head, by_group = (*queries.shape[:3], -1), (*keys.shape[:2], -1)
    length, product = keys.shape[2], _weighted_rows if reserved else torch.matmul
    if reserved:
        keys, values = reserved[layer.layer_idx]
    else:
        keys, values = keys.to(dtype), values.to(dtype)
    grouped = (queries * scaling).to(keys.dtype).reshape(*by_group, queries.shape[3])
    scores = product(grouped, keys.mT).view(by_head)[..., :length] + mask
    weights = scores.softmax(-1, dtype=torch.promote_types(dtype, torch.float32))
    mixed = product(weights.to(values.dtype).view(*by_group, length), values)
    return mixed.to(queries.dtype).view(by_head).transpose(1, 2), None


def _weighted_rows(weights: Tensor, matrices: Tensor) -> Tensor:
    """Multiply `weights` by the first of the `matrices`, of which only the first rows are read.

    For matrices this small, `embedding_bag` is twice as fast as a batched product. It also adds the
    rows up one by one, so that neither the batch nor its padding changes a sum.
    """
    texts, heads, _, used = weights.shape
    starts = torch.arange(texts * heads, dtype=torch.int32) * matrices.shape[2]
    rows = starts.view(texts, heads, 1, 1) + torch.arange(used, dtype=torch.int32)
    sums = F.embedding_bag(
        rows.expand(weights.shape).reshape(-1, used),
        matrices.view(-1, matrices.shape[3]),
        mode="sum",
        per_sample_weights=weights.reshape(-1, used),
    )
    return sums.view(*weights.shape[:3], -1)
