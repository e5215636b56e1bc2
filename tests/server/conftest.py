import pytest

from client_app import app
from fedsyn import load_config
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.planning import make_plan
from fedsyn.server.clients import Clients
from fedsyn.server.progress import Progress
from fedsyn.server.result import create_run


@pytest.fixture
def connect(toy_config, tmp_path_factory):
    def connect(*overrides, grid=LocalGrid, config=toy_config):
        plan = make_plan(load_config(config, ["clients.epochs=1", *overrides]))
        folder = RunFolder(tmp_path_factory.mktemp("run"))
        create_run(plan, folder)
        return Clients(grid(app, [{}] * 4), plan, folder, Progress(folder.log, 1)), folder

    return connect
