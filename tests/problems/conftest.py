from functools import cache

import pytest

from tests.problems import toy_files


@pytest.fixture(scope="session")
def config_for(tmp_path_factory, classifier_folder):
    def write(problem):
        folder = tmp_path_factory.mktemp(problem)
        return toy_files.write_config(folder, problem, classifier_folder("bert"))

    return cache(write)


@pytest.fixture(scope="session")
def run_of(run_locally, config_for):
    """Each problem's shared run, which is fedavg with a plain classifier unless overridden."""
    return cache(lambda problem, *more: run_locally(*more, config=config_for(problem)))
