"""The models that `fedsyn init` picks for the language of a file's texts."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedsyn.data.examples import Text
from fedsyn.data.languages import languages_of
from fedsyn.models.coverage import MULTILINGUAL_CLASSIFIER, MULTILINGUAL_EMBEDDER, quick_coverage
from fedsyn.strategy import DEFAULT_EMBEDDER

CLASSIFIER = "sentence-transformers/all-MiniLM-L6-v2"
GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
MULTILINGUAL_GENERATOR = "Qwen/Qwen2.5-0.5B-Instruct"


@dataclass(frozen=True)
class Models:
    embedder: str = DEFAULT_EMBEDDER
    classifier: str = CLASSIFIER
    generator: str = GENERATOR
    note: str | None = None  # it has figures from the rows, so it must stay out of the config
    languages: tuple[str, ...] = ()  # their English names; there are none for English texts

    @property
    def in_language(self) -> str:
        """The words that follow the kind of text in a prompt, as in "tickets in German"."""
        if len(self.languages) > 1:
            return " in {language}"
        return f" in {self.languages[0]}" if self.languages else ""

    @property
    def prompt_keys(self) -> dict[str, dict[str, list[str]]]:
        """The keys that [prompt] needs beside `in_language`, to draw one of several languages."""
        return {"attributes": {"language": list(self.languages)}} if self.languages[1:] else {}


def models_for(texts: Sequence[Text]) -> Models:
    """The choice needs no tokenizer, so it is the same with and without a network."""
    languages = languages_of(texts)
    if languages is None:
        return Models()
    found = f"are in {' and '.join(languages)}" if languages else "are not all in English"
    note = f"The texts {found}, so the config names multilingual models."
    if coverage := quick_coverage(MULTILINGUAL_EMBEDDER, texts):
        note += f" {coverage}."
        note += f" It cannot read them. {coverage.advice}" * coverage.is_unreadable
    return Models(
        MULTILINGUAL_EMBEDDER,
        MULTILINGUAL_CLASSIFIER,
        MULTILINGUAL_GENERATOR,
        note,
        tuple(languages),
    )
