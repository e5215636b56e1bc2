"""Ledgers that the first release (ef0beec) wrote keep what they record, and go on being charged.

The files in released/ are from one site after a run of two rounds with a target of ε = 2.
"""

import json
import shutil
from pathlib import Path

import pytest

from fedsyn import InputError, RunError
from fedsyn.privacy.accounting import Phase, epsilon_of
from fedsyn.privacy.ledger import Ledger
from tests.deployment.local_sites import LIMIT, PRIVATE, site_status

RELEASED = Path(__file__).with_name("released")


def test_a_sites_ledger_and_releases_are_kept_and_added_to(deploy, nodes, classifier_folder):
    del nodes[1:]
    nodes[0] |= LIMIT | {"max-epsilon": 5}
    for name in ("ledger.json", "releases.jsonl"):
        shutil.copy(RELEASED / name, nodes[0]["state-folder"])
    before = site_status(nodes[0])
    assert before["reserved"] == {"epsilon": 2, "delta": 1e-5}
    assert [release["bytes"] for release in before["releases"]] == [8, 105, 158, 159, 2]

    settings = [*PRIVATE, "clients.count=1", f"clients.models={classifier_folder('bert')}"]
    deploy(*settings)
    after = site_status(nodes[0])
    assert after["remaining"] == {"epsilon": 1, "delta": 8e-5}
    assert after["runs"][:1] == before["runs"] and after["releases"][:5] == before["releases"]
    assert [release["kind"] for release in after["releases"][5:7]] == ["readiness", "size"]
    with pytest.raises(InputError, match="budget does not cover the run"):
        deploy(*settings)


def test_a_clients_ledger_is_charged_up_to_the_steps_that_were_planned(tmp_path):
    file = Path(shutil.copy(RELEASED / "client-ledger.json", tmp_path))
    entries, one_round = json.loads(file.read_text())["entries"], Phase(1 / 3, 3.0, 3)
    ledger = Ledger(file, planned=lambda kind: [one_round] * 3)
    assert ledger.epsilon() == pytest.approx(1.224082)  # as the release reported it

    ledger.charge(one_round, "run", "3/train/1")
    assert ledger.epsilon() == epsilon_of([Phase(1 / 3, 3.0, 9)], 1e-5)
    assert json.loads(file.read_text())["entries"][:2] == entries
    with pytest.raises(RunError, match="past 2, its limit"):
        ledger.charge(one_round, "run", "4/train/1")
