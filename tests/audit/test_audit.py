import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_curve

from fedsyn import load_config
from fedsyn.audit.bound import auc, epsilon_lower_bound, true_positive_rate
from fedsyn.audit.curve import empirical_epsilon
from fedsyn.audit.gradients import gradient_scores, release_scores
from fedsyn.config.schema import ClientsConfig, PrivacyConfig
from fedsyn.data.federated import FederatedDataset
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.randomness import SecureRng
from tests import toy
from tests.sites import LABELS

SMALL = ["audit.canaries=100", "audit.guesses=10", "rounds=1", "clients.count=2"]


@pytest.mark.parametrize(
    ("canaries", "guesses", "right", "delta", "epsilon"),
    [(100, 100, 75, 0, 0.702), (1000, 100, 75, 1e-4, 0.673), (100_000, 1510, 1439, 1e-5, 2.675)],
)
def test_the_bound_gives_the_papers_examples(canaries, guesses, right, delta, epsilon):
    assert epsilon_lower_bound(canaries, guesses, right, delta) == pytest.approx(epsilon, abs=1e-3)


def test_chance_proves_nothing():
    assert [epsilon_lower_bound(1000, 100, right, 1e-5) for right in (0, 50, 55)] == [0, 0, 0]


scores = st.lists(st.integers(0, 30), min_size=1, max_size=250).map(np.array)


@given(scores, scores)
def test_auc_counts_ordered_pairs_and_true_positives_lie_on_the_roc_curve(members, others):
    truth, both = [1] * len(members) + [0] * len(others), np.concatenate([members, others])
    wins = (members[:, None] > others) + (members[:, None] == others) / 2
    assert auc(members, others) == pytest.approx(wins.mean())
    false, true, _ = roc_curve(truth, both, drop_intermediate=False)
    assert true_positive_rate(members, others) == pytest.approx(true[false <= 0.01].max())


@pytest.mark.parametrize("attack", [gradient_scores, release_scores])
@pytest.mark.parametrize("epsilon", [1.0, 8.0])
@pytest.mark.parametrize("share_of_noise", [1, 0.4, 0])
def test_canaries_catch_a_mechanism_with_too_little_noise(
    monkeypatch, share_of_noise, epsilon, attack
):
    privacy, fill = PrivacyConfig(epsilon=epsilon, reproducible=True), SecureRng.fill_normal
    uses = (2, 0) if attack is gradient_scores else (0, 2)
    budget = Budget.of(privacy, ClientsConfig(epochs=2, batch_size=250), 1000, *uses)
    monkeypatch.setattr(
        SecureRng, "fill_normal", lambda own, out, std: fill(own, out, share_of_noise * std)
    )
    included = np.arange(10_000) % 2 == 0
    scores, phases = (
        attack(privacy, budget, included, seed=0),
        [*budget.all_phases(), budget.release],
    )
    found = empirical_epsilon(
        scores[included], scores[~included], [p for p in phases if p.steps], 1e-5
    )
    assert (found < epsilon) == (share_of_noise == 1) and found > 0


@pytest.mark.parametrize("has_noise", [True, False])
def test_the_default_audit_fails_without_the_noise(
    fedsyn, toy_config, monkeypatch, tmp_path, has_noise
):
    if not has_noise:
        monkeypatch.setattr(SecureRng, "fill_normal", lambda _, out, deviation: out.zero_())
    rows = toy.write_reviews(tmp_path / "rows.csv", 2200, seed=5)
    settings = [LABELS, f"data.train={rows}", "strategy.name=local", "privacy.epsilon=8"]
    short = ["rounds=1", "clients.epochs=1", "clients.count=2", "clients.keep-models=false"]
    status, printed, _ = fedsyn("audit", toy_config, *settings, *short, "--out", "out")
    assert (status, "A BOUND IS ABOVE" in printed) == ((0, False) if has_noise else (1, True))


def test_only_the_included_canaries_are_held_and_by_one_client(toy_config):
    plain, planted = (
        FederatedDataset.of(load_config(toy_config, own)) for own in (SMALL[2:], SMALL)
    )
    canary_set, train = planted.canary_set, planted.task.train
    flipped = np.flatnonzero(train.labels != plain.task.train.labels)
    held = [np.isin(flipped, own).sum() for own in planted.rows]
    assert len(flipped) == 100 and 30 < canary_set.included.sum() == held[canary_set.client] == sum(
        held
    )
    assert sum(planted.sizes) == 400 - 100 + sum(held) - len(canary_set.others)


def test_an_overfitted_client_is_caught_and_an_untrained_one_is_not(fedsyn, toy_config, tmp_path):
    """Each row is a word of its own with a random label, which can only be memorised."""
    random, words = np.random.default_rng(0), [f"word{row}" for row in range(400)]
    toy.save_classifier(tmp_path / "model", "bert", words)
    rows = [f"{word},{random.choice(list(toy.WORDS))}" for word in words]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
    settings = ["data.train=rows.csv", "strategy.name=local", "rounds=1", "clients.count=2"]
    settings += ["audit.canaries=200", "audit.guesses=20", "clients.models=model"]

    def findings(out, *more):
        status, printed, _ = fedsyn("audit", toy_config, *settings, *more, "--out", out)
        assert status == 0 and "A low bound proves nothing" in printed
        return json.loads((tmp_path / out / "audit.json").read_text())

    caught = findings(
        "overfitted",
        "clients.epochs=15",
        "tracking.report=true",
    )
    assert caught["epsilon"] is None and caught["epsilon_lower_bound"] > 1 and caught["auc"] > 0.65
    page = (tmp_path / "overfitted" / "report.html").read_text()
    assert "Audit of local" in page and "A low bound proves nothing" in page
    missed = findings("untrained", "clients.epochs=1", "clients.learning-rate=1e-9")
    assert missed["epsilon_lower_bound"] == 0 and abs(missed["auc"] - 0.5) < 0.2


@pytest.mark.parametrize(
    ("strategy", "attacked"),
    [
        (["strategy.name=fedstg"], ["own logits", "which it keeps", "gradient canaries"]),
        (["federation.secure-aggregation=true"], ["global model", "which it keeps", "gradient"]),
        (["strategy.name=feddf"], ["that the client sent", "gradient canaries"]),
        (["strategy.name=central"], ["global model", "gradient canaries"]),
    ],
)
def test_what_is_attacked_is_what_the_strategy_gives_out(
    fedsyn, toy_config, classifier_folder, tmp_path, strategy, attacked
):
    private = [LABELS, "privacy.noise-multiplier=2", "clients.epochs=1", "clients.batch-size=50"]
    small = [*SMALL, "generator.texts-per-round=16", f"clients.models={classifier_folder('bert')}"]
    assert fedsyn("audit", toy_config, *small, *private, *strategy, "--out", "out")[0] == 0
    found, result = (
        json.loads((tmp_path / "out" / f"{n}.json").read_text()) for n in ("audit", "result")
    )
    assert all(own in view["attacked"] for own, view in zip(attacked, found["views"], strict=True))
    assert found["epsilon"] == result["clients"][found["client"]]["epsilon"] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "Lower audit.canaries to 200"),
        (["audit.canaries=60"], "half of canaries at most"),
        ([*SMALL, "clients.fraction=0.5"], "in every round"),
        ([*SMALL, "audit.client=7"], "no client 7"),
        ([*SMALL, "strategy.name=zero-shot"], "Audit another strategy"),
    ],
)
def test_an_audit_that_cannot_work_is_refused(fedsyn, toy_config, tmp_path, overrides, message):
    status, _, err = fedsyn("audit", toy_config, *overrides, "--out", "out")
    assert status == 2 and message in err and not (tmp_path / "out").exists()
