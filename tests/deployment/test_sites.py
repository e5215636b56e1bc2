import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import torch

from fedsyn import InputError, RunError, load_config
from fedsyn.client.site_run import SiteRun
from fedsyn.client.site_settings import SiteSettings
from fedsyn.deployment.inspection import status
from fedsyn.models.classifier import Classifier
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.protocol.messages import RequestHeader
from fedsyn.report.export import write_report
from fedsyn.runs.folder import RunFolder
from fedsyn.strategy import Spec
from tests import sites, toy

SHORT = ["strategy.name=local", "rounds=1", "clients.epochs=1"]
PRIVATE = [*SHORT, "clients.batch-size=40", "privacy.noise-multiplier=3", "privacy.epsilon=2"]
PRIVATE += ["privacy.public-size=100"]  # so that a noise multiplier spends a known ε
LIMIT = {"max-epsilon": 3, "max-delta": 1e-4, "labels": '["positive", "negative"]'}
MARKER = "zebra7731"
EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def site_status(node):
    return status(SiteSettings.of(node, Path()))


def kept_at(node, run):
    return RunFolder(Path(node["state-folder"], "runs", run.read_result()["run_id"]))


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


class Recording(LocalGrid):
    messages = None

    def pull_messages(self, message_ids):
        requests = dict(self._waiting)
        replies = super().pull_messages(message_ids)
        self.messages += [(requests[r.metadata.reply_to_message_id], r) for r in replies]
        return replies


@pytest.fixture
def recording():
    return type("Recorded", (Recording,), {"messages": []})


@pytest.mark.parametrize(
    ("strategy", "exchanges"),
    [
        ("fedstg", ["train+score", "distil+score", "distil+evaluate"]),
        ("private-evolution", ["step"]),
        ("fedadam", ["train", "evaluate"]),
        ("feddf", ["train", "score", "evaluate"]),
        ("fedmd", ["score", "distil+train+evaluate"]),
        ("local", ["train+evaluate"]),
        ("dp-fedavg", ["train"]),
        ("flwr.serverapp.strategy:FedMedian", ["train", "evaluate"]),
    ],
)
def test_sites_give_the_simulations_numbers_in_few_exchanges(
    deploy, simulate, nodes, recording, classifier_folder, strategy, exchanges
):
    settings = [f"strategy.name={strategy}", "generator.texts-per-round=72"]
    if strategy not in ("fedstg", "feddf", "fedmd", "local"):
        settings.append(f"clients.models={classifier_folder('bert')}")
    if strategy == "private-evolution":
        settings.append(f"strategy.{strategy}.embedder={classifier_folder('distilbert')}")
    if strategy == "dp-fedavg":
        settings += ["privacy.noise-multiplier=1", "privacy.reproducible=true"]
    simulated, deployed = simulate(*settings), deploy(*settings, grid=recording)

    ours, theirs = (run.numbers("bytes_up")[0][1:] for run in (deployed, simulated))
    assert ours == theirs
    result = deployed.read_result()
    for id, node in enumerate(nodes):
        kept = kept_at(node, deployed)
        if result["global_model"]:
            assert weights(kept.model()) == weights(simulated.model()) == weights(deployed.model())
        if simulated.model(id).exists():
            assert weights(kept.model(id)) == weights(simulated.model(id))
        assert not (kept.path / "state").exists()
    last_round = [
        "+".join(r.content[n]["kind"].rpartition(".")[2] for n in r.content if "header" in n)
        for r, _ in recording.messages
        if (r.content["header"]["round"], r.content["header"]["client"]) == (2, 0)
    ]
    assert last_round == [*exchanges, "finish"]


@pytest.mark.parametrize(
    "settings",
    [
        ["strategy.name=fedridge"],
        ["strategy.name=fedridge", "privacy.epsilon=8", "privacy.reproducible=true"],
        ["strategy.name=fedavg", "clients.head=ridge", "clients.tuning=lora"],
        ["strategy.name=fedstg-plus", "server.head=ridge", "strategy.fedstg-plus.final-splices=50"],
    ],
    ids=["fedridge", "private", "fedavg", "fedstg-plus"],
)
def test_sites_solve_for_the_simulations_head(deploy, simulate, nodes, classifier_folder, settings):
    settings = [*settings, "evaluation.alone=true", f"clients.models={classifier_folder('bert')}"]
    settings += ["clients.batch-size=16", "clients.distil-epochs=1"]
    simulated, deployed = simulate(*settings), deploy(*settings)
    assert deployed.numbers("bytes_up")[0][1:] == simulated.numbers("bytes_up")[0][1:]
    for file in simulated.model().rglob("*.safetensors"):
        for run in (deployed, *(kept_at(node, deployed) for node in nodes)):
            assert (run.path / file.relative_to(simulated.path)).read_bytes() == file.read_bytes()
    assert not list(Path(nodes[0]["state-folder"]).rglob("embeddings*"))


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
    with pytest.raises(InputError, match="no copy of the model 'someone/unlisted'"):
        SiteRun(site, "0" * 32, terms).check()


def test_without_a_test_file_sites_score_for_themselves_and_keep_usable_models(
    deploy, nodes, without_test, toy_config, classifier_folder, fedsyn, tmp_path, cpu
):
    held_out = str(toy_config.with_name("test.csv"))
    renamed = tmp_path / "own.csv"
    renamed.write_text(Path(nodes[0]["data"]).read_text().replace("text,", "note,", 1))
    nodes[0] |= {"data": str(renamed), "text": "note", "model": classifier_folder("roberta")}
    nodes[1] |= {"test": held_out}
    nodes[2] |= {"test": held_out, "release-scores": True}
    run = deploy("clients.epochs=5", config=without_test)

    result = run.read_result()
    assert result["accuracy"] is None and list(result["held_out"]) == ["2"]
    assert result["clients"][0]["model"] == Path(classifier_folder("roberta")).name
    with pytest.raises(InputError, match="scored no model"):
        write_report([run.path])
    kept = kept_at(nodes[1], run)
    for whose, option in (("global", []), ("own", ["--client", 1])):
        _, out, _ = fedsyn("predict", kept.path, held_out, *option)
        rows = list(csv.DictReader(io.StringIO(out)))
        accuracy = sum(row["prediction"] == row["label"] for row in rows) / len(rows)
        assert kept.read_result()["held_out"][whose]["accuracy"] == accuracy
    assert kept.read_result()["held_out"]["global"] == result["held_out"]["2"]["global"]
    assert "no guarantee" in (kept.model() / "README.md").read_text()
    own = Classifier.saved(kept_at(nodes[0], run).model(0), cpu).network.config
    assert (own.model_type, own.id2label) == ("roberta", {0: "negative", 1: "positive"})
    assert fedsyn("predict", kept_at(nodes[0], run).path, renamed)[0] == 0
    assert [site_status(node)["releases"][-1]["kind"] for node in nodes[1:]] == [
        "receipt",
        "scores on its own test rows",
    ]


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
    with pytest.raises(InputError, match=reason):
        deploy(*overrides, "clients.count=1", f"clients.models={classifier_folder('bert')}")
    assert site_status(nodes[0])["runs"] == []


def test_a_listed_plug_in_runs_within_the_limit(deploy, nodes, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    for node in nodes:
        node |= LIMIT | {"plugins": ["other:One", "experts:Experts"]}
    run = deploy(*PRIVATE, "strategy.name=experts:Experts", "privacy.noise-multiplier=5")
    entries = json.loads(kept_at(nodes[0], run).ledger(0).read_text())["entries"]
    assert [entry["request"] for entry in entries] == ["1/step/1", "1/train/1"]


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


def test_declared_labels_may_come_in_any_order(deploy, simulate, nodes):
    nodes[0]["labels"], nodes[2]["labels"] = ["positive", "negative"], ["Positive"]
    run, simulated = deploy(*SHORT), simulate(*SHORT)
    assert all(
        weights(kept_at(nodes[id], run).model(id)) == weights(simulated.model(id)) for id in (0, 2)
    )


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
    from fedsyn.runs.plan import Plan
    from fedsyn.server.clients import Clients
    from fedsyn.server.progress import Progress
    from fedsyn.server.result import create_run

    plan, folder = Plan.of(load_config(toy_config)), RunFolder(Path(nodes[0]["state-folder"]) / "x")
    create_run(plan, folder)
    grid = LocalGrid(app, nodes)
    grid.has_sites = False
    with pytest.raises(RunError, match="has not joined this run"):
        Clients(grid, plan, folder, Progress(folder.log, 1)).everyone().train()


class Killed(BaseException):
    pass


def test_a_site_that_trained_and_never_came_back_counts_with_all_it_reserved(
    deploy, nodes, tmp_path
):
    class DiesAtOnce(LocalGrid):
        def pull_messages(self, message_ids):
            kind = self._waiting[message_ids[0]].metadata.message_type
            replies = super().pull_messages(message_ids)
            if kind == "evaluate":
                raise Killed
            return replies

    settings = [*PRIVATE, "clients.min-replies=2", "federation.join-timeout=2"]
    nodes.reverse()
    with pytest.raises(Killed):
        deploy(*settings, grid=DiesAtOnce, out=tmp_path / "out")
    nodes.pop()
    assert deploy(*settings, out=tmp_path / "out").read_result()["clients"][0]["epsilon"] == 2


def test_a_deployed_run_resumes_and_reserves_once(deploy, nodes, tmp_path):
    class DiesInRoundTwo(LocalGrid):
        def pull_messages(self, message_ids):
            header = self._waiting[message_ids[0]].content["header"]
            replies = super().pull_messages(message_ids)
            if (header["round"], header["client"]) == (2, 1):
                raise Killed
            return replies

    nodes[0] |= LIMIT
    settings = [*PRIVATE[2:], "generator.texts-per-round=16", "privacy.noise-multiplier=4"]
    with pytest.raises(Killed):
        deploy(*settings, grid=DiesInRoundTwo, out=tmp_path / "out")
    nodes.reverse()  # as other nodes
    run = deploy(*settings, out=tmp_path / "out")
    entries = json.loads(kept_at(nodes[2], run).ledger(0).read_text())["entries"]
    assert [entry["request"] for entry in entries] == ["1/train/1", "2/train/1"]
    assert len(site_status(nodes[2])["runs"]) == 1 and len(run.read_metrics()) == 2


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


def test_sites_aggregate_securely(deploy, simulate, nodes, cpu, classifier_folder):
    settings = ["strategy.name=fedavg", "rounds=1", f"clients.models={classifier_folder('bert')}"]
    runs = simulate(*settings), deploy(*settings, "federation.secure-aggregation=true")
    plain, secure = (Classifier.saved(run.model(), cpu).trained() for run in runs)
    torch.testing.assert_close(secure, plain, atol=1e-6, rtol=0)
    kinds = [release["kind"] for release in site_status(nodes[0])["releases"]]
    assert kinds[2:6] == ["keys", "keys", "weights, masked", "keys"]


@pytest.mark.slow
def test_a_comparison_takes_the_sites_files(fedsyn, toy_config, site_files, tmp_path):
    config = sites.simulating(toy_config, site_files)
    options = ["--strategies", "local,central", "--seeds", 1, "--jobs", 1, "--out", "c"]
    assert fedsyn("compare", config, *sites.THREE, "rounds=1", *options)[0] == 0
    assert len((tmp_path / "c" / "summary.csv").read_text().splitlines()) == 3
