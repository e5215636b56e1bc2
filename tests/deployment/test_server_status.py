"""A server's folder ties each id to a key, and tells `fedsyn status` about its runs."""

import json
import shutil
import subprocess

import pytest
from flwr.proto.node_pb2 import NodeInfo

from fedsyn import InputError
from fedsyn.deployment.scaffold import Deployment, initialise_site
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.server.roster import Roster
from fedsyn.utils.network import free_port
from tests.deployment.local_sites import SHORT, site_status
from tests.sites import FEDSYN, LABELS, RealDeployment


@pytest.fixture
def server(fedsyn, tmp_path, monkeypatch):
    Deployment(3, f"127.0.0.1:{free_port()}", "sites").write(tmp_path / "d")
    server = tmp_path / "d" / "server"
    for name in ("site-0", "site-1", "site-2"):
        shutil.copy(initialise_site(server.with_name(name)), server / "sites" / f"{name}.pub")
    monkeypatch.chdir(server)
    return server


@pytest.fixture
def keyed(server):
    keys = list(Roster(server).ids())

    class Keyed(LocalGrid):
        def get_nodes(self):
            pairs = zip(self.get_node_ids(), keys, strict=True)
            return [NodeInfo(node_id=node, public_key=key) for node, key in pairs]

    return Keyed


def test_a_site_cannot_take_the_id_of_another(deploy, nodes, keyed):
    nodes[0]["id"], nodes[2]["id"] = 2, 0
    with pytest.raises(InputError, match=r"site-0.pub claims the id 2.*\n.*site-2.pub claims"):
        deploy(*SHORT, grid=keyed)


def test_a_node_whose_key_was_removed_is_told_nothing(deploy, nodes, server, keyed):
    (server / "sites" / "site-2.pub").unlink()
    with pytest.raises(InputError, match=r"Site\(s\) 2 are not taking part"):
        deploy(*SHORT, "federation.join-timeout=0.5", grid=keyed)
    assert site_status(nodes[2])["releases"] == []


@pytest.mark.parametrize(("name", "message"), [("site.key", "Rename"), ("site-3", "key of site 0")])
def test_each_key_has_one_id(server, fedsyn, name, message):
    shutil.copy(server / "sites" / "site-0.pub", server / "sites" / f"{name}.pub")
    assert message in fedsyn("status")[2]


def test_status_shows_each_runs_round_and_why_a_site_declined(deploy, nodes, server, keyed, fedsyn):
    del nodes[1]["allow-non-private"]
    run = deploy(*SHORT, grid=keyed)
    facts = json.loads(fedsyn("status", server, "--json")[1])
    assert not facts["serving"]
    assert facts["sites"] == [{"id": id, "connected": False} for id in range(3)]
    (shown,) = facts["runs"]
    assert (shown["status"], shown["rounds_done"], shown["rounds"]) == ("completed", 1, 1)
    (refusal,) = shown["refusals"]
    assert "site-1.pub declined" in refusal and "not private" in refusal
    assert refusal in fedsyn("status")[1]

    run.mark_running()
    assert f"{run.path}: interrupted" in fedsyn("status")[1]
    with run.in_use():
        assert f"{run.path}: running, local, 1 of 1 round(s) done" in fedsyn("status")[1]
    shutil.rmtree(run.path)
    assert "moved or deleted" in fedsyn("status")[1]
    assert "fedsyn site status" in fedsyn("status", server.with_name("site-0"))[2]


@pytest.mark.full
def test_a_real_server_knows_its_sites_by_their_keys(
    fedsyn, site_files, models, toy_config, tmp_path
):
    deployment = RealDeployment(tmp_path / "d", site_files[:2], models, allow_non_private=True)
    deployment.configure("site-1", id=0)
    deployment.sites.remove("site-0")

    def status():
        return json.loads(fedsyn("status", "d/server", "--json")[1])

    with deployment:
        deployment.wait_until(lambda: status()["sites"][1]["connected"])
        assert status()["serving"] and not status()["sites"][0]["connected"]
        settings = [*SHORT, LABELS, "clients.count=2", "federation.join-timeout=45"]
        command = [*FEDSYN, "run", toy_config, *settings, "--federation", "sites"]
        done = subprocess.run(command, env=deployment.submitter, capture_output=True, check=False)
        (run,) = status()["runs"]
    assert done.returncode == 2 and run["status"] == "failed"
    assert "site-1.pub claims the id 0" in run["refusals"][0]
