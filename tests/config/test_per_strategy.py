import tomllib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fedsyn import InputError, load_config
from fedsyn.config.tables import as_override


@pytest.fixture
def file(tmp_path):
    own = '[per-strategy.local]\nclients.epochs = 7\ndata.public = "p.csv"'
    (tmp_path / "c.toml").write_text(f'extends = "quickstart"\nclients.epochs = 2\n{own}')
    return tmp_path / "c.toml"


def test_a_strategys_settings_beat_the_files_and_yield_to_the_command_line(file):
    def epochs(*overrides):
        return load_config(file, overrides).clients.epochs

    assert epochs() == 2 and epochs("strategy.name=local") == 7
    assert epochs("clients.epochs=4", "strategy.name=local") == 4
    assert (
        epochs("strategy.name=local", "clients.epochs=4", "per-strategy.local.clients.epochs=5")
        == 5
    )
    assert (
        epochs("strategy.name=local", "per-strategy.local.clients.epochs=5", "clients.epochs=4")
        == 4
    )
    assert epochs("strategy.name=local", "clients.batch-size=4") == 7
    assert load_config(file, ["strategy.name=local"]).data.public == file.parent / "p.csv"


def test_a_stricter_epsilon_is_not_undone_by_the_file_that_is_extended(tmp_path):
    (tmp_path / "c.toml").write_text('extends = "cpu/sst2"\nprivacy.epsilon = 1.0')
    config = load_config(tmp_path / "c.toml", ["strategy.name=dp-fedavg"])
    assert (config.privacy.epsilon, config.clients.tuning) == (1.0, "last-layer")


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("per-strategy.fedavgg.rounds=1", "Did you mean 'fedavg'"),
        ("per-strategy.fedavg.round=1", "Did you mean 'per-strategy.fedavg.rounds'"),
        ("per-strategy.fedavg.seed=1", "cannot set seed"),
        ("per-strategy.fedavg=1", "holds a table for each"),
    ],
)
def test_mistakes_are_found_whichever_strategy_runs(file, override, complaint):
    with pytest.raises(InputError, match=complaint):
        load_config(file, [override])


SCALARS = st.text() | st.integers(-99, 99) | st.booleans() | st.floats(allow_nan=False)


@given(st.text(), st.text(), SCALARS | st.lists(SCALARS | st.dictionaries(st.text(), SCALARS)))
@example("clients", "models", ["a, b", {"name": 'c"', "epochs": 1}, [True]])
def test_an_override_spells_its_value_exactly(section, key, value):
    table = {section: {key: value}}
    assert tomllib.loads(as_override(table)) == table
