"""The shipped quick start, with its pretrained models from the hub."""

import csv
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fedsyn import load_config
from fedsyn.data.tasks import load_task

pytestmark = pytest.mark.slow


def test_the_quick_start_learns_from_its_clients(start_fedsyn, run_locally, finished_run, tmp_path):
    run = start_fedsyn("run", "quickstart", "--out", "out").watch(seconds=1200)
    assert run.process.returncode == 0, run.output
    accuracy = finished_run(tmp_path / "out").read_result()["accuracy"]
    assert accuracy >= 0.65

    # Prompt labels alone come near 0.65, so show that what the clients know gets through.
    task = load_task(load_config("quickstart").data, seed=0)
    for name, examples, labels in (
        ("train", task.train, 1 - task.train.labels),
        ("test", task.test, task.test.labels),
    ):
        with (tmp_path / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            rows = [
                (text, task.label_names[y])
                for (text,), y in zip(examples.texts, labels, strict=True)
            ]
            csv.writer(file).writerows([("text", "label"), *rows])
    files = [f"data.{name}={tmp_path / name}.csv" for name in ("train", "test")]
    flipped = run_locally(*files, config="quickstart").read_result()
    assert flipped["data"]["task"] == "rotten-tomatoes"
    assert flipped["accuracy"] < accuracy - 0.05


def test_the_wheel_carries_the_apps_and_finds_its_configs(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path]
    subprocess.run([*build, Path(__file__).parents[2]], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    probe = (
        "import client_app, server_app, strategies; from fedsyn.config.load import find_config;"
        "import pathlib; print(find_config('cpu/sst2', pathlib.Path()), server_app.__file__)"
    )
    found = subprocess.check_output([sys.executable, "-c", probe], cwd=tmp_path / "site", text=True)
    assert [Path(path).relative_to(tmp_path / "site").as_posix() for path in found.split()] == [
        "fedsyn/configs/cpu/sst2.toml",
        "server_app/__init__.py",
    ]
