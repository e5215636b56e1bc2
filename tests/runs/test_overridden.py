"""A strategy that replaces a value of the config says so before the run."""

import pytest

from fedsyn import load_config
from fedsyn.config.load import config_of
from fedsyn.runs.planning import make_plan
from fedsyn.studies.jobs import Jobs
from strategies.local import Local

NOTE = "The config has clients.count = 4, but central uses 1 instead."


class Stubborn(Local):
    @classmethod
    def configure(cls, config, settings):
        clients = config.clients.model_copy(update={"weight_decay": 0.5, "dropout": None})
        return config.model_copy(update={"clients": clients})


@pytest.mark.parametrize(
    ("written", "notes"),
    [
        ([], []),
        (["clients.weight-decay=0.01"], []),  # the default
        (["clients.weight-decay=0.5"], []),
        (["clients.weight-decay=0.2"], ["clients.weight-decay = 0.2, but {} uses 0.5 instead"]),
        (["clients.dropout=0.1"], ["clients.dropout = 0.1, but {} leaves it unset"]),
    ],
)
def test_any_strategy_is_reported_with_the_key_and_both_values(toy_config, written, notes):
    name = f"{__name__}:Stubborn"
    plan = make_plan(load_config(toy_config, [f"strategy.name={name}", *written]))
    assert list(plan.overridden) == [f"The config has {note.format(name)}." for note in notes]
    assert not make_plan(config_of(plan.config.as_table())).overridden  # as a run folder stores it


def test_a_value_that_was_written_for_the_chosen_method_is_no_change(toy_config, classifier_folder):
    written = ["strategy.name=ffa-lora", f"clients.models={classifier_folder('bert')}"]
    plan = make_plan(load_config(toy_config, [*written, "clients.epochs={full=1, lora=2}"]))
    assert plan.config.clients.epochs == 2 and not plan.overridden


def test_run_and_check_print_the_note(fedsyn, toy_config):
    settings = [toy_config, "strategy.name=central", "rounds=1", "clients.epochs=1"]
    assert NOTE in fedsyn("check", *settings)[1]
    status, out, _ = fedsyn("run", *settings, "--engine", "local")
    assert status == 0 and out.count(NOTE) == 1 and out.index(NOTE) < out.index("training rows")


def test_a_study_prints_it_once(toy_config, tmp_path, capsys):
    jobs = Jobs(tmp_path)
    for rounds in (1, 2):
        jobs.of(load_config(toy_config, ["strategy.name=central", f"rounds={rounds}"]), range(2))
    assert capsys.readouterr().out.count(NOTE) == 1
