"""The shipped quick start, with its pretrained models from the hub."""

import csv

import pytest

from fedsyn import load_config
from fedsyn.data.tasks import load_task

pytestmark = pytest.mark.slow


def test_the_quick_start_learns_from_its_clients(start_fedsyn, run_locally, finished_run, tmp_path):
    run = start_fedsyn("run", "quickstart", "--out", "out").watch(seconds=1800)
    assert run.process.returncode == 0, run.output
    result = finished_run(tmp_path / "out").read_result()
    assert result["accuracy"] >= 0.65
    assert sum(client["accuracy"] - client["accuracy_alone"] for client in result["clients"]) > 0

    # It is the clients' knowledge that gets through: with their labels flipped, it is below chance.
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
    flipped = run_locally(*files, *quicker, config="quickstart").read_result()
    assert flipped["data"]["task"] == "rotten-tomatoes"
    assert flipped["accuracy"] < 0.45
