"""The DP step's gradients, against autograd on one unpadded example at a time."""

import random
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.pytorch_utils import Conv1D

from fedsyn import InputError
from fedsyn.config.schema import TUNINGS, PrivacyConfig, TrainingConfig
from fedsyn.models.classifier import Classifier
from fedsyn.privacy import layers
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.clipping import trainable
from fedsyn.privacy.step import DpSgd, physical_batches
from fedsyn.privacy.tied_weights import plus
from fedsyn.privacy.validate_module import ghost_clipping_problem
from fedsyn.training.objectives import Supervised
from fedsyn.training.private import can_ghost_clip
from fedsyn.training.trainer import Trainer
from tests import toy

NAMES = list(toy.WORDS)
LABELS = torch.tensor([0, 1, 1] * 4)
TEXTS = [
    tuple(toy.sentence(NAMES[label], random.Random(row + part)) for part in (0, 99))
    for row, label in enumerate(LABELS)
]
TEXTS[1] = ("the <pad> film", "good")  # a text may spell the padding token
ROWS = [np.array([row]) for row in range(12)]
PERSONS = [np.array(rows) for rows in ([0], [1, 2, 3], [4, 5], [6, 7, 8, 9, 10], [11])]


@pytest.fixture(scope="module")
def tuned(classifier_folder, cpu):
    @cache
    def load(family, method):
        modules = ["word_embeddings", "value"] if method.endswith("embeddings") else None
        tuning = method.removesuffix(" on embeddings")
        chosen = TrainingConfig(tuning=tuning, lora_modules=modules, prompt_length=3, dropout=0.0)
        classifier = Classifier.pretrained(classifier_folder(family), NAMES, 32, cpu, 0, chosen)
        with torch.no_grad():  # LoRA starts at zero, which would hide half of its gradients
            for parameter in trainable(classifier.network):
                parameter += 0.1 * torch.randn_like(parameter)
        return classifier

    return load


def losses_of(classifier):
    tokens = classifier.tokenize(TEXTS)
    return lambda rows: Supervised(LABELS).per_row(classifier.forward(tokens.batch(rows)), rows)


def gradient(
    classifier, units, noise=1e-20, rate=1.0, expected_batch_size=1, losses=None, **privacy
):
    """What one step hands to the optimizer, as a flat vector."""
    chosen = PrivacyConfig(reproducible=True, **privacy)
    ghost_clipping = chosen.gradients != "one-at-a-time"
    dp = DpSgd(
        chosen,
        Budget(Phase(rate, noise, 1), expected_batch_size, 1),
        lambda phase: None,
        ghost_clipping,
    )
    network, lengths = classifier.network.train(), classifier.tokenize(TEXTS).lengths
    for _ in dp.steps(network, losses or losses_of(classifier), units, lengths, seed=0):
        flat = torch.cat([parameter.grad.flatten() for parameter in trainable(network)])
    assert all(parameter.grad is None for parameter in network.parameters())
    return flat


def naive_gradients(classifier, units):
    losses, parameters = losses_of(classifier), trainable(classifier.network)
    for unit in units:
        loss = sum(losses(np.array([row]))[0] for row in unit) / len(unit)
        yield torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters)])


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *product(["bert", "distilbert", "roberta"], [*TUNINGS, "lora on embeddings"]),
        ("bert", "soft-prompt+lora on embeddings"),
        ("distilbert", "prefix+lora on embeddings"),
    ],
)
def test_clipped_sums_match_per_example_autograd(tuned, family, method, monkeypatch):
    monkeypatch.setattr(layers, "SMALL_MATRIX", 0)  # else a toy's layers never take the norm path
    classifier = tuned(family, method)
    assert can_ghost_clip(family, classifier, PrivacyConfig())
    for units in (ROWS, PERSONS):
        naive = list(naive_gradients(classifier, units))
        bound = torch.stack(naive).norm(dim=1).median().item()  # so that only some are clipped
        expected = sum(g * min(1, bound / g.norm()) for g in naive)
        for path, rows in (("norms", 64), ("norms", 4), ("per-example", 64), ("one-at-a-time", 2)):
            found = gradient(
                classifier, units, max_grad_norm=bound, gradients=path, physical_batch_size=rows
            )
            assert (found - expected).norm() < 1e-4 * expected.norm(), (path, rows)


def test_a_linear_layers_norms_and_sum_need_no_gradients():
    inputs, grad_output, weights = torch.randn(3, 5, 40), torch.randn(3, 5, 30), torch.rand(3)
    for a, g in ((inputs, grad_output), (grad_output, inputs)):
        whole, total = g.mT @ a, torch.zeros(g.shape[2], a.shape[2])
        layers.Product(a, g).add_to(total, weights)
        margin = layers.ROUNDING_MARGIN * (a.norm(dim=2) * g.norm(dim=2)).sum(1).square()
        expected = whole.square().sum((1, 2)) + margin
        torch.testing.assert_close(layers.Product(a, g).squared_norms(), expected)
        torch.testing.assert_close(total, (weights[:, None, None] * whole).sum(0))


def test_the_norm_of_a_large_gradient_is_not_too_small():
    values = torch.randn(1, 20_000_000)
    exact = values.double().square().sum().item()
    assert layers.PerSampleGrad(values).squared_norms().item() == pytest.approx(exact, rel=1e-5)


def test_without_noise_or_clipping_private_training_is_plain_training(classifier_folder, cpu):
    chosen = TrainingConfig(batch_size=12, learning_rate=3e-3, dropout=0.0)
    private, plain = (
        Classifier.pretrained(classifier_folder("bert"), NAMES, 32, cpu, 0, chosen) for _ in "ab"
    )
    tokens, objective = plain.tokenize(TEXTS), Supervised(LABELS)
    dp = DpSgd(PrivacyConfig(max_grad_norm=1e6), Budget(Phase(1, 1e-24, 10), 12, 1), print, True)
    Trainer(private, chosen).fit_privately(tokens, objective, ROWS, dp, seed=0)
    Trainer(plain, chosen).fit(tokens, objective, epochs=10, seed=0)
    torch.testing.assert_close(private.logits(tokens), plain.logits(tokens), atol=1e-3, rtol=0)


def test_normalising_gives_every_gradient_nearly_the_same_length(tuned):
    classifier = tuned("bert", "lora")
    expected = sum(100 * g / (g.norm() + 1) for g in naive_gradients(classifier, ROWS))
    found = gradient(classifier, ROWS, max_grad_norm=100.0, clipping="normalize")
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@settings(max_examples=60)
@given(
    st.sampled_from(["bert", "distilbert", "roberta"]),
    st.sampled_from(TUNINGS),
    st.lists(st.lists(st.integers(0, 11), min_size=1, max_size=6), min_size=1, max_size=5),
    st.floats(1e-3, 1),
    st.sampled_from(["clip", "normalize"]),
    st.sampled_from([3, 64]),
)
def test_one_more_example_or_person_moves_the_sum_by_at_most_the_bound(
    tuned, family, method, persons, bound, clipping, rows
):
    units, classifier = list(map(np.array, persons)), tuned(family, method)
    chosen = {"max_grad_norm": bound, "clipping": clipping, "physical_batch_size": rows}
    moved = gradient(classifier, units, **chosen) - gradient(classifier, units[1:], **chosen)
    assert 0 < moved.norm() <= bound * (1 + 1e-4)


@pytest.mark.parametrize("method", ["full", "ia3"])
@pytest.mark.parametrize("batch", ["flat", "empty", "not finite"])
def test_without_gradients_there_is_noise_of_sigma_c_over_b(tuned, method, batch):
    classifier = tuned("bert", method)
    losses = losses_of(classifier)
    scale = torch.nan if batch == "not finite" else 0
    found = gradient(
        classifier,
        ROWS,
        noise=1.5,
        rate=1e-9 if batch == "empty" else 1.0,
        expected_batch_size=8,
        losses=lambda rows: scale * losses(rows),
        max_grad_norm=0.4,
    )
    assert found.std() == pytest.approx(1.5 * 0.4 / 8, rel=3 / (2 * len(found)) ** 0.5)
    assert (found == 0).float().mean() < 2**-10  # as often as noise is rounded to zero


@pytest.mark.parametrize("path", ["norms", "one-at-a-time"])
def test_an_example_without_a_finite_gradient_spoils_no_other(tuned, path):
    classifier = tuned("bert", "full")
    losses = losses_of(classifier)

    def first_overflows(rows):
        return losses(rows) * torch.where(torch.from_numpy(rows) == 0, torch.inf, 1)

    found = gradient(classifier, ROWS, losses=first_overflows, gradients=path)
    torch.testing.assert_close(found, gradient(classifier, ROWS[1:]), atol=1e-5, rtol=1e-4)


def test_steps_are_charged_before_a_row_is_read_and_taken_as_charged(tuned):
    classifier, events = tuned("bert", "last-layer"), []
    losses, phase = losses_of(classifier), Phase(0.1, 1.0, 300)

    def watched(rows):
        events.append((len(rows), torch.initial_seed()))
        return losses(rows)

    dp = DpSgd(PrivacyConfig(reproducible=True), Budget(phase, 1, 1), events.append, True)
    steps = sum(1 for _ in dp.steps(classifier.network, watched, ROWS, np.ones(12, int), seed=0))

    assert events[0] == phase and steps == 300
    sizes, dropout_seeds = zip(*events[1:], strict=True)
    assert sum(sizes) == pytest.approx(360, abs=4 * 18) and len(sizes) < 250  # some were empty
    assert len(set(dropout_seeds)) == len(sizes) and torch.initial_seed() == 0


@given(
    st.lists(st.lists(st.integers(1, 60), min_size=1, max_size=9), max_size=40),
    st.integers(1, 12),
    st.integers(0, 300),
)
def test_physical_batches_hold_each_unit_whole_and_once(persons, most_rows, most_padding):
    lengths = np.array([length for person in persons for length in person])
    units = np.split(np.arange(len(lengths)), np.cumsum([len(p) for p in persons]))[: len(persons)]
    batches = list(physical_batches(units, lengths, most_rows, most_padding))
    assert sorted(id(unit) for batch in batches for unit in batch) == sorted(map(id, units))
    assert all(len(batch) == 1 or sum(map(len, batch)) <= most_rows for batch in batches)


class Odd(nn.Module):
    def __init__(self, forward, **extra):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.first, self.last = nn.Embedding(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.extra, self.run = nn.ModuleDict(extra), forward

    def losses(self, rows):
        ids = torch.tensor([[0, 1, 1], [2, 3, 0], [5, 4, 2]])[rows]
        return self.run(self, self.table(ids)).sin().reshape(len(rows), -1).sum(1)


def tied():
    network = Odd(lambda n, x: n.last(n.first(n.first(x).tanh())))
    network.last.weight = network.table.weight
    return network


@pytest.mark.parametrize(
    ("network", "obstacle"),
    [
        (tied(), None),
        (Odd(lambda n, x: n.extra.conv(x), conv=nn.Conv1d(3, 2, 2)), None),
        (Odd(lambda n, x: n.extra.act(x), act=nn.PReLU()), "extra.act is a PReLU"),
        (Odd(lambda n, x: n.first(x) @ n.first.weight), "used unusually"),
        (Odd(lambda n, x: n.first(x - x.mean(0) / 2)), "used unusually"),
        (Odd(lambda n, x: n.first(x.transpose(0, 1)).transpose(0, 1)), "used unusually"),
        (Odd(lambda n, x: n.first(x.flatten(0, 1))), "one row per example"),
        # Its output is a view, which an operation in place cuts off from its recorded gradient.
        (Odd(lambda n, x: n.last(n.extra.gpt(x).relu_()), gpt=Conv1D(6, 6)), "used unusually"),
    ],
)
def test_a_network_that_ghost_clipping_would_get_wrong_takes_microbatches(network, obstacle):
    found = ghost_clipping_problem(network, network.losses, whole=False)
    assert found is None if obstacle is None else obstacle in found


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(3), nn.BatchNorm1d(3).requires_grad_(False)])
def test_a_layer_that_keeps_statistics_is_refused_by_name(layer):
    network = Odd(lambda n, x: n.extra.norm(x), norm=layer)
    with pytest.raises(InputError, match=r"The layer extra\.norm changes itself"):
        ghost_clipping_problem(network, network.losses, whole=False)


@pytest.mark.parametrize("path", ["norms", "per-example", "one-at-a-time"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_gpt2_is_clipped_correctly_on_every_path(tuned, method, path):
    classifier = tuned("gpt2", method)
    assert can_ghost_clip("gpt2", classifier, PrivacyConfig())
    expected = sum(g * 0.01 / g.norm() for g in naive_gradients(classifier, ROWS))
    found = gradient(classifier, ROWS, max_grad_norm=0.01, gradients=path)
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_a_weight_that_starts_at_zero_hides_nothing_from_the_probe():
    network = Odd(lambda n, x: n.last(n.first(x) @ n.first.weight))
    nn.init.zeros_(network.last.weight)
    assert "used unusually" in ghost_clipping_problem(network, network.losses, whole=False)
    assert not network.last.weight.any()
    network.last.requires_grad_(False)
    assert "no gradient" in ghost_clipping_problem(network, network.losses, whole=False)


def test_a_layer_that_is_only_named_like_rms_norm_takes_microbatches():
    class CentredRMSNorm(nn.RMSNorm):
        def forward(self, values):
            return super().forward(values - values.mean(-1, keepdim=True))

    network = Odd(lambda n, x: n.extra.norm(x), norm=CentredRMSNorm(6, eps=1e-6))
    assert "used unusually" in ghost_clipping_problem(network, network.losses, whole=False)


def test_the_norm_of_tied_embeddings_is_that_of_both_uses_together():
    ids, table = torch.randint(9, (3, 5)), torch.empty(9, 4)
    looked_up, inputs, logits = torch.randn(3, 5, 4), torch.randn(3, 6, 4), torch.randn(3, 6, 9)
    whole = F.one_hot(ids, 9).float().mT @ looked_up + logits.mT @ inputs
    both = plus(layers.Lookup(ids, looked_up), layers.Product(inputs, logits), table)
    assert not isinstance(both, layers.PerSampleGrad)
    torch.testing.assert_close(both.squared_norms(), whole.square().sum((1, 2)), rtol=1e-4, atol=0)
    torch.testing.assert_close(plus(both, layers.PerSampleGrad(whole), table).values, 2 * whole)
