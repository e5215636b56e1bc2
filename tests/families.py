"""Tiny random models of the families beyond BERT, each laid out as its published ones are."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests import toy

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
DECODER = {"num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": True}
DEBERTA = {
    "relative_attention": True,
    "position_buckets": 16,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pooler_hidden_size": 16,
}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_layerdrop": 0.5}
OPTIONS = {
    "modernbert": {"local_attention": 4, "cls_token_id": 0, "sep_token_id": 2},
    "mpnet": {},
    "albert": {"embedding_size": 8},
    "deberta-v2": DEBERTA,
    "llama": DECODER | {"attention_dropout": 0},  # Some published configs have an integer.
    "qwen2": DECODER,
    "qwen3": DECODER,
    "gemma3_text": DECODER,
    "falcon": {},
    "t5": {"d_kv": 8, "d_ff": 32, "decoder_start_token_id": 1},
    "bart": BART | {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
}


def config_of(family, **options):
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    shape |= {"num_hidden_layers": 2, "vocab_size": 48, "initializer_range": 0.2}
    shape |= {} if family == "t5" else {"max_position_embeddings": 64}
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(family, **shape | ids | OPTIONS[family] | options)


def save_model(folder, family, **options):
    """As SentencePiece does, its tokenizer has the special tokens among its ordinary pieces."""
    pieces = [(piece, -1.0) for piece in [*SPECIAL, *toy.VOCABULARY]]
    core = Tokenizer(models.Unigram(pieces, unk_id=3))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokens = {"eos_token": "</s>", "unk_token": "<unk>"}
    if "head_dim" not in OPTIONS[family]:  # A decoder's tokenizer adds no tokens, and cannot pad.
        tokens["pad_token"] = "<pad>"
        core.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>",
            pair="<s> $A </s> $B </s>",
            special_tokens=[("<s>", 0), ("</s>", 2)],
        )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config_of(family, **options)).save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **tokens)
    if family == "qwen2":  # transformers opens no other kind for it
        letters = {piece: n for n, piece in enumerate([*SPECIAL, "Ġ", *string.ascii_lowercase])}
        tokenizer = transformers.Qwen2Tokenizer(letters, [], pad_token="<pad>", **tokens)
    tokenizer.save_pretrained(folder)
    return str(folder)
