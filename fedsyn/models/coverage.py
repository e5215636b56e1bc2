"""How well a model's tokenizer covers a sample of texts. Importing this does not import torch."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedsyn.data.examples import Text
from fedsyn.data.languages import sample_of
from fedsyn.utils.errors import InputError
from fedsyn.utils.words import is_vowel_sign

MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-mpnet-base-v2"
MULTILINGUAL_CLASSIFIER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

UNREADABLE, MUCH_LOST = 1 / 3, 0.05  # fractions of a text's letters
# Letters per token. An English model has 4 on English, 2.6 on German and 1 on Russian.
FRAGMENTED, SPELLED_OUT = 2.9, 1.5
MULTILINGUAL_VOCABULARY = 100_000  # with this many tokens, another model would split no less
SYLLABLE_LETTERS = 4  # a Chinese, Japanese or Korean character counts as this many letters
FOREIGN_LETTERS = 0.003  # German has about five times this fraction of letters beyond ASCII
HUB_SECONDS = 3


@dataclass(frozen=True)
class Coverage:
    model: str
    lost: float  # the mean fraction of a text's letters that no known token covers
    letters_per_token: float  # among the letters that are covered
    vocabulary: int

    @property
    def is_unreadable(self) -> bool:
        return self.lost >= UNREADABLE

    @property
    def is_poor(self) -> bool:
        least = SPELLED_OUT if self.vocabulary >= MULTILINGUAL_VOCABULARY else FRAGMENTED
        return self.lost >= MUCH_LOST or self.letters_per_token < least

    @property
    def advice(self) -> str:
        if "multilingual" in Path(self.model).name:
            return "Choose a model that was trained on their language."
        return f"Choose a multilingual model, such as {MULTILINGUAL_EMBEDDER}."

    def __str__(self) -> str:
        return (
            f"{self.model} loses {self.lost:.0%} of the letters as unknown, and has "
            f"{self.letters_per_token:.1f} letters to a token"
        )


def measure(model: str, tokenizer: Any, sentences: Sequence[str]) -> Coverage:
    """Measure a `tokenizers.Tokenizer`, whose truncation and padding this switches off.

    It counts letters and not tokens, since one unknown token can swallow a whole Thai phrase.
    """
    tokenizer.no_truncation()
    tokenizer.no_padding()
    names = (getattr(tokenizer.model, "unk_token", None), "<unk>", "[UNK]")
    unknown = {tokenizer.token_to_id(name) for name in names if name}
    lost, letters, tokens = [], 0, 0
    for sentence in sentences:
        weights = np.array(list(map(_letters_in, sentence)), dtype=np.int64)
        if not weights.any():
            continue
        encoded = tokenizer.encode(sentence, add_special_tokens=False)
        is_covered = np.zeros(len(sentence), dtype=bool)
        for id, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
            # SentencePiece's mark of a word's start has the offsets of the letter that follows.
            is_known = id not in unknown and tokenizer.id_to_token(id) != "▁"
            if is_known and weights[start:end].any():
                is_covered[start:end] = True
                tokens += 1
        letters += int(weights[is_covered].sum())
        lost.append(weights[~is_covered].sum() / weights.sum())
    return Coverage(
        model, float(np.mean(lost or [0])), letters / max(tokens, 1), tokenizer.get_vocab_size()
    )


def coverages(models: Iterable[str], texts: Sequence[Text]) -> list[Coverage]:
    """Measure the tokenizers as a run opens them. One that reports no offsets is left out."""
    from fedsyn.models.hub import measuring_tokenizer  # transformers is slow to import

    sentences = sample_of(texts)
    if not any(map(str.isalpha, "".join(sentences))):
        return []
    opened = {name: measuring_tokenizer(name) for name in dict.fromkeys(models)}
    fast = {name: getattr(own, "backend_tokenizer", None) for name, own in opened.items()}
    return [measure(name, own, sentences) for name, own in fast.items() if own]


def poor_coverages(models: Iterable[str], texts: Sequence[Text]) -> list[Coverage]:
    """Every pretrained model knows the English alphabet, so texts in it open no tokenizer."""
    letters = list(filter(str.isalpha, "".join(sample_of(texts))))
    if sum(not letter.isascii() for letter in letters) <= FOREIGN_LETTERS * len(letters):
        return []
    return [coverage for coverage in coverages(models, texts) if coverage.is_poor]


def check_readable(models: Iterable[str], texts: Sequence[Text]) -> None:
    for coverage in poor_coverages(models, texts):
        if coverage.is_unreadable:
            raise InputError(
                f"The model {coverage.model!r} cannot read these texts: its tokenizer loses "
                f"{coverage.lost:.0%} of their letters as unknown. {coverage.advice}"
            )


def quick_coverage(model: str, texts: Sequence[Text]) -> Coverage | None:
    """Measure a model's tokenizer.json without transformers. Return None if it is out of reach."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(_tokenizer_file(model))
    except Exception:  # tokenizers raises no narrower class
        return None
    return measure(model, tokenizer, sample_of(texts))


def _tokenizer_file(model: str, file: str = "tokenizer.json") -> str:
    import huggingface_hub as hub

    if Path(model).is_dir():
        return str(Path(model, file))
    if isinstance(cached := hub.try_to_load_from_cache(model, file), str):
        return cached
    # Without a network this fails at once, where a download would retry for half a minute.
    hub.get_hf_file_metadata(hub.hf_hub_url(model, file), timeout=HUB_SECONDS)
    return hub.hf_hub_download(model, file)


def _letters_in(character: str) -> int:
    if not character.isalpha():
        return is_vowel_sign(character)
    return SYLLABLE_LETTERS if unicodedata.east_asian_width(character) == "W" else 1
