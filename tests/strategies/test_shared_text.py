"""FedMD, FedDF, and the plug-in of the docs."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from fedsyn import Payload, RunError, Server, Spec, Strategy, client_step
from fedsyn.models.classifier import Classifier
from fedsyn.server.cohort import Cohort
from tests import toy

EXAMPLE = Path(__file__).parents[2] / "docs/examples/experts.py"
PRIVATE = ['data.labels=["negative", "positive"]', "privacy.epsilon=3", "clients.count=2"]


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    file = toy.write_reviews(tmp_path_factory.mktemp("public") / "texts.csv", 300, seed=3)
    return [f"data.public={file}", "generator.model=no/generator-is-needed"]


def test_fedmd_draws_each_client_towards_the_mean_of_their_logits(run_locally, public, monkeypatch):
    lessons, distil = [], Cohort.distil

    def watched(cohort, texts, objective, passes):
        before = torch.stack([logits for _, logits in cohort.score(texts)])
        distil(cohort, texts, objective, passes)
        after = torch.stack([logits for _, logits in cohort.score(texts)])
        lessons.append((before, objective.teacher, after))

    monkeypatch.setattr(Cohort, "distil", watched)
    run = run_locally(
        "strategy.name=fedmd", "strategy.fedmd.passes=4", "partition.alpha=1", *public
    )

    assert len(lessons) == 2 and run.read_result()["global_model"] is None
    for before, teacher, after in lessons:
        torch.testing.assert_close(teacher, before.mean(0))
        assert (after - teacher).abs().mean() < (before - teacher).abs().mean()
    assert len(lessons[0][1]) == 128 and not list(run.read_texts())


def test_feddf_averages_each_kind_then_teaches_it_all_clients_mean(run_locally, cpu, monkeypatch):
    taught, fit = [], Server.fit_afresh

    def watched(server, model, texts, objective, *rest):
        taught.append((model.trained(), texts, objective.teacher))
        fit(server, model, texts, objective, *rest)

    monkeypatch.setattr(Server, "fit_afresh", watched)
    run = run_locally("strategy.name=feddf")
    result = run.read_result()
    clients = [Classifier.saved(run.model(client), cpu) for client in range(4)]
    for (weights, texts, teacher), neighbours in zip(taught[-2:], ([0, 1], [2, 3]), strict=True):
        sizes = torch.tensor([result["clients"][k]["examples"] for k in neighbours])
        own = [clients[k].trained() for k in neighbours]
        shares = sizes / sizes.sum()
        torch.testing.assert_close(
            weights, {n: shares[0] * own[0][n] + shares[1] * own[1][n] for n in weights}
        )
        logits = torch.stack([client.logits(client.tokenize(texts)) for client in clients])
        torch.testing.assert_close(teacher, logits.mean(0), atol=1e-5, rtol=1e-4)
    assert result["accuracy"] > 0.9 and len(list(run.read_texts())) == 256


@pytest.mark.parametrize("name", ["fedmd", "feddf"])
def test_each_spends_its_target_under_privacy(run_locally, public, name):
    run = run_locally(f"strategy.name={name}", "clients.epochs=1", *PRIVATE, *public)
    assert [2.99 < client["epsilon"] <= 3 for client in run.read_result()["clients"]] == [True] * 2


@pytest.mark.parametrize("engine", ["local", "ray"])
@pytest.mark.slow
def test_the_plugin_of_the_docs_runs_from_its_folder_and_pays_for_its_counts(
    start_fedsyn, toy_config, public, tmp_path, engine
):
    shutil.copy(EXAMPLE, tmp_path)
    settings = ["strategy.name=experts:Experts", "clients.epochs=1", *PRIVATE, *public]
    run = start_fedsyn("run", toy_config, *settings, "--engine", engine, "--out", "out").watch()
    assert run.process.returncode == 0, run.output
    entries = json.loads((tmp_path / "out/clients/0/ledger.json").read_text())["entries"]
    assert [entry["request"] for entry in entries] == ["size", "1/step/1", "1/train/1", "2/train/1"]
    assert 2.99 < json.loads((tmp_path / "out/result.json").read_text())["epsilon"] <= 3


class Asking(Strategy):
    spec = Spec(global_model="none")
    query, answers = "", []

    @classmethod
    def trainings(cls, rounds, settings):
        return 0

    @classmethod
    def releases(cls, rounds, settings):
        return 1

    @client_step
    def peek(client, request):
        return Payload({"rows": len(client.rows)})

    @client_step
    def add_up(client, request):
        one = torch.zeros(4000).index_fill(0, torch.tensor(0), 1e6)
        return Payload(tensors={"sum": client.private_sum(lambda rows: one, 4000, bound=2.0)})

    def unmarked(client, request):
        return Payload()

    def run_round(self, number):
        replies = self.server.clients.everyone().run(getattr(self, self.query))
        self.answers[:] = [reply for _, reply in replies]
        return {}


@pytest.fixture
def ask(run_locally, classifier_folder, monkeypatch):
    def ask(query, *overrides):
        monkeypatch.setattr(Asking, "query", query)
        settings = [f"strategy.name={__name__}:Asking", "rounds=1", *overrides, "clients.count=1"]
        settings.append(f"clients.models={classifier_folder('bert')}")
        return run_locally(*settings), Asking.answers[0]

    return ask


def test_a_private_sum_is_clipped_and_has_the_noise_that_the_ledger_says(ask):
    assert ask("add_up")[1].tensors["sum"].tolist() == [800] + [0] * 3999
    run, answer = ask("add_up", *PRIVATE, "privacy.reproducible=true")
    size, entry = json.loads(run.ledger(0).read_text())["entries"]
    assert size["request"] == "size"
    assert (entry["sample_rate"], entry["steps"]) == (1, 1)
    assert answer.tensors["sum"][1:].std() == pytest.approx(2 * entry["noise"], rel=0.04)
    assert answer.tensors["sum"][0] == pytest.approx(800, abs=8 * entry["noise"])
    assert 2.99 < run.read_result()["epsilon"] <= 3


def test_a_step_gets_no_more_than_the_run_has_paid_for(ask):
    assert ask("peek")[1].values == {"rows": 400}
    with pytest.raises(RunError, match="only through `private_sum`"):
        ask("peek", *PRIVATE)
    with pytest.raises(RunError, match="refuses to use its rows again"):
        ask("add_up", *PRIVATE, "rounds=2")
    with pytest.raises(RunError, match="no @client_step named 'unmarked'"):
        ask("unmarked")
