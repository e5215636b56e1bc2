"""A completed run goes on in a new folder, with its models, its budgets and its kept sums."""

import csv
import json
import random
from pathlib import Path

import pytest
import torch
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

from fedsyn import InputError, open_run
from fedsyn.runs.kept_sums import KeptSums
from fedsyn.runs.saved import SavedModel
from tests import sites, toy
from tests.deployment.local_sites import LIMIT, kept_at, weights

TEXTS = [(toy.sentence(label, random.Random(n)),) for n in range(8) for label in toy.WORDS]
STILL = "clients.learning-rate=1e-12"  # so that a round leaves a model where it was
LOCAL = ["strategy.name=local", "rounds=1", "clients.epochs=1"]
PRIVATE = ["privacy.epsilon=2", "privacy.public-size=100", "privacy.delta=1e-5"]
full = pytest.mark.full


def after(run):
    return f"membership.earlier-run={run.path}"


def logits(run, client=None):
    return SavedModel(run, client).logits(TEXTS)


def same(ours, theirs, tolerance=1e-4):
    return torch.allclose(ours, theirs, atol=tolerance)


def contents(run):
    return {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}


def epsilons(run):
    return [client["epsilon"] for client in run.read_result()["clients"]]


@pytest.fixture(scope="module")
def fedavg(classifier_folder):
    return [*LOCAL, "strategy.name=fedavg", f"clients.models={classifier_folder('bert')}"]


@pytest.fixture(scope="module")
def fedridge(classifier_folder):
    return ["strategy.name=fedridge", f"server.model={classifier_folder('bert')}"]


@pytest.fixture(scope="module")
def one_shot(fedridge):
    return [*fedridge, "strategy.fedridge.one-shot=true"]


@pytest.fixture(scope="module")
def alone(simulate):
    return simulate(*LOCAL, "membership.withdrawn.2=1")


@pytest.mark.parametrize(
    "settings",
    [
        ["clients.tuning=lora"],
        pytest.param([], marks=full),
        pytest.param(["strategy.name=ffa-lora"], marks=full),
        pytest.param(["strategy.name=central"], marks=full),
        pytest.param(["clients.head=ridge"], marks=full),
    ],
)
def test_the_global_model_goes_on_and_the_earlier_folder_stays_whole(simulate, fedavg, settings):
    first = simulate(*fedavg, *settings)
    before = contents(first)
    second = simulate(*fedavg, *settings, STILL, after(first))
    assert same(logits(second), logits(first), 0.02 if "clients.head=ridge" in settings else 1e-4)
    assert not same(logits(simulate(*fedavg, *settings, STILL)), logits(first), 1e-3)
    assert contents(first) == before
    assert second.read_result()["extends"] == {"run": first.read_result()["run_id"], "rounds": 1}


def test_each_client_goes_on_from_its_own_model_and_the_withdrawn_stay_out(simulate, alone):
    second = simulate(*LOCAL, STILL, after(alone))
    assert all(same(logits(second, id), logits(alone, id)) for id in (0, 1))
    assert second.read_result()["membership"]["withdrawn"] == {"2": 1}
    assert not second.model(2).exists()


def test_sites_go_on_as_their_simulation_does(deploy, simulate, alone, nodes):
    more = [*LOCAL, "membership.joins.2=1"]
    simulated = simulate(*more, after(alone))
    deployed = deploy(*more, after(deploy(*LOCAL, "membership.withdrawn.2=1")))
    for id, node in enumerate(nodes):
        assert weights(kept_at(node, deployed).model(id)) == weights(simulated.model(id))


@full
def test_epsilon_covers_both_runs_even_with_a_public_start(simulate):
    settings = [*LOCAL, *PRIVATE, "clients.batch-size=20", "privacy.public-start=true"]
    first = simulate(*settings)
    with pytest.raises(InputError, match="for both runs together"):
        simulate(*settings, after(first))
    second = simulate(*settings, "privacy.epsilon=3", after(first))
    total = None
    for run in (first, second):
        for own in json.loads(run.ledger(0).read_text())["entries"]:
            step = from_gaussian_mechanism(
                own["noise"], sampling_prob=own["sample_rate"], value_discretization_interval=1e-3
            ).self_compose(own["steps"])
            total = total.compose(step) if total else step
    assert epsilons(second)[0] == pytest.approx(total.get_epsilon_for_delta(1e-5), abs=0.01)
    assert 2.9 < epsilons(second)[0] <= 3


@full
def test_a_sites_limit_counts_both_runs(deploy, nodes, fedridge):
    for node in nodes:
        node |= LIMIT | {"allow-non-private": False}
    first = deploy(*fedridge, *PRIVATE)
    with pytest.raises(InputError, match="budget does not cover"):
        deploy(*fedridge, *PRIVATE, "privacy.epsilon=2.9", after(first))


@full
def test_a_site_keeps_a_model_without_a_guarantee_out_of_a_private_run(deploy, nodes):
    first = deploy(*LOCAL, *PRIVATE, "privacy.reproducible=true")
    result = first.read_result()  # a server that misstates the earlier run
    first.write_result(result | {"privacy": result["privacy"] | {"reproducible": False}})
    for node in nodes:
        node["allow-non-private"] = False
    with pytest.raises(InputError, match="did not protect its rows"):
        deploy(*LOCAL, *PRIVATE, "privacy.epsilon=4", after(first))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["strategy.name=fedmd"], "strategy.name was 'local'"),
        (["clients.tuning=lora"], "clients.tuning was 'full'"),
        (['data.labels=["positive", "negative"]'], "data.labels was"),
        (PRIVATE, "without a guarantee"),
    ],
)
def test_an_extension_that_cannot_work_is_refused(simulate, alone, settings, message):
    with pytest.raises(InputError, match=message):
        simulate(*LOCAL, *settings, after(alone))


@full
def test_a_strategy_that_cannot_go_on_says_so(simulate):
    with pytest.raises(InputError, match="cannot be extended"):
        simulate("strategy.name=feddf", after(simulate("strategy.name=feddf", "rounds=1")))


@pytest.fixture(scope="module")
def on_files(run_locally, toy_config):
    def run(files, *settings):
        listed = f"data.sites={json.dumps(list(map(str, files)))}", f"clients.count={len(files)}"
        config = sites.simulating(toy_config, files[:1])
        return run_locally(sites.LABELS, *listed, *settings, config=config)

    return run


@pytest.fixture
def copies(site_files, tmp_path):
    for file in site_files:
        (tmp_path / file.name).write_bytes(file.read_bytes())
    return [tmp_path / file.name for file in site_files]


def test_a_refitted_head_is_that_of_a_fresh_run(on_files, copies, fedridge):
    first = on_files(copies[:2], *fedridge)
    second = on_files(copies, *fedridge, "membership.withdrawn.0=1", after(first))
    assert same(logits(second), logits(on_files(copies[1:], *fedridge)))
    assert not same(logits(second), logits(first), 0.01)


def test_kept_sums_give_a_fresh_runs_head_while_their_sites_are_offline(
    deploy, nodes, on_files, copies, one_shot
):
    everyone = nodes[:]
    first = deploy(*one_shot, "clients.count=2")
    nodes[:] = everyone[2:]
    second = deploy(*one_shot, after(first))
    nodes[:] = everyone[:1]  # which is only there so that the grid has sites
    third = deploy(*one_shot, "membership.withdrawn.0=1", after(second))

    assert same(logits(second), logits(on_files(copies, *one_shot)))
    assert same(logits(third), logits(on_files(copies[1:], *one_shot)))
    assert not same(logits(third), logits(second), 0.01)
    assert [len(list(Path(n["state-folder"], "runs").iterdir())) for n in everyone] == [1, 1, 1]
    assert [KeptSums(third).has(id) for id in range(3)] == [False, True, True]
    assert KeptSums(third).folder.stat().st_mode & 0o077 == 0
    assert third.read_result()["accuracy"] > 0.7


@full
def test_new_rows_replace_a_clients_kept_sums(on_files, copies, one_shot):
    first = on_files(copies, *one_shot)
    toy.write_reviews(copies[1], 150, seed=21)
    second = on_files(copies, *one_shot, after(first))
    assert ["sums_from" in own for own in second.read_result()["clients"]] == [True, False, True]
    assert same(logits(second), logits(on_files(copies, *one_shot)))


@full
def test_a_newcomer_costs_the_others_no_epsilon(on_files, copies, one_shot):
    settings = [*one_shot, "privacy.epsilon=2", "privacy.reproducible=true"]
    first = on_files(copies[:2], *settings)
    second = on_files(copies, *settings, after(first))
    assert epsilons(second)[:2] == epsilons(first)
    assert 1.9 < epsilons(second)[2] <= 2
    assert not second.ledger(0).exists()
    assert same(logits(second), logits(on_files(copies, *settings)))

    third = on_files(copies, *settings, "membership.withdrawn.2=1", after(second))
    assert same(logits(third), logits(first))
    assert epsilons(third) == epsilons(second)
    with pytest.raises(InputError, match="for both runs together"):
        on_files(copies, *settings, "membership.joins.2=1", after(third))


@full
def test_a_secure_sum_keeps_nothing_of_one_site(simulate, one_shot):
    secure = simulate(*one_shot, "federation.secure-aggregation=true")
    assert not KeptSums(secure).folder.exists()
    assert secure.read_result()["accuracy"] == pytest.approx(
        simulate(*one_shot).read_result()["accuracy"], abs=0.02
    )


@full
@pytest.mark.parametrize("privacy", [[], ["privacy.epsilon=50", "privacy.reproducible=true"]])
@pytest.mark.parametrize("problem", ["multi-label", "regression"])
def test_one_shot_serves_every_problem(run_locally, tmp_path, one_shot, problem, privacy):
    is_real, rng = problem == "regression", random.Random(0)
    cells = {"negative": 1, "positive": 5} if is_real else {own: own for own in toy.WORDS}
    for name, count in (("train", 2000), ("test", 200)):
        with (tmp_path / f"{name}.csv").open("w", newline="") as file:
            rows = ([toy.sentence(y, rng), cells[y]] for y in rng.choices(list(cells), k=count))
            csv.writer(file).writerows([["text", "label"], *rows])
    settings = [f"data.{name}={tmp_path / name}.csv" for name in ("train", "test")]
    settings += [f"data.problem={problem}", "data.range=[1, 5]" if is_real else sites.LABELS]
    score = open_run(run_locally(*one_shot, *settings, *privacy).path).score
    assert score > (0.2 if is_real else 0.72)  # a constant answer gets 0 and 0.67


def test_the_command_extends_a_run(fedsyn, alone, tmp_path):
    config, out = alone.path / "config.toml", tmp_path / "more"
    code, _, _ = fedsyn("run", config, "--extend", alone.path, "--out", out, "--engine", "local")
    assert code == 0
    assert open_run(out).record["extends"]["run"] == alone.read_result()["run_id"]


@pytest.mark.full
def test_an_extension_is_not_scored_on_rows_that_it_has_trained_on(
    run_locally, toy_config, tmp_path, classifier_folder
):
    (config := tmp_path / "cut.toml").write_text(f'data.train = "{toy_config.parent}/train.csv"')
    model = f"clients.models={classifier_folder('bert')}"
    settings = "strategy.name=fedavg", model, "rounds=1", "clients.epochs=1", "clients.count=2"
    settings += "tracking.report=false", "evaluation.alone=false"
    again = *settings, f"membership.earlier-run={run_locally(*settings, config=config).path}"
    with pytest.raises(InputError, match="has trained on some"):
        run_locally(*again, "seed=1", config=config)
    with pytest.raises(InputError, match=r"evaluation\.held-out"):
        run_locally(*again, "evaluation.held-out=0.1", config=config)
