"""Prompt tuning and prefix tuning as in peft, but with per-example gradients.

peft embeds a soft prompt once for the whole batch, so DP-SGD could not clip each example.
"""

from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

BASE = "base"  # This subfolder of a saved adapter holds its base model.
# Keys and values are far larger than a head's weights, and their gradients far smaller. They are
# stored divided by this gain, so that they can use the head's learning rate and clipping norm.
PREFIX_GAIN = 16.0


class Prompted(nn.Module):
    """Prepends learnt embeddings to a text or, if `deep`, keys and values in every layer."""

    def __init__(self, base: Any, length: int, deep: bool) -> None:
        super().__init__()
        self.base, self.config, self.deep = base, base.config, deep
        layers = 2 * self.config.num_hidden_layers if deep else 1
        self.vectors = nn.Embedding(length, layers * self.config.hidden_size)
        self.gain = PREFIX_GAIN if deep else 1.0
        if deep:  # PyTorch's N(0, 1) would drown the real keys and values.
            nn.init.normal_(self.vectors.weight, std=0.1 / self.gain)

    def get_input_embeddings(self) -> nn.Module:
        return self.base.get_input_embeddings()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **others: Any) -> Any:
        return self.base(**self.base_inputs(input_ids, attention_mask, **others))

    def base_inputs(
        self, input_ids: Tensor, attention_mask: Tensor, **others: Any
    ) -> dict[str, Any]:
        rows, length = len(input_ids), self.vectors.num_embeddings
        places = torch.arange(length, device=input_ids.device).repeat(rows, 1)
        vectors = self.gain * self.vectors(places)
        mask = F.pad(attention_mask, (length, 0), value=1)
        if self.deep:
            shape = (2 * self.config.num_hidden_layers, self.config.num_attention_heads, -1)
            by_layer = vectors.unflatten(2, shape).permute(2, 0, 3, 1, 4).split(2)
            cache = transformers.DynamicCache(by_layer)
            return {"input_ids": input_ids, "attention_mask": mask, "cache": cache, **others}
        embedded = torch.cat([vectors, self.get_input_embeddings()(input_ids)], dim=1)
        segments = {name: F.pad(ids, (length, 0)) for name, ids in others.items()}
        return {"inputs_embeds": embedded, "attention_mask": mask, **segments}

    def save_as_adapter(self, plain_base: Any, draft: Path, folder: Path) -> None:
        """Write peft's files to `draft`, which will be renamed to `folder`."""
        plain_base.save_pretrained(draft / BASE)
        kind = peft.PrefixTuningConfig if self.deep else peft.PromptTuningConfig
        settings = kind(
            task_type="SEQ_CLS",
            num_virtual_tokens=self.vectors.num_embeddings,
            token_dim=self.config.hidden_size,  # peft does not know DistilBERT's names for these.
            num_layers=self.config.num_hidden_layers,
            num_attention_heads=self.config.num_attention_heads,
        )
        adapter = peft.get_peft_model(plain_base, settings)
        embedding = adapter.prompt_encoder["default"].embedding
        embedding.weight.data = self.gain * self.vectors.weight.data
        adapter.peft_config["default"].base_model_name_or_path = str(folder.absolute() / BASE)
        adapter.save_pretrained(draft, save_embedding_layers=False)


def as_bert(distilbert: Any) -> Any:
    """Convert it to an equivalent BERT, since transformers' DistilBERT takes no KV cache.

    It has no segment embeddings, and BERT's pooler stands in for the first layer of its head.
    """
    old = distilbert.config
    config = transformers.BertConfig(
        vocab_size=old.vocab_size,
        hidden_size=old.dim,
        num_hidden_layers=old.n_layers,
        num_attention_heads=old.n_heads,
        intermediate_size=old.hidden_dim,
        hidden_act=old.activation,
        hidden_dropout_prob=old.dropout,
        attention_probs_dropout_prob=old.attention_dropout,
        classifier_dropout=old.seq_classif_dropout,
        max_position_embeddings=old.max_position_embeddings,
        type_vocab_size=2,
        pad_token_id=old.pad_token_id,
        id2label=old.id2label,
        label2id=old.label2id,
        problem_type=old.problem_type,
    )
    bert = transformers.BertForSequenceClassification(config)
    weights = {"bert.embeddings.token_type_embeddings.weight": torch.zeros(2, old.dim)}
    for name, tensor in distilbert.state_dict().items():
        for theirs, ours in _BERT_NAMES.items():
            name = name.replace(theirs, ours)
        weights[name] = tensor
    bert.load_state_dict(weights)
    return bert


_BERT_NAMES = {
    "distilbert.": "bert.",
    "transformer.": "encoder.",
    "q_lin": "self.query",
    "k_lin": "self.key",
    "v_lin": "self.value",
    "out_lin": "output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    "ffn.lin1": "intermediate.dense",
    "ffn.lin2": "output.dense",
    "output_layer_norm": "output.LayerNorm",
    "pre_classifier": "bert.pooler.dense",
}
