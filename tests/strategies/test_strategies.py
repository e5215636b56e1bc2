import json

import pytest
import torch
import transformers

from fedsyn import RunError, Settings, Strategy
from fedsyn.data.readers import read_table
from fedsyn.models.classifier import Classifier
from fedsyn.server.cohort import Cohort
from fedsyn.server.server import Server
from tests import toy


def test_fedstg_teaches_the_global_model_and_rewards_the_generator(toy_run):
    result, rounds = toy_run.read_result(), toy_run.lines("metrics.jsonl")
    assert result["status"] == "completed"
    assert result["accuracy"] == rounds[-1]["accuracy"] > 0.9
    assert rounds[1]["reward"] > rounds[0]["reward"]
    assert result["texts"]["kept"] == len(toy_run.lines("synthetic.jsonl")) == 256
    assert (result["epsilon"], result["delta"], result["privacy_unit"]) == (None, None, None)


def test_flipping_the_clients_labels_lowers_the_global_models_score(toy_run, run_locally, tmp_path):
    flipped = toy.write_reviews(tmp_path / "flipped.csv", 400, seed=1, flipped=True)
    accuracy = run_locally(f"data.train={flipped}").read_result()["accuracy"]
    assert accuracy < toy_run.read_result()["accuracy"] - 0.3


def test_every_reported_accuracy_is_that_of_the_saved_model(toy_config, run_locally):
    run = run_locally("rounds=1", "clients.epochs=1")  # short of perfect, so that the scores differ
    result, test = run.read_result(), read_table(toy_config.parent / "test.csv", ["text"])
    for client, reported in [(None, result), *enumerate(result["clients"])]:
        answers = transformers.pipeline("text-classification", run.model(client))(
            test.column("text")
        )
        right = [
            a["label"] == label for a, label in zip(answers, test.column("label"), strict=True)
        ]
        assert reported["accuracy"] == sum(right) / len(right)
    assert len({client["accuracy"] for client in result["clients"]}) > 1


def test_ensemble_and_reward_follow_the_papers_formulas(run_locally, cpu, monkeypatch):
    taught = []
    monkeypatch.setattr(Server, "fit", lambda server, *distillation: taught.append(distillation))
    monkeypatch.setattr(Cohort, "distil", lambda cohort, *distillation: taught.append(distillation))
    run = run_locally("rounds=1", "generator.texts-per-round=20", "strategy.fedstg.client-passes=3")
    (texts, objective, passes), for_clients = taught
    assert passes == 2 and for_clients == (texts, objective, 3)

    # With distillation cut out, the saved clients are the ones that did the scoring.
    ensemble, rewards = 0, 0
    for client in run.read_result()["clients"]:
        model = Classifier.saved(run.model(client["id"]), cpu)
        logits, weight = model.logits(model.tokenize(texts)), client["examples"] / 400
        ensemble += weight * logits
        rewards += weight * (2 * logits.softmax(-1)[range(20), objective.labels] - 1)
    records = run.lines("synthetic.jsonl")
    torch.testing.assert_close(objective.teacher, ensemble)
    assert [record["reward"] for record in records] == pytest.approx(rewards.tolist(), abs=1e-5)
    assert [record["label"] for record in records] == [list(toy.WORDS)[y] for y in objective.labels]


def test_exchanges_divide_a_rounds_texts(run_locally, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        Server, "reinforce", lambda server, samples, rewards: sizes.append(len(samples))
    )
    settings = ["strategy.fedstg.texts-per-exchange=16", "strategy.fedstg.reward-texts=10"]
    run = run_locally("rounds=1", "clients.epochs=1", "generator.texts-per-round=40", *settings)
    assert sizes == [10, 10, 8]
    assert len({record["text"] for record in run.lines("synthetic.jsonl")}) > 30


def test_sentence_pairs(run_locally):
    run = run_locally(
        'data.text=["text", "second"]',
        'prompt.parts=["First", "Second"]',
        "strategy.fedstg.passes=4",
    )
    assert run.read_result()["accuracy"] > 0.9
    assert all(record["text"] and record["text_pair"] for record in run.lines("synthetic.jsonl"))


def test_a_run_is_repeated_exactly_from_its_own_config_and_not_by_another_seed(
    toy_run, run_locally
):
    assert run_locally(config=toy_run.path / "config.toml").numbers() == toy_run.numbers()
    assert run_locally("seed=1").lines("synthetic.jsonl") != toy_run.lines("synthetic.jsonl")


def test_a_client_without_rows_takes_no_part(run_locally):
    run = run_locally("rounds=1", "clients.count=10", "partition.alpha=0.1")
    result = run.read_result()
    empty = [client for client in result["clients"] if not client["examples"]]
    scores = [client["accuracy"] for client in result["clients"] if client["examples"]]
    assert empty and all(c["accuracy"] is None and not run.client(c["id"]).exists() for c in empty)
    assert result["client_accuracy_mean"] == pytest.approx(sum(scores) / len(scores))
    assert any("without rows" in note for note in result["notes"])
    saved = json.loads((run.path / "partition.json").read_text())["clients"]
    assert [len(rows) for rows in saved] == [client["examples"] for client in result["clients"]]


def test_local_reports_the_clients_mean_and_keeps_models_between_rounds(run_locally):
    run = run_locally("strategy.name=local", "rounds=4", "clients.epochs=2")
    result, rounds = run.read_result(), run.lines("metrics.jsonl")
    assert result["accuracy"] == pytest.approx(sum(c["accuracy"] for c in result["clients"]) / 4)
    assert rounds[-1]["accuracy"] > rounds[0]["accuracy"] + 0.2
    assert not run.model().exists() and not list(run.read_texts())


def test_fedstg_without_distilling_into_clients_leaves_them_as_local_does(run_locally):
    settings = ("clients.epochs=1", "clients.fraction=0.5", "generator.texts-per-round=16")

    def clients_of(*overrides):
        weights = run_locally(*settings, *overrides).numbers()[1]
        return {path: content for path, content in weights.items() if path.parts[0] == "clients"}

    alone = clients_of("strategy.name=local")
    assert clients_of("strategy.fedstg.client-passes=0") == alone != clients_of()


def test_zero_shot_learns_without_any_private_row(run_locally, tmp_path):
    flipped = toy.write_reviews(tmp_path / "flipped.csv", 400, seed=1, flipped=True)
    settings = (
        "strategy.name=zero-shot",
        "strategy.zero-shot.passes=2",
        "generator.texts-per-round=1024",
    )
    run, other = run_locally(*settings), run_locally(*settings, f"data.train={flipped}")
    result = run.read_result()
    assert result["accuracy"] > 0.8
    assert (result["bytes_up"], result["bytes_down"], result["clients"]) == (0, 0, [])
    assert run.numbers() == other.numbers()


class StopsEarlySettings(Settings):
    last_round: int = 5


class StopsEarly(Strategy):
    settings_class = StopsEarlySettings

    def run_round(self, number):
        if number > self.settings.last_round:
            raise RunError("Enough.")
        return {"mine": 0.5}


def test_a_plug_in_is_found_by_name_and_its_failure_is_recorded(run_locally, tmp_path):
    name = f"{__name__}:StopsEarly"
    with pytest.raises(RunError, match="Enough"):
        run_locally(f"strategy.name={name}", f'strategy."{name}".last-round=1', out=tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["status"], result["error"], result["accuracy"]) == ("failed", "Enough.", None)
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["mine"] == 0.5
