"""Relative positions as MPNet, T5 and DeBERTa compute them, but with per-example gradients.

transformers looks them up without a batch axis, so ghost clipping could not tell the examples
apart. Here the whole table is looked up as a batch of one, which ghost clipping expands to the
batch's size as it does BERT's position ids. The weights and the results stay the same.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deberta_v2 import modeling_deberta_v2 as deberta
from transformers.models.mpnet import modeling_mpnet as mpnet
from transformers.models.t5 import modeling_t5 as t5


class MPNetEncoder(mpnet.MPNetEncoder):
    def compute_position_bias(self, states: Tensor) -> Tensor:
        buckets = self.relative_position_bucket(_distances(states.shape[1], states.device))
        return _bias(self.relative_attention_bias, buckets)


class T5Attention(t5.T5Attention):
    def compute_bias(
        self, query_length: int, key_length: int, device: Any = None, past_seen_tokens: int = 0
    ) -> Tensor:
        buckets = self._relative_position_bucket(
            _distances(key_length, device)[past_seen_tokens : past_seen_tokens + query_length],
            bidirectional=not self.is_decoder,
            num_buckets=self.relative_attention_num_buckets,
            max_distance=self.relative_attention_max_distance,
        )
        return _bias(self.relative_attention_bias, buckets)


class DebertaEncoder(deberta.DebertaV2Encoder):
    def get_rel_embedding(self) -> Tensor | None:
        if not self.relative_attention:
            return None
        table = _whole(self.rel_embeddings)
        return self.LayerNorm(table) if "layer_norm" in self.norm_rel_ebd else table


class DebertaAttention(deberta.DisentangledSelfAttention):
    def disentangled_attention_bias(
        self, queries: Tensor, keys: Tensor, distances: Tensor, table: Tensor, scale_factor: int
    ) -> Tensor:
        """`queries` and `keys` are [examples × heads, tokens, width]."""
        heads, span = self.num_attention_heads, self.pos_ebd_size
        # A short text needs few of the table's rows, which ghost clipping projects per example.
        reach = min(span, int(distances.abs().max()) + 1)
        table = table[:, span - reach : span + reach]

        def scores(contents: Tensor, projection: str, distances: Tensor) -> Tensor:
            layer = getattr(self, projection if self.share_att_key else f"pos_{projection}")
            positions = layer(table).unflatten(2, (heads, -1)).permute(0, 2, 3, 1)
            by_distance = (contents.unflatten(0, (-1, heads)) @ positions).flatten(0, 1)
            places = (distances.long() + reach).clamp(0, 2 * reach - 1)
            return by_distance.gather(2, places.expand(len(contents), -1, -1))

        total = queries.new_zeros(())
        if "c2p" in self.pos_att_type:
            total = total + scores(queries, "key_proj", distances)
        if "p2c" in self.pos_att_type:
            total = total + scores(keys, "query_proj", -distances).mT
        return total / (queries.shape[2] * scale_factor) ** 0.5


REPLACEMENTS = {
    ours.__base__: ours for ours in (MPNetEncoder, T5Attention, DebertaEncoder, DebertaAttention)
}


def look_up_per_example(network: nn.Module) -> None:
    for module in network.modules():
        if type(module) in REPLACEMENTS:
            module.__class__ = REPLACEMENTS[type(module)]


def _distances(tokens: int, device: Any) -> Tensor:
    places = torch.arange(tokens, device=device)
    return places - places[:, None]


def _whole(table: nn.Embedding) -> Tensor:
    return table(torch.arange(table.num_embeddings, device=table.weight.device)[None])


def _bias(table: nn.Embedding, buckets: Tensor) -> Tensor:
    """Return [1, heads, queries, keys]. A product's backward pass is quicker than an index's."""
    one_hot = (
        torch.arange(table.num_embeddings, device=buckets.device)[:, None] == buckets.flatten()
    )
    return (_whole(table).mT @ one_hot.to(table.weight)).unflatten(2, buckets.shape)
