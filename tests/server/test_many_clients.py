"""Of very many clients, a sample is scored."""

from statistics import fmean

import pytest

from fedsyn import load_config
from fedsyn.config.load import config_of
from fedsyn.config.migration import migrated
from fedsyn.onboarding.estimates import _Estimator
from fedsyn.runs.defaults import as_begun, settled
from fedsyn.runs.planning import draft_plan, make_plan
from fedsyn.runs.summary import closing_summary
from fedsyn.runs.yardstick import shortfalls
from fedsyn.studies.batch import _row
from fedsyn.studies.jobs import Job

MANY = ["clients.count=6", "partition.kind=iid", "evaluation.clients=2"]


@pytest.fixture
def short_run(run_locally, classifier_folder):
    def run(*overrides):
        model = f'clients.models=["{classifier_folder("bert")}"]'
        folder = run_locally(*MANY, model, "rounds=1", "clients.epochs=1", *overrides)
        run.folders.append(folder)
        result = folder.read_result()
        scores = {c["id"]: c["accuracy"] for c in result["clients"] if c["accuracy"] is not None}
        return result, scores, [id for id in range(6) if folder.model(id).is_dir()]

    run.folders = []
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
    assert result["clients_scored"] == 2 and "clients_scored" not in whole

    folder = short_run.folders[0]
    assert "best client of 2 sampled training alone" in (folder.model() / "README.md").read_text()
    assert "clients' mean of 2 sampled" in closing_summary(folder)
    row = _row(Job(folder.read_config(), folder), ["accuracy"])
    assert ["of 2 sampled" in cell for cell in row[2:]] == [False, True]
    beaten = [client | {"accuracy": 0, "accuracy_alone": 1} for client in result["clients"][:2]]
    for model in (result["global_model"], None):
        warnings = shortfalls(result | {"accuracy": 0, "clients": beaten, "global_model": model})
        assert sum("of 2 sampled" in words for words in warnings) == 2


def test_clients_that_have_trained_are_saved_and_all_if_that_is_asked_for(short_run, connect):
    _, _, saved = short_run("strategy.name=fedavg", "clients.fraction=0.1")
    asked_for = short_run(
        "strategy.name=fedavg", "clients.fraction=0.1", "clients.keep-models=true"
    )
    assert asked_for[2] == list(range(6))
    clients, _ = connect(*MANY, "clients.fraction=0.1")
    assert saved == [client.id for client in clients.sample(1).members]


def test_a_resumed_run_scores_and_saves_as_many_as_when_it_began(toy_config):
    config = load_config(toy_config, ["clients.count=150"])
    stored = settled(config).as_table()
    resumed = as_begun(config, migrated(config_of(stored)))
    assert resumed.evaluation.clients == 100 and resumed.clients.keep_models is None
    del stored["evaluation"]["clients"]
    stored["clients"]["keep-models"] = True
    resumed = as_begun(config, migrated(config_of(stored)))
    assert resumed.evaluation.clients == 150 and resumed.clients.keep_models


def test_the_estimate_of_disk_counts_the_saved_models_and_the_kept_texts(
    toy_config, classifier_folder
):
    def disk(*overrides):
        model = f'clients.models=["{classifier_folder("bert")}"]'
        return _Estimator(draft_plan(load_config(toy_config, [*MANY, model, *overrides]))).disk()

    fedavg = "strategy.name=fedavg"
    none, every = (disk(fedavg, f"clients.keep-models={own}") for own in ("false", "true"))
    assert 3 * (disk(fedavg) - none) == every - none > 0
    assert disk() > disk("strategy.fedstg.client-passes=0")


def test_models_that_clients_keep_as_their_own_are_all_saved(short_run):
    _, scores, saved = short_run("strategy.name=local")
    assert len(scores) == 2 and saved == list(range(6))


def test_noisy_updates_are_all_saved_since_no_rerun_repeats_them(toy_config, classifier_folder):
    fedavg = ["strategy.name=fedavg", f'clients.models=["{classifier_folder("bert")}"]']
    assert make_plan(load_config(toy_config, fedavg)).clients_hold_updates
    private = [*fedavg, "privacy.epsilon=8", 'data.labels=["negative","positive"]']
    assert not make_plan(load_config(toy_config, private)).clients_hold_updates


def test_the_seed_draws_the_sample_and_a_robust_mean_scores_all(connect):
    samples = [list(connect(*MANY, f"seed={seed}")[0].evaluated()) for seed in (0, 0, 1, 2)]
    assert samples[0] == samples[1] and len(set(map(tuple, samples))) > 1
    assert len(connect(*MANY, "federation.aggregation=median")[0].evaluated()) == 6
