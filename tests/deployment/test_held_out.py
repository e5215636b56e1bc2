"""What each client's held-out rows say of the global model, its own, and training alone."""

import json

import pytest

import fedsyn
from fedsyn.client import held_out
from fedsyn.data.federated import FederatedDataset
from fedsyn.report.export import Report
from fedsyn.runs.held_out import HeldOut
from fedsyn.runs.provenance import earlier_runs

HELD_OUT = "evaluation.held-out=0.25", "evaluation.alone=true", "rounds=1"
PRIVATE = "privacy.epsilon=8", "clients.batch-size=20"


@pytest.fixture(scope="module")
def fedavg(classifier_folder):
    return "strategy.name=fedavg", f"clients.models={classifier_folder('bert')}", *HELD_OUT


@pytest.fixture(scope="module")
def simulated(simulate, fedavg):
    return simulate(*fedavg)


def test_the_scores_are_those_of_the_saved_models_on_rows_that_none_trained_on(simulated):
    dataset, run = FederatedDataset.of(simulated.read_config()), fedsyn.open_run(simulated.path)
    for client, own in enumerate(dataset.held_out):
        rows, scores = dataset.task.train.take(own), run.record["held_out"][str(client)]
        assert set(rows.texts).isdisjoint(dataset.examples(client).texts)
        for whose, which in (("global", None), ("own", client)):
            said = run.predict([text for (text,) in rows.texts], client=which)
            right = [
                dataset.task.label_names[y] == s for y, s in zip(rows.labels, said, strict=True)
            ]
            assert scores[whose]["accuracy"] == sum(right) / len(rows)
        assert scores["global"]["rows"] == len(rows)


def test_training_alone_is_the_strategy_local(simulate, simulated, fedavg):
    local = simulate(*fedavg, "strategy.name=local", "evaluation.alone=false").read_result()
    for client, scores in simulated.read_result()["held_out"].items():
        assert scores["alone"] == pytest.approx(local["held_out"][client]["own"])


def test_sites_give_the_scores_of_their_simulation(deploy, nodes, simulated, fedavg):
    for node in nodes[:2]:
        node["release-scores"] = True
    expected = simulated.read_result()["held_out"]
    assert deploy(*fedavg).read_result()["held_out"] == {id: expected[id] for id in "01"}


def test_the_client_that_gains_least_comes_first():
    def scores(**accuracies):
        return {whose: {"accuracy": own, "rows": 9.0} for whose, own in accuracies.items()}

    first, second = {"global": 0.5, "own": 0.0}, {"global": 0.75, "own": 0.5}
    table = HeldOut.of(
        {"data": {}}, {"0": scores(**first, alone=0.25), "1": scores(**second, alone=1)}
    )
    assert table.lines == [
        ["client 1", "9", "0.750", "0.500", "1.000", "-0.250", "-0.500"],
        ["client 0", "9", "0.500", "0.000", "0.250", "+0.250", "-0.250"],
    ]
    assert "For 1 of 2" in table.verdict and table.verdict.endswith("client 1, at -0.250.")


@pytest.mark.full
def test_a_site_keeps_its_models_if_training_alone_fails(deploy, fedavg, monkeypatch, tmp_path):
    def failing(*_):
        raise MemoryError

    monkeypatch.setattr(held_out, "trained_alone", failing)
    run = deploy(*fedavg, "federation.score-sites=false").read_result()["run_id"]
    kept = tmp_path / "site-0" / "runs" / run
    assert json.loads((kept / "result.json").read_text())["status"] == "completed"
    assert earlier_runs([str(kept / "model")])[0]["run"] == run


@pytest.mark.full
def test_the_report_shows_them(simulated, tmp_path):
    Report([simulated.path]).write_page(tmp_path)
    result = simulated.read_result()
    assert HeldOut.of(result, result["held_out"]).verdict in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("strategy", ["fedridge", pytest.param("fedavg", marks=pytest.mark.full)])
def test_in_a_private_run_they_stay_with_the_client(
    deploy, nodes, simulate, fedavg, strategy, tmp_path
):
    settings = *fedavg, f"strategy.name={strategy}", *PRIVATE
    nodes[0]["release-scores"] = True
    result = deploy(*settings).read_result()
    kept = tmp_path / "site-0" / "runs" / result["run_id"]
    assert result["held_out"] == {}
    alone = json.loads((kept / "result.json").read_text())["held_out"]["alone"]
    assert "## Scores" not in (kept / "model" / "README.md").read_text()

    run = simulate(*settings)
    assert run.read_result()["held_out"] == {} and not run.private_scores.is_relative_to(run.path)
    assert (
        json.loads((run.private_scores / "client-0.json").read_text())["alone"].keys()
        == alone.keys()
    )
    if strategy == "fedridge":
        assert alone["accuracy"] > 0.8
        return
    # These are the defaults without privacy, for so small a model and so few rows.
    plain = "epochs=20", "batch-size=16", "learning-rate=5e-4", "schedule=linear"
    local = simulate(*fedavg, "strategy.name=local", *(f"clients.{own}" for own in plain))
    assert alone == pytest.approx(local.read_result()["held_out"]["0"]["own"])
