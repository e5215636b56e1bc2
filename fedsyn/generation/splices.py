"""Many texts from few: scoring a text costs far less than generating one."""

from collections.abc import Sequence

import numpy as np

from fedsyn.data.examples import Text

SPAN_WORDS = (2, 12)


def splices(texts: Sequence[Text], count: int, random: np.random.Generator) -> list[Text]:
    """Each is one or two spans of the texts. They have no label: only a model can give one."""
    words = [[sentence.split() for sentence in text] for text in texts]

    def span(sentence: list[str]) -> list[str]:
        length = int(random.integers(SPAN_WORDS[0], SPAN_WORDS[1] + 1))
        start = random.integers(max(len(sentence) - length, 0) + 1)
        return sentence[start : start + length]

    def splice() -> Text:
        # Both sides of a pair draw on the same sources, so that some remain related.
        sources = [words[row] for row in random.integers(len(words), size=random.integers(1, 3))]
        sides = zip(*sources, strict=True)
        return tuple(" ".join(word for own in side for word in span(own)) for side in sides)

    return [splice() for _ in range(count)]


def jumbles(texts: Sequence[Text], count: int, random: np.random.Generator) -> list[Text]:
    """As long as those texts, and made of their distinct words, drawn at random."""
    words = sorted({word for text in texts for sentence in text for word in sentence.split()})

    def like(sentence: str) -> str:
        return " ".join(words[i] for i in random.integers(len(words), size=len(sentence.split())))

    return [tuple(map(like, texts[row])) for row in random.integers(len(texts), size=count)]
