"""The nearest neighbours of words in a model's embedding matrix."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fedsyn import Classifier, fast_arithmetic

MIN_LETTERS = 3
WORDS_AT_ONCE = 256


@torch.no_grad()
def nearest_words(words: Sequence[str], model: Classifier, count: int) -> dict[str, list[str]]:
    """Find each word's `count` nearest by cosine, in order. Only one-token words take part."""
    tokenizer, table = model.tokenizer, model.network.get_input_embeddings().weight
    entries = [tokenizer.convert_tokens_to_string([token]) for token in tokenizer.get_vocab()]
    known = {id: word for word, id in _ids(sorted(map(str.strip, entries)), tokenizer).items()}
    names, place_of = list(known.values()), {id: place for place, id in enumerate(known)}
    asked = {word: place_of[id] for word, id in _ids(words, tokenizer).items() if id in known}
    if not asked:
        return {}
    nearest = []
    with fast_arithmetic(table.device):
        vectors = table[list(known)].float()
        vectors = F.normalize(vectors - vectors.mean(0))
        for places in torch.tensor(list(asked.values()), device=table.device).split(WORDS_AT_ONCE):
            cosines = (vectors[places] @ vectors.T).scatter(1, places[:, None], -torch.inf)
            nearest += cosines.topk(min(count, len(names) - 1)).indices.tolist()
    return {word: [names[i] for i in own] for word, own in zip(asked, nearest, strict=True)}


def _ids(words: Sequence[str], tokenizer: Any) -> dict[str, int]:
    """Return the ids of the words that are one token after a space, as no word piece is."""
    words = [word for word in words if word.isalpha() and len(word) >= MIN_LETTERS]
    spaced = [f" {word}" for word in words]
    encoded = tokenizer(spaced, add_special_tokens=False)["input_ids"] if words else []
    return {
        word: ids[0]
        for word, ids in zip(words, encoded, strict=True)
        if len(ids) == 1 and ids[0] != tokenizer.unk_token_id
    }
