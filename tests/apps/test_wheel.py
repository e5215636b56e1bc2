"""The installed package in an environment of its own, used from a folder that is no checkout."""

import csv
import io
import os
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest

from fedsyn.strategy import DEFAULT_EMBEDDER
from tests import toy

ROOT = Path(__file__).parents[2]


def caller(folder):
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")  # each process would compile PyTorch anew
    env = {key: value for key, value in os.environ.items() if key not in unwanted}

    def call(*command):
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return call


@pytest.mark.slow
def test_from_a_spreadsheets_export_to_predictions_and_a_report(tmp_path, toy_config):
    call = caller(tmp_path)
    pip, fedsyn = [sys.executable, "-m", "pip"], tmp_path / "venv/bin/fedsyn"
    call(*pip, "wheel", "--no-deps", ROOT)
    call(sys.executable, "-m", "venv", "--without-pip", "venv")
    # The lock only picks versions, so whatever the wheel fails to ask for is missing.
    options = ["--no-compile", "--constraint", ROOT / "requirements.lock"]
    call(*pip, "--python", "venv/bin/python", "install", *options, *tmp_path.glob("*.whl"))

    for name, seed in (("reviews", 1), ("new", 2)):
        with toy.write_reviews(tmp_path / "plain.csv", 200, seed).open() as file:
            rows = enumerate(csv.DictReader(file))
            lines = [(n, row["text"], row["label"].title()) for n, row in rows]
        with (tmp_path / f"{name}.csv").open("w", newline="", encoding="utf-8-sig") as file:
            header = [["Export"], [], ["No.", "Review", "Verdict"]]
            csv.writer(file, delimiter=";").writerows([*header, *lines])
    # A folder of a model's name stands for it. This test is about the package, not the models.
    toy.save_classifier(tmp_path / DEFAULT_EMBEDDER, "bert", positions=512)

    assert "'Review'" in call(fedsyn, "init", "reviews.csv")
    own = ["data.train=reviews.csv", "data.text=review", "data.label=verdict"]
    call(
        fedsyn,
        "check",
        "quickstart",
        *own,
        "strategy.name=fedridge",
        f"server.model={DEFAULT_EMBEDDER}",
    )
    call(fedsyn, "run", "fedsyn.toml", "--out", "run")
    rows = list(csv.DictReader(io.StringIO(call(fedsyn, "predict", "run", "new.csv"))))
    assert len(rows) == 200 and sum(row["prediction"] == row["Verdict"] for row in rows) > 190
    assert "Taken for Positive" in (tmp_path / "run/report.html").read_text()
    # These import what fedridge does not: the generator, Opacus and the accountant.
    private = ['data.labels=["negative", "positive"]', "privacy.epsilon=8", "clients.steps=2"]
    call(fedsyn, "run", toy_config, *private, "rounds=1", "--engine", "local", "--out", "private")


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_on_ray_and_finds_its_configs(tmp_path, source):
    """The dependencies are this environment's. A git URL installs the last commit."""
    call, venv = caller(tmp_path), tmp_path / "venv"
    pip, fedsyn = [sys.executable, "-m", "pip"], venv / "bin/fedsyn"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    packages = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    # A folder that is added in this way does not bring its editable installs.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", ROOT)
    url = ROOT.as_uri().replace("://", "://localhost")  # pip 23 refuses a URL without a host
    own = next(tmp_path.glob("*.whl"), f"fedsyn[demo] @ git+{url}")
    flower = f"flwr=={metadata.version('flwr')}"  # whose commands must start the new interpreter
    options = ["--no-deps", "--ignore-installed", "--no-compile"]
    call(*pip, "--python", venv / "bin/python", "install", *options, own, flower)
    assert str(packages) in call(venv / "bin/python", "-c", "import fedsyn; print(fedsyn.__file__)")

    def configs(folder):
        return {file.relative_to(folder) for file in folder.rglob("*.toml")}

    expected = configs(ROOT / "configs")
    if source == "git":
        listed = call("git", "-C", ROOT / "configs", "ls-tree", "-r", "--name-only", "HEAD")
        expected = {Path(name) for name in listed.split() if name.endswith(".toml")}
    assert configs(packages / "fedsyn/configs") == expected

    toy.write_reviews(tmp_path / "reviews.csv", 200, seed=1)
    toy.write_reviews(tmp_path / "new.csv", 50, seed=2)
    toy.save_classifier(tmp_path / DEFAULT_EMBEDDER, "bert", positions=512)
    call(fedsyn, "init", "reviews.csv", "--text", "text", "--label", "label")
    call(fedsyn, "run", "fedsyn.toml", "--engine", "ray", "--out", "run")
    rows = list(csv.DictReader(io.StringIO(call(fedsyn, "predict", "run", "new.csv"))))
    assert len(rows) == 50 and sum(row["prediction"] == row["label"] for row in rows) > 45
