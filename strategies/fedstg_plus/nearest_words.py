"""The words of a model's vocabulary, and their nearest neighbours in its embedding matrix."""

from collections.abc import Sequence
from typing import Any

import regex
import torch
import torch.nn.functional as F

from fedsyn import Classifier, fast_arithmetic, is_unspaced

MIN_LETTERS = 3
WORDS_AT_ONCE = 256
LETTERS = regex.compile(r"\p{L}(?:\p{L}|(?!\p{Inherited})\p{M})*")  # with their vowel signs


@torch.no_grad()
def nearest_words(words: Sequence[str], model: Classifier, count: int) -> dict[str, list[str]]:
    """Find each word's `count` nearest by cosine, in order. Only one-token words take part."""
    tokenizer, table = model.tokenizer, model.network.get_input_embeddings().weight
    entries = _entries(tokenizer)
    spaced = _ids(sorted(entry.strip() for entry, _ in entries), tokenizer)
    ids = _ids([word for word in words if not is_unspaced(word)], tokenizer)
    known = {id: word for word, id in spaced.items()}
    if any(map(is_unspaced, words)):  # their words follow no space, and may be one character
        unspaced = {own: id for own, id in entries if is_unspaced(own) and LETTERS.fullmatch(own)}
        known = {id: word for id, word in known.items() if word not in unspaced}
        known |= {id: word for word, id in unspaced.items()}
        ids |= {word: unspaced[word] for word in words if word in unspaced}
    names, place_of = list(known.values()), {id: place for place, id in enumerate(known)}
    asked = {word: place_of[id] for word, id in ids.items() if id in known}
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


def vocabulary(model: Classifier, count: int) -> list[str]:
    """Return up to `count` one-token words. Tokenizers number the commonest first."""
    ids = _ids([entry.strip() for entry, _ in _entries(model.tokenizer)], model.tokenizer)
    return list({ids[word]: word for word in sorted(ids, key=ids.__getitem__)}.values())[:count]


def _entries(tokenizer: Any) -> list[tuple[str, int]]:
    tokens = tokenizer.get_vocab().items()
    return sorted((tokenizer.convert_tokens_to_string([token]), id) for token, id in tokens)


def _ids(words: Sequence[str], tokenizer: Any) -> dict[str, int]:
    """Return the ids of the words that are one token after a space, as no word piece is."""
    words = [word for word in words if LETTERS.fullmatch(word) and len(word) >= MIN_LETTERS]
    spaced = [f" {word}" for word in words]
    encoded = tokenizer(spaced, add_special_tokens=False)["input_ids"] if words else []
    return {
        word: ids[0]
        for word, ids in zip(words, encoded, strict=True)
        if len(ids) == 1 and ids[0] != tokenizer.unk_token_id
    }
