from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import InputError, load_config
from fedsyn.config.load import save_config, shipped_configs
from fedsyn.config.schema import ClientsConfig
from fedsyn.data.tasks import task_without_rows
from fedsyn.generation.generator import Generator
from fedsyn.generation.prompts import Prompts
from fedsyn.generation.task_prompts import complete_prompt
from fedsyn.strategy import strategy_settings


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_are_valid_and_survive_saving(name, tmp_path):
    config = load_config(name)
    strategy_settings(config.strategy)
    save_config(config, tmp_path / "saved.toml")
    assert load_config(tmp_path / "saved.toml") == config


def test_the_cpu_experiment_requests_at_most_2048_texts_even_if_all_are_unusable():
    config, requests = load_config("cpu/sst2"), []

    def complete(chats, seed, advance):
        requests.extend(chats)
        return [SimpleNamespace(text="", whole=True)] * len(chats)

    task = task_without_rows(config.data)
    prompts = Prompts.of(complete_prompt(config.prompt, task), task.label_names, 1)
    for seed in range(config.rounds):
        generator = Generator(SimpleNamespace(complete=complete), prompts, config.generator)
        assert generator.write(config.generator.texts_per_round, seed) == []
    assert config.rounds * config.generator.texts_per_round < len(requests) <= 2048


def test_paths_are_relative_to_their_file_and_in_overrides_to_the_working_directory(
    tmp_path, monkeypatch
):
    (tmp_path / "base" / "model").mkdir(parents=True)
    (tmp_path / "base" / "a.toml").write_text(
        'seed = 4\ndata.train = "train.csv"\n[clients]\ncount = 3\nepochs = 2\nmodels = ["model"]'
    )
    (tmp_path / "b.toml").write_text('extends = "base/a.toml"\n[clients]\nepochs = 5')
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")

    config = load_config("../b.toml", ["data.test=test.csv"])

    assert (config.seed, config.clients.count, config.clients.epochs) == (4, 3, 5)
    assert config.data.train == tmp_path / "base" / "train.csv"
    assert config.data.test == tmp_path / "elsewhere" / "test.csv"
    assert config.clients.models[0].name == str(tmp_path / "base" / "model")


def test_override_values_are_toml_and_a_bare_word_is_a_string():
    overrides = ["partition.alpha=100", "server.model=org/name-1.0", 'data.text=["a", "b"]']
    config = load_config("quickstart", [*overrides, 'prompt.user=Say "{label}" = yes'])
    assert load_config("quickstart", ["prompt.user={label}, now"]).prompt.user == "{label}, now"
    assert config.partition.alpha == 100.0
    assert config.server.model == "org/name-1.0"
    assert config.data.text == ["a", "b"]
    assert config.prompt.user == 'Say "{label}" = yes'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows_load(tmp_path, encoding):
    (tmp_path / "a.toml").write_bytes(
        'seed = 3\r\n[data]\r\nname = "sst2"  # α\r\n'.encode(encoding)
    )
    assert load_config(tmp_path / "a.toml").seed == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("clients.learning_rate=1e-3", "Did you mean 'clients.learning-rate'"),
        ("round=2", "Did you mean 'rounds'"),
        ("alpha=0.1", "Did you mean 'partition.alpha'"),
        ("partition.alpha=-1", "partition.alpha is -1, but should be greater than 0"),
        ("partition.alpha=nan", "finite"),
        ("rounds=true", "rounds is True, but should be a valid integer"),
        ("partition=iid", r"should be a table: write \[partition\]"),
        ("clients.count=1", "lists 4 models for 1 clients"),
        ("clients.models=[a, b]", "need quotes"),
        ("rounds", "KEY=VALUE"),
        ("privacy.delta=0", "privacy.delta is 0"),
        ("strategy.name=fedstgg", "Did you mean 'fedstg'"),
        ("strategy.name=no.such:Thing", "Cannot load the strategy"),
        ("strategy.name=pathlib:Path", "derive it from fedsyn.Strategy"),
        ("strategy.passes=2", "Did you mean 'strategy.fedstg-plus.passes'"),
        ("strategy.zero-shot.pases=2", "Did you mean 'strategy.zero-shot.passes'"),
    ],
)
def test_a_mistake_gets_one_message_that_names_it(override, message):
    with pytest.raises(InputError, match=message):
        strategy_settings(load_config("quickstart", [override]).strategy)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('extends = "a.toml"', "extends itself"),
        ('extends = "quickstrat"', "Did you mean 'quickstart'"),
        ("rounds = ", "not valid TOML"),
        ("rounds = 2", "set data.name .* or data.train"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, content, message):
    (tmp_path / "a.toml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "a.toml")


def test_an_infinite_epsilon_means_no_privacy():
    assert load_config("quickstart", ["privacy.epsilon=inf"]).privacy.epsilon is None


@given(models=st.integers(1, 8), extra_clients=st.integers(0, 30))
def test_models_are_assigned_in_equal_blocks(models, extra_clients):
    names = [f"m{index}" for index in range(models)]
    clients = ClientsConfig(count=models + extra_clients, models=names)
    assigned = [clients.model_of(client).name for client in range(clients.count)]
    sizes = [assigned.count(name) for name in names]
    assert assigned == sorted(assigned)
    assert min(sizes) >= 1 and max(sizes) - min(sizes) <= 1


def test_a_models_own_settings_win():
    clients = ClientsConfig(count=2, epochs=3, models=["a", {"name": "b", "learning-rate": 0.5}])
    assert [clients.settings_of(c).learning_rate for c in (0, 1)] == [2e-5, 0.5]
    assert clients.settings_of(1).epochs == 3
