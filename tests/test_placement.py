import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers
from flwr.proto.federation_config_pb2 import SimulationConfig
from hypothesis import given
from hypothesis import strategies as st
from shapes import LLAMA_8B

from fedsyn import InputError, RunError, load_config
from fedsyn.launch.engines import ray_resources
from fedsyn.launch.superlink import private_environment
from fedsyn.models.classifier import Classifier
from fedsyn.runs.memory import memory_by_device
from fedsyn.runs.planning import make_plan
from fedsyn.runtime import placement
from fedsyn.runtime.devices import Compute
from fedsyn.runtime.placement import Placement, Workers, client_compute, most_workers

PAPER = "fedstg/sst2-homogeneous-alpha1"


@pytest.fixture
def show_gpus(monkeypatch):
    """Placing only counts GPUs, so PyTorch need only claim to have them."""

    def show(names, gibibytes=40):
        card = SimpleNamespace(total_memory=gibibytes * 2**30)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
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
    show_gpus, toy_config, tmp_path_factory, monkeypatch
):
    monkeypatch.setattr(placement, "most_workers", lambda: 32)
    show_gpus("4,5,6,7")
    overrides = ["device=auto", "placement=4x40gb", "clients.count=12"]
    plan = make_plan(load_config(toy_config, overrides))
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
    with patch.object(placement, "most_workers", lambda: 32):
        workers = Workers.on(config, cores=2, gpus=gpus)
    assert workers.count == min(at_once, 32)
    per_gpu = 10_000 // round(workers.gpu_share * 10_000)
    assert (per_gpu - 1) * gpus < workers.count <= per_gpu * gpus


def test_no_more_workers_start_than_flowers_thread_pool_can_feed():
    config = load_config(PAPER, ["clients.count=1000"])
    workers = Workers.on(config, cores=512, gpus=0)
    assert workers.count == most_workers() == ThreadPoolExecutor()._max_workers
    assert "not 256" in next(workers.notes(config, 512, 0))


@pytest.mark.parametrize(("at_once", "gpus", "idle"), [(5, 4, "3 of 4"), (5, 3, ""), (2, 4, "")])
def test_gpus_that_ray_would_leave_empty_are_noted(at_once, gpus, idle):
    config = load_config(PAPER, [f"clients.at-once={at_once}"])
    notes = list(Workers.on(config, 2, gpus).notes(config, 2, gpus))
    assert [idle in note for note in notes] == [True] * bool(idle)


@pytest.fixture(scope="module")
def plan_at_8b(tmp_path_factory, toy_config, classifier_folder, generator_folder):
    """Planning reads no weights, so a toy model with a real model's config stands for it."""
    llama, bert = (tmp_path_factory.mktemp(name) for name in ("llama", "bert"))
    shutil.copytree(generator_folder, llama, dirs_exist_ok=True)
    shutil.copytree(classifier_folder("bert"), bert, dirs_exist_ok=True)
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(llama)
    transformers.BertConfig().save_pretrained(bert)
    settings = [
        *("device=auto", f"server.model={bert}", f"clients.models={bert}", "clients.count=10"),
        *("generator.backend=vllm", "generator.executable=/bin/sh", f"generator.model={llama}"),
        *("generator.texts-per-round=25000", "generator.max-new-tokens=100"),
    ]
    return lambda *overrides: make_plan(load_config(toy_config, [*settings, *overrides]))


@pytest.mark.parametrize(
    ("gpus", "gibibytes", "overrides"),
    [("4,5", 40, []), ("3", 80, ["placement=1x80gb"]), ("0,1,2,3", 40, ["placement=4x40gb"])],
)
def test_vllms_share_holds_an_8b_model_and_its_cache_and_leaves_room_for_the_rest(
    show_gpus, plan_at_8b, gpus, gibibytes, overrides
):
    show_gpus(gpus, gibibytes)
    plan, total = plan_at_8b(*overrides), gibibytes * 2**30
    # The model has 8.03 billion weights, and a token's cache takes 128 KiB.
    assert plan.placement.vllm_memory * total > 2 * 8.03e9 + 256 * 164 * 2**17 + 2e9
    on_gpus = {place: size for place, size in memory_by_device(plan).items() if place != "cpu"}
    assert on_gpus.keys() == {f"GPU {gpu}" for gpu in gpus.split(",")}
    assert max(on_gpus.values()) <= total and sum(on_gpus.values()) > 4 * 8.03e9


@pytest.mark.parametrize(
    ("gpus", "gibibytes", "overrides", "message"),
    [
        ("0", 40, [], r"at least 18\.1 GB .* of 42\.9 GB, of which the rest of the run"),
        ("0,1", 16, ["gpus.clients=1"], r"of 17\.2 GB\. List more gpus\.generator"),
        ("0,1", 40, ["gpus.generator-memory=0.35"], r"gives it 15\.0 GB"),
    ],
)
def test_an_8b_model_that_cannot_fit_is_refused_before_it_starts(
    show_gpus, plan_at_8b, gpus, gibibytes, overrides, message
):
    show_gpus(gpus, gibibytes)
    with pytest.raises(InputError, match=message):
        plan_at_8b(*overrides)


def test_on_a_gpu_float32_is_not_rounded_and_attention_avoids_cudnn(show_gpus):
    show_gpus("0")
    torch.backends.cuda.enable_cudnn_sdp(True)
    torch.backends.cudnn.allow_tf32 = True
    Compute.choose()
    assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_client_hands_its_cached_memory_back_after_a_message(run_locally, monkeypatch):
    events = []
    monkeypatch.setattr(Compute, "reset_peak_memory", lambda _: events.append("begin"))
    monkeypatch.setattr(Compute, "release_memory", lambda _: events.append("release"))
    run_locally("strategy.name=local", "rounds=1", "clients.steps=1", "clients.count=2")
    assert events and events == ["begin", "release"] * (len(events) // 2)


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
