"""Runs on the same rows add up: side by side in a study, or one from another's model."""

import json
import re
import shutil

import dp_accounting
import pytest

from fedsyn import InputError, load_config
from fedsyn.privacy.accounting import EarlierRun, Phase, epsilon_of, round_up
from fedsyn.runs.composition import spent_total
from fedsyn.runs.planning import make_plan
from fedsyn.runs.provenance import KEY
from tests import toy
from tests.sites import LABELS

CENTRAL = [LABELS, "strategy.name=central", "rounds=1", "clients.steps=3", "clients.batch-size=100"]


def by_dp_accounting(*ledgers):
    accountant = dp_accounting.pld.PLDAccountant()
    for ledger in ledgers:
        for own in json.loads(ledger.read_text())["entries"]:
            step = dp_accounting.GaussianDpEvent(own["noise"])
            sampled = dp_accounting.PoissonSampledDpEvent(own["sample_rate"], step)
            accountant.compose(sampled, own["steps"])
    return accountant.get_epsilon(1e-5)


def starting_from(model):
    return [f"clients.models={model}", f"server.model={model}"]


def test_a_row_may_be_at_another_holder_in_each_run():
    sampled, whole = Phase(0.02, 0.7, 200), Phase(1.0, 2.0, 4)
    run = EarlierRun(((sampled,), (whole,)))
    worst = max(epsilon_of([own], 1e-5) for own in (sampled, whole))
    assert worst <= epsilon_of([run], 1e-5) < 1.005 * worst
    mixes = [[sampled] * k + [whole] * (3 - k) for k in range(4)]
    worst = max(epsilon_of(mix, 1e-5) for mix in mixes)
    assert worst <= epsilon_of([run] * 3, 1e-5) < 1.1 * worst


@pytest.mark.parametrize("place", ["copied away", "in a run of format 1"])
def test_a_model_from_a_run_without_privacy_starts_no_private_run(
    toy_run, toy_config, tmp_path, place
):
    model = shutil.copytree(toy_run.model(), tmp_path / "model")
    if place != "copied away":
        content = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(
            json.dumps({k: content[k] for k in content.keys() - {KEY}})
        )
        shutil.copy(toy_run.path / "result.json", tmp_path)
    settings = [*CENTRAL, *starting_from(model), "privacy.epsilon=1"]
    with pytest.raises(InputError, match="comes from a run without a guarantee"):
        make_plan(load_config(toy_config, settings))
    settings += ["privacy.public-start=true"]
    if place == "copied away":
        with pytest.raises(InputError, match="learnt from the same training data"):
            make_plan(load_config(toy_config, settings))
    other = toy.write_reviews(tmp_path / "other.csv", 400, seed=3)
    assert make_plan(load_config(toy_config, [*settings, f"data.train={other}"]))


def test_a_run_carries_the_epsilon_of_the_model_that_it_starts_from(run_locally, toy_config):
    first = run_locally(*CENTRAL, "privacy.epsilon=2", "privacy.public-partition=true")
    with pytest.raises(InputError, match=r"already cost ε = (1\.99|2\.00)"):
        run_locally(*CENTRAL, *starting_from(first.model()), "privacy.epsilon=2")
    second = run_locally(*CENTRAL, *starting_from(first.model()), "privacy.epsilon=3")
    third = run_locally(*CENTRAL, *starting_from(second.model()), "privacy.noise-multiplier=2")
    runs = [first, second, third]
    for count in (2, 3):
        expected = by_dp_accounting(*(run.ledger(0) for run in runs[:count]))
        assert runs[count - 1].read_result()["epsilon"] == pytest.approx(expected, rel=2e-3)
    assert 2.99 < second.read_result()["epsilon"] <= 3
    assert "includes the earlier runs" in (second.model() / "README.md").read_text()
    assert third.read_result()["privacy"]["sizes_disclosed"]
    (total,) = spent_total(runs)
    assert f"ε = {round_up(third.read_result()['epsilon'], 2)}" in total
    by_client = ["privacy.epsilon=9", "strategy.name=dp-fedavg"]
    with pytest.raises(InputError, match="without a guarantee per client"):
        make_plan(load_config(toy_config, [*CENTRAL, *starting_from(first.model()), *by_client]))


@pytest.mark.slow
def test_a_comparison_states_what_its_runs_spend_together(fedsyn, toy_config, tmp_path):
    settings = [*CENTRAL, "privacy.epsilon=2", "--seeds", 2, "--jobs", 1, "--out", "c"]
    status, printed, _ = fedsyn("compare", toy_config, *settings)
    before, after = (
        float(re.search(rf"{words} ε = ([\d.]+)", printed)[1]) for words in ("spend about", "spent")
    )
    expected = by_dp_accounting(*tmp_path.glob("c/runs/*/clients/0/ledger.json"))
    assert (
        status == 0 and expected <= after < expected + 0.02 and after - 0.1 < before < 1.2 * after
    )
    assert f"together spent ε = {after:.2f}" in (tmp_path / "c/report.html").read_text()
