"""The strategies that send weights, mostly by identities between them."""

import weakref

import pytest
import torch
from flwr.serverapp.strategy import FedAvg as FlowersFedAvg
from safetensors.torch import load_file

from fedsyn import InputError, RunError, load_config
from fedsyn.config.schema import TrainingConfig
from fedsyn.models.classifier import Classifier
from fedsyn.protocol.messages import Body
from fedsyn.runs.planning import make_plan
from fedsyn.server import transport
from fedsyn.server.cohort import Cohort
from fedsyn.training.objectives import Supervised
from fedsyn.training.trainer import Trainer

FLOWER = "flwr.serverapp.strategy"
LABELS = 'data.labels=["negative", "positive"]'


@pytest.fixture(scope="module")
def run(run_locally, classifier_folder):
    alike = [f"clients.models={classifier_folder('bert')}", "clients.epochs=1"]
    return lambda name, *more: run_locally(f"strategy.name={name}", *alike, *more)


@pytest.fixture(scope="module")
def fedavg(run):
    return weights_of(run("fedavg"))


def weights_of(run, client=None):
    return load_file(run.model(client) / "model.safetensors")


def assert_equal(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def distance(first, second):
    return sum((first[name] - second[name]).square().sum() for name in first) ** 0.5


def test_the_global_model_is_the_clients_mean_by_size_and_learns(run):
    finished = run("fedavg", "clients.epochs=5")
    result = finished.read_result()
    shares = [client["examples"] / 400 for client in result["clients"]]
    own = [weights_of(finished, client) for client in range(4)]
    expected = {n: sum(s * w[n] for s, w in zip(shares, own, strict=True)) for n in own[0]}
    torch.testing.assert_close(weights_of(finished), expected)
    assert result["accuracy"] > 0.9 and len(set(shares)) > 1


@pytest.mark.parametrize(
    "private", [[], [LABELS, "privacy.epsilon=4", "privacy.reproducible=true"]]
)
def test_fedavg_with_one_client_is_central_training(run, private):
    central = run("central", "strategy.central.keep-optimizer=false", *private)
    federated = run("fedavg", "clients.count=1", *private)
    assert_equal(weights_of(federated), weights_of(central))
    assert federated.read_result()["epsilon"] == central.read_result()["epsilon"]


def test_fedprox_at_zero_is_fedavg_and_otherwise_is_flowers(run, fedavg):
    assert_equal(weights_of(run("fedprox", "strategy.fedprox.mu=0")), fedavg)
    ours = weights_of(run("fedprox", "strategy.fedprox.mu=1", "rounds=1"))
    flowers = run(f"{FLOWER}:FedProx", f'strategy."{FLOWER}:FedProx".proximal-mu=1.0', "rounds=1")
    torch.testing.assert_close(ours, weights_of(flowers))
    assert distance(ours, weights_of(run("fedavg", "rounds=1"))) > 0.01


def test_the_proximal_term_has_the_gradient_of_its_formula(classifier_folder, cpu):
    settings = TrainingConfig(learning_rate=1e-2, dropout=0.0, tuning="last-layer")
    ours, naive = (
        Classifier.pretrained(classifier_folder("bert"), "ab", 32, cpu, 0, settings) for _ in "12"
    )
    tokens, objective = ours.tokenize([("good",), ("bad film",)]), Supervised(torch.tensor([0, 1]))
    trainer, start = Trainer(ours, settings), naive.trained()
    trainer.add_proximal_term(3.0)
    trainer.fit(tokens, objective, epochs=8, seed=0)

    def with_term(logits, rows):
        now = dict(naive.network.named_parameters())
        return objective(logits, rows) + 1.5 * sum(
            (now[n] - start[n]).square().sum() for n in start
        )

    Trainer(naive, settings).fit(tokens, with_term, epochs=8, seed=0)
    torch.testing.assert_close(ours.trained(), naive.trained(), atol=1e-4, rtol=0)


def test_our_fedavg_is_flowers(run):
    ours, flowers = (weights_of(run(name, "rounds=1")) for name in ("fedavg", f"{FLOWER}:FedAvg"))
    torch.testing.assert_close(ours, flowers)


def test_fedadam_follows_the_papers_update(run, monkeypatch):
    seen, average_from = [], Cohort.average_from

    def watched(cohort, weights):
        seen.append(({n: t.clone() for n, t in weights.items()}, average_from(cohort, weights)))
        return seen[-1][1]

    monkeypatch.setattr(Cohort, "average_from", watched)
    for name, found in weights_of(run("fedadam", "strategy.fedadam.eta=0.02")).items():
        weight, m, v = seen[0][0][name], 0, 0
        for _, mean in seen:
            d = mean[name] - weight
            m, v = 0.9 * m + 0.1 * d, 0.99 * v + 0.01 * d**2
            weight = weight + 0.02 * m / (v.sqrt() + 1e-3)
        torch.testing.assert_close(found, weight)


def test_ffa_lora_sends_b_and_the_head_and_its_mean_is_exact(run):
    finished, plain = run("ffa-lora", "rounds=1"), run("fedavg", "clients.tuning=lora", "rounds=1")

    def gap_to_the_mean_of_merged_models(run):
        sizes = [client["examples"] for client in run.read_result()["clients"]]
        own = [weights_of(run, client) for client in range(4)]
        mean = {n: sum(s / 400 * w[n] for s, w in zip(sizes, own, strict=True)) for n in own[0]}
        return distance(weights_of(run), mean)

    assert (
        gap_to_the_mean_of_merged_models(finished) < 1e-5 < gap_to_the_mean_of_merged_models(plain)
    )
    b_and_head = 4 * 4 * (2 * 32 * 8 + 66)
    assert b_and_head < finished.read_result()["bytes_up"] < 1.3 * b_and_head


def test_a_strategy_that_changes_the_method_takes_that_methods_rate(toy_config):
    rates = [f"{who}.learning-rate={{ full = 0.5, lora = 0.25 }}" for who in ("clients", "server")]
    alike = f"clients.models={load_config(toy_config).server.model}"
    config = make_plan(load_config(toy_config, ["strategy.name=ffa-lora", alike, *rates])).config
    assert config.clients.learning_rate == config.server.learning_rate == 0.25


def test_few_replies_are_held_however_many_clients_there_are(run, monkeypatch):
    monkeypatch.setattr(transport, "MAX_BYTES_IN_FLIGHT", 1)
    decode, alive, most = Body.decode, [], []

    def counting(content):
        payload = decode(content)
        alive.extend(map(weakref.ref, list(payload.tensors.values())[:1]))
        most.append(sum(reference() is not None for reference in alive))
        return payload

    monkeypatch.setattr(Body, "decode", counting)
    run("fedavg", "clients.count=30", "partition.kind=iid", "rounds=1")
    assert len(alive) == 60 and max(most) <= 4


class Halved(FlowersFedAvg):
    def __init__(self):
        super().__init__(fraction_train=0.5)


def test_flowers_strategies_and_a_subclass_run_by_name(run, fedavg):
    median = run(f"{FLOWER}:FedMedian", "clients.count=3")
    own = [weights_of(median, client) for client in range(3)]
    assert_equal(
        weights_of(median), {n: torch.stack([w[n] for w in own]).median(0)[0] for n in own[0]}
    )
    krum = run(f"{FLOWER}:Krum")
    assert min(distance(weights_of(krum), weights_of(krum, client)) for client in range(4)) < 1e-6
    assert distance(weights_of(run(f"{FLOWER}:FedYogi")), fedavg) > 0.01
    first, second = (run(f"{__name__}:Halved") for _ in range(2))
    assert first.numbers() == second.numbers() and "train           " in first.log.read_text()
    assert first.read_result()["bytes_down"] == pytest.approx(
        krum.read_result()["bytes_down"] / 2, rel=0.01
    )


def test_flower_is_not_left_waiting_for_clients_that_do_not_exist(run, monkeypatch):
    monkeypatch.setattr(f"{FLOWER}.strategy_utils.sleep", lambda seconds: None)
    with pytest.raises(RunError, match="Lower its min-train-nodes"):
        run(f"{FLOWER}:FedAvg", "clients.count=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["strategy.name=fedavg"], "are heterogeneous .* fedstg, fedmd or feddf"),
        ([f"strategy.name={FLOWER}:Krum"], "are heterogeneous"),
        (
            [f"strategy.name={FLOWER}:Krum", f'strategy."{FLOWER}:Krum".evil=1'],
            "Cannot make a Krum",
        ),
        (["strategy.name=ffa-lora", "clients.tuning=ia3"], "clients.tuning=lora"),
        (["strategy.name=dp-fedavg"], "needs privacy.epsilon"),
    ],
)
def test_what_cannot_be_averaged_is_refused(toy_config, overrides, message):
    with pytest.raises(InputError, match=message):
        make_plan(load_config(toy_config, overrides))
