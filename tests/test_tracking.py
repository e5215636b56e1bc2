import sys

import pytest

from fedsyn import InputError, load_config
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.tracking import tracking
from tests.trackers import tensorboard_scalars, wandb_history


def test_both_trackers_get_each_rounds_figures(run_locally, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    both = "tracking.wandb=true", "tracking.tensorboard=true"
    run = run_locally("strategy.name=local", "clients.epochs=1", *both)
    expected = [(line["round"], line["accuracy"]) for line in run.lines("metrics.jsonl")]
    assert [(entry["_step"], entry["accuracy"]) for entry in wandb_history(run.path)] == expected
    assert tensorboard_scalars(run.path, "accuracy") == [
        (step, pytest.approx(value)) for step, value in expected
    ]


def test_trackers_can_be_kept_from_timing_the_rounds(tmp_path):
    config, folder = load_config("quickstart", ["tracking.tensorboard=true"]), RunFolder(tmp_path)
    with tracking(config, folder, at_the_end=True) as track:
        folder.add_metrics({"round": 1, "accuracy": 0.5})
        track()
        with pytest.raises(KeyError):
            tensorboard_scalars(tmp_path, "accuracy")
    assert tensorboard_scalars(tmp_path, "accuracy") == [(1, 0.5)]


def test_a_missing_tracker_is_named_before_the_run(run_locally, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        run_locally("tracking.wandb=true")
