"""A few of the benchmark's cases: real processes, really killed."""

import random

import pytest
from crashes import Bench

from tests import sites

pytestmark = pytest.mark.full


@pytest.fixture
def bench(tmp_path, toy_config):
    files = sites.write_files(tmp_path)[:2]
    return Bench(tmp_path, sites.simulating(toy_config, files), files, tmp_path, random.Random(1))


@pytest.mark.parametrize("private", [False, True])
def test_a_run_outlives_a_kill_and_a_failing_write(bench, private):
    (*_, last) = bench.survive("local", [("server", "kill"), ("server", "write")], private)
    assert last.out.status() == "completed" and last.starts > 1


def test_a_run_on_ray_outlives_its_worker(bench):
    (*_, last) = bench.survive("ray", [("worker", "kill")], private=False)
    assert last.out.status() == "completed" and last.starts > 1
