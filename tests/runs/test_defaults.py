"""The defaults that depend on the models, the data and privacy."""

import json
import os
import tomllib

import pytest
import tomli_w
import transformers

from fedsyn import load_config, run
from fedsyn.config.load import config_of
from fedsyn.config.schema import TrainingConfig
from fedsyn.runs.defaults import learning_rate
from fedsyn.runs.planning import foreseen, make_plan
from fedsyn.server.checkpointer import Checkpointer
from tests import toy
from tests.runs.test_resume import dying
from tests.sites import LABELS


@pytest.fixture
def bare(toy_config, tmp_path):
    """The toy config without any training setting."""
    table = tomllib.loads(toy_config.read_text())
    table["data"] |= {key: str(toy_config.parent / table["data"][key]) for key in ("train", "test")}
    table["clients"] = {"count": 2, "models": table["clients"]["models"]}
    table["server"] = {"model": table["server"]["model"]}
    (tmp_path / "bare.toml").write_text(tomli_w.dumps(table | {"strategy": {"name": "local"}}))
    return tmp_path / "bare.toml"


def resolved(config, *overrides):
    return foreseen(make_plan(load_config(config, [LABELS, *overrides]))).config


@pytest.mark.parametrize(
    ("width", "depth", "usual"), [(768, 12, 3e-5), (1024, 24, 1e-5), (384, 6, 1e-4), (128, 2, 5e-4)]
)
def test_the_learning_rate_is_the_usual_one_for_the_models_size(tmp_path, width, depth, usual):
    transformers.BertConfig(
        hidden_size=width, num_hidden_layers=depth, num_attention_heads=2
    ).save_pretrained(tmp_path)
    assert learning_rate(str(tmp_path), TrainingConfig()) == usual
    assert learning_rate(str(tmp_path), TrainingConfig(tuning="lora")) == pytest.approx(10 * usual)


def test_more_rows_take_fewer_epochs_and_privacy_takes_larger_steps(bare, tmp_path):
    many = f"data.train={toy.write_reviews(tmp_path / 'many.csv', 6000, seed=1)}"
    small, large = resolved(bare).clients, resolved(bare, many).clients
    private = resolved(bare, many, "privacy.epsilon=8").clients
    assert small.epochs > large.epochs and small.batch_size < large.batch_size
    assert private.batch_size > 4 * large.batch_size and private.learning_rate > large.learning_rate
    distilling = private.for_distilling()
    assert (distilling.batch_size, distilling.learning_rate) == (32, large.learning_rate)


def test_each_model_gets_its_own_rate_unless_one_is_written(bare, classifier_folder, tmp_path):
    large = toy.save_classifier(tmp_path / "large", "bert")
    transformers.AutoConfig.from_pretrained(
        large, hidden_size=768, num_hidden_layers=12
    ).save_pretrained(large)
    models = f"clients.models={json.dumps([classifier_folder('bert'), str(large)])}"
    for written, rates in (([], [5e-4, 3e-5]), (["clients.learning-rate=2e-5"], [2e-5, 2e-5])):
        clients = resolved(bare, models, *written).clients
        assert [clients.settings_of(id).learning_rate for id in (0, 1)] == rates


def test_they_stay_open_on_the_way_to_a_server_and_are_settled_in_the_run_folder(bare, fedsyn):
    asked = load_config(bare, [LABELS, "privacy.epsilon=8"])
    settled = foreseen(make_plan(config_of(asked.as_table()))).config
    again = foreseen(make_plan(config_of(settled.as_table()))).config
    assert settled == foreseen(make_plan(asked)).config == again
    keys = {"batch-size", "learning-rate", "epochs", "threads", "distil-learning-rate"}
    assert keys <= settled.as_table()["clients"].keys() - asked.as_table()["clients"].keys()
    shown = fedsyn("check", bare, LABELS, "privacy.epsilon=8")[1]
    assert f"epochs = {settled.clients.epochs}" in shown and "max-grad-norm = 0.1" in shown


@pytest.mark.parametrize("privacy", [[], ["privacy.epsilon=8", "privacy.reproducible=true"]])
def test_clients_learn_with_nothing_set(run_locally, bare, toy_run, tmp_path, privacy):
    """The clients start from a trained encoder under a new head."""
    for kind in (transformers.AutoModel, transformers.AutoTokenizer):
        kind.from_pretrained(toy_run.model()).save_pretrained(tmp_path / "encoder")
    privacy = [*privacy, "privacy.public-start=true"] if privacy else []
    privacy = [*privacy, f"clients.models={tmp_path / 'encoder'}", "clients.tuning=lora"]
    rows = f"data.train={toy.write_reviews(tmp_path / 'rows.csv', 1500, seed=1)}"
    assert run_locally(LABELS, rows, *privacy, config=bare).read_result()["accuracy"] > 0.9


def test_threads_follow_the_environment_and_a_resumed_run_keeps_its_own(
    run_locally, bare, monkeypatch, tmp_path
):
    def threads(cores, limit, *overrides):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
        monkeypatch.setenv("OMP_NUM_THREADS", limit)
        return resolved(bare, *overrides).clients.threads

    assert [threads(8, ""), threads(1, ""), threads(8, "1"), threads(8, "1,4")] == [2, 1, 1, 1]
    assert [threads(16, limit, "strategy.name=fedridge") for limit in ("", "3")] == [8, 2]
    assert threads(1, "1", "clients.threads=4") == 4

    (out := tmp_path / "out").mkdir()
    with dying(Checkpointer, "commit", 2):
        run_locally("clients.epochs=1", config=bare, out=out)
    assert threads(8, "") == 2
    assert run(bare, "clients.epochs=1", out=out, resume=True).record["status"] == "completed"
    assert load_config(out / "config.toml").clients.threads == 1


def test_check_estimates_a_time_that_grows_with_the_work(fedsyn, bare):
    def seconds(epochs):
        facts = json.loads(fedsyn("check", bare, f"clients.epochs={epochs}", "--json")[1])
        return facts["estimates"]["seconds"]

    assert seconds(10**6) > 100 * seconds(1) and "Time      about" in fedsyn("check", bare)[1]
