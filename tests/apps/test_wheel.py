"""The wheel in an environment of its own, used from a folder that is no checkout."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fedsyn import load_config
from fedsyn.data.tasks import load_task

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_from_a_spreadsheets_export_to_predictions_and_a_report(tmp_path):
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")  # each process would compile PyTorch anew
    env = {key: value for key, value in os.environ.items() if key not in unwanted}

    def call(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    pip, fedsyn = [sys.executable, "-m", "pip"], tmp_path / "venv/bin/fedsyn"
    call(*pip, "wheel", "--no-deps", ROOT)
    call(sys.executable, "-m", "venv", "--without-pip", "venv")
    # The lock only picks versions, so whatever the wheel fails to ask for is missing.
    options = ["--no-compile", "--constraint", ROOT / "requirements.lock"]
    call(*pip, "--python", "venv/bin/python", "install", *options, *tmp_path.glob("*.whl"))

    task = load_task(load_config("quickstart", ["data.limit=600"]).data, seed=0)
    for name, rows in (("reviews", task.train), ("new", task.test)):
        with (tmp_path / f"{name}.csv").open("w", newline="", encoding="utf-8-sig") as file:
            cells = zip(rows.texts, rows.labels, strict=True)
            lines = [(n, text, task.label_names[y].title()) for n, ((text,), y) in enumerate(cells)]
            header = [["Export"], [], ["No.", "Review", "Verdict"]]
            csv.writer(file, delimiter=";").writerows([*header, *lines])

    assert "'Review'" in call(fedsyn, "init", "reviews.csv", "--about", "film reviews")
    call(
        fedsyn,
        "check",
        "quickstart",
        "data.train=reviews.csv",
        "data.text=review",
        "data.label=verdict",
    )
    shorter = ["rounds=1", "clients.count=2", "clients.epochs=3", "generator.texts-per-round=96"]
    shorter += ["strategy.fedstg-plus.final-splices=1000", "strategy.fedstg-plus.client-texts=0"]
    call(fedsyn, "run", "fedsyn.toml", *shorter, "--out", "run")
    rows = list(csv.DictReader(io.StringIO(call(fedsyn, "predict", "run", "new.csv"))))
    assert len(rows) == len(task.test)
    # Guessing would get 0.5, with a standard error of 0.017.
    assert sum(row["prediction"] == row["Verdict"] for row in rows) / len(rows) > 0.58
    call(fedsyn, "report", "run")
    assert "Taken for Positive" in (tmp_path / "run/report.html").read_text()
