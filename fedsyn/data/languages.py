"""Identifying the languages of a set of texts, from a bounded sample."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import regex

from fedsyn.data.examples import Text
from fedsyn.utils.seeds import random_stream

SAMPLED_TEXTS, SAMPLED_CHARACTERS = 500, 400
COMMON = 0.1  # a language counts from this fraction of the texts
CONFIDENT = 0.35
GROUP = 8  # texts too short to be identified alone are identified this many at a time
ENGLISH, UNKNOWN = "en", "und"
# English slang is often taken for Nigerian Pidgin, jargon for Latin, and markup for no language.
_TAKEN_FOR_ENGLISH = {"pcm", "la", "zxx"}
_VARIETIES = {"wuu": "zh", "yue": "zh", "ary": "ar", "arz": "ar", "nn": "no"}
_NO_LANGUAGE = regex.compile(r"https?://\S+|@[A-Za-z0-9_]+|[\p{S}\p{Cs}\ufe0f\u200d]")
_NOT_LATIN = regex.compile(r"(?!\p{Latin})\p{L}")
NAMES = {
    **{"af": "Afrikaans", "am": "Amharic", "ar": "Arabic", "az": "Azerbaijani"},
    **{"be": "Belarusian", "bg": "Bulgarian", "bn": "Bengali", "bs": "Bosnian", "ca": "Catalan"},
    **{"cs": "Czech", "cy": "Welsh", "da": "Danish", "de": "German", "el": "Greek"},
    **{"en": "English", "es": "Spanish", "et": "Estonian", "eu": "Basque", "fa": "Persian"},
    **{"fi": "Finnish", "fr": "French", "ga": "Irish", "gl": "Galician", "gu": "Gujarati"},
    **{"ha": "Hausa", "he": "Hebrew", "hi": "Hindi", "hr": "Croatian", "hu": "Hungarian"},
    **{"hy": "Armenian", "id": "Indonesian", "is": "Icelandic", "it": "Italian"},
    **{"ja": "Japanese", "ka": "Georgian", "kk": "Kazakh", "km": "Khmer", "kn": "Kannada"},
    **{"ko": "Korean", "lo": "Lao", "lt": "Lithuanian", "lv": "Latvian", "mk": "Macedonian"},
    **{"ml": "Malayalam", "mn": "Mongolian", "mr": "Marathi", "ms": "Malay", "my": "Burmese"},
    **{"ne": "Nepali", "nl": "Dutch", "no": "Norwegian", "pa": "Punjabi", "pl": "Polish"},
    **{"pt": "Portuguese", "ro": "Romanian", "ru": "Russian", "si": "Sinhala", "sk": "Slovak"},
    **{"sl": "Slovenian", "sq": "Albanian", "sr": "Serbian", "sv": "Swedish", "sw": "Swahili"},
    **{"ta": "Tamil", "te": "Telugu", "th": "Thai", "tl": "Tagalog", "tr": "Turkish"},
    **{"uk": "Ukrainian", "ur": "Urdu", "uz": "Uzbek", "vi": "Vietnamese", "yo": "Yoruba"},
    **{"zh": "Chinese", "zu": "Zulu"},
}


def sample_of(texts: Sequence[Text]) -> list[str]:
    """Return the beginnings of some texts. No setting changes which, so none can probe a row."""
    rows = random_stream(0, "language").permutation(len(texts))[:SAMPLED_TEXTS]
    return [sentence[:SAMPLED_CHARACTERS] for row in rows for sentence in texts[row]]


def languages_of(texts: Sequence[Text]) -> list[str] | None:
    """Name the common languages, the commonest first. Return None if the texts are English.

    The list is empty if they are not English, but no language can be named.
    """
    # NFKC turns the styled letters of social media into plain ones.
    plain = (_NO_LANGUAGE.sub(" ", unicodedata.normalize("NFKC", own)) for own in sample_of(texts))
    sentences = [own for own in plain if any(map(str.isalpha, own))]
    groups = [" ".join(sentences[at : at + GROUP]) for at in range(0, len(sentences), GROUP)]
    # A group's verdict hides a minority, and rests on fewer draws, so most groups must agree.
    for parts, enough in ((sentences, COMMON), (groups, 0.5)):
        counts = Counter(filter(None, map(_identify, parts)))
        if parts and counts.total() - counts[ENGLISH] >= enough * len(parts):
            common = [code for code, n in counts.most_common() if n >= COMMON * counts.total()]
            names = [NAMES[code] for code in common if code in NAMES]
            return names if names != [NAMES[ENGLISH]] else []
    return None


def _identify(sentence: str) -> str | None:
    """Return the language's ISO 639 code, or None if the sentence may be in any."""
    code, probability = _identifier().classify(sentence)
    is_latin = 2 * len(_NOT_LATIN.findall(sentence)) <= sum(map(str.isalpha, sentence))
    code = ENGLISH if code in _TAKEN_FOR_ENGLISH else _VARIETIES.get(code, code)
    if probability >= CONFIDENT and (is_latin or code != ENGLISH):
        return code
    return None if is_latin else UNKNOWN


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
