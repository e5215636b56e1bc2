"""Runs that the first release began, with its own code, resume under today's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fedsyn
from fedsyn.data.federated import FederatedDataset
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.planning import make_plan
from fedsyn.studies.batch import run_batch
from tests import toy
from tests.sites import LABELS

pytestmark = pytest.mark.full  # it needs the repository's history

RELEASE = "ef0beec"
BEGIN = """
import json, sys
import fedsyn
from fedsyn.data.holdings import Holdings
from fedsyn.runs.journal import Journal

commit = Journal.commit
def dying(journal, *arguments):
    if journal.progress.round == last + 1:
        raise KeyboardInterrupt
    commit(journal, *arguments)

Journal.commit = dying
for out, (last, settings) in json.loads(sys.argv[2]).items():
    try:
        fedsyn.run(sys.argv[1], settings, out=out)
    except KeyboardInterrupt:
        pass
    rows = Holdings.of(fedsyn.load_config(f"{out}/config.toml")).rows
    json.dump([own.tolist() for own in rows], open(f"{out}.json", "w"))
"""
PRIVATE = ["privacy.epsilon=4", "clients.batch-size=50"]
BATCH = ("completed", "in-a-batch")
WITHOUT_EPSILON = ("forgotten-epsilon", "no-clients")
RUNS = {
    "private": (1, ["strategy.name=local", *PRIVATE, "data.limit=300"]),
    "before-any-checkpoint": (0, ["strategy.name=fedavg", *PRIVATE, "clients.fraction=0.5"]),
    "secure-votes": (
        1,
        ["strategy.name=private-evolution", *PRIVATE, "federation.secure-aggregation=true"],
    ),
    "preferences": (1, ["strategy.name=popri", *PRIVATE, "rounds=3"]),
    "no-clients": (1, ["strategy.name=zero-shot"]),
    "whole-clients": (1, ["strategy.name=dp-fedavg", *PRIVATE]),
    "forgotten-epsilon": (1, ["strategy.name=local", "privacy.delta=1e-6"]),
    "large-delta": (1, ["strategy.name=local", *PRIVATE, "privacy.delta=0.1"]),
    "in-a-batch": (1, ["strategy.name=local", *PRIVATE]),
    "generator": (1, ["strategy.name=dp-synthetic-text", *PRIVATE, "clients.tuning=lora"]),
    "to-extend": (9, ["rounds=1"]),
    "completed": (9, ["strategy.name=central", *PRIVATE]),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory, toy_config, classifier_folder):
    code, runs = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[2])
    subprocess.run(["tar", "x"], input=archive, cwd=code, check=True)
    bert = classifier_folder("bert")
    config = toy_config.with_name("released.toml")
    lines = toy_config.read_text().splitlines()
    config.write_text(
        "\n".join(own for own in lines if not own.startswith(("alone", "public-test")))
    )
    common = [LABELS, "clients.epochs=1", "generator.texts-per-round=16", f"clients.models={bert}"]
    common += [f"strategy.{name}.embedder={bert}" for name in ("private-evolution", "popri")]
    jobs = {str(runs / name): (last, common + own) for name, (last, own) in RUNS.items()}
    command = [sys.executable, "-c", BEGIN, config, json.dumps(jobs)]
    subprocess.run(command, cwd=code, env=os.environ | {"PYTHONPATH": str(code)}, check=True)
    return runs


def test_a_generator_goes_on_with_the_papers_codes_and_the_histogram_that_it_released(stored):
    folder = RunFolder(stored / "generator")
    released = json.loads((folder.path / "histogram.json").read_text())["counts"]
    entries = len(json.loads(folder.ledger(0).read_text())["entries"])
    assert fedsyn.run(folder.path / "config.toml", out=folder.path, resume=True).epsilon <= 4
    tuned = fedsyn.TunedGenerator.of(folder)
    assert tuned.codes.prompts() == ["negative\n\n", "positive\n\n"] and tuned.counts == released
    assert len(json.loads(folder.ledger(0).read_text())["entries"]) == entries


APART = (*BATCH, "to-extend", "generator")


@pytest.mark.parametrize("name", [name for name in RUNS if name not in APART])
def test_it_resumes_with_the_partition_and_the_noise_that_it_began_with(stored, name):
    folder = RunFolder(stored / name)
    assert folder.read_result()["format"] == 1 and folder.status() == "interrupted"
    result = fedsyn.run(folder.path / "config.toml", out=folder.path, resume=True)
    rows = [own.tolist() for own in FederatedDataset.of(folder.read_config()).rows]
    assert rows == json.loads((stored / f"{name}.json").read_text())
    assert (result.epsilon is None) if name in WITHOUT_EPSILON else (0 < result.epsilon <= 4)
    for ledger in folder.path.rglob("ledger.json"):
        entries = json.loads(ledger.read_text())["entries"]
        assert len({(e["sample_rate"], e["noise"], e.get("shares")) for e in entries}) <= 1
        assert len({entry["request"] for entry in entries}) == len(entries)


def test_a_batch_keeps_the_completed_run_and_resumes_the_other(stored):
    def run_ids():
        return [RunFolder(stored / name).read_result()["run_id"] for name in BATCH]

    before = run_ids()
    configs = {name: fedsyn.load_config(stored / name / "config.toml") for name in BATCH}
    run_batch(configs, stored, "local")
    assert run_ids() == before and fedsyn.open_run(stored / "in-a-batch").epsilon <= 4


def test_a_completed_one_opens_and_hands_on_its_epsilon(stored, toy_config):
    result, model = fedsyn.open_run(stored / "completed"), stored / "completed" / "model"
    assert result.predict(["the film is good"])[0] in toy.WORDS
    assert make_plan(
        fedsyn.load_config(stored / "completed/config.toml", ["data.public-test=true"])
    )
    with pytest.raises(fedsyn.InputError, match=r"already cost ε = (3\.99|4\.00)"):
        fedsyn.run(toy_config, [LABELS, *PRIVATE, f"server.model={model}"])


def test_completed_ones_can_be_extended(stored, tmp_path):
    still = ["clients.learning-rate=1e-12", "server.learning-rate=1e-12"]
    old, texts = fedsyn.open_run(stored / "to-extend"), ["the film is good", "the plot is dull"]
    still.append("clients.distil-learning-rate=1e-12")
    new = fedsyn.run(old.folder / "config.toml", still, out=tmp_path / "a", extend=old.folder)
    for client in (None, 0, 3):
        before, after = (run.probabilities(texts, client) for run in (old, new))
        assert after == [pytest.approx(own, abs=1e-5) for own in before]

    private, more = stored / "completed", ["privacy.epsilon=5", "data.public-test=true"]
    new = fedsyn.run(private / "config.toml", more, out=tmp_path / "b", extend=private)
    assert 4.9 < new.epsilon <= 5 and new.record["privacy"]["earlier_runs"] == 1
