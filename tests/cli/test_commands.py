import csv
import io
import json
import re
import shutil
import subprocess
import sys

import pytest
import transformers

from fedsyn import load_config
from fedsyn.config.schema import StrategyConfig
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.summary import plain_table
from fedsyn.server.progress import ProgressPhase
from fedsyn.strategy import builtin_strategies, strategy_settings


def test_check_reports_the_data_and_the_partition_that_a_run_uses(
    fedsyn, toy_config, toy_run, tmp_path
):
    status, out, _ = fedsyn("check", toy_config, "--json")
    facts = json.loads(out)
    files = "".join((toy_config.parent / name).read_text() for name in ("train.csv", "test.csv"))
    assert (status, facts["train_rows"], facts["test_rows"]) == (0, 400, 200)
    assert facts["labels"] == {name: files.count(f",{name}\n") for name in ("negative", "positive")}
    assert [c["examples"] for c in facts["clients"]] == [
        len(r) for r in toy_run.read_partition()[0]
    ]
    assert (
        "4,000 training examples on clients; 256 synthetic texts" in fedsyn("check", toy_config)[1]
    )
    assert not list(tmp_path.iterdir())


def test_strategies_lists_each_with_the_defaults_that_a_run_would_use(fedsyn):
    out = fedsyn("strategies")[1]
    summaries = dict(line.split(maxsplit=1) for line in out.splitlines() if line[0] != " ")
    assert list(summaries) == list(builtin_strategies())
    for name, summary in summaries.items():
        assert summary.endswith("."), "the first line of the docstring is not a whole sentence"
        defaults = strategy_settings(StrategyConfig(name=name)).model_dump(by_alias=True)
        assert dict(re.findall(rf" strategy\.{name}\.(\S+) (.*)", out)) == {
            key: "(unset)" if value is None else f"= {value}" for key, value in defaults.items()
        }
    assert "strategy.fedstg.temperature = 1.0" in out


@pytest.mark.parametrize("strategy", ["fedstg", "fedstg-plus", "fedavg", "feddf"])
def test_check_foresees_what_clients_send_and_store(fedsyn, toy_config, run_locally, strategy):
    model = load_config(toy_config).server.model
    overrides = [f"strategy.name={strategy}", f"clients.models={model}", "clients.epochs=1"]
    overrides += [f"strategy.fedstg-plus.{key}=200" for key in ("splices", "final-splices")]
    estimates = json.loads(fedsyn("check", toy_config, *overrides, "--json")[1])["estimates"]
    run = run_locally(*overrides)
    result = run.read_result()
    assert estimates["bytes_up"] == pytest.approx(result["bytes_up"], rel=0.15)
    assert 1 / 1.2 < estimates["bytes_down"] / result["bytes_down"] < 3  # toy texts are short
    stored = sum(file.stat().st_size for file in run.path.rglob("model.safetensors"))
    assert stored < estimates["disk"] < 5 * stored
    assert result["peak_memory_bytes"] > stored


def test_help_and_a_mistyped_key_import_nothing_heavy():
    probe = (
        "import sys; from fedsyn.cli.main import main\n"
        "try: main()\n"
        "finally: print(sys.modules.keys() & {'torch', 'transformers', 'flwr', 'scipy'})"
    )
    for arguments in (["--help"], ["run", "cpu/sst2", "clients.epoch=1"]):
        done = subprocess.run([sys.executable, "-c", probe, *arguments], capture_output=True)
        assert done.stdout.endswith(b"set()\n")


def test_a_run_overwrites_nothing(fedsyn, toy_config, toy_run):
    before = toy_run.numbers()
    status, _, err = fedsyn("run", toy_config, "--out", toy_run.path)
    assert status == 2 and "is not empty" in err
    assert fedsyn("run", toy_config, "--out", toy_config / "below-a-file")[0] == 2
    assert toy_run.numbers() == before


def test_two_runs_cannot_share_a_folder(fedsyn, toy_config, tmp_path):
    (tmp_path / "out").mkdir()
    with RunFolder(tmp_path / "out").in_use(by_engine=True):  # as a run does while Flower starts
        status, _, err = fedsyn("run", toy_config, "--out", "out")
    assert status == 2 and "Another run has taken" in err


def test_a_failing_client_is_status_1(fedsyn, toy_config, tmp_path):
    status, _, err = fedsyn(
        "run", toy_config, "clients.learning-rate=1e30", "--engine", "local", "--out", "out"
    )
    assert status == 1 and "Client 0" in err and "diverged" in err
    assert json.loads((tmp_path / "out" / "result.json").read_text())["status"] == "failed"
    assert "status is 'failed'" in fedsyn("predict", "out", toy_config.parent / "test.csv")[2]


@pytest.mark.parametrize("client", [None, 3])
def test_predict_keeps_the_rows_and_agrees_with_transformers(fedsyn, toy_run, tmp_path, client):
    (tmp_path / "new.csv").write_text("id;Review\n-1;the film is dull\n2;\n3;=good and great\n")
    options = ["--text", "review"] + (["--client", client] if client else [])

    status, out, err = fedsyn("predict", toy_run.path, "new.csv", *options)

    rows = list(csv.DictReader(io.StringIO(out)))
    assert status == 0 and "1 row(s) have no text" in err
    assert [(row["id"], row["Review"]) for row in rows] == [
        ("-1", "the film is dull"),
        ("2", ""),
        ("3", "'=good and great"),  # a spreadsheet shows this as text
    ]
    assert rows[1]["prediction"] == ""
    pipeline = transformers.pipeline("text-classification", toy_run.model(client))
    for row, answer in zip(
        rows[::2], pipeline(["the film is dull", "=good and great"]), strict=True
    ):
        assert row["prediction"] == answer["label"]
        assert float(row[f"probability_{answer['label']}"]) == pytest.approx(
            answer["score"], abs=1e-5
        )


def test_predict_explains_what_it_cannot_use(fedsyn, toy_run, toy_config, tmp_path):
    file = toy_config.parent / "test.csv"
    assert "is not a run folder" in fedsyn("predict", tmp_path, file)[2]
    assert "Those that have: 0, 1, 2, 3" in fedsyn("predict", toy_run.path, file, "--client", 9)[2]
    future = shutil.copytree(toy_run.path, tmp_path / "future")
    (future / "result.json").write_text('{"format": 99}')
    assert "newer fedsyn" in fedsyn("predict", future, file)[2]


def test_progress_gives_the_rate_and_the_time_left(monkeypatch):
    lines = []
    monkeypatch.setattr("time.monotonic", lambda: 20.0)
    phase = ProgressPhase("round 1/2  train", 5000, "examples", lines.append, started=0, spoke=0)
    phase.advance(1000)
    assert lines == ["round 1/2  train  1,000/5,000 examples  50/s  80 s left"]


def test_text_in_tables_stays_text():
    assert "[bold]x[/bold] :smile: [2J" in plain_table(["a"], [["[bold]x[/bold] :smile:\x1b[2J"]])
