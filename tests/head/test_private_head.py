"""What a client releases for a closed-form head, and what that costs."""

import json
import math
import shutil
from types import SimpleNamespace

import dp_accounting
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import Payload, RunError
from fedsyn.client import holder
from fedsyn.head import steps
from fedsyn.models.embedder import Embedder
from fedsyn.models.sentence_classifier import Head
from fedsyn.privacy.mechanism import Clipper, Gaussian
from fedsyn.privacy.sums import bounded_products, bounded_sum
from fedsyn.server import head_fitter as fitting
from fedsyn.server import private_head as private
from fedsyn.server.checkpointer import Checkpointer
from fedsyn.server.cohort import Cohort
from tests import toy
from tests.runs.test_resume import dying
from tests.sites import LABELS

PLUS = ["strategy.name=fedstg-plus", "server.head=ridge", "strategy.fedstg-plus.final-splices=100"]


def entries(run, client=0):
    return json.loads(run.ledger(client).read_text())["entries"]


def epsilon_by_dp_accounting(noises, others=()):
    """Each sum as the one Gaussian mechanism that was run, and not as the ledger writes it."""
    accountant = dp_accounting.pld.PLDAccountant()
    for noise in noises:
        accountant.compose(dp_accounting.GaussianDpEvent(noise))
    for own in others:
        step = dp_accounting.GaussianDpEvent(own["noise"])
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(own["sample_rate"], step), own["steps"]
        )
    return accountant.get_epsilon(1e-5)


@pytest.fixture
def deviations(monkeypatch):
    """The deviation of the noise that each release has really added."""
    added, release, noised = [], Gaussian.sum, Gaussian._noised

    def watching(mechanism, phase, add_up):
        def noting(own, total, deviation):
            added.append(deviation / own.bound.norm)
            return noised(own, total, deviation)

        with monkeypatch.context() as patch:
            patch.setattr(Gaussian, "_noised", noting)
            return release(mechanism, phase, add_up)

    monkeypatch.setattr(Gaussian, "sum", watching)
    return added


@pytest.mark.parametrize("epsilon", [1, 8])
def test_epsilon_is_dp_accountings_for_the_noise_that_was_added(ridge, deviations, epsilon):
    result = ridge(
        f"privacy.epsilon={epsilon}", "clients.count=1", "clients.models=x"
    ).read_result()
    assert result["epsilon"] == pytest.approx(epsilon_by_dp_accounting(deviations), rel=1e-3)
    assert 0.997 * epsilon < result["epsilon"] <= epsilon and result["accuracy"] > 0.6


@pytest.mark.parametrize("strategy", ["fedavg", "central"])
@pytest.mark.slow
def test_the_head_and_dp_sgd_share_one_ledger(run_locally, one_model, deviations, strategy):
    settings = [f"strategy.name={strategy}", one_model, LABELS, "clients.count=1"]
    training = ["clients.head=ridge", "clients.batch-size=100", "clients.epochs=1"]
    run = run_locally(*settings, *training, "clients.learning-rate=1e-4", "privacy.epsilon=8")
    trainings = [entry for entry in entries(run) if "train" in entry["request"]]
    expected = epsilon_by_dp_accounting(deviations, trainings)
    assert len(trainings) == 2 and 7.97 < run.read_result()["epsilon"] <= 8
    assert run.read_result()["epsilon"] == pytest.approx(expected, rel=1e-3)
    assert run.read_result()["accuracy"] > 0.9


@pytest.mark.parametrize("unit", ["row", "person"])
def test_no_unit_moves_any_sum_by_more_than_the_bound(run_locally, monkeypatch, tmp_path, unit):
    """Each of a run's requests is answered with and without one unit, and without noise."""
    header, *rows = toy.write_reviews(tmp_path / "rows.csv", 240, seed=1).read_text().splitlines()
    lines = [f"person,{header}", *(f"{min(n // 3, 60)},{row}" for n, row in enumerate(rows))]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    moves = []

    def with_and_without(factors, embeddings, labels, units, bound):
        whole = bounded_products(factors, embeddings, labels, units, bound)
        for gone in units.unique()[[0, -1]] if len(units) else ():
            rest = (own[units != gone] for own in (embeddings, labels, units))
            moves.append((whole - bounded_products(factors, *rest, bound)).norm().item())
        sizes.add(int(units.bincount().max()) if len(units) else 1)
        return whole

    monkeypatch.setattr(private, "LARGEST_GRAM_NOISE", math.inf)  # so that every step is asked for
    sizes, asked, add_up = set(), set(), Cohort.add_up
    monkeypatch.setattr(holder, "bounded_products", with_and_without)
    monkeypatch.setattr(
        Cohort, "add_up", lambda own, step, *more: asked.add(step) or add_up(own, step, *more)
    )
    by_person = ["privacy.unit-column=person"] * (unit == "person")
    settings = [
        LABELS,
        "rounds=1",
        "clients.count=2",
        "clients.steps=1",
        "privacy.noise-multiplier=1",
    ]
    run = run_locally(*PLUS, *settings, *by_person, f"data.train={tmp_path / 'rows.csv'}")

    of_others = {steps.target_moments, steps.residual_sum, steps.line_sums, steps.logit_counts}
    of_others.add(steps.one_shot_sum)  # tests/problems/test_heads.py bounds all these
    assert asked == set(steps.STEPS.values()) - {steps.ridge_sums, steps.score_alone} - of_others
    assert 0.9 < max(moves) <= 1 + 1e-9
    assert max(sizes) == (60 if by_person else 1)
    assert run.read_result()["privacy_unit"] == ("person" if by_person else "example")


def test_one_row_changes_no_digit_of_anothers_factors(classifier_folder, test_rows, cpu):
    """Else a server could make the other rows swing on those digits, by a steep enough head."""
    embed = Embedder.open(classifier_folder("bert"), 16, cpu)
    texts = [(row[column],) for row in test_rows for column in ("text", "second")]
    torch.manual_seed(0)
    steep = 1e9 * torch.randn(32, 5)

    def total(rows):
        vectors, places = embed(rows, alone=True), torch.arange(len(rows))
        return bounded_products(
            lambda own, _: ((own @ steep).sin(), own), vectors, places, places, Clipper(1.0)
        )

    assert (total(texts) - total(texts[1:])).norm() <= 1 + 1e-9


def test_the_descent_settles_where_its_learning_rate_would_diverge():
    curvature, best = torch.tensor([1.0, 0.5]), torch.tensor([3.0, -2.0])

    def downhill(weights):
        return curvature * (best - weights)

    found = private._descend(downhill, torch.zeros(2), downhill(0), rate=30.0, count=8)
    torch.testing.assert_close(found, best, atol=0.3, rtol=0)


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(-30, 30) | st.just(math.nan)), max_size=9))
def test_bounded_products_are_the_naive_clipped_sum_whatever_the_factors(rows):
    torch.manual_seed(0)
    units = torch.tensor([unit for unit, _ in rows], dtype=torch.long)
    left = torch.randn(len(rows), 3) * torch.tensor([scale for _, scale in rows])[:, None]
    right = torch.randn(len(rows), 2)
    found = bounded_products(
        lambda a, y: (a, right[y]), left, torch.arange(len(rows)), units, Clipper(1.0)
    )
    expected = torch.zeros(6, dtype=torch.float64)
    for unit in units.unique():
        own = (units == unit).nonzero()[:, 0]
        products = (left[row].double().outer(right[row].double()).flatten() for row in own)
        expected += bounded_sum(products, 6, Clipper(1.0)) / len(own)
    torch.testing.assert_close(found.flatten(), expected)


def test_a_private_client_gives_no_exact_sum_and_no_more_than_its_budget(ridge, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="only through"):
        patch.setattr(
            fitting,
            "noisy_head",
            lambda sums_of_rows, *_: sums_of_rows.product(steps.ridge_sums, {}, [1], 1),
        )
        ridge("privacy.epsilon=8")
    monkeypatch.setattr(fitting, "HEAD_RELEASES", fitting.HEAD_RELEASES + 1)
    with pytest.raises(RunError, match="refuses to use its rows again"):
        ridge("privacy.epsilon=8")


@pytest.mark.parametrize("step", [steps.gradient_sum, steps.overconfidence_sum, steps.brier_gains])
def test_a_head_with_too_few_outputs_is_refused_whatever_the_rows(step):
    client = SimpleNamespace(labels=["a", "b", "rare"])  # which has no rows to read
    with pytest.raises(RunError, match="one output for each label"):
        step(client, Payload(tensors=Head.blank(4, 0, classes=2).state_dict()))


@pytest.mark.slow
def test_sums_that_were_lost_never_pass_for_zeros(ridge, run_locally, one_model, tmp_path):
    (first := tmp_path / "first").mkdir(), (second := tmp_path / "second").mkdir()
    with dying(fitting.HeadFitter, "_calibrate", 1):
        ridge("privacy.epsilon=8", out=first)
    assert not list(first.rglob("embeddings*"))
    shutil.rmtree(first / "state" / "0")
    with pytest.raises(RunError, match="the head cannot be finished"):
        ridge("privacy.epsilon=8", out=first, resume=True)

    settings = ["strategy.name=fedavg", one_model, LABELS, "clients.head=ridge", "clients.steps=1"]
    settings += ["privacy.epsilon=8", "clients.count=2", "clients.learning-rate=1e-6"]
    with dying(fitting.HeadFitter, "_calibrate", 2):
        run_locally(*settings, out=second)
    for file in second.glob("state/0/*-step-*"):
        file.unlink()
    result = run_locally(*settings, out=second, resume=True).read_result()
    assert "the first one stays" in result["notes"][-1] and result["epsilon"] <= 8


@pytest.mark.slow
def test_a_resumed_run_replays_its_sums_and_pays_once(ridge, tmp_path):
    settings = [
        "privacy.epsilon=2",
        "privacy.reproducible=true",
        "federation.secure-aggregation=false",
    ]
    with dying(Checkpointer, "commit", 1):
        ridge(*settings, out=tmp_path)
    paid = entries(run := type(unbroken := ridge(*settings))(tmp_path))
    assert ridge(*settings, out=tmp_path, resume=True).numbers() == unbroken.numbers()
    assert entries(run) == paid


@pytest.mark.slow
def test_whole_noisy_sums_aggregate_securely(ridge):
    settings = ["privacy.epsilon=8", "privacy.reproducible=true", "federation.shared-noise=false"]
    plain, secure = (
        ridge(*settings, f"federation.secure-aggregation={on}") for on in ("false", "true")
    )
    scores = [
        (run.read_result()["accuracy"], run.read_result()["test_loss"]) for run in (plain, secure)
    ]
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)
