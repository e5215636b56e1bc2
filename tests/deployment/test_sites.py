"""A deployment gives the numbers and the models of its simulation."""

import csv
import io
import json
import tomllib
from pathlib import Path

import pytest
import tomli_w
import torch

from fedsyn import InputError
from fedsyn.models.classifier import Classifier
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.report.export import write_report
from tests import sites
from tests.deployment.local_sites import (
    EXAMPLES,
    LIMIT,
    PRIVATE,
    SHORT,
    Killed,
    kept_at,
    site_status,
    weights,
)
from tests.problems import toy_files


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


def test_a_listed_plug_in_runs_within_the_limit(deploy, nodes, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    for node in nodes:
        node |= LIMIT | {"plugins": ["other:One", "experts:Experts"]}
    run = deploy(*PRIVATE, "strategy.name=experts:Experts", "privacy.noise-multiplier=5")
    entries = json.loads(kept_at(nodes[0], run).ledger(0).read_text())["entries"]
    assert [entry["request"] for entry in entries] == ["1/step/1", "1/train/1"]


def test_declared_labels_may_come_in_any_order(deploy, simulate, nodes):
    nodes[0]["labels"], nodes[2]["labels"] = ["positive", "negative"], ["Positive"]
    run, simulated = deploy(*SHORT), simulate(*SHORT)
    assert all(
        weights(kept_at(nodes[id], run).model(id)) == weights(simulated.model(id)) for id in (0, 2)
    )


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


@pytest.mark.parametrize("problem", ["multi-label", "regression"])
@pytest.mark.parametrize("strategy", ["fedavg", pytest.param("fedridge", marks=pytest.mark.full)])
def test_other_problems_equal_their_simulation_and_each_site_predicts_offline(
    deploy, run_locally, nodes, fedsyn, classifier_folder, tmp_path, problem, strategy
):
    config = toy_files.write_config(tmp_path, problem, classifier_folder("bert"))
    table, column = tomllib.loads(config.read_text()), toy_files.COLUMNS[problem]
    rows = [toy_files.rows(30, seed) for seed in (3, 4, 5)]
    files = [str(toy_files.write(tmp_path / f"{id}.csv", own)) for id, own in enumerate(rows)]
    del table["data"]["train"]
    table["data"] |= {"sites": files, "public-test": True}
    table["data"] |= {"labels": toy_files.TAGS} if column == "tags" else {"range": [0, 10_000]}
    config.write_text(tomli_w.dumps(table))

    # Each site spells the same rows in its own way.
    for node, file in zip(nodes, files, strict=True):
        node |= {"data": file, "problem": problem, "label": column}
    odd = [row | {"tags": row["tags"].replace("|", ";"), "città": "é"} for row in rows[1]]
    odd.append(odd[0] | {"tags": "later", "price": "later"})
    nodes[1]["data"] = str(toy_files.write(tmp_path / "odd.csv", odd, "cp850"))
    nodes[1] |= {"encoding": "cp850", "unlabelled": '["later"]'}
    if column == "tags":
        nodes[0]["label-separator"], nodes[1]["label-separator"] = "|", ";"
        tags = toy_files.TAGS[::-1]
        wide = [{"text": r["text"]} | {t: int(t in r["tags"]) for t in tags} for r in rows[2]]
        nodes[2]["data"] = str(toy_files.write(tmp_path / "wide.csv", wide))
        nodes[2]["label"] = json.dumps(tags)

    settings = [f"strategy.name={strategy}", "rounds=1", "clients.count=3", "clients.epochs=1"]
    simulated = run_locally(*settings, config=config)
    deployed = deploy(*settings, config=config, common=["federation.score-sites=true"])
    assert deployed.numbers("bytes_up")[0][1:] == simulated.numbers("bytes_up")[0][1:]
    for id, node in enumerate(nodes):
        for option in [[], ["--client", id]][: 1 + (strategy == "fedavg")]:
            ours, theirs = (
                fedsyn("predict", run.path, files[0], *option)[:2]
                for run in (kept_at(node, deployed), simulated)
            )
            assert ours == theirs and ours[0] == 0 and len(ours[1].splitlines()) == 31
