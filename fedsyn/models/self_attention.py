"""An encoder layer's self-attention, computed from that layer's own projections."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class SelfAttention:
    query: nn.Module
    key: nn.Module
    value: nn.Module
    dropout: nn.Dropout
    heads: int

    def __call__(self, queried: Tensor, states: Tensor, real: Tensor, prefix: Any = None) -> Tensor:
        """Let `queried` attend to the `real` tokens of `states`, and to prefix tuning's keys."""
        q, visible = self._by_head(self.query(queried)), real.bool()[:, None, None]
        if q.is_cpu and not prefix and queried.shape[1] == 1 and self.heads < states.shape[1]:
            return self._for_one_query(q, states, visible)
        k, v = self._by_head(self.key(states)), self._by_head(self.value(states))
        if prefix:
            k = torch.cat([prefix.keys.to(q.dtype), k], 2)
            v = torch.cat([prefix.values.to(q.dtype), v], 2)
        if q.is_cpu:  # There the fused kernel is slower on short texts and cannot use QuickDropout.
            mixed = self._weights(q @ k.mT, visible, q.shape[-1]) @ v
        else:
            rate = self.dropout.p * self.dropout.training
            mixed = F.scaled_dot_product_attention(q, k, v, visible, rate)
        return mixed.transpose(1, 2).flatten(2)

    def _for_one_query(self, q: Tensor, states: Tensor, visible: Tensor) -> Tensor:
        """Project once a head, not once a token: q·(Wx) = (Wᵀq)·x, and Σ p·Wx = W Σ p·x."""
        key, width = self.key, q.shape[-1]
        # Ghost clipping hooks the layers that train, and must see them called.
        if type(key) is nn.Linear and not key._forward_hooks:
            weight, bias = key.weight.view(self.heads, width, -1), key.bias.view(self.heads, 1, -1)
            probes = (q[:, :, 0].transpose(0, 1) @ weight).transpose(0, 1)
            scores = (probes @ states.mT)[:, :, None] + (q * bias).sum(-1, keepdim=True)
        else:
            scores = q @ self._by_head(key(states)).mT
        weights = self._weights(scores, visible, width)[:, :, 0]
        # After dropout the weights do not add up to 1, and the value's bias must follow their sum.
        total = weights.sum(-1, keepdim=True)
        values = self.value(weights / total.clamp(min=1e-12) @ states) * total
        return self._by_head(values).diagonal(dim1=1, dim2=2).mT.flatten(1)[:, None]

    def _weights(self, scores: Tensor, visible: Tensor, width: int) -> Tensor:
        return self.dropout(torch.where(visible, scores * width**-0.5, -torch.inf).softmax(-1))

    def _by_head(self, values: Tensor) -> Tensor:
        return values.unflatten(2, (self.heads, -1)).transpose(1, 2)
