"""Text augmentation. Scoring a text costs far less than generating one."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fedsyn import Text

SPAN_WORDS = (1, 6)
KEPT_WORDS = 0.8
FREQUENCY_EXPONENT = 0.7
WORD = re.compile(r"\w+")


def splices(texts: Sequence[Text], count: int, random: np.random.Generator) -> list[Text]:
    """Recombine one or two spans of the texts into each new one, which has no label.

    A span lies around a word, and rarer words are more likely to be drawn.
    """
    words = [[sentence.split() or [""] for sentence in text] for text in texts]
    counts = Counter(_bare(word) for text in words for sentence in text for word in sentence)
    weights = [
        [
            np.cumsum([counts[_bare(word)] ** -FREQUENCY_EXPONENT for word in sentence])
            for sentence in text
        ]
        for text in words
    ]
    of_rows = np.cumsum([sum(sentence[-1] for sentence in text) for text in weights])

    def draw(cumulative: np.ndarray) -> int:
        return int(cumulative.searchsorted(random.random() * cumulative[-1]))

    def span(row: int, side: int) -> list[str]:
        sentence, length = words[row][side], int(random.integers(*SPAN_WORDS, endpoint=True))
        start = draw(weights[row][side]) - int(random.integers(length))
        return sentence[max(min(start, len(sentence) - length), 0) :][:length]

    def splice() -> Text:
        # Both sides of a pair draw on the same rows, so that some remain related.
        rows = [draw(of_rows) for _ in range(random.integers(1, 3))]
        sides = range(len(texts[0]))
        return tuple(" ".join(word for row in rows for word in span(row, side)) for side in sides)

    return [splice() for _ in range(count)]


def words_of(texts: Sequence[Text]) -> list[str]:
    return sorted({word for text in texts for sentence in text for word in WORD.findall(sentence)})


def swapped(
    text: Text, neighbours: Mapping[str, list[str]], share: float, random: np.random.Generator
) -> Text:
    """Replace each word, with probability `share`, by one of its `neighbours` throughout."""
    new = {
        word: neighbours[word][random.integers(len(neighbours[word]))]
        for word in words_of([text])
        if neighbours.get(word) and random.random() < share
    }
    return tuple(WORD.sub(lambda found: new.get(found[0], found[0]), own) for own in text)


def with_words(text: Text, words: Sequence[str], random: np.random.Generator) -> Text:
    """Insert most of `words` at random places in the first sentence."""
    first = text[0].split()
    for word in (word for word in words if random.random() < KEPT_WORDS):
        first.insert(int(random.integers(len(first) + 1)), word)
    return " ".join(first), *text[1:]


def _bare(word: str) -> str:
    return "".join(WORD.findall(word.lower()))
