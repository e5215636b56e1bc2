"""Code for a model card, with which a saved model gives `predict`'s outputs without fedsyn."""

import json
from pathlib import Path

from fedsyn.models.embedder import HEAD_LAYERS
from fedsyn.models.pipeline import MODULES, Pipeline
from fedsyn.models.prompted import BASE
from fedsyn.models.tokens import KEEPS_ALL, KEEPS_TAIL, MAX_TOKENS, POOLS_AT_END

WITH_TRANSFORMERS = """\
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

model = AutoModelForSequenceClassification.from_pretrained(folder)
config = model.config
"""
WITH_PEFT = f"""\
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

base = AutoModelForSequenceClassification.from_pretrained(f"{{folder}}/{BASE}")
model, config = PeftModel.from_pretrained(base, folder), base.config
"""
WITH_SENTENCE_TRANSFORMERS = f"""\
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoTokenizer

modules = list(SentenceTransformer(folder, device="cpu").eval())
config = AutoConfig.from_pretrained(folder)
split = 1 - config.{HEAD_LAYERS}
encoder, head = torch.nn.Sequential(*modules[:split]), torch.nn.Sequential(*modules[split:])
"""

WINDOWS = """\
tokenizer = AutoTokenizer.from_pretrained(folder)
most = tokenizer.model_max_length


def windows({arguments}):
    inputs = tokenizer({text}, {option}, return_tensors="pt")
"""
SPELLED_END = """\
    in_text = torch.tensor([side is not None for side in inputs.sequence_ids()])
    ids = inputs["input_ids"][0]
    ids[in_text & (ids == tokenizer.eos_token_id)] = tokenizer.unk_token_id
"""
HEAD = """\
    yield dict(inputs)
"""
HEAD_AND_TAIL = """\
    places = torch.arange(inputs["input_ids"].shape[1])
    kept = (places < most - most // 2) | (places >= len(places) - most // 2)
    yield {name: ids[:, kept] for name, ids in inputs.items()}
"""
SPECIAL_TOKENS = """\
    special = inputs.pop("special_tokens_mask")[0]
    fixed, body = special.nonzero()[:, 0], (1 - special).nonzero()[:, 0]
"""
PROMPT = """\
    prompt = len(tokenizer.encode({prompt}, add_special_tokens=False))
    prompt = min(prompt, (most - len(fixed)) // 2)
    fixed, body = torch.cat([fixed, body[:prompt]]), body[prompt:]
"""
CUT_TEXT = f"""\
    body = body[:{MAX_TOKENS}]
    count = max(-(-len(body) // (most - len(fixed))), 1)
    for part in body.tensor_split(count):
        yield {{name: ids[:, torch.cat([fixed, part]).sort()[0]] for name, ids in inputs.items()}}
"""
CUT_PAIR = f"""\
    sides = body.tensor_split((body.diff() > 1).nonzero()[:, 0] + 1)
    sides = sorted((side[:{MAX_TOKENS}] for side in sides), key=len)
    if len(sides) > 1 and len(sides[0]) <= (most - len(fixed)) // 2:
        fixed = torch.cat([fixed, sides.pop(0)])  # A short text is in every window.
    count = max(-(-sum(map(len, sides)) // (most - len(fixed) - len(sides) + 1)), 1)
    for parts in zip(*(side.tensor_split(count) for side in sides)):
        yield {{name: ids[:, torch.cat([fixed, *parts]).sort()[0]] for name, ids in inputs.items()}}
"""

POOLING = """

@torch.no_grad()
def logits_of(text):  # Windows count by their tokens.
    parts = [(window["input_ids"].shape[1], window) for window in windows({text})]
"""
POOLED_LOGITS = """\
    return sum(n * model(**window).logits for n, window in parts) / sum(n for n, _ in parts)
"""
POOLED_EMBEDDINGS = """\
    total = sum(n * encoder(window)["sentence_embedding"] for n, window in parts)
    return head({"sentence_embedding": total / total.norm()})["sentence_embedding"]
"""
LOGITS = """

logits = torch.cat([logits_of(text) for text in texts])
"""


def logits_code(folder: Path, columns: int) -> str:
    """Return code that sets `logits`, with a row for each text, and the model's `config`.

    It reads the names `folder` and `texts`, which are strings or, for two `columns`, pairs. Its
    imports end at the first empty line. A regression's `logits` are in the label's own units.
    """
    if (folder / MODULES).is_file():
        opening, pooling = WITH_SENTENCE_TRANSFORMERS, POOLED_EMBEDDINGS
    else:
        opening = WITH_PEFT if (folder / BASE).is_dir() else WITH_TRANSFORMERS
        pooling = POOLED_LOGITS
    pooling = POOLING.format(text="text" if columns == 1 else "*text") + pooling
    return opening + _windows(folder, columns) + pooling + LOGITS


def _windows(folder: Path, columns: int) -> str:
    saved = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    pipeline = Pipeline.read(str(folder))
    names = ["text"] if columns == 1 else ["first", "second"]
    prompt = pipeline.prompt.lower() if pipeline.lower_case else pipeline.prompt
    sides = [f"{name}.lower()" if pipeline.lower_case else name for name in names]
    text = (f"{_literal(prompt)} + " if prompt else "") + ", ".join(sides)
    if saved.get(KEEPS_ALL):
        option = "return_special_tokens_mask=True"
        repeated = PROMPT.format(prompt=_literal(prompt.rstrip())) if prompt else ""
        rule = SPECIAL_TOKENS + repeated + (CUT_TEXT if columns == 1 else CUT_PAIR)
    elif saved.get(KEEPS_TAIL):
        option, rule = "truncation=False", HEAD_AND_TAIL
    else:
        option, rule = "truncation=True", HEAD
    rule = SPELLED_END + rule if saved.get(POOLS_AT_END) else rule
    return WINDOWS.format(arguments=", ".join(names), text=text, option=option) + rule


def _literal(text: str) -> str:
    """Quote a model's prompt, so that it can end neither the string nor the card's code block."""
    return repr(text).replace("`", r"\x60")
