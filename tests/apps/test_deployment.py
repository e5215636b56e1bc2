"""A real SuperLink and three real SuperNodes over TLS, from the folders of `fedsyn deploy`."""

import json
import shlex
import shutil
import signal
import ssl
import subprocess
import sysconfig
from pathlib import Path

import httpx
import pytest
import tomli_w

from fedsyn.deployment.certificates import new_site_keys
from tests import sites
from tests.finished import FinishedRun
from tests.watched import LOOPBACK, Watched

pytestmark = pytest.mark.full

MARKER = "zebra7731"
FLWR = Path(sysconfig.get_path("scripts"), "flwr")
CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    files = sites.write_files(tmp_path_factory.mktemp("sites"))
    with files[0].open("a") as file:
        file.write(f"the {MARKER} is good,{MARKER},positive\n")
    return files


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, files, toy_config, classifier_folder):
    models = Path(classifier_folder("bert")).parent
    deployment = sites.RealDeployment(tmp_path_factory.mktemp("d") / "deployed", files, models)
    for site in deployment.sites[:2]:
        deployment.configure(site, own_code=False)
    with deployment:
        yield deployment


def leaks(deployment, *runs):
    kept = [deployment.folder / "server", *(run.path for run in runs)]
    files = [file for folder in kept for file in folder.rglob("*") if file.is_file()]
    assert {"superlink.db", "superlink.log"} <= {file.name for file in files}
    return [file for file in files if MARKER.encode() in file.read_bytes()]


def test_fedstg_equals_its_simulation_and_outlives_its_submitter_and_a_stop(
    deployment, files, toy_config, run_locally, tmp_path
):
    settings = [*sites.THREE, "generator.texts-per-round=64", "federation.score-sites=true"]
    command = [*sites.FEDSYN, "run", toy_config, *settings, "--federation", "sites", "--out", "out"]
    run = FinishedRun(tmp_path / "out")

    submitter = Watched(command, tmp_path, deployment.submitter)
    submitter.watch(until=lambda: "Stop it:" in submitter.output)
    for process in [submitter.process, *submitter.survivors()]:
        process.send_signal(signal.SIGKILL)
    deployment.wait_until(lambda: run.log.exists() and "global accuracy" in run.log.read_text())
    stop = submitter.output.partition("Stop it:")[2].split()[1:4]
    subprocess.run([FLWR, *stop], env=deployment.submitter, check=True)
    deployment.wait_until(lambda: run.status() == "interrupted" and not deployment.apps("server"))
    resumed = Watched([*command, "--resume"], tmp_path, deployment.submitter).watch()
    assert resumed.process.returncode == 0 and "Resuming after round 1" in resumed.output

    simulated = run_locally(*settings, config=sites.simulating(toy_config, files))
    (ours, our_weights), (theirs, their_weights) = (r.numbers("bytes_up") for r in (run, simulated))
    assert ours[1:] == theirs[1:] and ours[0]["accuracy"] == theirs[0]["accuracy"]
    for id, site in enumerate(deployment.sites):
        kept = deployment.folder / site / "state" / "runs" / run.read_result()["run_id"]
        our_weights |= {f.relative_to(kept): f.read_bytes() for f in kept.rglob("*.safetensors")}
        assert (kept / "clients" / str(id) / "model" / "README.md").is_file()
    assert our_weights == their_weights
    assert not leaks(deployment, run)
    processes = [p for name in deployment.processes for p in deployment.tree(name)]
    sockets = [s for p in processes if p.is_running() for s in p.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} <= LOOPBACK


def test_an_unregistered_node_is_turned_away(deployment):
    stranger = shutil.copytree(deployment.folder / "site-1", deployment.folder / "stranger")
    (stranger / "site.key").write_bytes(new_site_keys()[0])
    deployment.start("stranger")
    assert deployment.processes["stranger"].wait(120) != 0
    assert "It does not know the site's key" in deployment.log("stranger")
    assert "SuperNode ID" not in deployment.log("stranger")


def test_an_address_that_is_no_submitters_cannot_submit(deployment):
    trust = ssl.create_default_context(cafile=deployment.folder / "server" / "ca.crt")

    def answer(source):
        transport = httpx.HTTPTransport(verify=trust, local_address=source)
        with httpx.Client(transport=transport, trust_env=False) as client:
            url = f"https://127.0.0.1:{deployment.port}/v1/control/list-runs"
            return client.post(url, headers={"content-type": "application/protobuf"}).status_code

    assert (answer("127.0.0.1"), answer("127.0.0.2")) == (200, 403)


def test_plain_flwr_run_aggregates_securely_and_a_site_may_keep_to_its_own_code(
    deployment, toy_config, classifier_folder, tmp_path
):
    app = tmp_path / "app"
    for part in ("fedsyn", "strategies", "server_app", "client_app", "configs"):
        shutil.copytree(CHECKOUT / part, app / part, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(CHECKOUT / "pyproject.toml", app)
    with (app / "client_app" / "__init__.py").open("a") as file:
        file.write("\nprint('the submitted code runs', flush=True)\n")
    overrides = [*sites.THREE, "rounds=1", "strategy.name=fedavg", "federation.score-sites=false"]
    overrides += [
        "federation.secure-aggregation=true",
        f"clients.models={classifier_folder('bert')}",
    ]
    run = FinishedRun(tmp_path / "out")
    settings = {"config": str(toy_config), "overrides": shlex.join(overrides), "out": str(run.path)}
    (tmp_path / "run.toml").write_text(tomli_w.dumps(settings))
    command = [FLWR, "run", ".", "sites", "--stream", "-c", tmp_path / "run.toml"]
    output = Watched(command, app, deployment.submitter).watch().output
    assert run.status() == "completed", output
    ran = ["the submitted code runs" in deployment.log(site) for site in deployment.sites]
    assert ran == [True, True, False]
    status = [*sites.FEDSYN, "site", "status", deployment.folder / "site-2", "--json"]
    releases = json.loads(subprocess.run(status, capture_output=True, check=True).stdout)[
        "releases"
    ]
    assert releases[-3]["kind"] == "weights, masked"


def test_a_malformed_row_is_reported_without_its_words(deployment, files, toy_config, tmp_path):
    with files[0].open("a") as file:
        file.write(f"the film,the plot,{MARKER}\n")
    (tmp_path / "own.py").write_text("from strategies.local import Local\nclass Own(Local): ...")
    settings = [*sites.THREE, "strategy.name=own:Own", "--federation", "sites", "--out", "out"]
    submitter = Watched(
        [*sites.FEDSYN, "run", toy_config, *settings], tmp_path, deployment.submitter
    )
    error = submitter.watch().output.rpartition("Error: ")[2]
    assert submitter.process.returncode == 2, submitter.output
    assert "Site 0: Its data or test file" in error and "Site 2: It has not listed" in error
    assert "Site 1" not in error  # so the plug-in reached it
    assert MARKER in deployment.log("site-0") and MARKER not in submitter.output
    assert not leaks(deployment, FinishedRun(tmp_path / "out"))
