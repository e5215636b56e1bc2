import csv
import json
import shlex
import tomllib

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsyn import load_config
from fedsyn.config.load import load_table
from fedsyn.studies.exports import write_outcome
from fedsyn.studies.proposals import propose, trials_of
from fedsyn.studies.space import Range, Search, SweepSettings, read_sweep
from fedsyn.studies.trials import Trial


@pytest.fixture
def sweep_file(toy_config, tmp_path):
    def write(sweep):
        quick = 'rounds = 1\nstrategy.name = "local"\nclients.epochs = 10'
        (tmp_path / "s.toml").write_text(f'extends = "{toy_config}"\n{quick}\n[sweep]\n{sweep}')
        return tmp_path / "s.toml"

    return write


def search_for(space, method, count, score):
    search, tried = Search("local", "", {}, space), []
    for _ in range(count):
        point = propose(search, method, 0, tried)
        tried.append((point, score(point)))
    return tried


@pytest.mark.slow
def test_a_sweep_picks_on_validation_rows_resumes_and_hands_its_winner_on(
    fedsyn, sweep_file, tmp_path
):
    file = sweep_file('method = "grid"\nspace.clients.learning-rate = [1e-9]')
    status, said, _ = fedsyn("sweep", file, "--out", "out")
    assert status == 0 and "not covered by the guarantee" in said
    (first,) = tmp_path.glob("out/runs/*/result.json")
    before = first.read_text()
    assert (
        json.loads(before)["data"] | {"train_rows": 360, "test_rows": 40}
        == json.loads(before)["data"]
    )

    more = "sweep.space.clients.learning-rate=[1e-9, 3e-3]"
    status, said, _ = fedsyn("sweep", file, more, "--out", "out")
    assert status == 0 and first.read_text() == before
    assert len(list(tmp_path.glob("out/runs/*"))) == 2
    with (tmp_path / "out/trials.csv").open() as lines:
        frozen, learning = (float(row["validation_accuracy"]) for row in csv.DictReader(lines))
    assert frozen == json.loads(before)["accuracy"] < learning

    _, _, winners, *_ = shlex.split(said.splitlines()[-1])
    assert load_config(winners) == load_config(file, ["clients.learning-rate=3e-3"])


@given(
    st.sampled_from(["grid", "random", "bayes"]),
    st.integers(1, 3),
    st.integers(2, 3),
    st.booleans(),
)
@settings(max_examples=10)
def test_no_point_is_tried_twice_and_a_small_space_is_tried_whole(method, words, numbers, running):
    space = {"a": ["x", "y", "z"][:words], "b": [0.3, 0.1, 0.2][:numbers]}
    space |= {} if method == "grid" else {"c": Range(min=1, max=2)}
    count = trials_of(Search("", "", {}, space), SweepSettings(method=method, space={}))
    tried = search_for(space, method, count, lambda point: None if running else point["b"])
    assert len({str(point) for point, _ in tried}) == words * numbers * (1 + (method != "grid"))


def test_a_proposal_follows_from_the_scores_and_favours_the_higher_ones():
    search = Search("local", "", {}, {"x": [number * 37 % 101 for number in range(101)]})

    def after(score):
        return propose(search, "bayes", 0, [({"x": x}, score(x)) for x in range(0, 101, 10)])["x"]

    assert after(lambda x: -x) < 50 < after(lambda x: x) == after(lambda x: x)


def test_each_strategy_searches_its_own_keys(sweep_file):
    file = sweep_file("""strategies = ["fedprox", "flwr.serverapp.strategy:Krum", "local"]
        [sweep.space]
        clients.epochs = [1, 2]
        strategy.fedprox.mu = { min = 1e-3, max = 1.0, log = true }
        strategy."flwr.serverapp.strategy:Krum".num-malicious-nodes = [0, 1]
        per-strategy.local.clients.epochs = [4]""")
    _, (fedprox, krum, local) = read_sweep(load_table(file))
    assert list(fedprox.space) == ["clients.epochs", "strategy.fedprox.mu"]
    assert local.space == {"clients.epochs": [4]}
    table = krum.config(list(krum.extremes())[-1]).strategy.tables[krum.strategy]
    assert table == {"num-malicious-nodes": 1}


def test_the_shipped_sweep_is_peft_dps_and_keeps_a_winner_for_each_method(tmp_path):
    table = load_table("sweeps/peft")
    sweep, searches = read_sweep(table)
    assert sweep.method == "bayes" and len(searches) == 4
    trials = [
        Trial(search, point, score=0.5 + 0.1 * (place == best))
        for best, search in enumerate(searches)
        for place, point in enumerate(search.extremes())
    ]
    write_outcome(table, sweep, trials, [], tmp_path)
    expected = [(1e-3, 1, 32), (3e-3, 10, 128), (5e-3, 20, 512), (1e-2, 50, 1024)]
    for search, values in zip(searches, expected, strict=True):
        config = load_config(tmp_path / "winners.toml", [f"clients.tuning={search.tuning}"])
        clients = config.clients
        assert (clients.learning_rate, clients.prompt_length, clients.batch_size) == values
        assert (config.rounds, config.dp_guarantee, config.data.score_on) == (100, None, "test")
    assert "sweep" not in tomllib.loads((tmp_path / "winners.toml").read_text())


@pytest.mark.parametrize(
    ("sweep", "complaint"),
    [
        ("space.clients.learning-rat = [0.1]", "Did you mean 'clients.learning-rate'"),
        ("space.clients.learning-rate = [0.1, 0.2, -1]", "is -1"),
        ("space.clients.learning-rate = 0.1", "should list values"),
        ("space.clients.epochs = { min = 3, max = 1 }", "min must be below max"),
        ('method = "grid"\nspace.clients.epochs = { min = 1, max = 3 }', "list its values"),
        ("space.privacy.epsilon = [1, 8]", "cannot differ in privacy.epsilon"),
        ("space.privacy.noise-multiplier = [1.0, 2.0]", "cannot differ"),
        ("space.strategy.fedprox.mu = [0.1]", "no key that these strategies read"),
        ("trails = 3\nspace.rounds = [1]", "Did you mean 'sweep.trials'"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(fedsyn, sweep_file, tmp_path, sweep, complaint):
    status, _, error = fedsyn("sweep", sweep_file(sweep), "--out", "out")
    assert status == 2 and complaint in error and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_diverged_trial_is_recorded_and_the_rest_go_on(fedsyn, sweep_file, tmp_path):
    file = sweep_file("space.clients.learning-rate = [1e30, 3e-3]")
    status, said, _ = fedsyn("sweep", file, "--out", "out")
    assert status == 0 and "diverged" in (tmp_path / "out/trials.csv").read_text(), said
    assert load_config(tmp_path / "out/winners.toml").clients.learning_rate == 3e-3


@pytest.mark.slow
def test_an_agents_command_runs_and_logs_the_sweeps_metric(
    fedsyn, start_fedsyn, sweep_file, tmp_path
):
    from tests.trackers import wandb_history

    file = sweep_file("""[sweep.space]
        clients.learning-rate = { min = 1e-6, max = 1e-2, log = true }
        clients.lora-frozen-a = [true]
        clients.schedule = ["linear"]""")
    assert fedsyn("sweep", file, "--out", "out", "--export-only")[0] == 0
    exported = yaml.safe_load((tmp_path / "out/wandb/local.yaml").read_text())
    assert not (tmp_path / "out/runs").exists()
    *command, macro = exported["command"]
    assert command[:2] == ["fedsyn", "run"] and macro == "${args_no_hyphens}"
    drawn = [f"{k}={p.get('min') or p['values'][0]}" for k, p in exported["parameters"].items()]

    run = start_fedsyn(*command[1:], *drawn, WANDB_MODE="offline").watch()
    assert run.process.returncode == 0, run.output
    (folder,) = tmp_path.glob("runs/*")
    config, result = (
        load_config(folder / "config.toml"),
        json.loads((folder / "result.json").read_text()),
    )
    assert (config.clients.learning_rate, config.clients.lora_frozen_a) == (1e-6, True)
    assert result["data"]["scored_on"] == "validation"
    assert wandb_history(folder)[-1][exported["metric"]["name"]] == result["accuracy"]
