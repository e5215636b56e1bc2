"""Generating and recombining texts in scripts without spaces, or with vowels as marks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import Classifier, join_words, split_words
from fedsyn.config.schema import GeneratorConfig, TrainingConfig
from fedsyn.generation.backend import Completion
from fedsyn.generation.generator import Generator
from fedsyn.generation.prompts import Prompts
from strategies.fedstg_plus.augment import splices, swapped, with_words, words_of
from strategies.fedstg_plus.nearest_words import nearest_words
from tests import toy
from tests.sentences import FOREIGN, texts_of

UNSPACED = ["Chinese", "Japanese", "Thai"]


@given(st.text("ab é.—“”😂\ufe0fя \t\n"))
def test_spaced_text_is_split_and_joined_at_spaces(text):
    assert split_words(text) == text.split()
    assert join_words(text.split()) == " ".join(text.split())


@pytest.mark.parametrize("language", UNSPACED)
def test_a_splice_is_made_of_parts_of_sentences(language):
    sentences = FOREIGN[language]
    assert [join_words(split_words(own)) for own in sentences] == sentences
    made = [own for (own,) in splices(texts_of(sentences), 200, np.random.default_rng(0))]
    assert len(set(made)) > 100 and not any(" " in own for own in made)


def test_a_vowel_sign_stays_with_its_consonant():
    assert split_words("เข้าสู่ระบบ") == ["เข้าสู่", "ระบ", "บ"]
    assert words_of([("मेरा बिल",)]) == ["बिल", "मेरा"]


def test_a_label_is_put_inside_a_sentence():
    random = np.random.default_rng(0)
    made = {with_words(("包裹没到",), ["配送"], random)[0] for _ in range(100)}
    assert made == {"包裹没到", "配送包裹没到", "包裹配送没到", "包裹没到配送"}


def test_the_longest_known_word_is_swapped(tmp_path, cpu):
    folder = toy.save_classifier(tmp_path, "bert", ["包裹", "包", "账单", "film"])
    model = Classifier.pretrained(str(folder), list("ab"), 16, cpu, 0, TrainingConfig())
    neighbours = nearest_words(words_of([text := ("我的包裹没到。",)]), model, 3)
    assert set(neighbours) == {"包裹", "包"} and set(neighbours["包裹"]) == {"包", "账单", "film"}
    neighbours = {"包裹": ["账单"], "包": ["袋"]}
    assert swapped(text, neighbours, 1.0, np.random.default_rng(0)) == ("我的账单没到。",)


def test_the_filters_know_other_scripts():
    kept = {
        "ดี": "ดี",
        "ดู": "ดู",
        "「包裹没到」": "包裹没到",
        "„Zu teuer“": "Zu teuer",
        "太贵\ufffd": "太贵",
    }
    lines = [
        *kept,
        "包裹没到。",
        "例子如下\uff1a",
        "作为一个AI我不能",
        "Als KI kann ich das nicht.",
    ]

    class Reciting:
        def complete(self, chats, seed, advance):
            return [Completion(line, [], [], 0.0) for line in lines]

    prompts = Prompts("", "{label}", ["a"], {}, [""], [])
    generator = Generator(Reciting(), prompts, GeneratorConfig(max_replaced=0))
    written = generator.write(len(lines), seed=0, known=[])
    assert [sample.text[0] for sample in written] == list(kept.values())
