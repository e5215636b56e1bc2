"""Whole runs on texts whose label shows only after the first window."""

import csv
import random

import pytest

from tests import toy
from tests.sites import LABELS

pytestmark = pytest.mark.full

PRIVATE = ["privacy.epsilon=50", "privacy.reproducible=true", "clients.batch-size=100"]
PRIVATE += ["clients.learning-rate=1e-2", "clients.tuning=full"]


def write_documents(path, count, seed):
    rng = random.Random(seed)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for label in rng.choices(list(toy.WORDS), k=count):
            filler = " ".join(rng.choices(toy.THINGS, k=rng.randrange(12, 24)))
            writer.writerow([" ".join([filler, *rng.choices(toy.WORDS[label], k=6)]), label])
    return path


@pytest.mark.parametrize(
    ("settings", "learns"),
    [
        (["strategy.name=fedavg"], True),
        (["strategy.name=fedavg", "data.keep=head"], False),
        (["strategy.name=fedproto"], True),
        (["strategy.name=central", *PRIVATE], True),
    ],
)
def test_a_label_at_a_texts_end_is_learnt(
    run_locally, classifier_folder, tmp_path, settings, learns
):
    train = write_documents(tmp_path / "train.csv", 600, seed=0)
    test = write_documents(tmp_path / "test.csv", 100, seed=1)
    data = [f"data.train={train}", f"data.test={test}", "data.max-length=12", LABELS]
    clients = [f"clients.models={classifier_folder('bert')}", "clients.count=2"]
    run = run_locally(*data, *clients, *settings)
    result = run.read_result()
    assert run.read_config().data.keep == ("all" if learns else "head")
    score = result["accuracy"] or result["client_accuracy_mean"]
    if result["epsilon"]:  # Under noise, a model that is not pretrained learns only to rank.
        score = result["auroc"]
    assert score > 0.9 if learns else score < 0.7, score
