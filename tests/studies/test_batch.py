import json
from contextlib import contextmanager

import pytest

from fedsyn import RunError
from strategies.local import Local
from tests.sites import LABELS


@pytest.fixture
def batch(fedsyn, toy_config, tmp_path):
    (tmp_path / "set").mkdir()
    for seed, name in enumerate("abc"):
        (tmp_path / "set" / f"{name}.toml").write_text(f'extends = "{toy_config}"\nseed = {seed}')
    quick = ["strategy.name=local", "rounds=2", "clients.count=2", "clients.epochs=1"]
    return lambda *more: fedsyn("batch", "set", *quick, *more, "--out", "out", "--engine", "local")


def run_ids(out):
    return {f.parent.name: json.loads(f.read_text())["run_id"] for f in out.glob("*/result.json")}


@contextmanager
def power_cut(seed):
    """Fail the run of that seed in its second round."""
    run_round = Local.run_round

    def failing(self, number):
        if (self.server.config.seed, number) == (seed, 2):
            raise RunError("A power cut.")
        return run_round(self, number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Local, "run_round", failing)
        yield


def test_a_failure_spares_the_others_and_only_it_is_resumed(batch, tmp_path):
    with power_cut(seed=1):
        status, out, error = batch()
    assert status == 1 and "b failed" in error and "A power cut." in out
    first = run_ids(tmp_path / "out")

    result = json.loads((file := tmp_path / "out/a/result.json").read_text())
    del result["code"]  # as the first release wrote it
    file.write_text(json.dumps(result))
    status, out, _ = batch("clients.at-once=1")
    assert status == 0 and run_ids(tmp_path / "out") == first
    assert out.count("Resuming after round 1") == 1 and "a completed under other code" in out

    status, _, error = batch("partition.alpha=2")
    assert status == 2 and "other settings or data (partition.alpha)" in error


def test_an_unfinished_run_of_other_settings_is_set_aside(batch, tmp_path):
    for name in "bc":
        (tmp_path / "set" / f"{name}.toml").unlink()
    with power_cut(seed=0):
        batch()
    first = run_ids(tmp_path / "out")["a"]
    assert batch("data.label=stars")[0] == 1 and run_ids(tmp_path / "out") == {"a": first}
    assert batch("partition.alpha=2")[0] == 0
    second = run_ids(tmp_path / "out")
    assert second["a.unfinished-1"] == first != second["a"]


@pytest.mark.slow
def test_a_private_run_is_resumed_or_refused_but_never_started_again(batch, tmp_path):
    for name in "bc":
        (tmp_path / "set" / f"{name}.toml").unlink()
    private = [LABELS, "privacy.epsilon=4", "clients.batch-size=100"]
    with power_cut(seed=0):
        batch(*private)
    first = run_ids(tmp_path / "out")

    status, out, _ = batch(*private, "partition.alpha=2")
    assert status == 1 and "spend its ε twice" in out
    assert batch(*private)[0] == 0 and run_ids(tmp_path / "out") == first
    entries = json.loads((tmp_path / "out/a/clients/0/ledger.json").read_text())["entries"]
    assert [entry["request"] for entry in entries] == ["size", "1/train/1", "2/train/1"]


def test_one_bad_config_stops_the_batch_before_any_run(batch, tmp_path):
    with (tmp_path / "set" / "c.toml").open("a") as file:
        file.write("\ndata.label = 'stars'")
    assert batch()[0] == 2 and not (tmp_path / "out").exists()
