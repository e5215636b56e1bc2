"""The generated reference explains every key that a user may write."""

import re

import pytest

from fedsyn import load_config
from fedsyn.config.tables import dotted
from fedsyn.onboarding.reference import reference
from fedsyn.strategy import builtin_strategies, find_strategy


def listed():
    """Map each listed key, with its table, to its text."""
    entries = {}
    for section in reference().split("\n## ")[1:]:
        tables = re.findall(r"\[(.+?)\]", section.partition("\n")[0])
        for key, text in re.findall(r"(?m)^- `(.+?)`(?: \(.*?\))?: (.*)", section):
            names = [key] if "." in key or not tables else [f"{table}.{key}" for table in tables]
            entries |= dict.fromkeys(names, text)
    return entries


def is_sentence(text):
    """A rough check, which catches the short fragments that docstrings tend to become."""
    first = re.split(r"(?<=\.) ", text)[0]
    is_fragment = len(first.split()) < 4 or re.match(r"(Of|Per|Likewise|Unset|Whether)\b", first)
    return bool(re.fullmatch(r"([A-Z`]|vLLM).*\.\**", text)) and not is_fragment


@pytest.mark.parametrize("text", ["", "K.", "Of the Dirichlet draws.", "Each way. Fix it first."])
def test_a_fragment_is_not_taken_for_a_sentence(text):
    assert not is_sentence(text)


def test_every_listed_key_is_explained_by_a_sentence():
    assert {key: text for key, text in listed().items() if not is_sentence(text)} == {}


def test_every_key_is_listed_unless_it_is_left_to_the_strategies():
    config = load_config("cpu/paper-sst2", ["privacy.epsilon=1", "audit.guesses=1"])
    tables = config.model_dump(by_alias=True, exclude={"strategy"})
    keys = {".".join(key.split(".")[:2]) for key, _ in dotted(tables)}
    for name in builtin_strategies():
        fields = find_strategy(name).settings_class.model_fields.values()
        keys |= {f"strategy.{name}.{field.alias}" for field in fields}
    assert keys <= listed().keys()
