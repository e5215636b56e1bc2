"""A real server admits a site whose key is added while a run is going on."""

import subprocess
from pathlib import Path

import pytest

from tests import sites
from tests.finished import FinishedRun

pytestmark = pytest.mark.full


def test_a_key_that_is_added_during_a_run_needs_no_restart(tmp_path, toy_config, classifier_folder):
    files, models = sites.write_files(tmp_path)[:2], Path(classifier_folder("bert")).parent
    deployment, run = (
        sites.RealDeployment(tmp_path / "d", files, models),
        FinishedRun(tmp_path / "o"),
    )
    key = deployment.folder / "server" / "sites" / "site-1.pub"
    aside, late = key.rename(tmp_path / key.name), deployment.sites.pop()
    settings = [sites.LABELS, "strategy.name=local", "clients.count=2", "clients.epochs=1"]
    command = [*sites.FEDSYN, "run", toy_config, *settings, "membership.joins.1=2"]
    command += ["--federation", "sites", "--out", run.path]
    with deployment, subprocess.Popen(command, env=deployment.submitter) as submitter:
        deployment.wait_until(lambda: run.has_result() or submitter.poll() is not None)
        aside.rename(key)
        deployment.wait_until(lambda: "Site 1 may now connect" in deployment.log("server"))
        deployment.start(late)
        assert submitter.wait() == 0
    assert run.read_result()["membership"]["joins"] == {"1": 2}
