from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from safetensors.torch import load_file

from fedsyn import RunError, Server, SquaredError
from fedsyn.models.classifier import Classifier
from fedsyn.training.objectives import balanced_mean
from strategies.fedstg_plus import FedSTGPlus, FedSTGPlusSettings, scaled
from strategies.fedstg_plus.augment import splices, swapped
from strategies.fedstg_plus.nearest_words import nearest_words, vocabulary
from tests import sites, toy

PLUS = [
    "strategy.name=fedstg-plus",
    "strategy.fedstg-plus.splices=200",
    "strategy.fedstg-plus.final-splices=400",
]
LONGER = "strategy.fedstg-plus.passes=6"  # the toy global model starts from random weights


def centred(logits, neutral):
    return scaled(logits - neutral.mean(0))


def test_a_balanced_mean_counts_each_label_that_occurs_alike():
    logits = torch.tensor([[1.0, 0], [3, 0], [2, 0], [10, 4]])
    assert balanced_mean(logits, torch.tensor([0, 0, 0, 2])).tolist() == [6, 2]


def test_centring_ignores_priors_scale_and_clients_that_say_nothing():
    torch.manual_seed(0)
    logits, neutral, prior = torch.randn(9, 3), torch.randn(5, 3), torch.tensor([9.0, -4, 0])
    found = centred(0.1 * logits + 0.9 * prior, 0.1 * neutral + 0.9 * prior)
    torch.testing.assert_close(found, centred(logits, neutral), atol=1e-4, rtol=0)
    assert torch.equal(found.argmax(1), (logits - neutral.mean(0)).argmax(1))
    assert found.square().mean() == pytest.approx(1)


def test_the_squared_error_ignores_a_shift_of_all_labels():
    teacher, rows = torch.tensor([[1.0, -1.0], [0.0, 4.0]]), np.arange(2)
    assert SquaredError(teacher)(teacher + torch.tensor([[3.0], [-2.0]]), rows) == 0
    assert SquaredError(teacher)(torch.zeros(2, 2), rows) == pytest.approx((1 + 4) / 2)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 2), st.integers(0, 99))
def test_a_splice_is_one_or_two_spans_of_the_same_side(lengths, sides, seed):
    texts = [
        tuple(" ".join(f"{side}-{row}-{place}" for place in range(length)) for side in range(sides))
        for row, length in enumerate(lengths)
    ]
    made = splices(texts, 20, np.random.default_rng(seed))
    assert len(made) == 20 and {len(text) for text in made} == {sides}
    for side, sentence in (pair for text in made for pair in enumerate(text)):
        words = np.array([word.split("-") for word in sentence.split()], dtype=int)
        assert set(words[:, 0]) == {side} and len(words) <= 12
        assert (np.diff(words, axis=0) != [0, 0, 1]).any(1).sum() <= 1


def test_a_span_is_drawn_by_the_inverse_frequency_of_its_word():
    texts = [("Common.",), *[("common",)] * 15, ("rare",)]
    made = splices(texts, 4000, np.random.default_rng(0))
    words = " ".join(text for (text,) in made).split()
    expected = 1 / (1 + 16 ** (1 - 0.7))
    assert words.count("rare") / len(words) == pytest.approx(expected, abs=0.02)


def test_a_swap_keeps_punctuation_and_what_two_sides_have_in_common():
    neighbours, random = {"film": ["movie", "play"], "dull": ["flat"]}, np.random.default_rng(0)
    text = ('A "dull" film, filmed.', "film?")
    made = [swapped(text, neighbours, 0.25, random) for _ in range(4000)]
    assert set(made) == {
        (f'A "{adjective}" {noun}, filmed.', f"{noun}?")
        for adjective in ("dull", "flat")
        for noun in ("film", "movie", "play")
    }
    assert made.count(text) / len(made) == pytest.approx(0.75**2, abs=0.03)
    assert swapped(text, neighbours, 0, random) == text


@pytest.mark.parametrize("count", [3, 1000])
def test_neighbours_are_the_nearest_whole_words(tmp_path, cpu, count):
    words = [*toy.WORDS["positive"], *toy.THINGS]
    folder = toy.save_classifier(tmp_path, "bert", [*words, "is", "##ing", "1999"])
    model = Classifier.pretrained(str(folder), ["a", "b"], 16, cpu, seed=0)
    table = model.network.get_input_embeddings().weight.detach().double()
    vectors = table[model.tokenizer.convert_tokens_to_ids(words)]
    by_word = dict(zip(words, vectors - vectors.mean(0), strict=True))

    def nearest(word):
        others = [other for other in words if other != word]
        return sorted(others, key=lambda o: -torch.cosine_similarity(by_word[word], by_word[o], 0))

    neighbours = nearest_words([*words, "is", "unheard", "1999"], model, count)
    assert neighbours == {word: nearest(word)[:count] for word in words}
    assert nearest_words(["is", "1999"], model, count) == {}
    assert vocabulary(model, count) == sorted(words, key=model.tokenizer.get_vocab().get)[:count]


@pytest.mark.slow
def test_the_vocabulary_joins_the_last_rounds_texts_ahead_of_the_splices(run_locally, monkeypatch):
    scored, teacher = [], FedSTGPlus._teacher

    def recording(self, cohort, texts, labels):
        scored.append((texts[len(labels) :], vocabulary(self.server.model, 5)))
        return teacher(self, cohort, texts, labels)

    monkeypatch.setattr(FedSTGPlus, "_teacher", recording)
    brief = ["rounds=2", "clients.epochs=1", "generator.texts-per-round=16"]
    run_locally(*PLUS, *brief, "strategy.fedstg-plus={words=5, held-out=0, client-texts=0}")
    (first, _), (last, words) = scored
    assert (len(first), len(last)) == (200, 405) and last[:5] == [(word,) for word in words]


@pytest.mark.slow
def test_centring_rescues_a_federation_whose_largest_client_holds_one_class(
    run_locally, toy_config, tmp_path
):
    files = [
        toy.write_reviews(tmp_path / "mixed.csv", 150, seed=1),
        toy.write_reviews(tmp_path / "one.csv", 450, seed=2, labels=["positive"]),
    ]
    settings = [*PLUS, LONGER, sites.LABELS, "clients.count=2", "rounds=1"]

    def result(*more):
        return run_locally(
            *settings, *more, config=sites.simulating(toy_config, files)
        ).read_result()

    centring, plain = result(), result("strategy.fedstg-plus.centre=none")
    assert centring["accuracy"] > 0.95 and plain["accuracy"] < 0.6
    assert result("strategy.fedstg-plus.centre=texts")["accuracy"] > 0.95
    assert result("federation.secure-aggregation=true")["accuracy"] > 0.95


def test_it_learns_the_clients_labels_and_not_the_prompts(run_locally, tmp_path):
    flipped = toy.write_reviews(tmp_path / "flipped.csv", 400, seed=1, flipped=True)
    assert run_locally(*PLUS, f"data.train={flipped}").read_result()["accuracy"] < 0.05


@pytest.mark.slow
def test_a_private_client_never_centres_on_its_rows(run_locally, monkeypatch):
    private = [*PLUS, sites.LABELS, "privacy.epsilon=8", "rounds=1", "clients.epochs=1"]
    assert run_locally(*private).read_result()["epsilon"] <= 8

    def asking_anyway(self, cohort, texts, *_):
        return cohort.weighted_logits(texts, centred=True)

    monkeypatch.setattr("strategies.fedstg_plus.FedSTGPlus._teacher", asking_anyway)
    with pytest.raises(RunError, match="reads its rows without noise"):
        run_locally(*private)


def test_the_gain_is_over_what_training_alone_gives(run_locally):
    both = [*PLUS, "evaluation.alone=true"], ["strategy.name=local"]
    shared, alone = (run_locally(*own, "rounds=1") for own in both)
    clients = shared.read_result()["clients"]
    expected = [client["accuracy"] for client in alone.read_result()["clients"]]
    assert [client["accuracy_alone"] for client in clients] == expected
    gain = np.mean([client["accuracy"] for client in clients]) - np.mean(expected)
    assert f"{np.mean(expected):.3f}   {gain:+.3f}\n" in shared.log.read_text()


@pytest.mark.slow
def test_swaps_teach_words_that_the_generator_never_wrote(run_locally, monkeypatch):
    written = [*toy.WORDS["negative"][:1], *toy.WORDS["positive"][:1]]
    generate = Server.generate

    def with_two_adjectives(server, count, known):
        samples = generate(server, count)
        return [replace(s, text=(f"the film is {written[s.label]}",)) for s in samples]

    monkeypatch.setattr(Server, "generate", with_two_adjectives)
    settings = [*PLUS, LONGER, "rounds=1"]
    assert run_locally(*settings).read_result()["accuracy"] > 0.95
    assert run_locally(*settings, "strategy.fedstg-plus.swaps=0").read_result()["accuracy"] < 0.85


def test_clients_distil_with_settings_of_their_own(run_locally):
    """With one batch of plain SGD, the change that distillation makes is linear in its rate."""
    common = [*PLUS, "rounds=1", "clients.steps=3", "clients.optimizer=sgd", "clients.momentum=0"]
    common += ["clients.weight-decay=0", "clients.distil-batch-size=50"]

    def weights(texts, rate):
        own = [f"strategy.fedstg-plus.client-texts={texts}", "strategy.fedstg-plus.held-out=0"]
        run = run_locally(*common, *own, f"clients.distil-learning-rate={rate}")
        return load_file(run.model(0) / "model.safetensors")["classifier.weight"]

    start = weights(0, 0.1)
    small, large = weights(50, 0.1) - start, weights(50, 0.3) - start
    assert small.abs().max() > 1e-4
    torch.testing.assert_close(large, 3 * small, atol=1e-6, rtol=1e-3)


def test_a_stored_table_loses_the_removed_options_and_a_written_one_is_refused():
    today = FedSTGPlusSettings().as_table()
    stored = today | {"centre": "jumbles", "rarity": 0.7}
    assert FedSTGPlusSettings.model_validate(stored).as_table() == today | {"centre": "texts"}
    for written in ({"rarity": 0.5}, {"centre": "jumbles"}):
        with pytest.raises(ValidationError):
            FedSTGPlusSettings.model_validate(written)
