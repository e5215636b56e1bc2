"""Generators that the first release tuned, with its own code, write more texts under today's."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fedsyn
from tests import toy
from tests.runs.test_released_runs import RELEASE
from tests.sites import LABELS

pytestmark = pytest.mark.full  # it needs the repository's history

RUN = """
import json, sys
import fedsyn
for out, settings in json.loads(sys.argv[2]).items():
    fedsyn.run(sys.argv[1], settings, out=out)
"""
RUNS = {
    "dp-synthetic-text": ["rounds=1", "clients.epochs=10", "clients.batch-size=100"],
    "popri": ["strategy.popri.embedder={bert}"],
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory, toy_config, classifier_folder):
    code, runs = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[2])
    subprocess.run(["tar", "x"], input=archive, cwd=code, check=True)
    config, lines = toy_config.with_name("generators.toml"), toy_config.read_text().splitlines()
    config.write_text("\n".join(s for s in lines if not s.startswith(("alone", "public-test"))))
    common, bert = [LABELS, "privacy.epsilon=8"], classifier_folder("bert")
    jobs = {
        str(runs / name): [f"strategy.name={name}", *common, *(s.format(bert=bert) for s in own)]
        for name, own in RUNS.items()
    }
    command = [sys.executable, "-c", RUN, config, json.dumps(jobs)]
    subprocess.run(command, cwd=code, env=os.environ | {"PYTHONPATH": str(code)}, check=True)
    return runs


@pytest.mark.parametrize("name", RUNS)
def test_the_new_texts_have_its_columns_its_guarantee_and_their_labels_words(stored, name):
    with (stored / name / "synthetic.csv").open(encoding="utf-8", newline="") as file:
        before = next(csv.DictReader(file))
    rows = fedsyn.open_run(stored / name).generate(100, seed=0)
    assert len(rows) == 100 and list(rows[0]) == list(before)
    unstated = "it holds for each client's rows as they were partitioned"
    assert rows[0]["guarantee"] == f"{before['guarantee']}; {unstated}"
    assert sum(row["text"].split()[-1] in toy.WORDS[row["label"]] for row in rows) > 55
