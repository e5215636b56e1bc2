import json
import subprocess
import sys

import pytest
import torch
from flwr.proto.federation_config_pb2 import SimulationConfig
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import InputError, RunError, load_config
from fedsyn.launch.engines import ray_resources
from fedsyn.launch.superlink import private_environment
from fedsyn.models.classifier import Classifier
from fedsyn.runs.plan import Plan
from fedsyn.runtime.placement import Placement, Workers, client_compute

PAPER = "fedstg/sst2-homogeneous-alpha1"


@pytest.fixture
def show_gpus(monkeypatch):
    """Placing only counts GPUs, so PyTorch need only claim to have them."""

    def show(names):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", names)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: names.count(",") + 1)

    return show


def test_every_role_keeps_its_gpu_when_the_list_is_reordered_for_ray(show_gpus, monkeypatch):
    config = load_config(PAPER, ["placement=4x40gb"])
    show_gpus("4,5,6,7")
    outside = Placement.of(config)
    assert (outside.vllm_gpus, outside.client_gpus) == (["4"], ["6", "7"])
    assert (outside.server.device.index, client_compute(config).device.index) == (1, 2)

    env = outside.ray_environment()
    monkeypatch.setenv("FEDSYN_GPUS", env["FEDSYN_GPUS"])
    show_gpus(env["CUDA_VISIBLE_DEVICES"])
    inside = Placement.of(config)
    assert inside.vllm_gpus == ["4"] and inside.vllm_memory == 0.9
    assert env["CUDA_VISIBLE_DEVICES"].split(",")[inside.server.device.index] == "5"

    show_gpus("7")  # as Ray shows it to a worker
    assert client_compute(config).device == torch.device("cuda")


@pytest.mark.slow
def test_ray_deals_exactly_the_clients_gpus_to_as_many_workers_as_asked(
    show_gpus, toy_config, tmp_path_factory
):
    show_gpus("4,5,6,7")
    overrides = ["device=auto", "placement=4x40gb", "clients.count=12"]
    plan = Plan.of(load_config(toy_config, overrides))
    asked = {k: json.loads(v) for k, v in (s.split("=") for s in ray_resources(plan, None).split())}
    share = SimulationConfig(client_resources_num_gpus=asked["client-resources-num-gpus"])
    script = f"""
import os, ray
from flwr.simulation.ray_transport.ray_actor import pool_size_from_resources
ray.init(num_cpus={asked["init-args-num-cpus"]}, num_gpus={asked["init-args-num-gpus"]},
         include_dashboard=False)
each = dict(num_cpus={asked["client-resources-num-cpus"]},
            num_gpus={share.client_resources_num_gpus})
class Worker:
    def sees(self): return os.environ["CUDA_VISIBLE_DEVICES"]
pool = [ray.remote(**each)(Worker).remote() for _ in range(pool_size_from_resources(each))]
print(*sorted(ray.get([worker.sees.remote() for worker in pool], timeout=120)))
"""
    env = private_environment(tmp_path_factory.mktemp("h")) | plan.placement.ray_environment()
    seen = subprocess.check_output([sys.executable, "-c", script], env=env | {"RAY_TMPDIR": "/tmp"})
    assert seen.decode().splitlines()[-1] == "6 6 6 6 6 7 7 7 7 7"


@given(st.integers(1, 200), st.integers(1, 16))
def test_the_workers_fit_their_gpus_and_no_gpu_takes_more_than_it_must(at_once, gpus):
    config = load_config(PAPER, ["clients.count=1000", f"clients.at-once={at_once}"])
    workers = Workers.on(config, cores=2, gpus=gpus)
    per_gpu = 10_000 // round(workers.gpu_share * 10_000)
    assert workers.count == at_once <= per_gpu * gpus
    assert at_once > 90 or (per_gpu - 1) * gpus < at_once


def test_vllm_leaves_room_on_a_gpu_that_it_shares(show_gpus):
    show_gpus("0,1")
    assert Placement.of(load_config(PAPER)).vllm_memory == 0.35
    apart = ["gpus.generator=1", "gpus.clients=0"]
    assert Placement.of(load_config(PAPER, apart)).vllm_memory == 0.9


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["placement=4x40gb"], "gpus.clients names GPU 3, but PyTorch sees only 0, 1"),
        (["placement=1x80gb", "device=cpu"], "remove one"),
        (["placement=1x80"], "Did you mean '1x80gb'"),
        (["gpus.clients=[1, 1]"], "each GPU once"),
        (["gpus.generator=[0, 1]", "generator.backend=transformers"], "spans GPUs"),
    ],
)
def test_a_placement_that_cannot_be_is_refused(show_gpus, overrides, message):
    show_gpus("0,1")
    with pytest.raises(InputError, match=message):
        Placement.of(load_config(PAPER, overrides))


def test_a_placement_without_gpus_is_no_cpu_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = load_config(PAPER, ["placement=1x80gb"])
    for place in (Placement.of, client_compute):
        with pytest.raises(InputError, match="PyTorch sees no"):
            place(config)


def test_a_files_own_keys_win_over_its_placement_and_an_override_over_both(tmp_path):
    (tmp_path / "c.toml").write_text(
        'extends = "quickstart"\nplacement = "4x40gb"\ngpus.server = 3\n'
    )
    assert load_config(tmp_path / "c.toml").gpus.as_table()["server"] == 3
    assert load_config(tmp_path / "c.toml").gpus.clients == [2, 3]
    assert load_config(tmp_path / "c.toml", ["placement=1x80gb"]).gpus.server == 0


def test_results_record_each_clients_device_and_memory(toy_run):
    for client in toy_run.read_result()["clients"]:
        assert client["device"] == "cpu" and 1e8 < client["peak_memory_bytes"] < 1e11


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ("local", r"Client 0 .*Lower clients\.batch-size"),
        ("zero-shot", r"Lower server\.batch-size"),
    ],
)
def test_running_out_of_memory_names_what_to_lower(run_locally, monkeypatch, strategy, message):
    monkeypatch.setattr(Classifier, "forward", lambda *_: torch.empty(2**50))
    with pytest.raises(RunError, match=message):
        run_locally(f"strategy.name={strategy}")
