import csv
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from fedsyn import InputError, load_config
from fedsyn.runs.folder import RunFolder
from fedsyn.studies.grid import load_grid
from fedsyn.studies.jobs import Jobs
from fedsyn.studies.pools import local_places
from tests.sites import LABELS

QUICK = ["rounds=1", "clients.epochs=1", "generator.texts-per-round=16"]
FRAGILE = """
import os, pathlib, signal
from strategies.local import Local

class Fragile(Local):
    def run_round(self, number):
        if self.server.config.partition.alpha < 1 and pathlib.Path("storm").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().run_round(number)
"""


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "fragile.py").write_text(FRAGILE)
    yield tmp_path / "fragile.py"
    for module in ("fragile", "rates"):
        sys.modules.pop(module, None)


def rows_of(file):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def run_ids(out):
    return {json.loads(f.read_text())["run_id"] for f in out.glob("runs/*/result.json")}


@pytest.mark.slow
def test_a_killed_cell_spares_the_others_and_only_it_is_resumed(
    fedsyn, toy_config, plug_in, run_locally, finished_run, tmp_path
):
    options = ["--strategies", "fragile:Fragile,zero-shot", "--vary", "partition.alpha=10,0.5"]
    command = ["compare", toy_config, *QUICK, *options, "--seeds", 1, "--out", "out"]
    out = tmp_path / "out"
    (tmp_path / "storm").touch()
    status, said, error = fedsyn(*command)
    assert status == 1 and "1 run(s) failed" in error and "killed" in said
    assert "4 cells need 3 runs" in said  # zero-shot has no use for α
    unfinished = [r for r in rows_of(out / "summary.csv") if r["unfinished"] == "1"]
    assert [(r["partition.alpha"], r["accuracy_mean"]) for r in unfinished] == [("0.5", "")]
    before = run_ids(out)

    (tmp_path / "storm").unlink()
    status, said, _ = fedsyn(*command)
    assert status == 0 and "1 are to do" in said
    assert run_ids(out) == before

    alone = run_locally(*QUICK, "strategy.name=fragile:Fragile", "partition.alpha=0.5")
    row = next(
        r for r in rows_of(out / "runs.csv") if r["partition.alpha"] == "0.5" and r["worst_client"]
    )
    assert finished_run(out / "runs" / row["run"]).numbers() == alone.numbers()
    assert float(row["client_accuracy"]) == alone.read_result()["accuracy"]


def test_a_run_is_known_by_what_decides_its_numbers(toy_config, plug_in, tmp_path):
    shutil.copy(toy_config.parent / "train.csv", tmp_path)
    (tmp_path / "rates.py").write_text("RATE = 1")
    plug_in.write_text(FRAGILE + "def later():\n    from rates import RATE\n")

    def name(*overrides):
        base = ["strategy.name=fragile:Fragile", "data.train=train.csv"]
        return Jobs(tmp_path).of(load_config(toy_config, [*base, *overrides]), range(1))[0].name

    first = name()
    assert name("clients.at-once=1", "strategy.fedprox.mu=1.0", "generator.top-k=3") == first
    assert name(f"data.train={toy_config.parent / 'train.csv'}") == first
    names = [first, name("partition.alpha=2"), name("clients.epochs=2"), name("rounds=5")]
    for file, addition in (
        ("train.csv", "good,good,positive\n"),
        ("fragile.py", "#"),
        ("rates.py", "0"),
    ):
        with (tmp_path / file).open("a") as changed:
            changed.write(addition)
        names.append(name())
    assert len(set(names)) == len(names)


def test_a_run_whose_source_was_edited_under_it_does_not_count(
    toy_config, plug_in, run_locally, tmp_path
):
    overrides = [*QUICK, "strategy.name=fragile:Fragile"]
    (job,) = Jobs(tmp_path).of(load_config(toy_config, overrides), range(1))
    run_locally(*overrides, out=RunFolder.create(job.folder.path, job.config).path)
    job.discard_if_stale()
    assert job.is_done()
    plug_in.write_text(FRAGILE + "# edited")
    job.discard_if_stale()
    assert not job.is_done() and "fragile.py changed" in job.error()
    with pytest.raises(InputError, match=r"fragile\.py changed"):
        job.prepare()


@pytest.mark.slow
def test_new_code_does_not_repeat_a_private_run(toy_config, plug_in, run_locally, tmp_path):
    overrides = [*QUICK, LABELS, "strategy.name=fragile:Fragile", "privacy.epsilon=8"]
    config = load_config(toy_config, overrides)
    (job,) = Jobs(tmp_path).of(config, range(1))
    run_locally(*overrides, out=RunFolder.create(job.folder.path, job.config).path)
    assert [job.is_done() for job in Jobs(tmp_path).of(config, range(2))] == [True, False]
    plug_in.write_text(FRAGILE + "# edited")
    with pytest.raises(InputError, match="spend its ε twice"):
        Jobs(tmp_path).of(config, range(1))


@pytest.fixture
def compare_from_copy(start_fedsyn, toy_config, tmp_path):
    """Start `fedsyn compare` from a copy of the source in tmp_path/tree, which a test may edit."""
    for folder in ("fedsyn", "strategies", "server_app", "client_app", "configs"):
        shutil.copytree(Path(__file__).parents[2] / folder, tmp_path / "tree" / folder)
    command = ["compare", toy_config, *QUICK, "--strategies", "local", "--seeds", 1, "--out", "out"]
    return lambda *more: start_fedsyn(*command, *more, PYTHONPATH=str(tmp_path / "tree"))


@pytest.mark.slow
def test_a_run_is_reused_until_a_file_of_fedsyn_is_edited(compare_from_copy, fedsyn, tmp_path):
    def runs_after(summary):
        command = compare_from_copy().watch()
        assert command.process.returncode == 0 and summary in command.output, command.output
        return run_ids(tmp_path / "out")

    first = runs_after("1 are to do")
    assert runs_after("0 are to do") == first
    with (tmp_path / "tree/fedsyn/training/trainer.py").open("a") as file:
        file.write("# edited\n")
    assert runs_after("1 are to do") > first

    older = next(tmp_path.glob("out/runs/*/result.json"))
    older.write_text(json.dumps(json.loads(older.read_text()) | {"seed": 1}))  # or it is a repeat
    assert fedsyn("report", "out/runs", "--out", "both")[0] == 0
    assert "the same code and package versions" in (tmp_path / "both/report.html").read_text()


def test_a_private_runs_name_does_not_follow_from_its_rows(toy_config, tmp_path):
    file = shutil.copy(toy_config.parent / "train.csv", tmp_path)
    private = ["strategy.name=local", "privacy.epsilon=8", 'data.labels=["negative", "positive"]']
    config = load_config(toy_config, [*private, *QUICK, f"data.train={file}"])

    def name(addition, written):
        with (tmp_path / "train.csv").open("a") as rows:
            rows.write(addition)
        os.utime(file, (written, written))
        return Jobs(tmp_path).of(config, range(1))[0].name

    assert name("", 1) == name("good,good,positive\n", 1) != name("", 2)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--strategies", "local,fedavg"], "fedavg: fedavg averages weights"),
        (["--strategies", "local,fedsgt"], "Did you mean 'fedstg'"),
        (["--strategies", "local,local"], "each once"),
        (["--vary", "partition.alpha=1,-1"], "partition.alpha is -1"),
        (["--vary", "partition.alfa=1,2"], "Did you mean 'partition.alpha'"),
        (["--vary", "alpha"], "KEY=VALUE,VALUE"),
        (["--vary", "seed=1,2"], "--seeds"),
        (["--vary", "clients.at-once=1,2"], "not its result"),
        (["--seeds", 20_000], "the most is 10,000"),
    ],
)
def test_a_bad_cell_is_refused_before_any_run(fedsyn, toy_config, tmp_path, options, complaint):
    status, _, error = fedsyn("compare", toy_config, *options, "--out", "out")
    assert status == 2 and complaint in error and not (tmp_path / "out").exists()


def test_someone_elses_folder_is_left_alone(fedsyn, toy_config, tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    status, _, error = fedsyn("compare", toy_config, "--out", ".")
    assert status == 2 and "not empty" in error


def test_values_keep_their_own_commas_and_beat_a_strategys_settings(toy_config):
    vary = ['prompt.openings=["a, b", "c"], ["d"]', "rounds=1,2"]
    grid = load_grid(toy_config, ["per-strategy.local.rounds=7"], "local", vary, 1)
    assert [(c.prompt.openings, c.rounds) for c in grid.values()] == [
        (["a, b", "c"], 1),
        (["a, b", "c"], 2),
        (["d"], 1),
        (["d"], 2),
    ]


def test_jobs_take_a_gpu_each_or_share_the_cores():
    def places(*overrides, engine="local", at_once=None, gpus=("4", "7")):
        envs = local_places([load_config("quickstart", overrides)], engine, at_once, gpus, cores=8)
        return [env.get("CUDA_VISIBLE_DEVICES") for env in envs]

    assert places() == ["4", "7"] and places(at_once=3) == ["4", "7", "4"]
    assert places("device=cpu") == places(gpus=()) == [None] * 8
    assert places("clients.threads=2", gpus=()) == [None] * 4
    assert places("gpus.server=1") == places(engine="ray") == [None]


@pytest.mark.slow
def test_killing_the_command_ends_its_run_and_starting_it_again_resumes(
    compare_from_copy, run_locally, finished_run, tmp_path
):
    def has_two_rounds():
        return any(f.read_text().count("\n") > 1 for f in tmp_path.glob("out/runs/*/metrics.jsonl"))

    killed = compare_from_copy("rounds=25").watch(until=has_two_rounds)
    assert killed.survivors(), killed.output
    killed.process.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 60
    while killed.survivors():
        assert time.monotonic() < deadline
        time.sleep(0.2)
    (run,) = map(finished_run, tmp_path.glob("out/runs/*"))
    assert run.status() != "completed"
    begun = run_ids(tmp_path / "out")

    again = compare_from_copy("rounds=25").watch()
    assert again.process.returncode == 0, again.output
    assert run_ids(tmp_path / "out") == begun and "Resuming after round" in run.log.read_text()
    assert run.numbers() == run_locally(*QUICK, "rounds=25", "strategy.name=local").numbers()
