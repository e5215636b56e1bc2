"""Sites join and are withdrawn between rounds, as their simulation's clients do."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from fedsyn import InputError, load_config
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.runs.planning import make_plan
from fedsyn.server.checkpointer import Checkpointer
from fedsyn.server.enrollment import Enrollment
from tests import sites
from tests.deployment.local_sites import Killed, weights

TIMETABLE = ["membership.joins.2=2", "membership.withdrawn.0=3"]
RECORD = {"joins": {"2": 2}, "withdrawn": {"0": 3}}


@pytest.fixture(scope="module")
def fedavg(classifier_folder):
    model = f"clients.models={classifier_folder('bert')}"
    return ["strategy.name=fedavg", model, "rounds=3", "clients.epochs=1"]


@pytest.fixture(scope="module")
def simulated(simulate, fedavg):
    return simulate(*fedavg, *TIMETABLE)


def after_round(monkeypatch, number, action):
    commit, waiting = Checkpointer.commit, [action]

    def committing(self, *arguments):
        commit(self, *arguments)
        if self.progress.round == number and waiting:
            waiting.pop()()

    monkeypatch.setattr(Checkpointer, "commit", committing)


def test_the_records_say_who_took_part_when(simulated):
    lines = simulated.read_metrics()
    assert simulated.read_result()["membership"] == RECORD
    assert [(own.get("joined"), own.get("withdrawn")) for own in lines] == [
        (None, None),
        ([2], None),
        (None, [0]),
    ]
    scored = [[c["id"] for c in own["clients"] if c["accuracy"] is not None] for own in lines]
    assert scored == [[0, 1], [0, 1, 2], [1, 2]]


@pytest.mark.parametrize("is_replaced", [False, pytest.param(True, marks=pytest.mark.full)])
def test_an_operator_adds_and_removes_keys_between_rounds(
    deploy, simulated, fedavg, monkeypatch, tmp_path, is_replaced
):
    keys = [ec.generate_private_key(ec.SECP384R1()).public_key() for _ in range(4)]
    files = [tmp_path / "server" / "sites" / f"site-{id}.pub" for id in range(3)]
    files[0].parent.mkdir(parents=True)
    (tmp_path / "server" / "server.toml").touch()
    monkeypatch.chdir(tmp_path / "server")

    def add(id, key):
        ssh = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        files[id].write_bytes(keys[key].public_bytes(*ssh))

    class WithKeys(LocalGrid):
        def get_nodes(self):
            pairs = zip(sorted(self.get_node_ids()), map(public_key_to_bytes, keys), strict=False)
            return [SimpleNamespace(node_id=node, public_key=key) for node, key in pairs]

    add(0, 0), add(1, 1)
    after_round(monkeypatch, 1, lambda: add(2, 2))
    after_round(monkeypatch, 2, (lambda: add(0, 3)) if is_replaced else files[0].unlink)
    run = deploy(*fedavg, "clients.min-replies=2", "federation.join-timeout=0.5", grid=WithKeys)

    assert run.read_result()["membership"] == RECORD
    assert run.numbers("bytes_up")[0][1:] == simulated.numbers("bytes_up")[0][1:]
    assert weights(run.model()) == weights(simulated.model())


@pytest.mark.full
@pytest.mark.parametrize("last", [1, 2])
def test_a_resumed_deployment_keeps_its_timetable(
    deploy, simulated, fedavg, monkeypatch, tmp_path, last
):
    def kill():
        raise Killed

    after_round(monkeypatch, last, kill)
    with pytest.raises(Killed):
        deploy(*fedavg, TIMETABLE[0], out=tmp_path / "run")
    run = deploy(*fedavg, *TIMETABLE, out=tmp_path / "run")
    assert run.read_result()["membership"] == RECORD
    assert weights(run.model()) == weights(simulated.model())


@pytest.mark.full
def test_a_late_site_spends_only_in_its_own_rounds(deploy, simulate, fedavg):
    private = [*fedavg, *TIMETABLE, "privacy.noise-multiplier=2", "privacy.reproducible=true"]
    private += ["privacy.delta=1e-5", "clients.batch-size=20"]
    simulated, deployed = simulate(*private), deploy(*private)
    spent = [[c["epsilon"] for c in own["clients"]] for own in deployed.read_metrics()]
    assert spent == [[c["epsilon"] for c in own["clients"]] for own in simulated.read_metrics()]
    assert spent[0][0] < spent[1][0] == spent[2][0]
    assert spent[0][2] < spent[1][2] < spent[2][2]
    assert weights(deployed.model()) == weights(simulated.model())


def test_sites_count_themselves_and_keep_their_ids(toy_config, site_files, tmp_path):
    files = [Path(shutil.copy(file, tmp_path)) for file in site_files]
    config = sites.simulating(toy_config, files)
    config.write_text(config.read_text().replace("count = 4\n", ""))
    settings = [sites.LABELS, "strategy.name=local"]
    with pytest.raises(InputError, match=r"Set clients\.count to 3"):
        make_plan(load_config(config, [*settings, "clients.count=4"]))
    files[1].unlink()
    plan = make_plan(load_config(config, [*settings, "membership.withdrawn.1=1"]))
    assert plan.dataset.sizes == [120, 0, 40]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["membership.joins.3=1"], "give ids from 0 to 2"),
        (["membership.joins.north=1"], "a round for each client's id"),
        (["membership.withdrawn.1=3"], "extend it with --extend"),
        (["membership.joins.1=2", "membership.withdrawn.1=2"], "withdrawn before it has joined"),
        (["membership.joins={0=2, 1=2, 2=2}"], r"leaves round 1 with 0 client\(s\)"),
        (["membership.joins.0=2", "strategy.name=central"], "No client can join"),
    ],
)
def test_a_timetable_that_cannot_work_is_refused(simulate, settings, message):
    with pytest.raises(InputError, match=message):
        simulate("strategy.name=local", *settings)


@pytest.mark.full
def test_a_site_withdrawn_after_a_break_counts_as_having_spent_all(
    deploy, fedavg, monkeypatch, tmp_path
):
    def killed():
        raise Killed

    private = *fedavg, "privacy.epsilon=4", "clients.batch-size=20"
    after_round(monkeypatch, 1, killed)
    with pytest.raises(Killed):
        deploy(*private, out=tmp_path / "run")
    result = deploy(*private, "membership.withdrawn.0=2", out=tmp_path / "run").read_result()
    assert result["clients"][0]["epsilon"] == pytest.approx(4, rel=3e-3)


@pytest.mark.full
def test_the_model_of_a_deployment_that_failed_at_the_end_keeps_its_cost(
    deploy, fedavg, monkeypatch, tmp_path
):
    def killed(*_):
        raise Killed

    monkeypatch.setattr(Enrollment, "finish", killed)
    with pytest.raises(Killed):
        deploy(*fedavg, "privacy.epsilon=4", "clients.batch-size=20", out=tmp_path / "run")
    again = "privacy.epsilon=4", f"clients.models={tmp_path / 'run' / 'model'}"
    with pytest.raises(InputError, match=r"already cost ε = (3\.99|4\.00)"):
        deploy(*fedavg, *again)


def test_a_site_that_goes_offline_as_it_is_greeted_is_awaited(deploy, fedavg):
    class Flickering(LocalGrid):
        looks = 0

        def get_node_ids(self):
            self.looks += 1
            return list(super().get_node_ids())[self.looks == 2 :]

    result = deploy(*fedavg, "rounds=1", grid=Flickering).read_result()
    assert all(client["examples"] for client in result["clients"]) and not any(
        "offline" in note for note in result["notes"]
    )
