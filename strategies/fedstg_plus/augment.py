"""Text augmentation. Scoring a text costs far less than generating one."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import regex

from fedsyn import Text, is_unspaced, join_words, split_words

SPAN_WORDS = (1, 6)
KEPT_WORDS = 0.8
FREQUENCY_EXPONENT = 0.7
# A word has the vowel signs of Thai and Indic scripts, which the \w of `re` leaves out.
WORD = regex.compile(r"(?:[\p{L}\p{N}_]|(?!\p{Inherited})\p{M})+")
LONGEST_WORD = 8  # in characters, where no space shows a word's end


def splices(texts: Sequence[Text], count: int, random: np.random.Generator) -> list[Text]:
    """Recombine one or two spans of the texts into each new one, which has no label.

    A span lies around a word, and rarer words are more likely to be drawn.
    """
    words = [[split_words(sentence) or [""] for sentence in text] for text in texts]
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
        return tuple(join_words(word for row in rows for word in span(row, side)) for side in sides)

    return [splice() for _ in range(count)]


def words_of(texts: Sequence[Text]) -> list[str]:
    """Where a script has no spaces, any short stretch may be a word."""
    runs = {run for text in texts for sentence in text for run in WORD.findall(sentence)}
    unspaced = set(filter(is_unspaced, runs))
    stretches = {own for run in unspaced for at in range(len(run)) for own in _starts(run[at:])}
    return sorted(runs - unspaced | stretches)


def swapped(
    text: Text, neighbours: Mapping[str, list[str]], share: float, random: np.random.Generator
) -> Text:
    """Replace each word, with probability `share`, by one of its `neighbours` throughout."""
    runs = {run: _segments(run, neighbours) for own in text for run in WORD.findall(own)}
    new = {
        word: neighbours[word][random.integers(len(neighbours[word]))]
        for word in sorted({word for words in runs.values() for word in words})
        if neighbours.get(word) and random.random() < share
    }
    changed = {run: "".join(new.get(word, word) for word in words) for run, words in runs.items()}
    return tuple(WORD.sub(lambda found: changed[found[0]], own) for own in text)


def with_words(text: Text, words: Sequence[str], random: np.random.Generator) -> Text:
    """Insert most of `words` at random places in the first sentence."""
    first = split_words(text[0])
    for word in (word for word in words if random.random() < KEPT_WORDS):
        first.insert(int(random.integers(len(first) + 1)), word)
    return join_words(first), *text[1:]


def _segments(run: str, known: Mapping[str, list[str]]) -> list[str]:
    """Split a run of letters without spaces by maximal matching: the longest known word first."""
    if not is_unspaced(run):
        return [run]
    words = []
    while run:
        words.append(next(filter(known.__contains__, _starts(run)), run[0]))
        run = run[len(words[-1]) :]
    return words


def _starts(run: str) -> Iterator[str]:
    return (run[:length] for length in range(min(len(run), LONGEST_WORD), 0, -1))


def _bare(word: str) -> str:
    return "".join(WORD.findall(word.lower()))
