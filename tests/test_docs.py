"""The manual against the product: its reference, its links, and the commands that it shows."""

import re
import shlex
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import typer

from fedsyn import InputError, load_config
from fedsyn.cli.main import app
from fedsyn.config.load import load_folder
from fedsyn.onboarding.reference import reference
from fedsyn.strategy import builtin_strategies, find_strategy, strategy_settings
from fedsyn.studies.grid import load_grid
from tests import toy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """The arguments of each `fedsyn` in its shell examples."""
    for block in blocks(page, "bash"):
        block = re.sub(
            r"(?m)^methods=(.*)\n((?s:.*))", lambda m: m[2].replace("$methods", m[1]), block
        )
        for line in block.replace("\\\n", "").splitlines():
            if "fedsyn" in (words := shlex.split(line.partition(" > ")[0], comments=True)):
                yield words[words.index("fedsyn") + 1 :]


def test_the_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text() == reference(), "fedsyn keys > docs/keys.md"


def test_every_key_of_a_strategy_is_explained():
    manual = "".join(page.read_text() for page in PAGES)
    tables = (find_strategy(name).settings_class for name in builtin_strategies())
    keys = {field.alias for table in tables for field in table.model_fields.values()}
    assert not [key for key in keys if not re.search(rf"[`.]{key}[` ]", manual)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_manual_is_short_enough_to_read():
    assert sum(len(page.read_text().split()) for page in ROOT.glob("docs/*.md")) <= 16_000


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((docs/.*?)\)", (ROOT / "README.md").read_text())
    assert sorted(ROOT / page for page in listed) == sorted(ROOT.glob("docs/*.md"))


@pytest.fixture
def saved_plugin(tmp_path, monkeypatch):
    """The first example of the plug-ins page, saved as that page says."""
    (tmp_path / "smooth.py").write_text(blocks(ROOT / "docs/plugins.md", "python")[0])
    monkeypatch.syspath_prepend(tmp_path)


def configs_of(words):
    """The configs that a command would run."""
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        name, *words = words
        command = command.commands[name]
    given = command.make_context(name, words).params
    source, overrides = given.get("config"), given.get("overrides") or []
    if name == "batch":
        return list(load_folder(given["configs"], overrides).values())
    if source is None or given.get("resume"):
        return []
    if str(source).endswith(".toml"):  # the reader's own file, which does not exist here
        source = "cpu/sst2"
    if name == "compare":
        axes = given["vary"] or []
        grid = load_grid(source, overrides, given["strategies"], axes, given["seeds"])
        return list(grid.values())
    return [load_config(source, overrides)]


@pytest.mark.parametrize("words", [c for page in PAGES for c in commands(page)], ids=" ".join)
def test_a_command_has_real_options_and_a_valid_config(words, saved_plugin):
    """Most would train for hours, so they stop where the training would start."""
    for config in configs_of(words):
        strategy = find_strategy(config.strategy.name)
        settled = strategy.configure(config, strategy_settings(config.strategy))
        for key, number in re.findall(r"(\S+)=([\d.]+)(?!\S)", " ".join(words)):
            path = key.replace('"', "").split(".")
            assert reduce(getitem, path, settled.as_table()) == float(number), key


@pytest.mark.parametrize("command", ["run cpu/sst3", "run quickstart clients.cuont=2"])
def test_a_misspelt_command_would_be_noticed(command):
    with pytest.raises(InputError, match="Did you mean"):
        configs_of(command.split())


def test_the_plug_in_without_smoothing_is_fedavg(saved_plugin, run_locally, classifier_folder):
    def loss(*overrides):
        shared = f"clients.models={classifier_folder('bert')}", "rounds=1", "clients.epochs=1"
        return run_locally(*shared, *overrides).read_result()["test_loss"]

    plugin, smoothing = "strategy.name=smooth:Smooth", 'strategy."smooth:Smooth".smoothing='
    fedavg = pytest.approx(loss("strategy.name=fedavg"), rel=1e-5)
    assert loss(plugin, smoothing + "0.0") == fedavg != loss(plugin, smoothing + "0.5")


def test_the_tutorial_runs_as_it_is_written(fedsyn, tmp_path):
    """With a toy model under the name of the real one, which a folder of that name stands for."""
    toy.save_classifier(tmp_path / "intfloat/e5-small-v2", "bert", positions=512)
    for seed, name in enumerate(("tickets.csv", "new-tickets.csv")):
        toy.write_reviews(tmp_path / name, 80, seed)
    page = ROOT / "docs/getting-started.md"
    for words in commands(page):
        status, _, error = fedsyn(*words, *["--engine", "local"] * (words[0] == "run"))
        assert status == 0, error
    assert (tmp_path / "runs/tickets/summary.csv").is_file()

    (example,) = blocks(page, "python")
    exec(example, names := {})
    assert names["result"].folder == tmp_path / "runs/notebook"


def test_the_calculator_prints_what_the_manual_shows(fedsyn):
    examples = [words for words in commands(ROOT / "docs/privacy.md") if words[0] == "epsilon"]
    printed = "".join(fedsyn(*words)[1] for words in examples)
    assert len(examples) == 2 and f"```\n{printed}```" in (ROOT / "docs/privacy.md").read_text()
