"""Sites as nodes of the local grid: the real apps and node configs, without the network."""

import tomllib
from pathlib import Path

import pytest
import tomli_w

import client_app
import server_app
from fedsyn import load_config
from fedsyn.client.site_ledger import start_ledger
from fedsyn.launch.staging import run_config_of
from fedsyn.protocol.local_grid import LocalGrid, context_with
from tests import sites
from tests.deployment.local_sites import Recording
from tests.finished import FinishedRun

SCORED = (*sites.THREE, "federation.score-sites=true")


@pytest.fixture(scope="session")
def site_files(tmp_path_factory):
    return sites.write_files(tmp_path_factory.mktemp("sites"))


@pytest.fixture(scope="session")
def models(classifier_folder):
    return Path(classifier_folder("bert")).parent


@pytest.fixture(scope="session")
def simulate(run_locally, toy_config, site_files):
    config = sites.simulating(toy_config, site_files)
    return lambda *overrides: run_locally(*sites.THREE, *overrides, config=config)


@pytest.fixture
def nodes(tmp_path, site_files, models):
    configs = [
        {"id": id, "data": str(file), "models": str(models), "device": "cpu"}
        | {"state-folder": str(tmp_path / f"site-{id}"), "allow-non-private": True}
        for id, file in enumerate(site_files)
    ]
    for config in configs:
        start_ledger(Path(config["state-folder"]))
    return configs


@pytest.fixture
def deploy(toy_config, nodes, tmp_path_factory):
    def deploy(*overrides, grid=LocalGrid, out=None, config=toy_config, common=SCORED):
        folder = FinishedRun(out or tmp_path_factory.mktemp("run"))
        folder.path.mkdir(exist_ok=True)
        settings = [*common, "federation.join-timeout=60", *overrides]
        run_config = run_config_of(load_config(config, settings), folder.path, resume=bool(out))
        server_app.app(grid(client_app.app, nodes), context_with(run_config))
        return folder

    return deploy


@pytest.fixture
def recording():
    return type("Recorded", (Recording,), {"messages": []})


@pytest.fixture
def without_test(toy_config, tmp_path):
    table = tomllib.loads(toy_config.read_text()) | {"data": {}}
    (tmp_path / "no-test.toml").write_text(tomli_w.dumps(table))
    return tmp_path / "no-test.toml"
