"""Secure sums to which each client adds a share of the noise."""

import json
import math
from typing import ClassVar

import dp_accounting
import pytest
import torch

from fedsyn import Payload, RunError, Spec, Strategy, client_step
from fedsyn.config.schema import ClientsConfig, PrivacyConfig
from fedsyn.launch import engines
from fedsyn.privacy.budget import Budget
from fedsyn.runs.folder import RunFolder
from fedsyn.server.checkpointer import Checkpointer
from fedsyn.server.dropouts import DropoutTracker
from fedsyn.server.secure_sum import SecureSum
from tests.runs.test_resume import dying
from tests.server.test_dropouts import failing
from tests.sites import LABELS

SIZE = 60_000
SECURE = [LABELS, "privacy.epsilon=3", "federation.secure-aggregation=true", "rounds=1"]
COUNTING = [*SECURE, f"strategy.name={__name__}:Counting", "clients.count=9"]


class Counting(Strategy):
    """The first entry counts the rows, and the others are noise alone."""

    spec = Spec(client_model="none", global_model="none", replies="summed-with-shared-noise")
    totals: ClassVar = []

    @classmethod
    def releases(cls, rounds, settings):
        return rounds

    @classmethod
    def trainings(cls, rounds, settings):
        return 0

    def run_round(self, number):
        cohort = self.server.clients.everyone()
        self.totals.append(cohort.add_up(self.count, Payload(), {"sum": [SIZE]})["sum"])
        return {}

    @client_step
    def count(holder, request):
        one = (torch.arange(SIZE) == 0).float()
        return Payload(tensors={"sum": holder.private_sum(lambda unit: one, SIZE, 1.0)})


class Thresholding(Counting):
    @client_step
    def count(holder, request):
        return Payload(tensors={"sum": Counting.count(holder, request).tensors["sum"].clamp(min=0)})


def leaving(*clients):
    """Clients drop out after sharing their keys, and before sending their vectors."""
    return failing(lambda content: content["masking"]["stage"] == "collect_masked_vectors", clients)


def epsilon_at(deviation, run):
    """dp-accounting's ε for one sum with that noise, and the noisy size."""
    size = json.loads(run.ledger(0).read_text())["entries"][0]["noise"]
    accountant = dp_accounting.pld.PLDAccountant()
    for noise in (deviation, size):
        accountant.compose(dp_accounting.GaussianDpEvent(noise))
    return accountant.get_epsilon(1e-5)


@pytest.mark.parametrize(
    ("minimum", "gone", "shares", "present"),
    [(None, (), 8, 9), (6, (2, 5, 7), 5, 6), (2, (), 4, 9)],
)
def test_the_sum_has_at_least_the_noise_that_epsilon_needs(
    run_locally, monkeypatch, minimum, gone, shares, present
):
    monkeypatch.setattr(engines, "LocalGrid", leaving(*gone))
    run = run_locally(*COUNTING, *[f"clients.min-replies={minimum}"] * bool(minimum))
    result, total = run.read_result(), Counting.totals[-1]
    (_, entry), measured = json.loads(run.ledger(0).read_text())["entries"], total[1:].std().item()
    assert entry["shares"] == shares and 2.99 < result["epsilon"] <= 3
    assert measured == pytest.approx(entry["noise"] * math.sqrt(present / shares), rel=0.012)
    assert epsilon_at(measured, run) <= 3
    assert gone or total[0] == pytest.approx(400, abs=10)
    alone = epsilon_at(entry["noise"] / math.sqrt(shares), run)
    assert result["clients"][0]["epsilon_own_noise"] == pytest.approx(alone, rel=1e-3)
    assert "the noise is shared" in run.log.read_text()


def test_nothing_is_unmasked_with_fewer_clients_than_share_the_noise(run_locally, monkeypatch):
    monkeypatch.setattr(engines, "LocalGrid", leaving(1, 2, 3, 4, 5))
    Counting.totals.clear()
    with pytest.raises(RunError, match="fewer than 5 of its 9 clients"):
        run_locally(*COUNTING, "clients.min-replies=2")
    assert not Counting.totals


def test_a_client_refuses_a_share_that_the_threshold_does_not_cover(run_locally, monkeypatch):
    batches = SecureSum._batches

    def overstating(own, *arguments):
        own.shares = 5
        return batches(own, *arguments)

    monkeypatch.setattr(SecureSum, "_batches", overstating)
    monkeypatch.setattr(DropoutTracker, "fewest_of", lambda own, count: 5)
    with pytest.raises(RunError, match="too few of the shares"):
        run_locally(*COUNTING)


def test_a_step_cannot_compute_with_a_share(run_locally):
    with pytest.raises(RunError, match="private sums as they are"):
        run_locally(*COUNTING, f"strategy.name={__name__}:Thresholding")


def test_a_resumed_run_never_sums_the_same_shares_over_other_clients(
    run_locally, monkeypatch, tmp_path
):
    settings = [*COUNTING, "clients.min-replies=6"]
    with monkeypatch.context() as patch, dying(Checkpointer, "commit", 1):
        patch.setattr(engines, "LocalGrid", leaving(2))
        run_locally(*settings, out=tmp_path)
    first = Counting.totals[-1]
    with monkeypatch.context() as patch, pytest.raises(RunError, match="halted"):
        patch.setattr(engines, "LocalGrid", leaving(3))
        run_locally(*settings, out=tmp_path, resume=True)
    result = run_locally(*settings, out=tmp_path, resume=True).read_result()
    assert torch.equal(Counting.totals[-1], first) and result["epsilon"] <= 3
    assert not RunFolder(tmp_path).secure_sums.exists()


def test_a_lost_share_is_not_drawn_anew_beside_replayed_ones(run_locally, tmp_path):
    settings = [*COUNTING, "clients.count=3"]
    with dying(Checkpointer, "commit", 1):
        run_locally(*settings, out=tmp_path)
    (lost,) = tmp_path.glob("state/0/*-step-*")
    lost.unlink()
    with pytest.raises(RunError, match="has lost the share"):
        run_locally(*settings, out=tmp_path, resume=True)

    # Where all draw anew and none has ε left, the sum is of their noise alone.
    for file in tmp_path.glob("state/*/*-step-*"):
        file.unlink()
    run = run_locally(*settings, out=tmp_path, resume=True)
    noise = json.loads(run.ledger(1).read_text())["entries"][1]["noise"]
    assert "rows unused" in run.read_result()["notes"][-1] and abs(Counting.totals[-1][0]) < 10
    assert Counting.totals[-1].std() == pytest.approx(noise * math.sqrt(3 / 2), rel=0.012)


def test_clients_of_all_sizes_agree_on_the_noise_that_they_share():
    privacy, settings = PrivacyConfig(epsilon=3.0), ClientsConfig(batch_size=50, epochs=2)
    budgets = [
        Budget.of(privacy, settings, size, 2, 20, releases_size, shares_noise=True)
        for size, releases_size in ((60, True), (900, False))
    ]
    assert budgets[0].release == budgets[1].release
    assert all(2.99 < budget.epsilon(1e-5) <= 3 for budget in budgets)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedridge", "private-evolution", "popri"])
def test_each_strategy_that_sums_shares_its_noise(run_locally, classifier_folder, strategy):
    embedder = [f"strategy.{strategy}.embedder={classifier_folder('bert')}", "rounds=2"]
    run = run_locally(*SECURE, f"strategy.name={strategy}", *embedder * (strategy != "fedridge"))
    _, *sums = json.loads(run.ledger(0).read_text())["entries"]
    assert {entry["shares"] for entry in sums} == {3}
    assert 2.99 < run.read_result()["epsilon"] <= 3
    assert strategy != "fedridge" or run.read_result()["accuracy"] > 0.7
