"""Simulated attackers, the bounds on replies, and robust aggregation in whole exchanges."""

import numpy as np
import pytest
import torch

from fedsyn import InputError, Payload, RunError, load_config
from fedsyn.client.attacks import flipped
from fedsyn.client.handler import RequestHandler
from fedsyn.client.worker import Worker
from fedsyn.data.examples import Examples, Task
from fedsyn.runs.planning import make_plan
from fedsyn.utils.errors import Declined
from tests import toy
from tests.problems import toy_files
from tests.sites import LABELS

TEXTS = [("the film is good",), ("the plot is very dull",), ("bad",)]
MEDIAN, THREE = "federation.aggregation=median", "clients.min-replies=3"
PRIVATE = [LABELS, "privacy.epsilon=8", "privacy.reproducible=true"]
full = pytest.mark.full


def attack(kind, factor=-10):
    return f"attack.kind={kind}", "attack.clients=2", f"attack.factor={factor}"


def marked(result, key):
    return [client["id"] for client in result["clients"] if key in client]


@pytest.fixture(scope="module")
def fedavg(classifier_folder):
    return "strategy.name=fedavg", f"clients.models={classifier_folder('bert')}"


@pytest.fixture
def averaging(connect, fedavg):
    def begin(*overrides):
        clients = connect(*fedavg, *overrides)[0]
        header = clients.batches("train", clients.active, Payload(), "")[0].header
        return clients.everyone(), RequestHandler(header).classifier.trained()

    return begin


@pytest.mark.parametrize(
    ("task", "labels", "expected"),
    [
        ({}, [0, 1, 2], [1, 2, 0]),
        ({"problem": "multi-label"}, [[True, False, False]], [[False, True, True]]),
        ({"problem": "regression", "bounds": (1.0, 5.0)}, [1.0, 4.5], [5.0, 1.5]),
    ],
)
def test_labels_are_flipped_for_each_kind_of_problem(task, labels, expected):
    rows = Examples(TEXTS[: len(labels)], np.array(labels))
    task = Task(None, ["text"], ["a", "b", "c"], rows, {}, [], **task)
    assert flipped(rows, task).labels.tolist() == expected


def test_only_the_attackers_update_is_scaled_and_it_is_pointed_out(averaging):
    (clean, start), (attacked, _) = averaging(), averaging(*attack("scale"))
    honest, found = list(clean.train_from(start)), list(attacked.train_from(start))
    for own, sent in zip(honest, found, strict=True):
        factor = -10 if own.client == 2 else 1
        expected = {name: x + factor * (own.value[name] - x) for name, x in start.items()}
        torch.testing.assert_close(sent.value, expected)
    assert [client.id for client in attacked.members if client.is_outlier] == [2]
    assert not clean.clients.progress.notes


@pytest.mark.parametrize("kind", ["scale", "random"])
def test_huge_updates_and_logits_name_their_client_and_respect_min_replies(averaging, kind):
    cohort, start = averaging(*attack(kind, 1e30))
    with pytest.raises(RunError, match=r"Client 2 .*beyond"):
        cohort.mean_logits(TEXTS)
    cohort, start = averaging(*attack(kind, 1e30), THREE)
    assert max(own.abs().max() for own in cohort.average_from(start).values()) < 2
    assert [client.id for client in cohort.summed] == [0, 1, 3]


def test_every_mean_of_logits_follows_the_rule(averaging):
    cohort, _ = averaging(*attack("scale", 1e4), MEDIAN)
    cohort.train()
    each = torch.stack([logits for _, logits in cohort.score(TEXTS)])
    honest = each[[0, 1, 3]]  # the attacker has been pointed out, and is left out
    torch.testing.assert_close(cohort.mean_logits(TEXTS), honest.quantile(0.5, dim=0))
    for mean in (cohort.weighted_logits(TEXTS), cohort.consensus(TEXTS)[0]):
        assert (honest.amin(0) <= mean).all() and (mean <= honest.amax(0)).all()


def test_a_site_that_overstates_its_size_counts_as_ten_times_the_others(connect, toy_config):
    file = toy_config.parent / "test.csv"
    files = [str(toy.write_reviews(file.with_name(f"{n}.csv"), 20, seed=n)) for n in range(4)]
    config = toy_config.with_name("four-sites.toml")
    config.write_text(toy_config.read_text().replace('train = "train.csv"', f"sites = {files}"))
    for clients, share in ((connect(LABELS, config=config)[0], 10 / 11), (connect()[0], 1)):
        clients.all[2].examples = 10**10
        weights = [weight for weight, _ in clients.everyone().score(TEXTS)]
        assert weights[2] == pytest.approx(share)
        assert len(clients.progress.notes) == (share < 1)


@pytest.mark.parametrize(
    "overrides",
    [
        attack("scale"),
        pytest.param(attack("random", 1), marks=full),
        pytest.param([*attack("scale", 1e3), *PRIVATE], marks=full),
    ],
)
def test_a_head_does_without_sums_that_its_rows_cannot_give(run_locally, overrides):
    run = run_locally("strategy.name=fedridge", THREE, *overrides)
    (missing,) = run.read_metrics()[0]["missing"]
    assert missing["id"] == 2 and "do not fit the size" in missing["reason"]
    assert run.read_result()["accuracy"] > 0.7


@full
@pytest.mark.parametrize(
    "more", [["privacy.epsilon=0.05"], ["privacy.epsilon=50", "privacy.public-size=2"]]
)
def test_no_honest_sum_is_refused_for_its_noise_or_its_public_size(run_locally, more):
    run = run_locally("strategy.name=fedridge", *PRIVATE, "partition.alpha=0.1", *more)
    assert run.status() == "completed"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([MEDIAN, "federation.secure-aggregation=true"], "hides each reply"),
        ([MEDIAN, "strategy.name=dp-fedavg", *PRIVATE], "client-level DP"),
        ([MEDIAN, "strategy.name=fedridge"], "closed-form head"),
        ([MEDIAN, "strategy.name=local"], "averages neither"),
        ([MEDIAN, "strategy.name=fedproto"], "averages neither"),
        ([MEDIAN, "strategy.name=flwr.serverapp.strategy:Krum"], "Flower's strategy"),
        ([MEDIAN, "clients.fraction=0.5"], "three clients"),
        (["attack.kind=scale", "attack.clients=[0, 4]"], "from 0 to 3"),
        ([*attack("scale"), "strategy.name=central"], "no clients"),
    ],
)
def test_what_cannot_work_is_refused_in_the_plan(toy_config, fedavg, overrides, words):
    with pytest.raises(InputError, match=words):
        make_plan(load_config(toy_config, [*fedavg, *overrides]))


def test_neither_a_deployment_nor_a_site_plays_an_attacker(toy_config, fedavg):
    config = load_config(toy_config, [*fedavg, LABELS, *attack("flip-labels")])
    with pytest.raises(InputError, match="only in a simulation"):
        make_plan(config, deployed=True)
    with pytest.raises(Declined, match="attackers"):
        Worker("run", None, config, None)


@full
# SCAFFOLD recovers only in part.
@pytest.mark.parametrize(("name", "least"), [("fedavg", 0.9), ("fedstg", 0.9), ("scaffold", 0.8)])
def test_the_median_saves_a_run_whose_result_and_report_name_the_attacker(
    run_locally, fedavg, name, least
):
    attacked = *fedavg, f"strategy.name={name}", *attack("scale", -100)
    assert run_locally(*attacked).read_result()["accuracy"] < 0.7
    run = run_locally(*attacked, MEDIAN, "tracking.report=true")
    result, page = run.read_result(), (run.path / "report.html").read_text()
    assert result["accuracy"] > least
    assert marked(result, "attack") == marked(result, "outlier") == [2]
    assert "Client 2 disagrees" in page and "Client(s) 2 simulate an attack" in page


@full
@pytest.mark.parametrize("problem", ["multi-label", "regression"])
def test_the_median_outvotes_an_attacker_in_other_problems(
    run_locally, classifier_folder, tmp_path, problem
):
    config = toy_files.write_config(tmp_path, problem, classifier_folder("bert"))
    overrides = "clients.count=4", "rounds=3", *attack("scale"), MEDIAN
    result = run_locally(*overrides, config=config).read_result()
    assert result.get("r2", result.get("micro_f1")) > 0.7
    assert marked(result, "outlier") == [2]


@full
@pytest.mark.parametrize("name", ["fedavg", "fedmd"])
def test_flipped_labels_are_pointed_out_and_skewed_ones_are_not(run_locally, fedavg, name):
    chosen = *fedavg, f"strategy.name={name}"
    assert marked(run_locally(*chosen, *attack("flip-labels")).read_result(), "outlier") == [2]
    for alpha, seed in ((0.1, 0), (0.1, 1), (1, 0), (1, 1)):
        run = run_locally(*chosen, f"partition.alpha={alpha}", f"seed={seed}")
        assert marked(run.read_result(), "outlier") == []


@full
def test_compare_varies_the_attack_and_the_rule(fedsyn, toy_config, fedavg, tmp_path):
    varied = "--vary", "attack.kind=none,scale", "--vary", "federation.aggregation=mean,median"
    options = "--seeds", 1, "--engine", "local", "--out", "out"
    status, _, _ = fedsyn("compare", toy_config, *fedavg, "rounds=1", *varied, *options)
    assert status == 0 and len(list((tmp_path / "out").rglob("result.json"))) == 4
    assert "Client 0 disagrees" in (tmp_path / "out" / "report.html").read_text()
