import json
import math

import pytest
import torch

from fedsyn.client.handler import RequestHandler
from fedsyn.privacy.accounting import Phase, epsilon_of
from fedsyn.privacy.client_level import PrivateMean
from fedsyn.privacy.randomness import SecureRng


def private_mean(noise, population, rate=1.0, norm=1.0, quantile=None, charge=lambda phase: None):
    return PrivateMean(Phase(rate, noise, 99), population, charge, SecureRng(0), norm, quantile)


def test_updates_are_clipped_and_the_divisor_ignores_drop_outs():
    updates = [{"w": torch.tensor(w)} for w in ([30.0, 40.0], [0.1, 0.0], [math.nan, 1.0])]
    mean = private_mean(1e-9, population=10)({"w": torch.zeros(2)}, lambda sample: updates)
    assert mean["w"].tolist() == pytest.approx([0.07, 0.08])


@pytest.mark.parametrize(("quantile", "multiplier"), [(None, 1.5), (0.5, 1.5 / math.sqrt(0.75))])
def test_a_round_without_clients_is_charged_and_has_its_noise(quantile, multiplier):
    charged = []
    mean = private_mean(1.5, 40, rate=0.25, norm=0.2, quantile=quantile, charge=charged.append)
    noise = mean({"w": torch.zeros(20_000)}, lambda sample: [])["w"]
    assert noise.std() == pytest.approx(multiplier * 0.2 / 10, rel=0.02)
    assert charged == [Phase(0.25, 1.5, 1)]


@pytest.mark.parametrize("population", [10, 5000])
def test_the_count_and_the_sum_together_cost_one_gaussian(population):
    mean = private_mean(1.3, population, quantile=0.5)
    assert math.hypot(1 / mean.update_noise, 0.5 / mean.count_noise) == pytest.approx(1 / 1.3)


@pytest.mark.parametrize(("quantile", "start"), [(0.5, 0.01), (0.2, 50.0), (0.8, 0.1)])
def test_adaptive_clipping_converges_to_the_quantile(quantile, start):
    updates = [{"w": torch.tensor([norm])} for norm in torch.linspace(1, 3, 200).tolist()]
    mean, norms = private_mean(0.5, 200, rate=0.25, norm=start, quantile=quantile), []
    for _ in range(250):
        mean({"w": torch.zeros(1)}, lambda sample: [updates[client] for client in sample])
        norms.append(mean.clipping_norm)
    assert sum(norms[-100:]) / 100 == pytest.approx(1 + 2 * quantile, rel=0.04)


def test_a_run_keeps_who_took_part_out_of_its_folder(run_locally, classifier_folder, monkeypatch):
    took_part, train_from = [], RequestHandler.train_from

    def watched(site, *arguments):
        took_part[-1].append((site.header.round, site.header.client))
        return train_from(site, *arguments)

    def run():
        took_part.append([])
        return run_locally(
            *(
                "strategy.name=dp-fedavg",
                "privacy.epsilon=5",
                'data.labels=["negative", "positive"]',
            ),
            *(
                "clients.count=30",
                "clients.fraction=0.4",
                "clients.epochs=1",
                "partition.alpha=0.1",
            ),
            f"clients.models={classifier_folder('bert')}",
        )

    monkeypatch.setattr(RequestHandler, "train_from", watched)
    first, second = run(), run()

    assert took_part[0] != took_part[1]  # though the seed is the same
    result = first.read_result()
    assert (result["privacy_unit"], result["clients"]) == ("client", [])
    assert result["privacy"]["trusts_server"] and not result["privacy"]["sizes_disclosed"]
    assert result["bytes_up"] == second.read_result()["bytes_up"] > 0
    assert not (first.path / "clients").exists() and "train  " not in first.log.read_text()
    assert [record["seconds"] for record in first.lines("metrics.jsonl")] == [None, None]
    entries = json.loads(first.ledger().read_text())["entries"]
    assert [(entry["sample_rate"], entry["steps"]) for entry in entries] == [(0.4, 1)] * 2
    assert 4.98 < result["epsilon"] == epsilon_of([Phase(0.4, entries[0]["noise"], 2)], 1e-5) <= 5


def test_clients_without_rows_do_not_pass_for_short_updates(run_locally, classifier_folder):
    run = run_locally(
        *("strategy.name=dp-fedavg", "privacy.noise-multiplier=0.1", "privacy.reproducible=true"),
        *("clients.count=40", "partition.alpha=0.01", "clients.epochs=1"),
        "strategy.dp-fedavg.clipping-norm=1e-6",
        'data.labels=["negative", "positive"]',
        f"clients.models={classifier_folder('bert')}",
    )
    assert run.lines("metrics.jsonl")[1]["clipping_norm"] > 1e-6
