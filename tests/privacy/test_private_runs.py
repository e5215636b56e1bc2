import csv
import json
import re

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fedsyn import InputError, RunError, Spec, Strategy, load_config
from fedsyn.client import worker
from fedsyn.client.handler import RequestHandler
from fedsyn.config.schema import TUNINGS
from fedsyn.models.classifier import Classifier
from fedsyn.privacy.accounting import Phase, epsilon_of
from fedsyn.runs.planning import make_plan
from tests import toy

LABELS = 'data.labels=["negative", "positive"]'
PRIVATE = [LABELS, "privacy.epsilon=8", "clients.batch-size=50", "clients.learning-rate=1e-2"]
ALONE = [LABELS, "strategy.name=local", "clients.count=2", "clients.epochs=1"]


@pytest.fixture(scope="module")
def private_run(run_locally):
    return run_locally(*PRIVATE, "rounds=3")


def ledger_of(run, client):
    return json.loads(run.ledger(client).read_text())["entries"]


def test_each_clients_epsilon_is_its_ledgers_and_grows_to_the_target(private_run):
    result, rounds = private_run.read_result(), private_run.lines("metrics.jsonl")
    for id, client in enumerate(result["clients"]):
        spent = [record["clients"][id]["epsilon"] for record in rounds]
        assert 0 < spent[0] < spent[1] < spent[2] == client["epsilon"] <= 8 < spent[2] + 0.05
        entries = ledger_of(private_run, id)
        assert [entry["sample_rate"] for entry in entries] == [1] + [50 / client["examples"]] * 3
        phases = [Phase(e["sample_rate"], e["noise"], e["steps"]) for e in entries]
        assert epsilon_of(phases, 1e-5) == client["epsilon"]
    assert result["epsilon"] == max(client["epsilon"] for client in result["clients"])
    assert (result["delta"], result["privacy_unit"]) == (1e-5, "example")
    assert not (result["privacy"]["sizes_disclosed"] or result["privacy"]["reproducible"])
    assert len(re.findall(r"round \d/3 .* ε \d", private_run.log.read_text())) == 3


def test_noise_is_secret_unless_the_run_is_marked_reproducible(run_locally):
    def weights(*overrides):
        run = run_locally(*ALONE, "rounds=1", "privacy.noise-multiplier=1", *overrides)
        return run.numbers()[1], run

    assert weights()[0] != weights()[0]
    (first, run), (second, _) = (weights("privacy.reproducible=true") for _ in range(2))
    assert first == second and run.read_result()["privacy"]["reproducible"]
    assert "protects nobody" in run.log.read_text()


def test_a_person_is_the_unit_that_is_counted_sampled_and_named(run_locally, tmp_path):
    with (tmp_path / "train.csv").open("w", newline="") as file:
        rows = [(f"the film {row} is good", "positive", row % 30) for row in range(200)]
        csv.writer(file).writerows([("text", "label", "who"), *rows])
    settings = ["privacy.epsilon=4", "privacy.unit-column=who", "clients.batch-size=5"]
    settings.append("privacy.public-partition=true")
    run = run_locally(*ALONE, *settings, "partition.kind=iid", f"data.train={tmp_path}/train.csv")
    result = run.read_result()
    assert result["privacy_unit"] == "person"
    assert [client["examples"] for client in result["clients"]] == [15, 15]
    assert [(e["sample_rate"], e["steps"]) for e in ledger_of(run, 0)] == [(1 / 3, 3)] * 2


@pytest.mark.slow
def test_distillation_starts_from_the_private_weights_alone(run_locally, monkeypatch):
    """A worker that has just trained gives what a new one, with only the saved state, gives."""
    settings = [*PRIVATE, "privacy.reproducible=true", "clients.tuning=lora", "clients.epochs=1"]
    expected = run_locally(*settings).numbers()
    start = RequestHandler.__init__

    def on_a_new_worker(site, *arguments):
        worker.worker_for.cache_clear()
        start(site, *arguments)

    monkeypatch.setattr(RequestHandler, "__init__", on_a_new_worker)
    assert run_locally(*settings).numbers() == expected


class Greedy(Strategy):
    """Trains twice a round."""

    spec = Spec(global_model="none")

    def run_round(self, number):
        for _ in range(2):
            self.server.clients.sample(number).train()
        return {}


class Honest(Greedy):
    @classmethod
    def trainings(cls, rounds, settings):
        return 2 * rounds


def test_no_strategy_can_take_a_client_past_the_target(run_locally):
    settings = [*ALONE, "privacy.epsilon=3"]
    with pytest.raises(RunError, match="refuses to use its rows again"):
        run_locally(*settings, f"strategy.name={__name__}:Greedy")
    honest = run_locally(*settings, f"strategy.name={__name__}:Honest")
    assert 2.99 < honest.read_result()["epsilon"] <= 3 and len(ledger_of(honest, 0)) == 1 + 4


class Boastful(Greedy):
    def run_round(self, number):
        return {"epsilon": 0.1}


def test_a_strategy_cannot_report_an_epsilon_of_its_own(run_locally):
    with pytest.raises(RunError, match="cannot report epsilon"):
        run_locally(f"strategy.name={__name__}:Boastful")


def test_an_unforeseen_error_quotes_no_row(run_locally, monkeypatch, capsys):
    def fail(classifier, texts):
        raise ValueError(f"cannot read {texts[0]}")

    monkeypatch.setattr(Classifier, "tokenize", fail)
    with pytest.raises(RunError, match="ValueError, whose message is withheld") as raised:
        run_locally(*ALONE, "privacy.epsilon=1")
    assert "('the " not in str(raised.value) + "".join(capsys.readouterr())


@pytest.mark.parametrize("method", TUNINGS)
def test_every_method_serves_heterogeneous_private_clients(run_locally, method):
    settings = ["privacy.noise-multiplier=1", "rounds=1", "generator.texts-per-round=8"]
    short = ["clients.count=2", "clients.epochs=1", "clients.batch-size=100"]
    run = run_locally(LABELS, *settings, *short, f"clients.tuning={method}")
    assert [client["epsilon"] > 1 for client in run.read_result()["clients"]] == [True, True]


@pytest.mark.parametrize("private", [[], [*PRIVATE, "privacy.reproducible=true"]])
def test_central_training_learns_from_all_rows_and_saves_the_runs_model(
    run_locally, public_model, cpu, tmp_path, private
):
    # Under noise a model learns little unless it is pretrained.
    pretrained = Classifier.saved(public_model, cpu)
    pretrained.network.bert.save_pretrained(tmp_path)
    pretrained.tokenizer.save_pretrained(tmp_path)
    settings = ["strategy.name=central", f"clients.models={tmp_path}", "clients.tuning=lora"]
    exact = ["privacy.public-partition=true"] * bool(private)
    run = run_locally(*settings, *private, *exact)
    result = run.read_result()
    assert result["accuracy"] > 0.9 and [c["examples"] for c in result["clients"]] == [400]
    assert (result["epsilon"] is None) == (not private)
    model = Classifier.saved(run.model(), cpu)
    words = [(f"the film is {toy.WORDS[name][0]}",) for name in toy.WORDS]
    assert model.logits(model.tokenize(words)).argmax(1).tolist() == [0, 1]


def test_a_linear_schedule_spans_the_whole_run(run_locally):
    rates = []
    hook = register_optimizer_step_pre_hook(
        lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])
    )
    steps = ["clients.epochs=1", "clients.batch-size=200", "clients.learning-rate=0.004"]
    with hook:
        for private in ([], [LABELS, "privacy.noise-multiplier=1", "privacy.public-size=400"]):
            run_locally("strategy.name=central", "clients.schedule=linear", *steps, *private)
    assert rates == pytest.approx([0.004, 0.003, 0.002, 0.001] * 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["privacy.epsilon=8"], "List every label in data.labels"),
        ([LABELS, "privacy.epsilon=1e-5", "privacy.delta=1e-9"], "out of reach"),
        ([LABELS, "privacy.epsilon=1", "privacy.noise-multiplier=0.5"], "past privacy.epsilon"),
        ([LABELS, "privacy.epsilon=inf", "privacy.noise-multiplier=1"], "inf means no privacy"),
        ([LABELS, "privacy.epsilon=-1"], "greater than 0"),
        ([LABELS, "privacy.epsilon=nan"], "greater than 0"),
    ],
)
def test_a_guarantee_that_cannot_be_kept_is_refused_before_training(toy_config, overrides, message):
    with pytest.raises(InputError, match=message):
        make_plan(load_config(toy_config, overrides))
