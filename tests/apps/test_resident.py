"""A real site's processes: killed, stopped, copied and called by a stranger."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.runtime import RuntimeHttpClient

from fedsyn.launch import superlink
from tests import sites
from tests.finished import FinishedRun

pytestmark = pytest.mark.full

SITE = "site-0"
DRAWS = """
import random
import numpy, torch
from fedsyn.deployment import resident

def draw():
    resident.reseed()
    print(random.random(), numpy.random.random(), torch.rand(1, dtype=torch.float64).item())

for _ in range(2):
    (child := resident.FORK.Process(target=draw)).start()
    child.join()
"""


@pytest.fixture(scope="module")
def real(tmp_path_factory, classifier_folder):
    folder = tmp_path_factory.mktemp("resident")
    models = Path(classifier_folder("bert")).parent
    with sites.RealDeployment(folder / "deployed", sites.write_files(folder)[:1], models) as real:
        real.wait_until(lambda: connections(real))
        yield real


@pytest.fixture
def run(toy_config, classifier_folder, tmp_path):
    settings = [sites.LABELS, "clients.count=1", "strategy.name=fedavg"]
    settings.append(f"clients.models={classifier_folder('bert')}")
    return ["run", toy_config, *settings, "--out", tmp_path / "out"]


def connections(real):
    return real.log(SITE).count("SuperNode ID")


def test_no_two_children_draw_the_same_numbers():
    done = subprocess.run([sys.executable, "-c", DRAWS], capture_output=True, check=True)
    assert len(set(done.stdout.split())) == 6


def test_a_local_user_cannot_claim_the_sites_requests(real):
    (supernode,) = real.named(SITE, "supernode")
    (port,) = (own.laddr.port for own in supernode.net_connections() if own.status == "LISTEN")
    client = RuntimeHttpClient.from_server_address(f"127.0.0.1:{port}", True, None, [])
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        client.AcquireTask(AcquireTaskRequest())


def test_neither_a_second_start_nor_a_copy_displaces_a_site(real):
    again = subprocess.run([real.folder / SITE / "start.sh"], env=real.env, capture_output=True)
    assert again.returncode == 2 and b"is running already" in again.stderr
    before = connections(real)
    shutil.copytree(real.folder / SITE, real.folder / "copy")
    real.start("copy")
    assert real.processes["copy"].wait(300) == 1
    assert "Another site is connected with its key" in real.log("copy")
    assert "SuperNode ID" not in real.log("copy") and connections(real) == before


def test_a_request_whose_process_hangs_is_delivered_again(real, run, tmp_path):
    submitter = subprocess.Popen([*sites.FEDSYN, *run, "--federation", "sites"], env=real.submitter)
    out = FinishedRun(tmp_path / "out")
    real.wait_until(lambda: out.log.exists() and "have joined" in out.log.read_text())
    while not (children := real.named(SITE, "request")):
        assert submitter.poll() is None
    children[0].suspend()
    assert submitter.wait(600) == 0 and out.status() == "completed"
    assert not children[0].is_running()
    assert not (real.folder / SITE / "flwr" / "apps").exists()  # no bundle was unpacked


@pytest.mark.parametrize("depth", [0, 1], ids=["the command", "its supervisor"])
def test_nothing_outlives_a_killed_process_and_the_site_connects_again(real, depth):
    before, tree = connections(real), real.tree(SITE)
    tree[depth].kill()
    real.wait_until(lambda: not any(map(is_alive, tree[depth:])))
    if depth == 0:
        real.start(SITE)
    real.wait_until(lambda: connections(real) > before)
    assert "refuses" not in real.log(SITE)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_submitted_run_that_never_starts_fails(real, run, fedsyn, monkeypatch):
    real.wait_until(lambda: not real.apps("server"))
    (superexec,) = real.find("server", lambda process: process.name().startswith("flower-superex"))
    superexec.kill()
    monkeypatch.setenv("FLWR_HOME", real.submitter["FLWR_HOME"])
    monkeypatch.setattr(superlink, "RUN_START_SECONDS", 1)
    status, _, error = fedsyn(*run, "--federation", "sites")
    assert status == 1 and f"Its log is {real.folder / 'server' / 'superlink.log'}" in error


def test_a_simulation_that_never_starts_fails(run, fedsyn, monkeypatch, tmp_path):
    (broken := tmp_path / "flwr-simulation").write_text("#!/bin/sh\nexit 1\n")
    broken.chmod(0o700)
    usual = superlink.flower_environment

    def with_broken_command(home):
        env = usual(home)
        return env | {"PATH": os.pathsep.join([str(tmp_path), env["PATH"]])}

    monkeypatch.setattr(superlink, "flower_environment", with_broken_command)
    monkeypatch.setattr(superlink, "RUN_START_SECONDS", 15)
    status, _, error = fedsyn(*run, "--engine", "ray")
    assert status == 1 and f"Its log is {FinishedRun(tmp_path / 'out').engine_log}" in error
