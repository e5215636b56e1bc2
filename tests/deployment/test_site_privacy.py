"""What a site's size, refusals and share of the noise give away, and what they cost it."""

import json
import re
from pathlib import Path

import pytest

from fedsyn import InputError, RunError, load_config
from fedsyn.client.site_joining import join
from fedsyn.client.site_run import SiteRun
from fedsyn.client.site_settings import SiteSettings
from fedsyn.deployment.scaffold import Deployment
from fedsyn.runs.federation import terms_for_sites, without_rows
from tests import toy
from tests.deployment.local_sites import LIMIT, SHORT, kept_at, site_status
from tests.sites import LABELS

SHARED = ["strategy.name=fedridge", "privacy.epsilon=2", "federation.secure-aggregation=true"]


def test_a_limit_applies_to_a_sites_own_noise_unless_it_trusts_the_others(deploy, nodes):
    for node in nodes:
        node |= LIMIT | {"max-epsilon": 2.5}
    with pytest.raises(InputError, match="budget does not cover the run"):
        deploy(*SHARED)
    assert site_status(nodes[0])["runs"] == []

    nodes[0]["max-epsilon"] = 5
    for node in nodes[1:]:
        node["limit-applies-to"] = "shared-noise"
    run = deploy(*SHARED)
    (reserved,), own = (
        site_status(nodes[0])["runs"],
        kept_at(nodes[0], run).read_result()["clients"][0],
    )
    assert reserved["shared_epsilon"] == 2 and 1.99 < own["epsilon"] <= 2
    assert 2.9 < own["epsilon_own_noise"] <= reserved["epsilon"] < own["epsilon_own_noise"] + 0.01
    left = [site_status(node)["remaining"]["epsilon"] for node in nodes[:2]]
    assert left == pytest.approx([5 - reserved["epsilon"], 0.5])


def test_a_refusal_that_follows_from_the_size_is_paid_for_and_quotes_nothing(
    deploy, nodes, classifier_folder, tmp_path
):
    del nodes[1:]
    nodes[0] |= LIMIT | {"max-delta": 0.9}
    settings = [*SHORT, "clients.count=1", "clients.batch-size=40"]
    settings.append(f"clients.models={classifier_folder('bert')}")
    for more, reason in (
        (["privacy.noise-multiplier=0.7"], "budget does not cover the run"),
        (["privacy.epsilon=2", "privacy.delta=0.5"], "δ is not below one over its size"),
    ):
        with pytest.raises(InputError, match=reason) as raised:
            deploy(*settings, *more)
        assert not re.search(r"\d\.\d", str(raised.value)) and str(tmp_path) not in str(
            raised.value
        )
    runs = site_status(nodes[0])["runs"]
    assert [run["strategy"] for run in runs] == ["its size alone"] * 2
    assert all(run["epsilon"] < 0.5 for run in runs)


def test_a_site_tells_a_noisy_size_and_pays_for_it(deploy, nodes):
    run = deploy(*SHORT, "privacy.epsilon=0.5", "clients.steps=1")
    assert [client["examples"] for client in run.read_result()["clients"]] != [120, 80, 40]
    entries = json.loads(kept_at(nodes[0], run).ledger(0).read_text())["entries"]
    assert [entry["request"] for entry in entries] == ["size", "1/train/1"]
    assert "fedsyn_provenance" in (kept_at(nodes[0], run).model(0) / "config.json").read_text()


def test_scores_are_not_released_on_a_copy_of_the_private_rows(deploy, nodes, tmp_path, capsys):
    copy = toy.write_reviews(tmp_path / "copy.csv", 60, seed=11)
    nodes[0] |= {"test": str(copy), "release-scores": True}
    with pytest.raises(InputError, match="Site 0: Its data or test file"):
        deploy(*SHORT, "privacy.epsilon=1")
    assert "many rows of site.test are also in site.data" in capsys.readouterr().err


def test_the_written_limit_has_room_for_more_than_one_run(tmp_path):
    Deployment(1, "127.0.0.1:8000", "sites").write(tmp_path / "d")
    written = re.search(r"max-delta = (\S+)", (tmp_path / "d/site-0/site.toml").read_text())
    assert float(written[1]) >= 8 * 1e-5


def test_a_site_tells_no_size_to_a_run_that_would_not_pay_for_it(nodes, toy_config):
    config = load_config(toy_config, [LABELS, "strategy.name=zero-shot", "privacy.epsilon=0.05"])
    terms = terms_for_sites(config, without_rows(config)[1].task)
    with pytest.raises(RunError, match="no use for its rows"):
        join(SiteRun(SiteSettings.of(nodes[0], Path()), "0" * 32, terms))


def test_a_site_does_not_start_from_its_own_model_of_a_run_without_privacy(deploy, nodes, toy_run):
    settings = [*SHORT, "privacy.epsilon=1", "clients.steps=1"]
    nodes[0]["model"] = str(toy_run.model())
    assert "may have learnt from its rows" in str(deploy(*settings).read_result()["notes"])
    nodes[0]["public-start"] = True
    assert deploy(*settings).read_result()["clients"][0]["examples"]
