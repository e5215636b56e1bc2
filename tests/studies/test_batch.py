import json

import pytest

from fedsyn import RunError
from strategies.local import Local


@pytest.fixture
def batch(fedsyn, toy_config, tmp_path):
    (tmp_path / "set").mkdir()
    for seed, name in enumerate("abc"):
        (tmp_path / "set" / f"{name}.toml").write_text(f'extends = "{toy_config}"\nseed = {seed}')
    quick = ["strategy.name=local", "rounds=1", "clients.epochs=1"]
    return lambda *more: fedsyn("batch", "set", *quick, *more, "--out", "out", "--engine", "local")


def run_ids(out):
    return {f.parent.name: json.loads(f.read_text())["run_id"] for f in out.glob("*/result.json")}


def test_a_failure_spares_the_others_and_only_it_runs_again(batch, monkeypatch, tmp_path):
    run_round = Local.run_round

    def fail_for_b(self, number):
        if self.server.config.seed == 1:
            raise RunError("A power cut.")
        return run_round(self, number)

    with monkeypatch.context() as faulty:
        faulty.setattr(Local, "run_round", fail_for_b)
        status, out, error = batch()
    assert status == 1 and "b failed" in error and "A power cut." in out
    first = run_ids(tmp_path / "out")

    status, out, _ = batch("clients.at-once=1")
    second = run_ids(tmp_path / "out")
    assert status == 0 and out.count("completed") == 3
    assert second.pop("b") != first["b"]
    assert second == {"a": first["a"], "c": first["c"], "b.unfinished-1": first["b"]}

    status, _, error = batch("partition.alpha=2")
    assert status == 2 and "other settings or data" in error


def test_one_bad_config_stops_the_batch_before_any_run(batch, tmp_path):
    with (tmp_path / "set" / "c.toml").open("a") as file:
        file.write("\ndata.label = 'stars'")
    assert batch()[0] == 2 and not (tmp_path / "out").exists()
