import math
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_sample_weight

from fedsyn import InputError, RunError
from fedsyn.config.schema import ServerConfig
from fedsyn.models.classifier import Classifier
from fedsyn.problems.single_label import confusion_of, log_odds, ranking_scores, score
from fedsyn.runtime.devices import Compute
from fedsyn.training.objectives import Distillation, Supervised, objective_of
from fedsyn.training.trainer import Trainer, batches_by_length
from fedsyn.utils.seeds import random_stream
from tests import toy

NAMES = list(toy.WORDS)
LABELS = torch.tensor([0, 1] * 32)
TEXTS = [(toy.sentence(NAMES[label], random.Random(row)),) for row, label in enumerate(LABELS)]
SETTINGS = ServerConfig(learning_rate=3e-3)


@pytest.fixture
def new_classifier(classifier_folder, cpu):
    return lambda: Classifier.pretrained(classifier_folder("bert"), NAMES, 32, cpu, 0)


@given(
    st.lists(st.integers(1, 99), min_size=1, max_size=400), st.integers(1, 9), st.integers(0, 99)
)
def test_an_epoch_holds_every_row_once(lengths, batch_size, seed):
    batches = batches_by_length(np.array(lengths), batch_size, random_stream(seed))
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert len(batches) == math.ceil(len(lengths) / batch_size)
    assert max(map(len, batches)) <= batch_size


def test_batches_are_nearly_free_of_padding_and_differ_between_epochs():
    stream = random_stream(0)
    lengths = stream.integers(3, 60, size=4000)
    first, second = (batches_by_length(lengths, 16, stream) for _ in range(2))
    assert sum(lengths[rows].max() * len(rows) for rows in first) < 1.05 * lengths.sum()
    assert not {frozenset(rows) for rows in first} & {frozenset(rows) for rows in second}


@pytest.mark.parametrize(
    ("classes", "true", "predicted", "expected"),
    [
        (2, [0, 0, 0, 1, 1], [0, 0, 1, 1, 0], (3 / 5, 1 / 2, (2 / 3 + 1 / 2) / 2)),
        (2, [0, 0], [0, 0], (1, 0, 1)),
        (2, [1, 1], [1, 0], (1 / 2, 2 / 3, 1 / 3)),
        (4, [0, 0, 2], [0, 3, 2], (2 / 3, 5 / 9, 5 / 9)),  # label 1 is absent, and 3 only predicted
    ],
)
def test_accuracy_f1_and_macro_f1_equal_those_worked_out(classes, true, predicted, expected):
    found = score(np.array(predicted), np.array(true), classes)
    assert (found["accuracy"], found["f1"], found["macro_f1"]) == pytest.approx(expected)


def test_the_confusion_matrix_has_a_row_for_each_true_label():
    counts = confusion_of(predicted=np.array([0, 1, 1]), true=np.array([0, 0, 0]), classes=3)
    assert counts.tolist() == [[1, 2, 0], [0, 0, 0], [0, 0, 0]]


@given(st.integers(2, 4), st.integers(1, 30), st.integers(0, 999))
def test_areas_follow_their_definitions_with_ties_and_absent_labels(classes, rows, seed):
    stream = random_stream(seed)
    true, odds = stream.integers(classes, size=rows), stream.integers(4, size=(rows, classes)) / 4
    if len(set(true)) == 1:
        assert ranking_scores(odds, true) == {}
        return
    auroc, auprc = [], []
    for y in [1] if classes == 2 else set(true):
        positives, negatives = odds[true == y, y], odds[true != y, y]
        auroc.append(np.mean([(p > n) + (p == n) / 2 for p in positives for n in negatives]))
        auprc.append(np.mean([(true == y)[odds[:, y] >= p].mean() for p in positives]))
    expected = {"auroc": np.mean(auroc), "auprc": np.mean(auprc)}
    assert ranking_scores(odds, true) == pytest.approx(expected)


def test_log_odds_keep_apart_what_probabilities_would_round_together():
    logits = torch.randn(5, 3).double()
    torch.testing.assert_close(log_odds(logits), logits.softmax(1).logit())
    sure = torch.tensor([[0.0, 40], [0, 45], [50, 0]]).double()
    assert log_odds(sure)[:, 1].tolist() == pytest.approx([40, 45, -50])


def test_class_weights_are_scikit_learns_or_the_given_ones(new_classifier):
    labels, names = torch.tensor([0, 0, 0, 2]), ["a", "b", "c"]
    logits, rows = torch.randn(4, 3), np.arange(4)
    plain = Supervised(labels).per_row(logits, rows)
    balanced = torch.tensor(compute_sample_weight("balanced", labels)).float()
    for weights, each in (("balanced", balanced), ({"c": 5.0}, torch.tensor([1.0, 1, 1, 5]))):
        objective = objective_of(new_classifier(), labels, weights, names)
        torch.testing.assert_close(objective.per_row(logits, rows), each * plain)
        torch.testing.assert_close(objective(logits, rows), (each * plain).mean())


@pytest.mark.parametrize("tau", [1.0, 3.0])
def test_distillation_loss_is_the_papers(tau):
    torch.manual_seed(0)
    student, teacher, labels = torch.randn(2, 3), torch.randn(5, 3), torch.tensor([0, 1, 2, 0, 1])
    rows = np.array([4, 2])
    p, q = (teacher[rows] / tau).softmax(-1), (student / tau).softmax(-1)
    cross_entropy = -student.softmax(-1)[[0, 1], labels[rows]].log()
    expected = (cross_entropy + tau**2 * (p * (p / q).log()).sum(-1)).mean()
    torch.testing.assert_close(Distillation(labels, teacher, tau)(student, rows), expected)


def test_the_trainer_takes_the_steps_of_a_plain_padded_loop(new_classifier):
    ours, plain = new_classifier(), new_classifier()
    for module in (*ours.network.modules(), *plain.network.modules()):
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    one_batch = SETTINGS.model_copy(update={"batch_size": len(TEXTS)})
    Trainer(ours, one_batch).fit(ours.tokenize(TEXTS), Supervised(LABELS), epochs=5, seed=0)

    inputs = plain.tokenizer([text for (text,) in TEXTS], padding="max_length", return_tensors="pt")
    optimizer = torch.optim.AdamW(plain.network.parameters(), lr=SETTINGS.learning_rate)
    for _ in range(5):
        plain.network.train()(**inputs, labels=LABELS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    tokens = ours.tokenize(TEXTS)
    torch.testing.assert_close(ours.logits(tokens), plain.logits(tokens), atol=1e-4, rtol=0)


def test_leaving_out_unused_words_changes_no_weight_and_no_moment(new_classifier, monkeypatch):
    settings = SETTINGS.model_copy(update={"weight_decay": 0.5, "batch_size": 2})

    def train():
        classifier = new_classifier()
        classifier.network.double()  # Adam would blow up float32's rounding of a zero gradient
        trainer = Trainer(classifier, settings)
        for rows in (slice(0, 2), slice(2, 5)):  # the first's words keep moving in the second
            tokens = trainer.classifier.tokenize(TEXTS[rows])
            trainer.fit(tokens, Supervised(LABELS[rows]), epochs=3, seed=0)
        return trainer.classifier.trained(), trainer.optimizer_state()

    ours = train()
    monkeypatch.setattr("fedsyn.training.trainer.only_words_in", lambda *_: nullcontext())
    torch.testing.assert_close(ours, train())


@pytest.mark.parametrize("family", ["distilbert", "roberta", "gpt2"])
def test_other_families_learn_too(classifier_folder, cpu, family):
    classifier = Classifier.pretrained(classifier_folder(family), NAMES, 32, cpu, seed=0)
    tokens = classifier.tokenize(TEXTS)
    Trainer(classifier, SETTINGS).fit(tokens, Supervised(LABELS), epochs=15, seed=0)
    assert classifier.logits(tokens).argmax(1).tolist() == LABELS.tolist()


def test_divergence_is_an_error(new_classifier):
    classifier = new_classifier()
    trainer = Trainer(classifier, ServerConfig(learning_rate=1e30))
    with pytest.raises(RunError, match="diverged"):
        trainer.fit(classifier.tokenize(TEXTS), Supervised(LABELS), epochs=2, seed=0)


def test_asking_for_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Compute.choose() == Compute(torch.device("cpu"), torch.float32)
    with pytest.raises(InputError, match="sees no GPU"):
        Compute.choose("cuda")
