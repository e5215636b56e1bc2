"""Whole runs with a closed-form head, without privacy."""

import pytest
import safetensors.torch
import torch

import fedsyn as api
from fedsyn import InputError
from fedsyn.client.worker import worker_for
from fedsyn.models.building import saved_classifier
from fedsyn.models.embedder import Embedder
from fedsyn.runs.embedding_cache import kept_embeddings, new_key
from tests import sites, toy


@pytest.fixture
def logits(test_rows, cpu):
    def of(run):
        model = saved_classifier(run.model(), cpu)
        return model.logits(model.tokenize([(row["text"],) for row in test_rows]))

    return of


@pytest.mark.parametrize(
    "federation",
    [["partition.alpha=0.01"], ["partition.alpha=100"], ["federation.secure-aggregation=true"]],
    ids=lambda own: own[0],
)
def test_any_federation_predicts_as_one_holder_of_all_rows(ridge, logits, noisy_labels, federation):
    pooled = logits(ridge(*noisy_labels, "clients.count=1", "clients.models=unused"))
    found = logits(ridge(*noisy_labels, *federation))
    torch.testing.assert_close(found.softmax(1), pooled.softmax(1), atol=2e-3, rtol=0)
    assert torch.equal(found.argmax(1), pooled.argmax(1))


@pytest.mark.parametrize("privacy", [[], ["privacy.epsilon=8", "privacy.reproducible=true"]])
def test_probabilities_say_how_often_labels_are_wrong(ridge, noisy_labels, test_rows, privacy):
    run = ridge(*noisy_labels, *privacy)
    shares = api.open_run(run.path).probabilities([row["text"] for row in test_rows])
    assert sum(max(own.values()) for own in shares) / len(shares) == pytest.approx(0.8, abs=0.05)
    assert run.read_result()["accuracy"] > 0.75 and run.read_result()["calibration_error"] < 0.07


def test_it_learns_pairs_and_their_labels_alone(ridge, tmp_path):
    pairs = 'data.text=["text", "second"]'
    assert ridge(pairs).read_result()["accuracy"] > 0.97
    flipped = toy.write_reviews(tmp_path / "flipped.csv", 400, seed=1, flipped=True)
    assert ridge(pairs, f"data.train={flipped}").read_result()["accuracy"] < 0.03


def test_a_client_alone_has_only_its_own_labels(ridge, toy_config, tmp_path):
    simulated = sites.simulating(toy_config, sites.write_files(tmp_path))
    run = ridge("clients.count=3", "evaluation.alone=true", config=simulated)
    result, positive = run.read_result(), sum(run.read_confusion()[1]) / 200
    first, _, one_label = (client["accuracy_alone"] for client in result["clients"])
    assert one_label == positive and first > 0.9 and result["accuracy"] >= first


def test_each_row_is_embedded_once_even_by_workers_that_forget(ridge, monkeypatch):
    embedded, embed = [], Embedder.embed

    def counting(self, tokens, *more):
        embedded.append(len(tokens))
        worker_for.cache_clear()
        return embed(self, tokens, *more)

    monkeypatch.setattr(Embedder, "embed", counting)
    ridge("evaluation.alone=true")
    assert sum(embedded) == 400 + 200


def test_kept_embeddings_open_only_with_their_key(tmp_path):
    file, key, first = tmp_path / "embeddings", new_key(), torch.full((50, 4), 0.123)
    kept_embeddings(file, key, lambda: first)
    assert first[0].numpy().tobytes() not in file.read_bytes()
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load_file(file)
    assert torch.equal(kept_embeddings(file, key, lambda: first + 1), first)
    assert torch.equal(kept_embeddings(file, new_key(), lambda: first + 1), first + 1)


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "ffa-lora", "central"])
def test_fine_tuning_starts_from_the_head(run_locally, ridge_run, one_model, logits, strategy):
    """At a learning rate of next to nothing, the model stays the head that it started from."""
    settings = [f"strategy.name={strategy}", one_model, "clients.head=ridge", "clients.steps=2"]
    still = run_locally(*settings, "clients.learning-rate=1e-9")
    torch.testing.assert_close(logits(still), logits(ridge_run), atol=0.05, rtol=0.01)
    moved = logits(run_locally(*settings, "clients.learning-rate=0.2", "rounds=1"))
    assert (moved - logits(ridge_run)).abs().max() > 0.5


def test_after_averaging_the_head_is_solved_for_again(run_locally, one_model, toy_config, tmp_path):
    """Clients of one label each pull the embeddings apart, and the larger one wins."""
    files = [
        toy.write_reviews(tmp_path / f"{label}.csv", count, seed=count, labels=[label])
        for label, count in (("negative", 60), ("positive", 240))
    ]
    settings = ["strategy.name=fedavg", one_model, sites.LABELS, "clients.count=2"]
    run = run_locally(*settings, "clients.head=ridge", config=sites.simulating(toy_config, files))
    first, last = run.read_metrics()
    assert first["accuracy"] < 0.7 and last["accuracy"] > 0.95
    assert [client["accuracy"] for client in last["clients"]] == [last["accuracy"]] * 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["strategy.name=local", "clients.head=ridge"], "cannot start its clients"),
        (["strategy.name=feddf", "clients.head=ridge"], "cannot start its clients"),
        (["strategy.name=fedstg", "server.head=ridge"], "solves for no closed-form head"),
        (["strategy.name=fedridge", "server.tuning=full"], "stays frozen"),
        (["strategy.name=dp-fedavg", "clients.head=ridge", "privacy.epsilon=8"], "own noise"),
        (["strategy.name=fedavg", "clients.head=ridge", "clients.tuning=prefix"], "changes the"),
        (["strategy.name=central", "clients.head=ridge", "clients.tuning=last-layer"], "nothing"),
    ],
)
def test_what_cannot_use_a_head_says_so_before_it_starts(run_locally, one_model, settings, cause):
    with pytest.raises(InputError, match=cause):
        run_locally(one_model, sites.LABELS, *settings)
