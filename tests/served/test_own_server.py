"""fedsyn starting and stopping a real vLLM server."""

import os
import subprocess
from pathlib import Path

import pytest

from fedsyn.generation.served.launch import PLUGIN_FOLDER
from tests import toy
from tests.served import vllm_build
from tests.watched import LOOPBACK

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def own_vllm(vllm_executable, tmp_path_factory):
    model = toy.save_generator(tmp_path_factory.mktemp("llama"), head_size=64)
    settings = {"backend": "vllm", "executable": vllm_executable, "model": model}
    return [f"generator.{key}={value}" for key, value in settings.items()]


def test_a_run_learns_through_its_own_server_on_loopback_and_leaves_nothing(
    start_fedsyn, toy_config, own_vllm, vllm_executable, finished_run, tmp_path
):
    run = start_fedsyn("run", toy_config, *own_vllm, "--out", "out").watch()

    assert run.process.returncode == 0, run.output
    assert finished_run(tmp_path / "out").read_result()["accuracy"] > 0.9
    assert not run.survivors() and not list((tmp_path / "out").glob("fedsyn-*"))
    assert set() < run.listening <= LOOPBACK
    assert set() < set((vllm_executable.parent / "hosts").read_text().split()) <= LOOPBACK


def test_killing_the_server_ends_the_run(
    start_fedsyn, toy_config, own_vllm, finished_run, tmp_path
):
    run = start_fedsyn("run", toy_config, *own_vllm, "rounds=1000", "--out", "out")
    run.watch(until=lambda: "round 1/1000  reward" in run.output)
    executable = str(vllm_build.executable())
    next(p for p in run.survivors() if executable in p.cmdline()[:2]).kill()

    assert run.watch(seconds=60).process.returncode == 1
    assert "Error: The vLLM server has ended" in run.output and "Traceback" not in run.output
    assert not run.survivors() and not list((tmp_path / "out").glob("fedsyn-*"))
    assert finished_run(tmp_path / "out").read_result()["status"] == "failed"


def test_the_plugin_agrees_with_transformers_under_the_runner_that_gpus_use():
    python = vllm_build.executable().with_name("python")
    script = Path(__file__).with_name("batched_plugin_check.py")
    env = os.environ | {"PYTHONPATH": str(PLUGIN_FOLDER), "VLLM_HOST_IP": "127.0.0.1"}
    subprocess.run([python, script], env=env, check=True)


@pytest.mark.parametrize("name", ["dp-synthetic-text", "federated-generator"])
def test_a_fine_tuned_model_writes_its_synthetic_set_through_vllm(run_locally, own_vllm, name):
    tuning = [f"strategy.name={name}", "rounds=1", f"strategy.{name}.passes=10"]
    tuning.append("generator.control-code=write {label} :")
    result = run_locally(*own_vllm, *tuning).read_result()
    assert result["generator_backend"] == "vllm" and result["accuracy"] > 0.9
