import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedsyn import InputError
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


def test_trackers_cannot_time_a_run_that_hides_who_took_part(run_locally, classifier_folder):
    private = ["privacy.noise-multiplier=2.0", 'data.labels=["negative", "positive"]']
    alike = ["strategy.name=dp-fedavg", f"clients.models={classifier_folder('bert')}"]
    run = run_locally(*private, *alike, "clients.epochs=1", "tracking.tensorboard=true")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert events.FirstEventTimestamp() >= (run.path / "result.json").stat().st_mtime
    assert [event.step for event in events.Scalars("epsilon")] == [1, 2]


def test_a_missing_tracker_is_named_before_the_run(run_locally, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        run_locally("tracking.wandb=true")
