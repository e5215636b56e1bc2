"""Words in any script, including the scripts that put no spaces between them."""

from collections.abc import Iterable

import regex

_CHINESE_OR_JAPANESE = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc"
_SOUTHEAST_ASIAN = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSPACED = f"[{_CHINESE_OR_JAPANESE}{_SOUTHEAST_ASIAN}]"

# Indic scripts and Thai write vowels as marks. Accents and emoji take marks of no script.
_VOWEL_SIGN = regex.compile(r"(?!\p{Inherited})\p{M}")
_ANY_UNSPACED = regex.compile(_UNSPACED)
_TAKES_NO_SPACE = regex.compile(rf"{_UNSPACED}|[\u3001-\u303f\uff01-\uff20]")
# Thai and Lao write some vowels before their consonant.
_WORD = regex.compile(
    rf"(?:[{_CHINESE_OR_JAPANESE}]\p{{M}}*){{1,2}}"
    rf"|(?:[\u0e40-\u0e44\u0ec0-\u0ec4]?(?=[{_SOUTHEAST_ASIAN}])\X){{1,3}}"
    rf"|(?:(?!{_UNSPACED}).)+"
)


def is_vowel_sign(character: str) -> bool:
    """Whether the character is a part of a word that `str.isalpha` misses."""
    return _VOWEL_SIGN.match(character) is not None


def is_unspaced(text: str) -> bool:
    """Whether any of the text is in a script without spaces between words."""
    return not text.isascii() and _ANY_UNSPACED.search(text) is not None


def split_words(text: str) -> list[str]:
    """Split at spaces, and cut a script that has none into pieces as long as its usual word."""
    if not is_unspaced(text):
        return text.split()
    return [word for phrase in text.split() for word in _WORD.findall(phrase)]


def join_words(words: Iterable[str]) -> str:
    """Join with spaces, except beside a script that has none."""
    parts: list[str] = []
    for word in words:
        if parts and not _TAKES_NO_SPACE.search(parts[-1][-1:] + word[:1]):
            parts.append(" ")
        parts.append(word)
    return "".join(parts)
