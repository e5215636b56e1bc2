"""The shipped quick start, with its pretrained models from the hub."""

import csv

import pytest

from fedsyn import load_config
from fedsyn.data.tasks import load_task


@pytest.mark.full
def test_the_quick_start_beats_every_client_alone(start_fedsyn, finished_run, tmp_path):
    run = start_fedsyn("run", "quickstart", "--out", "out").watch(seconds=1800)
    assert run.process.returncode == 0, run.output
    result = finished_run(tmp_path / "out").read_result()
    assert result["accuracy"] >= 0.8 and result["calibration_error"] < 0.05
    for client in result["clients"]:
        assert result["accuracy"] > client["accuracy_alone"] <= client["accuracy"] + 0.005
    assert sum(client["accuracy"] - client["accuracy_alone"] for client in result["clients"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("head", ["ridge", "random"])
def test_with_the_clients_labels_flipped_it_ends_below_chance(run_locally, tmp_path, head):
    """This shows that the global model learns from the clients, and not from the generator."""
    task = load_task(load_config("quickstart").data, seed=0)
    for name, examples, labels in (
        ("train", task.train, 1 - task.train.labels),
        ("test", task.test, task.test.labels),
    ):
        with (tmp_path / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            rows = [
                (text, task.label_names[y])
                for (text,), y in zip(examples.texts, labels, strict=True)
            ]
            csv.writer(file).writerows([("text", "label"), *rows])
    files = [f"data.{name}={tmp_path / name}.csv" for name in ("train", "test")]
    tiny = "google/bert_uncased_L-2_H-128_A-2"
    quicker = [f"clients.models={tiny}", f"server.model={tiny}", "generator.texts-per-round=96"]
    quicker += ["clients.count=2", "strategy.fedstg-plus.client-texts=0"]
    quicker += [
        f"server.head={head}",
        "server.learning-rate=2e-4",
        "strategy.fedstg-plus.final-splices=3000",
    ]
    flipped = run_locally(*files, *quicker, config="quickstart").read_result()
    assert flipped["data"]["task"] == "rotten-tomatoes"
    assert flipped["accuracy"] < 0.45
