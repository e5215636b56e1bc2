import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import RunError
from fedsyn.data.examples import Examples
from fedsyn.training.synthetic_negatives import fill_missing_classes
from strategies.fedstg_plus.label_skew import diversity_of
from tests import sites, toy

PLUS = [
    "strategy.name=fedstg-plus",
    "strategy.fedstg-plus.final-splices=400",
    "strategy.fedstg-plus.passes=6",
    "rounds=1",
]
# A client borrows only as many texts as it has rows, and with few the threshold is often off.
ROWS = 1200
BORROWING = f"strategy.fedstg-plus.borrowed-texts={ROWS}"
PAIRS = ['data.text=["text", "second"]', 'prompt.parts=["First", "Second"]']


@given(st.lists(st.integers(0, 30), min_size=2, max_size=4).filter(any), st.integers(1, 40))
def test_borrowed_texts_fill_the_rarer_labels_and_never_outnumber_the_rows(counts, offered):
    labels = np.repeat(np.arange(len(counts)), counts)
    own = Examples([(f"own {row}",) for row in range(len(labels))], labels)
    texts = [(f"lent {row}",) for row in range(offered)]
    filled = fill_missing_classes(own, texts, len(counts), np.random.default_rng(0))
    assert filled.texts[: len(own)] == own.texts and (filled.labels[: len(own)] == labels).all()
    assert len(filled) == len(filled.labels) == min(max(counts) * len(counts), 2 * len(own))
    assert np.bincount(filled.labels).max() == max(counts)
    lent = filled.texts[len(own) :]
    assert set(lent) <= set(texts) and len(set(lent)) == min(len(lent), offered)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([[50, 0], [0, 50]], 0),
        ([[45, 5], [5, 45]], 0.2),
        ([[990, 10], [495, 5]], 1),  # rare everywhere, which is no skew
        ([[30, 0], [70, 0]], 1),
        ([[10, 10, 0], [0, 0, 20]], 0.5),
    ],
)
def test_mixing_by_hand(counts, expected):
    shares = torch.tensor(counts) / np.sum(counts)
    assert diversity_of(shares.sum(0), shares.amax(1).sum()) == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def with_one_label_each(run_locally, toy_config, tmp_path):
    """The labels are flipped, so nothing that the generator knows can pass for their teaching."""
    files = [
        toy.write_reviews(tmp_path / f"{label}.csv", ROWS, seed, flipped=True, labels=[label])
        for seed, label in enumerate(toy.WORDS)
    ]
    config, shared = sites.simulating(toy_config, files), [*PLUS, sites.LABELS, "clients.count=2"]
    return lambda *more: run_locally(*shared, *more, config=config).read_result()


@pytest.mark.slow
def test_clients_of_one_label_each_teach_only_if_they_borrow(with_one_label_each):
    def errors(*more):
        # With the usual 128 texts, the threshold between the classes depends on the draw.
        return with_one_label_each("generator.texts-per-round=512", *more)["accuracy"]

    assert errors() > 0.25
    assert errors(BORROWING) < 0.05
    assert errors(BORROWING, "federation.secure-aggregation=true") < 0.05


@pytest.mark.slow
def test_borrowed_pairs_teach_the_ranking(with_one_label_each):
    """Borrowing can leave the threshold between the classes off, so this is not about accuracy."""
    plain, borrowing = (with_one_label_each(*PAIRS, *more)["auroc"] for more in ([], [BORROWING]))
    assert borrowing < 0.01 < plain


@pytest.mark.slow
def test_where_labels_are_mixed_nothing_changes(run_locally):
    plain, allowed = (run_locally(*PLUS, *more).model(None) for more in ([], [BORROWING]))
    weights = "model.safetensors"
    assert (plain / weights).read_bytes() == (allowed / weights).read_bytes()


@pytest.mark.slow
def test_a_private_client_never_borrows(run_locally, monkeypatch):
    always = "strategy.fedstg-plus.borrow-below=1"
    private = [*PLUS, BORROWING, always, sites.LABELS, "privacy.epsilon=8", "clients.epochs=1"]
    assert run_locally(*private).read_result()["epsilon"] <= 8

    monkeypatch.setattr("strategies.fedstg_plus.FedSTGPlus._is_extremely_skewed", lambda *_: True)
    with pytest.raises(RunError, match="counts its labels without noise"):
        run_locally(*private)
