"""`fedsyn run` and `flwr run` as users start them, on a real SuperLink and Ray."""

import signal
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
from flwr.cli.build import build_fab_from_disk

import server_app
from tests.watched import LOOPBACK, WATCHMAN

ROOT = Path(__file__).parents[2]


def test_ray_gives_the_local_engines_numbers_on_loopback_and_leaves_nothing(
    start_fedsyn, toy_config, toy_run, finished_run, tmp_path
):
    watchman = {
        "PYTHONPATH": str(WATCHMAN),
        "WATCHMAN_LOG": str(tmp_path / "hosts"),
    }
    # Here the generator writes while the clients train, and in the local engine afterwards.
    run = start_fedsyn("run", toy_config, **watchman).watch()

    assert run.process.returncode == 0, run.output
    (folder,) = (tmp_path / "runs").glob("20??????-??????-fedstg-seed0")
    assert finished_run(folder).numbers() == toy_run.numbers()
    assert "round 2/2  distil" in run.output and run.output.endswith(f"Run folder: {folder}\n")
    assert len(run.descendants) > 5 and not run.survivors()
    assert set() < run.listening <= LOOPBACK
    assert set() < set((tmp_path / "hosts").read_text().split()) <= LOOPBACK


@pytest.mark.slow
def test_ray_solves_for_the_local_engines_head(
    start_fedsyn, toy_config, run_locally, finished_run, tmp_path
):
    settings = ["strategy.name=fedridge", "evaluation.alone=true"]
    run = start_fedsyn("run", toy_config, *settings, "--out", "out").watch()
    assert run.process.returncode == 0, run.output
    assert finished_run(tmp_path / "out").numbers() == run_locally(*settings).numbers()


@pytest.fixture
def long_run(start_fedsyn, toy_config, finished_run, tmp_path):
    run = start_fedsyn("run", toy_config, "rounds=10000", "--out", "out")
    run.watch(until=lambda: "round 1/10000  train" in run.output)
    assert run.process.poll() is None, run.output
    return run, finished_run(tmp_path / "out")


@pytest.mark.slow
def test_ctrl_c_leaves_no_process(long_run):
    run, folder = long_run
    run.process.send_signal(signal.SIGINT)
    assert run.watch().process.returncode == 130
    assert not run.survivors()
    assert folder.read_result()["status"] == "interrupted"


@pytest.mark.slow
def test_a_dead_worker_fails_the_run_with_a_clients_name(long_run):
    run, folder = long_run
    next(p for p in run.survivors() if "ClientAppActor" in " ".join(p.cmdline())).kill()
    assert run.watch().process.returncode == 1
    assert "Error: Client " in run.output and "its worker process died" in run.output
    assert "Traceback" not in run.output
    assert not run.survivors()
    assert (folder.read_result()["status"], folder.read_result()["accuracy"]) == ("failed", None)


@pytest.mark.slow
def test_a_dead_server_fails_the_run(long_run):
    run, folder = long_run
    next(p for p in run.survivors() if "flwr-simulation" in " ".join(p.cmdline()[:2])).kill()
    assert run.watch().process.returncode == 1
    assert not run.survivors()
    assert folder.read_result()["status"] == "failed"


@pytest.mark.slow
def test_plain_flwr_run_works_on_the_default_federation(flwr_run, toy_config, toy_run):
    folder, log = flwr_run(toy_config, "seed=0")
    assert "2 simulated SuperNodes" in log and "Run folder" in log, log
    assert folder.numbers() == toy_run.numbers()


def test_the_bundle_holds_code_and_configs_alone():
    names = zipfile.ZipFile(BytesIO(build_fab_from_disk(ROOT))).namelist()
    sources = [
        p
        for package in ("fedsyn", "strategies", "server_app", "client_app")
        for p in (ROOT / package).rglob("*.py")
    ]
    expected = {
        p.relative_to(ROOT).as_posix() for p in (*sources, *(ROOT / "configs").rglob("*.toml"))
    }
    assert set(names) - {".info/CONTENT", "pyproject.toml", "LICENSE"} == expected


def test_a_superlink_started_elsewhere_does_not_swap_the_config(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "quickstart.toml").write_text("rounds = 99")
    monkeypatch.chdir(tmp_path)
    assert server_app._submitted("configs/quickstart.toml") == ROOT / "configs" / "quickstart.toml"
