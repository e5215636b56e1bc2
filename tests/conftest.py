import json
import os
import shlex
import shutil
import signal
import sys
import sysconfig
from functools import cache
from pathlib import Path

from fedsyn.utils.network import NO_TELEMETRY, free_port

os.environ.update(NO_TELEMETRY)  # before any library reads its switch

import pytest
import tomli_w
from hypothesis import settings

from fedsyn import load_config
from fedsyn.cli.main import main
from fedsyn.launch.engines import run_plan
from fedsyn.launch.superlink import private_environment
from fedsyn.runs.planning import make_plan
from fedsyn.runs.provenance import KEY
from fedsyn.runtime.devices import Compute
from fedsyn.utils.supervisor import supervised
from tests import toy
from tests.finished import FinishedRun
from tests.watched import Watched

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
    models = classifier_folder("bert"), classifier_folder("distilbert")
    return toy.write_config(tmp_path_factory.mktemp("experiment"), *models, generator_folder)


@pytest.fixture(scope="session")
def finished_run():
    return FinishedRun


@pytest.fixture(scope="session")
def run_locally(tmp_path_factory, toy_config):
    def run(*overrides, config=toy_config, out=None, resume=False):
        folder = FinishedRun(out or tmp_path_factory.mktemp("run"))
        run_plan(make_plan(load_config(config, overrides)), folder, "local", resume)
        return folder

    return run


@pytest.fixture(scope="session")
def toy_run(run_locally):
    return run_locally()


@pytest.fixture(scope="session")
def public_model(toy_run, tmp_path_factory):
    """The toy run's model, standing for one that was pretrained on public texts."""
    folder = shutil.copytree(toy_run.model(), tmp_path_factory.mktemp("public") / "model")
    content = json.loads((folder / "config.json").read_text())
    del content[KEY]
    (folder / "config.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def start_fedsyn(tmp_path):
    started = []

    def start(*arguments, **env):
        command = [Path(sysconfig.get_path("scripts"), "fedsyn"), *arguments]
        started.append(Watched(command, tmp_path, os.environ | env))
        return started[-1]

    yield start
    for watched in started:
        watched.process.kill()
        watched.process.wait()


@pytest.fixture
def flwr_run(tmp_path_factory, tmp_path, finished_run):
    """Plain `flwr run` in the checkout. The guard ends the SuperLink that it leaves."""

    def run(config, *overrides, options=(), **extra_env):
        env = private_environment(tmp_path_factory.mktemp("h"))
        env |= {"FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()), "RAY_TMPDIR": "/tmp"}
        out, log, settings = (tmp_path / name for name in ("out", "log", "run.toml"))
        run_config = {"config": str(config), "overrides": shlex.join(overrides), "out": str(out)}
        settings.write_text(tomli_w.dumps(run_config))
        checkout = Path(__file__).parents[1]
        command = ["flwr", "run", str(checkout), "--stream", "-c", str(settings), *options]
        with supervised(command, env | extra_env, log) as flwr:
            flwr.wait(timeout=600)
        return finished_run(out), log.read_text()

    return run


@pytest.fixture
def fedsyn(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["fedsyn", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return call
