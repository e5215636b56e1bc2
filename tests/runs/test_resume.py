"""A BaseException, which fedsyn never catches, stands for a kill. Real kills are in apps/."""

import json
import random
import shutil
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import InputError, RunError, Spec, Strategy
from fedsyn.client import store
from fedsyn.client.handler import RequestHandler
from fedsyn.client.store import ClientStore
from fedsyn.privacy.client_level import PrivateMean
from fedsyn.privacy.step import DpSgd
from fedsyn.runs.checkpoint import Checkpoint, write_checkpoint
from fedsyn.runs.folder import RunFolder
from fedsyn.server.checkpointer import Checkpointer
from tests import toy
from tests.sites import LABELS

SHORT = [LABELS, "rounds=3", "clients.epochs=1", "clients.count=2", "generator.texts-per-round=72"]
PRIVATE = [*SHORT, "strategy.name=local", "privacy.epsilon=4", "clients.batch-size=100"]
REPRODUCIBLE = ["privacy.noise-multiplier=1", "privacy.reproducible=true", "clients.batch-size=100"]


class Killed(BaseException):
    pass


@contextmanager
def dying(owner, method, call, after=False, error=Killed):
    original, calls = getattr(owner, method), []

    def failing(*arguments):
        calls.append(1)
        if len(calls) == call and not after:
            raise error
        outcome = original(*arguments)
        if len(calls) == call:
            raise error
        return outcome

    with pytest.MonkeyPatch.context() as patch, pytest.raises((error, RunError)):
        patch.setattr(owner, method, failing)
        yield


def requests_in(ledger):
    entries = json.loads(ledger.read_text())["entries"]
    return [entry["request"] for entry in entries if entry["request"] != "size"]


@pytest.mark.parametrize(
    "settings",
    [
        ["strategy.name=fedstg", "clients.fraction=0.5"],
        [
            "strategy.name=fedstg-plus",
            "strategy.fedstg-plus={splices=50, final-splices=50}",
        ],
        [
            "strategy.name=fedstg-plus",
            *("server.head=ridge", "strategy.fedstg-plus.final-splices=50", *REPRODUCIBLE),
        ],
        ["strategy.name=private-evolution", *REPRODUCIBLE],
        ["strategy.name=popri", *REPRODUCIBLE],
        ["strategy.name=fedadam", "clients.head=ridge", "evaluation.alone=true"],
        ["strategy.name=feddf"],
        ["strategy.name=scaffold", "clients.fraction=0.5", *REPRODUCIBLE],
        ["strategy.name=fedproto", *REPRODUCIBLE],
        ["strategy.name=fedmd", *REPRODUCIBLE],
        ["strategy.name=zero-shot"],
        ["strategy.name=central", "clients.ema-decay=0.9", "evaluation.every=2"],
        ["strategy.name=dp-fedavg", *REPRODUCIBLE],
        ["strategy.name=dp-synthetic-text", "clients.tuning=lora", *REPRODUCIBLE],
        ["strategy.name=federated-generator", "clients.fraction=0.5"],
        ["strategy.name=flwr.serverapp.strategy:FedYogi"],
        ["strategy.name=experts:Experts", *REPRODUCIBLE],
    ],
    ids=lambda settings: settings[0].partition("=")[2],
)
@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(
    run_locally, classifier_folder, tmp_path, monkeypatch, settings
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs" / "examples")
    if any(name in settings[0] for name in ("fedavg", "fedadam", "flwr", "scaffold")):
        settings = [*settings, f"clients.models={classifier_folder('bert')}"]
    if (name := settings[0].partition("=")[2]) in ("private-evolution", "popri"):
        settings = [*settings, f"strategy.{name}.embedder={classifier_folder('bert')}"]
    # A mean that the server has drawn cannot be replayed, so there it dies between rounds.
    moments = [(1, False), (2, False), (2, False), (1, True)]
    moments = moments if name in ("fedstg", "fedstg-plus", "fedmd") else [(2, False)]
    for call, after in [(1, True)] * 3 if "dp-fedavg" in settings[0] else moments:
        with dying(Checkpointer, "commit", call, after):
            run_locally(*SHORT, *settings, out=tmp_path, resume=True)
    run, unbroken = (
        run_locally(*SHORT, *settings, out=tmp_path, resume=True),
        run_locally(*SHORT, *settings),
    )
    assert run.numbers() == unbroken.numbers()
    for ledger in run.path.rglob("ledger.json"):
        assert requests_in(ledger) == requests_in(unbroken.path / ledger.relative_to(run.path))
    assert not run.checkpoint.exists() and not (run.path / "state").exists()


@pytest.mark.parametrize(
    "moment",
    [(DpSgd, "_add_clipped", 6), (ClientStore, "commit", 3, True), (Checkpointer, "commit", 2)],
)
def test_work_that_never_left_or_that_is_replayed_is_charged_once(run_locally, tmp_path, moment):
    with dying(*moment):
        run_locally(*PRIVATE, out=tmp_path)
    assert requests_in(RunFolder(tmp_path).ledger(0))[0] == "1/train/1"
    run = run_locally(*PRIVATE, out=tmp_path, resume=True)
    for client in (0, 1):
        assert requests_in(run.ledger(client)) == ["1/train/1", "2/train/1", "3/train/1"]
    assert 3.99 < run.read_result()["epsilon"] <= 4 and "used up" not in run.log.read_text()


def test_work_that_left_and_is_lost_is_charged_again_and_training_stops_early(
    run_locally, tmp_path
):
    with dying(Checkpointer, "commit", 1):
        run_locally(*PRIVATE, out=tmp_path)
    shutil.rmtree(tmp_path / "state" / "0")
    run = run_locally(*PRIVATE, out=tmp_path, resume=True)
    assert requests_in(run.ledger(0)) == ["1/train/1", "1/train/1", "2/train/1"]
    assert requests_in(run.ledger(1)) == ["1/train/1", "2/train/1", "3/train/1"]
    result = run.read_result()
    assert result["epsilon"] <= 4 and "rows unused in round 3" in result["notes"][-1]


@pytest.mark.slow
def test_an_error_is_paid_for_and_room_is_left_for_the_sums_to_come(run_locally, tmp_path):
    settings = [*PRIVATE, "strategy.name=dp-synthetic-text", "rounds=2"]
    with dying(DpSgd, "_add_clipped", 2, error=OSError):
        run_locally(*settings, out=tmp_path)
    run = run_locally(*settings, out=tmp_path, resume=True)
    assert requests_in(run.ledger(0)) == ["1/train/1", "1/train/1", "2/step/1"]
    assert run.read_result()["epsilon"] <= 4


@pytest.mark.parametrize("write", [2, 3], ids=["training", "sum"])
@pytest.mark.slow
def test_a_result_that_could_not_be_stored_is_not_paid_for(run_locally, tmp_path, write):
    settings = [*PRIVATE, "strategy.name=dp-synthetic-text", "rounds=2"]
    with dying(store, "durably", write, error=OSError):
        run_locally(*settings, out=tmp_path)
    run = run_locally(*settings, out=tmp_path, resume=True)
    assert requests_in(run.ledger(0)) == ["1/train/1", "2/train/1", "2/step/1"]


def test_a_client_that_cannot_save_its_model_is_no_drop_out(run_locally, tmp_path):
    settings = [*SHORT, "strategy.name=local", "clients.min-replies=1"]
    with dying(RequestHandler, "export", 2, error=OSError):
        run_locally(*settings, out=tmp_path)
    assert run_locally(*settings, out=tmp_path, resume=True).model(1).is_dir()


@pytest.mark.parametrize("private", [[], ["privacy.epsilon=4", "clients.batch-size=100"]])
@pytest.mark.slow
def test_a_run_resumes_without_the_keys_that_its_release_lacked(
    run_locally, fedsyn, tmp_path, private
):
    settings = ["strategy.name=fedstg-plus", "strategy.fedstg-plus={splices=50, final-splices=50}"]
    (out := tmp_path / "out").mkdir()
    with dying(Checkpointer, "commit", 2):
        run_locally(*SHORT, *settings, *private, out=out)
    lines = (out / "config.toml").read_text().splitlines()
    earlier = [
        own for own in lines if not own.startswith(("head ", "held-out", "alone", "distil-"))
    ]
    (out / "config.toml").write_text("\n".join(earlier))
    status, _, error = fedsyn("run", out, "--resume", "--engine", "local")
    assert status == 0 and len(earlier) < len(lines), error
    assert RunFolder(out).read_config().clients.distil_batch_size is None


class RandomDraws(Strategy):
    """Draws from the global streams."""

    spec = Spec(setting="server-only", global_model="none")

    def run_round(self, number):
        if number == 1:
            torch.manual_seed(1), np.random.seed(1), random.seed(1)
        return {"draw": torch.rand(1).item() + np.random.rand() + random.random()}


def test_a_plug_ins_global_random_state_is_resumed(run_locally, tmp_path):
    name = f"strategy.name={__name__}:RandomDraws"
    with dying(Checkpointer, "commit", 2):
        run_locally(name, out=tmp_path)
    assert run_locally(name, out=tmp_path, resume=True).numbers() == run_locally(name).numbers()


def test_a_vote_that_left_and_is_lost_costs_the_last_one(run_locally, classifier_folder, tmp_path):
    settings = [*PRIVATE, "strategy.name=private-evolution"]
    settings.append(f"strategy.private-evolution.embedder={classifier_folder('bert')}")
    with dying(Checkpointer, "commit", 1):
        run_locally(*settings, out=tmp_path)
    shutil.rmtree(tmp_path / "state" / "0")
    run = run_locally(*settings, out=tmp_path, resume=True)
    assert requests_in(run.ledger(0)) == ["1/step/1", "1/step/1", "2/step/1"]
    assert "rows unused in round 3" in run.read_result()["notes"][-1]


def test_the_servers_noise_is_charged_again_too(run_locally, classifier_folder, tmp_path):
    settings = [*PRIVATE, "strategy.name=dp-fedavg", f"clients.models={classifier_folder('bert')}"]
    for moment in (PrivateMean, "__call__", 1, True), (Checkpointer, "commit", 2):
        with dying(*moment):
            run_locally(*settings, out=tmp_path, resume=True)
    run = run_locally(*settings, out=tmp_path, resume=True)
    assert requests_in(run.ledger()) == ["1/mean", "2/mean", "2/mean"]
    assert "No client trained in round 3" in run.read_result()["notes"][-1]


@pytest.mark.parametrize("checkpoints", [0, 1])
def test_a_lost_ledger_is_not_started_again(run_locally, tmp_path, checkpoints):
    with dying(Checkpointer, "commit", checkpoints + 1):
        run_locally(*PRIVATE, out=tmp_path)
    RunFolder(tmp_path).ledger(1).unlink()
    with pytest.raises(RunError, match="missing or damaged"):
        run_locally(*PRIVATE, out=tmp_path, resume=True)


@pytest.mark.parametrize("holder", [1, None], ids=["client", "server"])
def test_an_older_copy_of_a_ledger_is_noticed(run_locally, classifier_folder, tmp_path, holder):
    by_server = ["strategy.name=dp-fedavg", f"clients.models={classifier_folder('bert')}"]
    settings = [*PRIVATE, *by_server * (holder is None)]
    with dying(Checkpointer, "commit", 2, after=True):
        run_locally(*settings, out=tmp_path)
    content = json.loads((file := RunFolder(tmp_path).ledger(holder)).read_text())
    file.write_text(json.dumps(content | {"entries": content["entries"][:-1]}))
    with pytest.raises(RunError, match="older than the results"):
        run_locally(*settings, out=tmp_path, resume=True)


def test_old_states_are_pruned_however_many_exchanges_a_round_has(run_locally, tmp_path):
    with dying(Checkpointer, "commit", 3):
        run_locally(*SHORT, "strategy.fedstg.texts-per-exchange=12", out=tmp_path)
    files = list(tmp_path.glob("state/*/*.safetensors"))
    texts = Counter(file.parent for file in files if "-score-" in file.name)
    states = Counter(file.parent for file in files) - texts
    assert list(states.values()) == [2, 2] and list(texts.values()) == [1, 1]


def test_what_must_not_be_resumed_is_refused_and_left_as_it_is(
    fedsyn, run_locally, toy_config, toy_run, tmp_path
):
    rows = f"data.train={toy.write_reviews(tmp_path / 'rows.csv', 50, seed=1)}"
    folder = RunFolder(tmp_path / "out")
    folder.path.mkdir()
    with dying(Checkpointer, "commit", 2):
        run_locally(*SHORT, "strategy.name=local", rows, out=folder.path)

    def refusal(*arguments):
        before = {file: file.read_bytes() for file in tmp_path.rglob("*.*") if file.is_file()}
        status, _, err = fedsyn("run", *arguments, "--engine", "local")
        assert status == 2
        assert {file: file.read_bytes() for file in before} == before
        return err

    assert "by --resume" in refusal(toy_config, "--out", "out")
    assert "with --out" in refusal(toy_config, "--resume")
    assert "no run folder" in refusal(toy_config, "--out", "outt", "--resume")
    (tmp_path / "mine").mkdir()
    for name in ("progress.log", "config.toml", "checkpoint.safetensors"):
        (tmp_path / "mine" / name).write_text("my own")
    assert "no readable checkpoint" in refusal(toy_config, "--out", "mine", "--resume")
    assert "has completed" in refusal(toy_run.path, "--resume")
    assert "differs from this one in rounds" in refusal("out", "rounds=4", "--resume")
    with folder.in_use():
        assert "Another run has taken" in refusal("out", "--resume")
    toy.write_reviews(tmp_path / "rows.csv", 50, seed=2)
    assert "differs from this one in training rows" in refusal("out", "--resume")
    toy.write_reviews(tmp_path / "rows.csv", 50, seed=1)
    kept = folder.checkpoint.rename(tmp_path / "kept")
    assert "no readable checkpoint" in refusal("out", "--resume")
    kept.rename(folder.checkpoint)
    assert fedsyn("run", "out", "clients.timeout=99", "--resume", "--engine", "local")[0] == 0


class Unsavable(Strategy):
    """Keeps what no checkpoint can."""

    spec = Spec(global_model="none")

    def run_round(self, number):
        self.stream = np.random.default_rng(number)
        return {}


def test_a_strategy_that_cannot_be_saved_still_runs_but_is_not_resumed(
    run_locally, fedsyn, tmp_path
):
    name = f"strategy.name={__name__}:Unsavable"
    assert "holds a Generator" in run_locally(name).read_result()["notes"][-1]
    with dying(Checkpointer, "commit", 2):
        run_locally(name, out=tmp_path)
    assert "its strategy holds a Generator" in fedsyn("run", tmp_path, "--resume")[2]


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
nested = st.recursive(
    plain | st.sets(st.integers()),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(plain, inner),
    max_leaves=12,
)


@given(nested)
def test_a_checkpoint_gives_back_what_it_was_given(tmp_path_factory, value):
    write_checkpoint(file := tmp_path_factory.getbasetemp() / "value", {"part": value})
    assert Checkpoint(file).read("part") == value


def test_models_and_optimizers_are_restored_in_place(tmp_path):
    def new():
        layer = torch.nn.Linear(3, 2)
        return {"layer": layer, "adam": torch.optim.Adam(layer.parameters()), "tally": Counter()}

    def step(own):
        own["layer"](torch.ones(3)).square().sum().backward()
        own["adam"].step()
        own["adam"].zero_grad()

    step(first := new())
    first |= {"tally": Counter("aab"), "row": torch.eye(2)[0], "mean": np.float32(0.1)}
    write_checkpoint(tmp_path / "file", {"part": first})
    second = Checkpoint(tmp_path / "file").read("part", like=new())
    step(first), step(second)
    assert torch.equal(first["layer"].weight, second["layer"].weight)
    assert (second["tally"]["c"], second["tally"]["a"], second["mean"]) == (0, 2, np.float32(0.1))
    with pytest.raises(InputError, match="made a Linear during the run"):
        Checkpoint(tmp_path / "file").read("part")
