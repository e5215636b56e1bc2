"""Of very many clients, a sample is scored."""

from statistics import fmean

import pytest

from fedsyn import load_config
from fedsyn.runs.plan import Plan

MANY = ["clients.count=6", "partition.kind=iid", "evaluation.clients=2"]


@pytest.fixture
def short_run(run_locally, classifier_folder):
    def run(*overrides):
        model = f'clients.models=["{classifier_folder("bert")}"]'
        folder = run_locally(*MANY, model, "rounds=1", "clients.epochs=1", *overrides)
        result = folder.read_result()
        scores = {c["id"]: c["accuracy"] for c in result["clients"] if c["accuracy"] is not None}
        return result, scores, [id for id in range(6) if folder.model(id).is_dir()]

    return run


def test_the_sample_scores_as_among_all_and_the_result_says_so(short_run):
    result, scores, saved = short_run("strategy.name=fedavg", "evaluation.alone=true")
    whole, all_scores, all_saved = short_run("strategy.name=fedavg", "evaluation.clients=6")

    assert len(scores) == 2 and scores.items() <= all_scores.items()
    assert result["accuracy"] == whole["accuracy"]
    assert result["client_accuracy_mean"] == fmean(scores.values())
    assert [c["id"] for c in result["clients"] if "accuracy_alone" in c] == saved == list(scores)
    assert all_saved == list(all_scores) == list(range(6))
    assert any("sample of 2 clients" in note for note in result["notes"])
    assert not any("sample of" in note for note in whole["notes"])


def test_models_that_clients_keep_as_their_own_are_all_saved(short_run):
    _, scores, saved = short_run("strategy.name=local")
    assert len(scores) == 2 and saved == list(range(6))


def test_noisy_updates_are_all_saved_since_no_rerun_repeats_them(toy_config, classifier_folder):
    fedavg = ["strategy.name=fedavg", f'clients.models=["{classifier_folder("bert")}"]']
    assert Plan.of(load_config(toy_config, fedavg)).clients_hold_updates
    private = [*fedavg, "privacy.epsilon=8", 'data.labels=["negative","positive"]']
    assert not Plan.of(load_config(toy_config, private)).clients_hold_updates


def test_the_seed_draws_the_sample_and_a_robust_mean_scores_all(connect):
    samples = [list(connect(*MANY, f"seed={seed}")[0].evaluated()) for seed in (0, 0, 1, 2)]
    assert samples[0] == samples[1] and len(set(map(tuple, samples))) > 1
    assert len(connect(*MANY, "federation.aggregation=median")[0].evaluated()) == 6
