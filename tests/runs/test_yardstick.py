"""The baselines of a run, and its warnings when it does not beat them."""

import pytest

from fedsyn.runs.plan import Plan
from tests import toy
from tests.sites import LABELS

SHORT = ["rounds=3", "clients.epochs=1", "clients.fraction=0.5", "clients.schedule=linear"]
SHORT += ["evaluation.alone=true", "generator.texts-per-round=16"]


@pytest.mark.parametrize("strategy", ["fedavg", "fedstg"])
def test_clients_alone_score_as_under_local_and_nothing_else_changes(
    run_locally, classifier_folder, strategy
):
    settings = [*SHORT, f"strategy.name={strategy}", f"clients.models={classifier_folder('bert')}"]
    run, alone = run_locally(*settings), run_locally(*settings, "strategy.name=local")
    pairs = zip(run.read_result()["clients"], alone.read_result()["clients"], strict=True)
    scores = [(c["accuracy_alone"], own["accuracy"]) for c, own in pairs if "accuracy_alone" in c]
    assert len(set(scores)) > 1 and all(ours == theirs for ours, theirs in scores)
    without = run_locally(*settings, "evaluation.alone=false")
    assert run.numbers("accuracy_alone", "notes") == without.numbers("notes")


def test_a_model_that_is_worth_nothing_says_so_at_the_end(run_locally, toy_run):
    lazy = [
        "server.learning-rate=1e-9",
        "rounds=1",
        "evaluation.alone=true",
        "tracking.report=true",
    ]
    run = run_locally(*lazy)
    counts = [sum(row) for row in run.read_confusion()]
    assert run.read_result()["commonest_label"]["accuracy"] == max(counts) / sum(counts)
    ending = run.log.read_text().splitlines()[-5:]
    for words in ("does not beat always answering", "training alone (up to"):
        assert any(line.startswith("Warning: The global") and words in line for line in ending)
        assert words in (run.path / "report.html").read_text()
        assert words in (run.model() / "README.md").read_text()
    assert "Warning" not in toy_run.log.read_text()


def test_a_private_client_does_not_train_again_for_the_yardstick(
    run_locally, monkeypatch, tmp_path
):
    rows = f"data.train={toy.write_reviews(tmp_path / 'rows.csv', 60, seed=1)}"
    settings = [*SHORT, rows, LABELS, "privacy.epsilon=8", "rounds=1"]
    assert not any("accuracy_alone" in c for c in run_locally(*settings).read_result()["clients"])
    monkeypatch.setattr(Plan, "scores_alone", True)
    run = run_locally(*settings)
    assert "would cost ε" in run.log.read_text()
    assert not any("accuracy_alone" in client for client in run.read_result()["clients"])
