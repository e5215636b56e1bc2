import shutil
from itertools import count

import pytest

from fedsyn import load_config
from fedsyn.config.load import save_config
from fedsyn.runs.folder import RunFolder


@pytest.fixture
def run_like(toy_run, tmp_path):
    """A copy of a real run's records, with other settings and figures."""
    numbers = count()

    def copy(*overrides, **result):
        folder = RunFolder(tmp_path / "runs" / str(next(numbers)))
        shutil.copytree(
            toy_run.path, folder.path, ignore=shutil.ignore_patterns("clients", "model")
        )
        config = load_config(folder.path / "config.toml", overrides)
        save_config(config, folder.path / "config.toml")
        named = {"strategy": config.strategy.name, "seed": config.seed}
        folder.write_result(folder.read_result() | named | result)
        return folder

    return copy
