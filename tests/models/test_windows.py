"""Long texts, against plain transformers and autograd on one window at a time."""

import random
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsyn.config.schema import PrivacyConfig, TrainingConfig
from fedsyn.models import tokens as tokens_module
from fedsyn.models.building import saved_classifier
from fedsyn.models.classifier import Classifier
from fedsyn.models.hub import load_tokenizer
from fedsyn.models.sentence_classifier import Head, SentenceClassifier
from fedsyn.models.tokens import set_keep, tokenize, window_counts
from fedsyn.models.windows import cut
from fedsyn.privacy import layers, step
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.clipping import trainable
from fedsyn.runs.card_code import logits_code
from fedsyn.training.custom_loss import CustomLoss
from fedsyn.training.objectives import Imitation, Supervised
from fedsyn.training.private import can_ghost_clip
from fedsyn.training.trainer import Trainer
from tests import toy
from tests.models.test_embedder import embedder_folder

MOST = 12
LABELS = torch.tensor([0, 1, 1, 0, 1, 0])


def words(count):
    return " ".join(random.Random(count).choices(toy.THINGS + toy.WORDS["positive"], k=count))


TEXTS = [(words(count),) for count in (3, 25, 10, 11, 73, 0)]
PAIRS = [(words(a), words(b)) for a, b in ((2, 3), (3, 25), (25, 4), (14, 31), (0, 20), (5, 5))]
ROWS = [np.array([row]) for row in range(6)]
PERSONS = [np.array(rows) for rows in ([0, 1], [2], [3, 4, 5])]


@pytest.fixture(scope="module")
def model_of(classifier_folder, cpu, tmp_path_factory):
    @cache
    def load(family, tuning, dropout):
        chosen = TrainingConfig(tuning=tuning, prompt_length=3, dropout=dropout)
        if family != "embedder":
            return Classifier.pretrained(classifier_folder(family), "ab", MOST, cpu, 0, chosen)
        prompts = {"prompts": {"query": "write : "}, "default_prompt_name": "query"}
        name = embedder_folder(classifier_folder("bert"), tmp_path_factory.mktemp("e"), **prompts)
        chosen = chosen.model_copy(update={"head": "ridge"})
        model = SentenceClassifier.open(name, "ab", MOST, cpu, 0, chosen)
        blank = Head.blank(32, 16, 2).state_dict()
        model.set_head(Head.of({key: 0.3 * torch.randn_like(own) for key, own in blank.items()}))
        return model

    def keeping(family, tuning="full", keep="all", dropout=0.0):
        set_keep((model := load(family, tuning, dropout)).tokenizer, keep)
        return model

    return keeping


def naive_logits(model, text):
    """Cut the words, of which each is a token, and run every part as a text of its own."""
    is_embedder = isinstance(model, SentenceClassifier)
    prompt, all_words = "write : " * is_embedder, text.split()
    count = max(-(-len(all_words) // (MOST - 2 - 2 * is_embedder)), 1)
    parts = [prompt + " ".join(part) for part in np.array_split(all_words, count)]
    windows = [model.tokenizer(part, return_tensors="pt") for part in parts]
    sizes = [window["input_ids"].numel() for window in windows]
    run = model.network.embed if is_embedder else lambda **ids: model.network(**ids).logits
    mean = sum(n * run(**own) for n, own in zip(sizes, windows, strict=True)) / sum(sizes)
    return model.network.head(F.normalize(mean)) if is_embedder else mean


def flat(tensors):
    return torch.cat([own.flatten() for own in tensors])


def naive_gradient(model, rows):
    logits = torch.cat([naive_logits(model, *TEXTS[row]) for row in rows])
    loss = F.cross_entropy(logits, LABELS[rows])
    return flat(torch.autograd.grad(loss, trainable(model.network)))


def trainer_of(model, views=1, batch_size=6):
    """Its one step leaves the weights as they are, and its gradient in `trainer.gradient`."""
    trainer = Trainer(model, TrainingConfig(optimizer="sgd", batch_size=batch_size))
    trainer.schedule, trainer.views = lambda done: 0.0, views

    def remember(parameters):
        trainer.gradient = flat(p.grad for p in parameters.values())

    trainer.correct_gradients = remember
    return trainer


def clipped_sum(model, units, ghost=True, views=1, **privacy):
    chosen, trainer = PrivacyConfig(reproducible=True, **privacy), trainer_of(model, views)
    dp = step.DpSgd(chosen, Budget(Phase(1, 1e-20, 1), 1, 1), lambda phase: None, ghost)
    trainer.fit_privately(model.tokenize(TEXTS), Supervised(LABELS), units, dp, seed=0)
    return trainer.gradient


def assert_near(found, expected):
    assert (found - expected).norm() < 1e-4 * expected.norm()


@settings(max_examples=100, deadline=None)
@given(st.integers(0, 90), st.none() | st.integers(0, 90), st.integers(8, 30), st.integers(0, 9))
def test_windows_fit_are_of_near_equal_length_and_lose_no_token(first, second, most, prompt):
    mask = [1, *[0] * (prompt + first), 1] + ([] if second is None else [1, *[0] * second, 1])
    windows = cut(np.array(mask), most, prompt, limit=1000)
    lengths = [len(window) for window in windows]
    assert max(lengths) <= most and max(lengths) - min(lengths) <= 2
    assert set(np.concatenate(windows)) == set(range(len(mask)))
    assert all(set(np.flatnonzero(mask)) <= set(window) for window in windows)


def test_a_pairs_short_text_is_in_every_window_of_the_long_one(model_of):
    model = model_of("bert")
    batch = model.tokenize([("good bad " * 5, "the film")]).batch(np.arange(1))
    parts = ["good bad good bad good", "bad good bad good bad"]
    expected = model.tokenizer(parts, ["the film"] * 2, return_tensors="pt")
    torch.testing.assert_close(batch, dict(expected) | {"owners": torch.tensor([0, 0])})


@pytest.mark.parametrize("family", ["bert", "embedder"])
@torch.no_grad()
def test_a_long_texts_outputs_are_those_of_its_windows_pooled(model_of, family):
    model = model_of(family)
    texts = [*TEXTS, (words(400),)]  # which takes several passes
    tokens = model.tokenize(texts)
    logits = model.logits(tokens)
    torch.testing.assert_close(logits, torch.cat([naive_logits(model, t) for (t,) in texts]))
    torch.testing.assert_close(model.output_layer(model.features(tokens)), logits)


@pytest.mark.parametrize("family", ["bert", "embedder"])
def test_a_text_that_fits_gives_exactly_what_it_gives_with_truncation(model_of, family):
    def outputs(keep):
        model = model_of(family, keep=keep)
        tokens = model.tokenize(TEXTS)
        embed = model.embedder.embed if family == "embedder" else model.features
        return model.logits(model.tokenize([TEXTS[0], TEXTS[5]])), embed(tokens, alone=True)[[0, 5]]

    torch.testing.assert_close(outputs("all"), outputs("head"), atol=0, rtol=0)


def test_tokenizing_takes_a_bounded_number_of_characters(classifier_folder, monkeypatch):
    tokenizer, calls = load_tokenizer(classifier_folder("bert")), []
    tokenizer.model_max_length, call = MOST, type(tokenizer).__call__
    texts = [(words(3000),), (" " * 9000 + words(2000),)] * 3
    expected = tokenizer([text for (text,) in texts], truncation=True)["input_ids"]

    def counting(self, some, **options):
        calls.append(sum(map(len, some)))
        return call(self, some, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counting)
    monkeypatch.setattr(tokens_module, "CHARACTERS_PER_CALL", 10_000)
    monkeypatch.setattr(tokens_module, "MAX_TOKENS", 2500)
    assert tokenize(tokenizer, texts).batch(np.arange(6))["input_ids"].tolist() == expected
    assert len(calls) == 6 and calls[0] < len(texts[0][0]) / 5
    set_keep(tokenizer, "all")
    assert window_counts(tokenize(tokenizer, texts)).tolist() == [250, 200] * 3


@pytest.mark.parametrize("family", ["bert", "embedder"])
@pytest.mark.parametrize("loss", ["plain", "views", "custom", "distilled"])
def test_a_step_has_the_whole_batchs_gradient_but_not_its_memory(model_of, family, loss):
    model, heights = model_of(family), []
    trainer = trainer_of(model, views=2 if loss == "views" else 1)
    if loss == "custom":
        trainer.custom_loss = CustomLoss(
            lambda batch: F.cross_entropy(
                model.output_layer(batch.features), batch.labels, reduction="none"
            ),
            row_by_row=False,
        )
    objective = Imitation(50.0 * F.one_hot(LABELS)) if loss == "distilled" else Supervised(LABELS)
    table = model.network.get_input_embeddings()
    with table.register_forward_pre_hook(lambda _, ids: heights.append(len(ids[0]))):
        trainer.fit(model.tokenize(TEXTS), objective, 1, seed=0)
    assert_near(trainer.gradient, naive_gradient(model, list(range(6))))
    assert max(heights) <= 6 * trainer.views


def test_windows_that_run_again_keep_their_dropout_masks_and_no_activations(model_of, monkeypatch):
    model = model_of("bert", dropout=0.3)
    batch = model.tokenize(TEXTS).batch(np.arange(6))

    def gradient_and_memory():
        saved = []
        torch.manual_seed(0)
        model.network.train()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            loss = F.cross_entropy(model.forward(batch, most_windows=4), LABELS)
        return flat(torch.autograd.grad(loss, trainable(model.network))), sum(saved)

    found, little = gradient_and_memory()
    monkeypatch.setattr("fedsyn.models.windows.checkpoint", lambda run, part, **_: run(part))
    expected, much = gradient_and_memory()
    assert_near(found, expected)
    assert little < much / 20


@pytest.mark.parametrize(
    ("family", "tuning"),
    [("bert", "full"), ("roberta", "soft-prompt"), ("bert", "prefix"), ("embedder", "full")],
)
def test_a_document_is_one_unit_with_one_clipped_gradient(model_of, family, tuning, monkeypatch):
    monkeypatch.setattr(layers, "SMALL_MATRIX", 0)  # else a toy's layers never take the norm path
    model = model_of(family, tuning)
    assert can_ghost_clip(family, model, PrivacyConfig())
    for units in (ROWS, PERSONS):
        naive = [naive_gradient(model, unit) for unit in units]
        bound = torch.stack(naive).norm(dim=1).median().item()  # so that only some are clipped
        expected = sum(g * min(1, bound / g.norm()) for g in naive)
        for way in (
            {},
            {"physical_batch_size": 4},
            {"gradients": "per-example", "views": 2},
            {"ghost": False},
        ):
            assert_near(clipped_sum(model, units, max_grad_norm=bound, **way), expected)
    monkeypatch.setattr(step, "MAX_GHOST_TOKENS", 40)
    assert_near(clipped_sum(model, PERSONS, max_grad_norm=bound), expected)


@pytest.mark.parametrize("ghost", [True, False])
def test_removing_a_long_document_changes_the_clipped_sum_by_the_bound(model_of, ghost):
    model, bound = model_of("bert"), 0.01
    both = (clipped_sum(model, u, ghost, max_grad_norm=bound) for u in (ROWS, ROWS[:4] + ROWS[5:]))
    assert 0.99 * bound < torch.sub(*both).norm() <= bound * (1 + 1e-5)


@pytest.mark.parametrize(
    ("family", "tuning", "keep"),
    [
        ("bert", "full", "all"),
        ("bert", "full", "head"),
        ("bert", "full", "head-and-tail"),
        ("gpt2", "full", "all"),
        ("roberta", "soft-prompt", "all"),
        ("embedder", "full", "all"),
    ],
)
def test_the_cards_code_gives_a_saved_models_logits(model_of, family, tuning, keep, tmp_path, cpu):
    model, folder = model_of(family, tuning, keep), tmp_path / "model"
    model.save(folder)
    saved = saved_classifier(folder, cpu)
    for texts in [TEXTS[:5]] + [PAIRS] * (keep != "head-and-tail"):
        expected, columns = model.logits(model.tokenize(texts)), len(texts[0])
        names = {"folder": str(folder), "texts": [t if columns > 1 else t[0] for t in texts]}
        code = logits_code(folder, columns)
        exec(code, names)
        assert "import fedsyn" not in code and "from fedsyn" not in code
        torch.testing.assert_close(names["logits"], expected)
        torch.testing.assert_close(saved.logits(saved.tokenize(texts)), expected)
