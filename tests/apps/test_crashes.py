"""A few of the benchmark's cases: real processes, really killed."""

import random
from pathlib import Path

import pytest
from crashes import VICTIMS, Bench

from tests import sites

pytestmark = pytest.mark.full


@pytest.fixture
def bench(tmp_path, toy_config):
    files = sites.write_files(tmp_path)[:2]
    return Bench(tmp_path, sites.simulating(toy_config, files), files, tmp_path, random.Random(1))


@pytest.mark.parametrize("privacy", ["none", "secret"])
def test_a_run_outlives_a_kill_and_a_failing_write(bench, privacy):
    (*_, last) = bench.survive("local", [("server", "kill"), ("server", "write")], privacy)
    assert last.out.status() == "completed" and last.starts > 1


def test_a_deployed_run_outlives_each_of_its_processes(bench, classifier_folder):
    bench.models = Path(classifier_folder("bert")).parent
    bench.settings = ["strategy.name=fedavg", f"clients.models={classifier_folder('bert')}"]
    faults = [(victim, "kill") for victim in dict.fromkeys(VICTIMS)]
    with bench.deployment() as real:
        trials = bench.survive("deployed", faults, "reproducible", real)
    assert sum(trial.starts for trial in trials) <= len(trials) + 1  # only the server's ends a run


def test_a_run_on_ray_outlives_its_worker(bench):
    (*_, last) = bench.survive("ray", [("worker", "kill")], "none")
    assert last.out.status() == "completed" and last.starts > 1
