"""Which language the texts are in, and whether a model can read them."""

import csv
import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from fedsyn import InputError, load_config
from fedsyn.config.schema import PromptConfig
from fedsyn.data.languages import languages_of
from fedsyn.generation.task_prompts import complete_prompt
from fedsyn.models.coverage import MULTILINGUAL_EMBEDDER, measure, quick_coverage
from fedsyn.onboarding import languages
from fedsyn.runs.notes import notes_for_holder, notes_on
from fedsyn.runs.planning import make_plan
from tests import toy
from tests.sentences import ENGLISH, FOREIGN, texts_of
from tests.sites import LABELS

LOCAL = ["strategy.name=local", "rounds=1", "clients.count=2", "clients.steps=1", LABELS]


@pytest.fixture
def models_for(monkeypatch):
    """No tokenizer is within reach."""
    monkeypatch.setattr(languages, "quick_coverage", lambda *_: None)
    return lambda sentences: languages.models_for(texts_of(sentences))


def with_thai(path, every):
    """Toy reviews, of which every n-th is in Thai."""
    rows = list(csv.reader(toy.write_reviews(path, 60, seed=5).read_text().splitlines()))
    for place, row in enumerate(rows[1::every]):
        row[0] = f"{FOREIGN['Thai'][place % 3]} {place}"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize("language", FOREIGN)
def test_other_languages_get_multilingual_models(models_for, language):
    chosen = models_for(FOREIGN[language])
    assert chosen.embedder == MULTILINGUAL_EMBEDDER and language in chosen.note
    assert (chosen.in_language, chosen.prompt_keys) == (f" in {language}", {})


@pytest.mark.parametrize("sentences", [*ENGLISH.values(), ["12", "😂"], []])
def test_english_of_any_kind_keeps_the_english_models(models_for, sentences):
    assert models_for(sentences) == languages.Models()


def test_a_fifth_in_another_language_counts_and_a_stray_row_does_not(models_for):
    mixed = models_for(ENGLISH["tickets"] * 4 + FOREIGN["German"])
    assert mixed.prompt_keys == {"attributes": {"language": ["English", "German"]}}
    assert models_for(ENGLISH["tickets"] * 10 + FOREIGN["Thai"][:1]).note is None


def test_texts_too_short_to_tell_alone_are_identified_together():
    short = ["Passwort vergessen", "Paket weg", "Rechnung falsch", "zu teuer", "sehr gut"]
    assert languages_of(texts_of(short)) == ["German"]


def test_loss_counts_the_letters_that_an_unknown_token_swallows():
    vocabulary = {"[UNK]": 0, "lost": 1, "card": 2, "##s": 3}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.enable_truncation(2)
    coverage = measure("toy", tokenizer, ["lost cards บัตรของฉันหาย 😂!", "card", "42"])
    assert coverage.lost == pytest.approx((13 / 22 + 0) / 2)
    assert coverage.letters_per_token == pytest.approx(13 / 4)


def test_a_tokenizer_is_measured_without_torch(classifier_folder, tmp_path):
    assert quick_coverage(str(tmp_path), [("the film",)]) is None
    script = (
        "import sys; from fedsyn.onboarding.languages import quick_coverage;"
        "print(quick_coverage(sys.argv[1], [('film кино',)]).lost, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, classifier_folder("bert")]
    assert subprocess.check_output(command, text=True).split() == ["0.5", "False"]


def test_a_run_that_cannot_read_its_texts_is_refused_unless_it_has_begun(
    toy_config, run_locally, tmp_path
):
    config = load_config(toy_config, [*LOCAL, f"data.train={with_thai(tmp_path / 'a.csv', 1)}"])
    with pytest.raises(InputError, match=f"cannot read.*100%.*{MULTILINGUAL_EMBEDDER}"):
        make_plan(config)
    assert make_plan(config, begun=run_locally(*LOCAL)).readers


def test_a_note_on_private_rows_goes_to_their_holder_alone(toy_config, tmp_path):
    settings = [*LOCAL, f"data.train={with_thai(tmp_path / 'a.csv', 5)}"]
    plain = make_plan(load_config(toy_config, settings))
    assert "loses 20% of the letters" in json.dumps(notes_on(plain))
    private = make_plan(load_config(toy_config, [*settings, "privacy.noise-multiplier=1"]))
    assert "letters" not in json.dumps(notes_on(private))
    assert "of the letters" in json.dumps(notes_for_holder(private))


def test_the_default_prompt_follows_the_test_rows_and_not_the_private_ones(toy_config, tmp_path):
    def task(key):
        file = with_thai(tmp_path / "a.csv", 5)
        return make_plan(load_config(toy_config, [*LOCAL, f"data.{key}={file}"])).task

    english = complete_prompt(PromptConfig(), task("train"))
    assert '"The' in english.openings and not english.attributes
    mixed = complete_prompt(PromptConfig(), with_test := task("test"))
    assert mixed.openings == ['"'] and mixed.attributes == {"data-language": ["English", "Thai"]}
    for stored in (english, mixed):
        assert complete_prompt(PromptConfig(), with_test, stored) == stored


@pytest.mark.full
def test_real_tokenizers_differ_as_the_thresholds_assume():
    english = languages.Models().embedder
    for language, sentences in FOREIGN.items():
        ours, theirs = (
            quick_coverage(m, texts_of(sentences)) for m in (english, MULTILINGUAL_EMBEDDER)
        )
        assert ours.is_poor and not theirs.is_poor, language
        assert ours.is_unreadable == (language in ("Chinese", "Korean", "Thai")), language
