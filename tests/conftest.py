import json
import os
from functools import cache

from fedsyn.network import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)  # before any library reads its switch

import pytest
import tomli_w
from hypothesis import settings

from fedsyn import load_config
from fedsyn.devices import Compute
from fedsyn.federation.engines import run_plan
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan
from tests import toy

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def cpu():
    return Compute.choose("cpu")


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    return cache(lambda family: str(toy.save_classifier(tmp_path_factory.mktemp(family), family)))


@pytest.fixture(scope="session")
def generator_folder(tmp_path_factory):
    return str(toy.save_generator(tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="session")
def toy_config(tmp_path_factory, classifier_folder, generator_folder):
    """FedSTG with two BERT and two DistilBERT clients, in a few seconds."""
    folder = tmp_path_factory.mktemp("experiment")
    toy.write_reviews(folder / "train.csv", 400, seed=1)
    toy.write_reviews(folder / "test.csv", 200, seed=2)
    training = {"learning-rate": 3e-3}
    models = [classifier_folder("bert"), classifier_folder("distilbert")]
    config = {
        "rounds": 2,
        "device": "cpu",
        "strategy": {"fedstg": {"passes": 2, "texts-per-exchange": 64, "reward-texts": 32}},
        "data": {"train": "train.csv", "test": "test.csv"},
        "partition": {"alpha": 10.0},
        "clients": {"count": 4, "models": models, "epochs": 5, "threads": 1, **training},
        "server": {"model": classifier_folder("bert"), **training},
        "generator": {
            "model": generator_folder,
            "texts-per-round": 128,
            "max-new-tokens": 12,
            "learning-rate": 1e-3,
        },
        "prompt": {
            "system": "",
            "user": "write {label} {thing}",
            "attributes": {"thing": toy.THINGS},
            "openings": ["", "the"],
        },
    }
    (folder / "toy.toml").write_text(tomli_w.dumps(config))
    return folder / "toy.toml"


class FinishedRun(RunFolder):
    def lines(self, name):
        return [json.loads(line) for line in (self.path / name).read_text().splitlines()]

    def numbers(self):
        """All that a run computed: its figures, its texts and every weight, but no timing."""
        ignored = {"seconds", "run_id", "server_threads"}
        records = [self.read_result(), *self.lines("metrics.jsonl"), *self.read_texts()]
        weights = {
            f.relative_to(self.path): f.read_bytes() for f in self.path.rglob("*.safetensors")
        }
        return [{k: v for k, v in r.items() if k not in ignored} for r in records], weights


@pytest.fixture(scope="session")
def finished_run():
    return FinishedRun


@pytest.fixture(scope="session")
def run_locally(tmp_path_factory, toy_config):
    def run(*overrides, config=toy_config, out=None):
        folder = FinishedRun(out or tmp_path_factory.mktemp("run"))
        run_plan(Plan.of(load_config(config, overrides)), folder, "local")
        return folder

    return run


@pytest.fixture(scope="session")
def toy_run(run_locally):
    return run_locally()
