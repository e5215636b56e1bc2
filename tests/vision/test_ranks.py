"""Two real processes, given the variables that torchrun and srun would give them."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import safetensors.torch
import torch

from fedsyn.runs.folder import RunFolder


@contextmanager
def torchrun():
    # Without this socket, the store would bind to every address.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=os.dup(listener.fileno())
        )
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "WORLD_SIZE": 2}
        common |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": 0}
        yield [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(2)]


@contextmanager
def srun():
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}
    yield [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(2)]


def launch(launcher, folder, *arguments_by_rank):
    with launcher() as variables:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "fedsyn", "run", *map(str, arguments), "--out", "out"],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | {k: str(v) for k, v in own.items()},
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for own, arguments in zip(variables, arguments_by_rank, strict=True)
        ]
        try:
            return [(rank.communicate(timeout=300)[0], rank.returncode) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()


def assert_same_result(one, two, client=None):
    assert two.read_result()["epsilon"] == one.read_result()["epsilon"]
    files = (run.model(client) / "model.safetensors" for run in (one, two))
    expected, found = map(safetensors.torch.load_file, files)
    assert max((expected[name] - found[name]).abs().max() for name in expected) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize(
    ("launcher", "overrides"),
    [
        (
            torchrun,
            ["strategy.name=d2p2", "privacy.noise-multiplier=1.0", "privacy.reproducible=true"],
        ),
        (srun, ["clients.batch-size=17"]),  # The last batch has one row, so a rank gets none.
    ],
)
def test_two_ranks_give_the_epsilon_and_weights_of_one(
    launcher, overrides, image_config, run_on_images, tmp_path
):
    overrides = [
        *overrides,
        "clients.momentum=0.5",
        "clients.ema-decay=0.9",
        "clients.learning-rate=0.1",
    ]
    (said, status), follower = launch(launcher, tmp_path, *[[image_config, *overrides]] * 2)
    assert status == follower[1] == 0, said + follower[0]
    one, two = run_on_images(*overrides), RunFolder(tmp_path / "out")
    assert two.read_result()["ranks"] == 2 and "round" not in follower[0]
    assert_same_result(one, two)
    assert [entry.name for entry in tmp_path.iterdir()] == ["out"]


@pytest.mark.full
def test_tasks_with_different_configs_are_not_taken_for_one_run(image_config, tmp_path):
    outcomes = launch(srun, tmp_path, [image_config, "seed=0"], [image_config, "seed=1"])
    assert all(status == 2 and "different configs" in said for said, status in outcomes)


@pytest.mark.full
def test_two_ranks_fine_tune_a_language_model_as_one_does(toy_config, run_locally, tmp_path):
    own = ["strategy.name=dp-synthetic-text", "rounds=1", 'data.labels=["negative", "positive"]']
    own += ["privacy.noise-multiplier=2.0", "privacy.reproducible=true", "clients.tuning=lora"]
    own += ["clients.batch-size=200", "clients.dropout=0.0"]
    (said, status), follower = launch(srun, tmp_path, *[[toy_config, *own]] * 2)
    assert status == follower[1] == 0, said + follower[0]
    assert_same_result(run_locally(*own), RunFolder(tmp_path / "out"), client=0)
