"""A faster forward pass for BERT-like encoders, which uses their layers and gives the same result.

A classifier reads the first token alone, so the last layer need not compute any other. That is
nearly half of a two-layer model.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsyn.models.prompted import Prompted
from fedsyn.models.self_attention import SelfAttention
from fedsyn.models.tokens import usual_width


class QuickDropout(nn.Dropout):
    """On a CPU, PyTorch draws a mask one value at a time. This draws 16 bits each, in bulk."""

    def forward(self, input: Tensor) -> Tensor:
        dropped = round(self.p * 2**16)
        if not (self.training and input.is_cpu and 0 < dropped < 2**16):
            return super().forward(input)
        source = np.random.SFC64(int(torch.randint(2**62, ())))
        bits = source.random_raw(-(-input.numel() // 4)).view(np.uint16)[: input.numel()]
        mask = (bits >= dropped) * np.float32(2**16 / (2**16 - dropped))
        return input * torch.from_numpy(mask).view(input.shape).to(input.dtype)


def is_encoder(network: Any) -> bool:
    body = type(getattr(network, "base_model", None)).__name__
    return body in _BODIES and not getattr(network.config, "is_decoder", False)


def quicken_dropout(network: nn.Module) -> None:
    for name, module in list(network.named_modules()) if is_encoder(network) else ():
        if type(module) is nn.Dropout:
            network.set_submodule(name, QuickDropout(module.p).train(module.training))


def logits_of(network: Any, inputs: dict[str, Tensor]) -> Tensor:
    base = network.base if isinstance(network, Prompted) else network
    if not (is_encoder(base) and type(base).__name__ in _FORWARDS):
        return network(**inputs).logits
    if base is not network:
        return _FORWARDS[type(base).__name__](base, **network.base_inputs(**inputs))
    config, length = network.config, inputs["input_ids"].shape[1]
    if extra := max(min(usual_width(length), config.max_position_embeddings) - length, 0):
        filler = {"input_ids": config.pad_token_id}
        inputs = {k: F.pad(ids, (0, extra), value=filler.get(k, 0)) for k, ids in inputs.items()}
    return _FORWARDS[type(network).__name__](network, **inputs)


def _bert(network: Any, **inputs: Tensor) -> Tensor:
    pooled = network.bert.pooler(_first_token(network.bert, **inputs))
    return network.classifier(network.dropout(pooled))


def _roberta(network: Any, **inputs: Tensor) -> Tensor:
    return network.classifier(_first_token(network.roberta, **inputs))


def _first_token(body: Any, attention_mask: Tensor, cache: Any = None, **ids: Tensor) -> Tensor:
    """`cache` holds the keys and values of prefix tuning."""
    states = body.embeddings(**ids, cache_length=cache.get_seq_length() if cache else 0)
    heads = body.config.num_attention_heads
    for place, layer in enumerate(body.encoder.layer):
        own = layer.attention.self
        queried = states[:, :1] if layer is body.encoder.layer[-1] else states
        attention = SelfAttention(own.query, own.key, own.value, own.dropout, heads)
        mixed = attention(queried, states, attention_mask, cache.layers[place] if cache else None)
        states = layer.feed_forward_chunk(layer.attention.output(mixed, queried))
    return states


def _distilbert(
    network: Any,
    attention_mask: Tensor,
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
) -> Tensor:
    states = network.distilbert.embeddings(input_ids, inputs_embeds)
    layers = network.distilbert.transformer.layer
    for layer in layers:
        own = layer.attention
        queried = states[:, :1] if layer is layers[-1] else states
        attention = SelfAttention(own.q_lin, own.k_lin, own.v_lin, own.dropout, own.n_heads)
        mixed = attention(queried, states, attention_mask)
        states = layer.sa_layer_norm(own.out_lin(mixed) + queried)
        states = layer.output_layer_norm(layer.ffn(states) + states)
    return network.classifier(network.dropout(network.pre_classifier(states[:, 0]).relu()))


_BODIES = ("BertModel", "DistilBertModel", "RobertaModel", "XLMRobertaModel")
_FORWARDS: dict[str, Callable[..., Tensor]] = {
    "BertForSequenceClassification": _bert,
    "DistilBertForSequenceClassification": _distilbert,
    "RobertaForSequenceClassification": _roberta,
    "XLMRobertaForSequenceClassification": _roberta,
}
