"""What a site refuses, and what the server is told of it."""

import re
import shutil
from pathlib import Path

import pytest

from fedsyn import InputError, RunError, load_config
from fedsyn.client import site_joining
from fedsyn.client.site_run import SiteRun
from fedsyn.client.site_settings import SiteSettings
from fedsyn.models.classifier import Classifier
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.protocol.messages import RequestHeader
from fedsyn.runs.folder import RunFolder
from fedsyn.strategy import Spec
from tests import sites, toy
from tests.deployment.local_sites import LIMIT, MARKER, PRIVATE, SHORT, kept_at, site_status


def test_a_site_that_keeps_its_weights_sends_no_exact_sums_of_embeddings(deploy, nodes):
    nodes[2]["send-weights"] = False
    notes = deploy("strategy.name=fedridge").read_result()["notes"]
    assert any("Site 2: It does not send weights, and sums" in note for note in notes)
    in_name = ["strategy.name=fedridge", "privacy.epsilon=2", "privacy.reproducible=true"]
    assert not deploy(*in_name).read_result()["clients"][2]["examples"]
    nodes[2] |= LIMIT
    assert all(client["examples"] for client in deploy(*in_name[:2]).read_result()["clients"])


def test_a_site_with_a_limit_embeds_with_its_own_copies_alone(nodes, toy_config):
    site = SiteSettings.of(nodes[0] | LIMIT, Path())
    settings = [*PRIVATE, sites.LABELS, "server.head=ridge", "server.model=someone/unlisted"]
    terms = {"config": load_config(toy_config, settings).as_table(), "columns": 1}
    with pytest.raises(InputError, match="no copy of the model 'unlisted'"):
        site_joining.check(SiteRun(site, "0" * 32, terms))


def test_every_misconfigured_site_is_named_before_any_budget_is_set_aside(deploy, nodes):
    nodes[0] |= {"max-epsilom": 3}
    nodes[1] |= {"data": "/no/such.csv"}
    nodes[2] |= LIMIT
    with pytest.raises(
        InputError, match=r"(?s)Site 0: Its settings are not.*Site 1: Its data or test"
    ):
        deploy(*PRIVATE)
    assert site_status(nodes[2])["runs"] == []
    with pytest.raises(InputError, match=r"generator\.lora-modules"):
        deploy(*PRIVATE[1:], "clients.min-replies=1", "generator.lora-modules=nothing")
    assert site_status(nodes[2])["runs"] == []
    result = deploy(*PRIVATE, "clients.min-replies=1").read_result()
    assert [client["examples"] for client in result["clients"]] == [0, 0, 100]


def test_absent_and_doubled_sites_are_named(deploy, nodes):
    with pytest.raises(InputError, match=r"Site\(s\) 3 are not taking part. Not all connected"):
        deploy(*SHORT, "clients.count=4", "federation.join-timeout=2")
    assert "Site 2 takes no part" in str(deploy(*SHORT, "clients.count=2").read_result()["notes"])
    nodes[2]["id"] = 0
    with pytest.raises(InputError, match="both have the id 0"):
        deploy(*SHORT)


def test_a_site_whose_budget_is_spent_declines_and_the_others_carry_on(deploy, nodes):
    nodes[1] |= LIMIT
    first = deploy(*PRIVATE)
    spent = first.read_result()["clients"][1]["epsilon"]
    assert 0 < spent < 2 and site_status(nodes[1])["remaining"] == {"epsilon": 1, "delta": 9e-5}
    card = (kept_at(nodes[1], first).model(1) / "README.md").read_text()
    assert f"own ledger: ε = {spent + 5e-4:.3f}" in card

    for _ in range(2):
        result = deploy(*PRIVATE).read_result()
        assert [client["examples"] for client in result["clients"]] == [100, 0, 100]
        assert "Site 1: Its budget does not cover the run." in str(result["notes"])
    kinds = [release["kind"] for release in site_status(nodes[1])["releases"]]
    assert kinds[:2] == ["readiness", "size"] and kinds[-2:] == ["refusal or error"] * 2
    assert len(site_status(nodes[1])["runs"]) == 1
    # What is left is still its own to spend.
    deploy(*SHORT, "privacy.epsilon=1", "privacy.noise-multiplier=9", PRIVATE[-1])
    assert site_status(nodes[1])["remaining"]["epsilon"] == 0


@pytest.mark.parametrize("limit", [{}, LIMIT | {"max-epsilon": 10}])
def test_epsilon_per_one_column_is_not_added_to_epsilon_per_another(
    deploy, nodes, limit, classifier_folder
):
    del nodes[1:]
    per_person = [*PRIVATE, "privacy.unit-column=person", "clients.count=1"]
    per_person += [f"clients.models={classifier_folder('bert')}"]
    nodes[0] |= limit | {"unit-column": "second"}
    first = deploy(*per_person)
    assert site_status(nodes[0])["reserved"]["epsilon"] == 2

    nodes[0]["unit-column"] = "text"
    assert site_status(nodes[0])["reserved"] is None
    onward = [*per_person, "privacy.epsilon=4", f"membership.earlier-run={first.path}"]
    with pytest.raises(InputError, match="does not cover" if limit else "persons apart") as refusal:
        deploy(*onward)
    assert "second" not in str(refusal.value)
    assert "per 'second' alone" in site_status(nodes[0])["releases"][-1]["reason"]

    nodes[0]["unit-column"] = "second"
    assert deploy(*onward).read_result()["privacy"]["earlier_runs"] == 1


@pytest.mark.parametrize(
    ("own", "overrides", "reason"),
    [
        (LIMIT, SHORT, "is not private"),
        (LIMIT, [*PRIVATE, "privacy.reproducible=true"], "is reproducible"),
        (LIMIT, [*PRIVATE, "strategy.name=dp-fedavg"], "leaves the noise to the server"),
        (LIMIT, [*PRIVATE, "strategy.name=strategies.local:Local"], "not listed the plug-in"),
        (LIMIT, [*PRIVATE, "privacy.unit-column=label"], "limit is per example"),
        (LIMIT, [*PRIVATE, "privacy.delta=1e-3"], "budget does not cover"),
        (LIMIT, [*SHORT, "privacy.epsilon=1", "privacy.public-partition=true"], "its exact size"),
        ({"unit-column": "second"}, PRIVATE, "It protects persons"),
        ({"send-weights": False}, [*SHORT, "strategy.name=fedavg"], "does not send weights"),
        ({"model": "private/place/model"}, SHORT, "no copy of the model 'model'"),
        ({"problem": "regression"}, SHORT, "its `problem` is not"),
        ({"data": "/private/odd.csv"}, SHORT, "missing or malformed"),
        ({"models": "/"}, SHORT, "no copy of the model"),
        (
            LIMIT | {"labels": ["negative", "positive", "odd"]},
            PRIVATE,
            r"labels that the run lacks\.\n",
        ),
        (LIMIT | {"labels": None}, PRIVATE, "must list its `labels`"),
        ({"text-pair": "second"}, SHORT, "reads 1 text column"),
    ],
)
def test_a_site_declines_a_run_that_breaks_its_rules(
    deploy, nodes, classifier_folder, own, overrides, reason
):
    del nodes[1:]
    nodes[0] |= own
    with pytest.raises(InputError, match=reason) as refusal:
        deploy(*overrides, "clients.count=1", f"clients.models={classifier_folder('bert')}")
    facts = site_status(nodes[0])
    assert facts["runs"] == [] and facts["releases"][-1]["verdict"] == "declined"
    assert not re.search(r"/\w|\bodd\b|\d\.\d", str(refusal.value))  # a path, a label or a budget


def test_a_strategy_that_does_not_announce_it_gets_no_weights_either(
    deploy, nodes, classifier_folder, monkeypatch
):
    monkeypatch.setattr("strategies.fedavg.FedAvg.spec", Spec())
    nodes[0]["send-weights"] = False
    with pytest.raises(RunError, match="declined `train`: Site 0: It does not send weights"):
        deploy("strategy.name=fedavg", f"clients.models={classifier_folder('bert')}")


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text('{"format": 1')])
def test_a_site_without_its_ledger_refuses_everything(deploy, nodes, damage, fedsyn, tmp_path):
    nodes[0] |= LIMIT
    ledger = Path(nodes[0]["state-folder"], "ledger.json")

    class DamagedAfterJoining(LocalGrid):
        def push_messages(self, messages):
            if messages[0].metadata.message_type == "evaluate" and ledger.exists():
                damage(ledger)
            return super().push_messages(messages)

    with pytest.raises(RunError, match=r"Client 0 .* declined .* missing, damaged"):
        deploy(*PRIVATE, grid=DamagedAfterJoining)
    assert deploy(*PRIVATE).read_result()["clients"][0]["examples"] == 0
    (tmp_path / "site.toml").write_text('id = 0\ndata = "d.csv"\nstate-folder = "site-0"')
    assert "would forget what was spent" in fedsyn("site", "init")[2]


def test_an_older_copy_of_the_ledger_does_not_bring_a_budget_back(deploy, nodes):
    nodes[0] |= LIMIT
    ledger = Path(nodes[0]["state-folder"], "ledger.json")
    empty = ledger.read_text()
    deploy(*PRIVATE)
    ledger.write_text(empty)
    assert "out of date" in str(deploy(*PRIVATE).read_result()["notes"])


def test_a_header_refuses_the_key_of_another_action():
    RequestHeader("0" * 32, "query.step", key="2-step-ab", version="1-train-ab")
    for names in ({"key": "1-train-ab"}, {"version": "1-step-ab"}, {"kept": "../x"}):
        with pytest.raises(ValueError, match="malformed"):
            RequestHeader("0" * 32, "query.step", **names)


def test_a_run_without_a_guarantee_leaves_nothing_for_a_later_limit(deploy, nodes):
    deploy(*SHORT)
    assert site_status(nodes[0] | LIMIT)["remaining"] == {"epsilon": 0, "delta": 0}


def test_a_file_that_changes_during_a_run_stops_its_site(deploy, nodes, tmp_path):
    nodes[0]["data"] = str(shutil.copy(nodes[0]["data"], tmp_path))

    class Changed(LocalGrid):
        def push_messages(self, messages):
            if messages[0].metadata.message_type == "evaluate":
                toy.write_reviews(Path(nodes[0]["data"]), 120, seed=99)
            return super().push_messages(messages)

    with pytest.raises(RunError, match="data file changed since it joined"):
        deploy(*SHORT, grid=Changed)


@pytest.mark.parametrize(
    "fault",
    [None, "label", "header", "fields", "library"],
)
def test_a_marker_in_a_sites_rows_reaches_no_message_log_or_run_folder(
    deploy, nodes, recording, tmp_path, monkeypatch, capsys, fault
):
    header = f"{MARKER},label" if fault == "header" else "text,label"
    malformed = {"label": f"the film,{MARKER}", "fields": f"{MARKER},{MARKER},{MARKER}"}
    rows = [f"the {MARKER} is good,positive"] * 20 + [malformed.get(fault, f"{MARKER},")]
    (tmp_path / "marked.csv").write_text("\n".join([header, *rows]))
    nodes[0] |= {"data": str(tmp_path / "marked.csv"), "test": str(tmp_path / "marked.csv")}
    if fault == "library":
        read = Classifier.read

        def quoting(classifier, examples):
            assert MARKER not in examples.texts[0][0], examples.texts[0]
            return read(classifier, examples)

        monkeypatch.setattr(Classifier, "read", quoting)
    run = deploy("rounds=1", "clients.min-replies=2", "tracking.report=false", grid=recording)

    printed = capsys.readouterr()
    sent = [
        repr(m.error if m.has_error() else m.content) for two in recording.messages for m in two
    ]
    sent += [repr(dict(m.content["values"])) for _, m in recording.messages if m.has_content()]
    written = [file.read_bytes() for file in run.path.rglob("*") if file.is_file()]
    assert MARKER not in "".join([*sent, printed.out, *map(repr, written)])
    assert any(reply.has_error() for _, reply in recording.messages) == bool(fault)
    if fault in ("label", "header", "library"):  # so the marker was there to be leaked
        assert MARKER in printed.err  # the site's own log


def test_a_site_answers_no_request_meant_for_a_simulation(deploy, nodes, toy_config):
    from client_app import app
    from fedsyn import load_config
    from fedsyn.runs.planning import make_plan
    from fedsyn.server.clients import Clients
    from fedsyn.server.progress import Progress
    from fedsyn.server.result import create_run

    plan, folder = (
        make_plan(load_config(toy_config)),
        RunFolder(Path(nodes[0]["state-folder"]) / "x"),
    )
    create_run(plan, folder)
    grid = LocalGrid(app, nodes)
    grid.has_sites = False
    with pytest.raises(RunError, match="has not joined this run"):
        Clients(grid, plan, folder, Progress(folder.log, 1)).everyone().train()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["strategy.name=central"], "no use for sites"),
        (["data.score-on=validation"], "for tuning in a simulation"),
        (["clients.min-replies=4"], "over clients.count"),
    ],
)
def test_what_cannot_be_deployed_is_refused(deploy, overrides, message):
    with pytest.raises(InputError, match=message):
        deploy(*overrides)
