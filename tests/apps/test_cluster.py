"""Simulation on a Ray cluster of two nodes that is already running, on loopback."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedsyn
from fedsyn import InputError
from fedsyn.launch.superlink import private_environment
from fedsyn.runtime.cluster import Cluster
from fedsyn.utils.network import free_port
from fedsyn.utils.supervisor import supervised
from tests.watched import LOOPBACK, WATCHMAN

# Ray's own `ray start` refuses to join a cluster that is bound to loopback.
TWO_NODES = """
import signal, sys
from ray.cluster_utils import Cluster
head = dict(num_cpus=1, include_dashboard=False, gcs_server_port=int(sys.argv[1]))
cluster = Cluster(initialize_head=True, head_node_args=head)
cluster.add_node(num_cpus=1)
print("Both nodes are up", flush=True)
signal.pause()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("h"), free_port()
    env = private_environment(home) | {"RAY_TMPDIR": "/tmp"}
    env.pop("FEDSYN_DATA_DIR", None)
    with supervised([sys.executable, "-c", TWO_NODES, str(port)], env, home / "log") as guard:
        while "Both nodes are up" not in (log := (home / "log").read_text()):
            assert guard.poll() is None, log
            time.sleep(0.2)
        joining = {"RAY_ADDRESS": f"127.0.0.1:{port}", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        yield psutil.Process(guard.pid), joining


def nodes_at_work(cluster, task="ClientAppActor.run"):
    nodes = set()
    for process in cluster.children(recursive=True):
        with suppress(psutil.Error):
            if task in " ".join(process.cmdline()):
                nodes.add(process.ppid())
    return nodes


@pytest.mark.full
def test_both_nodes_serve_clients_and_give_the_local_engines_numbers(
    cluster, start_fedsyn, toy_config, toy_run, finished_run, tmp_path
):
    processes, joining = cluster
    (tmp_path / "state").mkdir()
    watchman = {"PYTHONPATH": str(WATCHMAN), "WATCHMAN_LOG": str(tmp_path / "hosts")}
    arguments = [toy_config, "clients.state-folder=state", "--out", "out"]
    run, nodes = start_fedsyn("run", *arguments, **joining, **watchman), set()
    run.watch(until=lambda: nodes.update(nodes_at_work(processes)))

    assert run.process.returncode == 0, run.output
    assert "All 2 node(s)" in run.output and len(nodes) == 2
    assert finished_run(tmp_path / "out").numbers() == toy_run.numbers()
    assert not run.survivors() and not list((tmp_path / "state").iterdir())
    assert set() < set((tmp_path / "hosts").read_text().split()) <= LOOPBACK


@pytest.mark.full
def test_plain_flwr_run_takes_the_data_folder_to_the_workers(
    cluster, flwr_run, toy_config, tmp_path
):
    (tmp_path / "sst2").mkdir()
    for split in ("train", "validation"):
        rows = {"sentence": [f"{split} {row}" for row in range(20)], "label": [0, 1] * 10}
        pq.write_table(pa.table(rows), tmp_path / "sst2" / f"{split}.parquet")
    model = fedsyn.load_config(toy_config).server.model
    config = f'rounds = 1\ndata.name = "sst2"\nclients.models = "{model}"\nstrategy.name = "local"'
    (tmp_path / "c.toml").write_text(config)
    options = ["--federation-config", "client-resources-num-cpus=1"]
    folder, log = flwr_run(
        tmp_path / "c.toml", options=options, FEDSYN_DATA_DIR=str(tmp_path), **cluster[1]
    )
    assert folder.read_result()["status"] == "completed" and "All 2 node(s)" in log, log


@pytest.mark.full
def test_a_node_that_lacks_the_folder_a_file_or_the_code_is_named(cluster, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "client_app.py").write_text("import a_package_of_the_app")
    shutil.copytree(Path(fedsyn.__file__).parent, tmp_path / "older" / "fedsyn")
    (tmp_path / "older" / "fedsyn" / "since_removed.py").write_text("pass")
    # Each process has a /proc/self/cwd of its own, as each machine has a /tmp.
    script = f"""
import ray
from pathlib import Path
from fedsyn.runtime.cluster import check_nodes
own = Path("/proc/self/cwd")
for path, written, read in [("", [own], []), ("", [], [own / "older"]),
                            ("{tmp_path}/broken", [], []), ("{tmp_path}/older", [], [])]:
    ray.init(runtime_env=dict(env_vars=dict(PYTHONPATH=path)))
    try:
        check_nodes(written, read)
    except Exception as error:
        print(error)
    ray.shutdown()
"""
    env = os.environ | cluster[1]
    said = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=tmp_path, text=True)
    for problem in ("cannot see", "cannot read", "a_package_of_the_app", "another version"):
        assert said.count(problem) == 2, said


@pytest.mark.full
def test_a_cluster_that_another_job_is_using_is_refused(
    cluster, start_fedsyn, toy_config, tmp_path
):
    job = (
        "import ray, signal; ray.init(); held = ray.util.placement_group([{'CPU': 1}]);"
        "held.wait(); print('holding', flush=True); signal.pause()"
    )
    with supervised(
        [sys.executable, "-c", job], os.environ | cluster[1], tmp_path / "job"
    ) as guard:
        while guard.poll() is None and "holding" not in (tmp_path / "job").read_text():
            time.sleep(0.2)
        run = start_fedsyn("run", toy_config, **cluster[1]).watch()
    assert run.process.returncode == 2 and "Another job holds" in run.output


@pytest.mark.parametrize(
    ("address", "message"),
    [("127.0.0.1:{port}", "No Ray cluster answers"), ("ray://127.0.0.1:{port}", "HOST:PORT")],
)
def test_an_address_without_a_cluster_is_refused(address, message):
    with pytest.raises(InputError, match=message):
        Cluster.at(address.format(port=free_port()))


def test_a_cluster_without_room_for_a_client_is_refused():
    cluster = Cluster("", [{"CPU": 8}, {"CPU": 1, "GPU": 1}])
    cluster.check_room(threads=8, needs_gpu=False)
    with pytest.raises(InputError, match=r"clients\.threads is 2"):
        cluster.check_room(threads=2, needs_gpu=True)
    with pytest.raises(InputError, match="has none"):
        Cluster("", [{"CPU": 8}]).check_room(threads=1, needs_gpu=True)


@pytest.mark.full
def test_a_comparison_spreads_its_cells_over_the_nodes(
    cluster, start_fedsyn, toy_config, toy_run, finished_run, tmp_path
):
    processes, joining = cluster
    run, nodes = start_fedsyn("compare", toy_config, "--seeds", 2, "--out", "out", **joining), set()
    run.watch(until=lambda: nodes.update(nodes_at_work(processes, "ray::_run_on_node")))
    assert run.process.returncode == 0, run.output
    assert "2 at a time on the Ray cluster" in run.output and len(nodes) == 2
    (first,) = tmp_path.glob("out/runs/*-seed0")
    assert finished_run(first).numbers() == toy_run.numbers()
