"""Every config that `fedsyn init` writes runs as it is, with toy models under the real names."""

import json
import tomllib
from itertools import cycle

import pytest

import fedsyn as api
from fedsyn.onboarding import languages, recipes
from fedsyn.runs.planning import make_plan
from fedsyn.strategy import DEFAULT_EMBEDDER, builtin_strategies
from tests import toy

FOR_TEXT = [name for name in builtin_strategies() if name not in recipes.FOR_IMAGES]
ABOUT = ["--about", "film reviews"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return toy.save_classifier(tmp_path_factory.mktemp("embedder"), "bert", positions=512)


@pytest.fixture
def init(fedsyn, tmp_path, embedder, generator_folder):
    models = dict.fromkeys([DEFAULT_EMBEDDER, languages.CLASSIFIER], embedder)
    models |= dict.fromkeys([languages.GENERATOR, recipes.TUNED_GENERATOR], generator_folder)
    for name, folder in models.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).symlink_to(folder)
    toy.write_reviews(tmp_path / "train.csv", 400, seed=1)
    # The toy language has few sentences, and a private run refuses test texts that it trains on.
    train = (tmp_path / "train.csv").read_text().splitlines()[1:]
    seen = {row.partition(",")[0] for row in train}
    test = toy.write_reviews(tmp_path / "test.csv", 200, seed=2)
    rows = test.read_text().splitlines()
    test.write_text("\n".join(row for row in rows if row.partition(",")[0] not in seen))
    return lambda *options: fedsyn("init", "train.csv", "--text", "text", *options)


@pytest.mark.parametrize("privacy", [[], ["--epsilon", 8]], ids=["plain", "private"])
def test_the_default_runs_well_and_needs_no_generator(init, fedsyn, tmp_path, privacy):
    (tmp_path / languages.GENERATOR).unlink()
    status, out, _ = init(*privacy)
    assert status == 0 and "Strategy  fedridge: " in out
    assert "nothing to preview" in fedsyn("preview", "fedsyn.toml")[1]
    if privacy:
        assert "set data.test" in out and "data.test" in fedsyn("run", "fedsyn.toml")[2]
    written = (tmp_path / "fedsyn.toml").read_text()
    (tmp_path / "fedsyn.toml").write_text(written.replace('# test = "', 'test = "'))
    result = api.run("fedsyn.toml", ["tracking.report=false"])
    assert result.accuracy > 0.85 and not any("label occurs" in note for note in result.notes)
    assert result.epsilon == (pytest.approx(8, abs=0.02) if privacy else None)


@pytest.mark.parametrize("privacy", [[], ["--epsilon", 8]], ids=["plain", "private"])
@pytest.mark.parametrize("strategy", FOR_TEXT)
def test_each_strategys_config_is_ready_to_run(init, strategy, privacy):
    status, _, error = init("--strategy", strategy, "--test", "test.csv", *ABOUT, *privacy)
    if strategy == "dp-fedavg" and not privacy:
        assert status == 2 and "needs --epsilon" in error
        return
    plan = make_plan(api.load_config("fedsyn.toml"))
    assert plan.config.strategy.name == strategy and bool(plan.config.dp_guarantee) == bool(privacy)


@pytest.mark.slow
def test_pairs_are_fine_tuned_from_the_head(init):
    assert "Strategy  fedavg: " in init("--text", "second")[1]
    assert api.run("fedsyn.toml", ["tracking.report=false"]).accuracy > 0.95


def test_a_private_config_is_the_same_whichever_label_is_rare(init, tmp_path):
    def written(*labels):
        toy.write_reviews(tmp_path / "train.csv", 400, seed=1, labels=labels)
        (tmp_path / "fedsyn.toml").unlink(missing_ok=True)
        assert init("--epsilon", 3, "--strategy", "fedavg")[0] == 0
        return (tmp_path / "fedsyn.toml").read_text()

    assert written("negative", *["positive"] * 9) == written("positive", *["negative"] * 9)


def test_public_examples_go_into_the_prompt_and_private_rows_do_not(init, tmp_path):
    (tmp_path / "public.csv").write_text('text\n"A ""fine""\nfilm."\nNot {mine}.\n')
    assert "prompts none" in init("--examples", "public.csv")[2]
    assert "which is public" in init("--examples", "train.csv", "--strategy", "fedstg")[2]
    assert init("--examples", "public.csv", "--strategy", "fedstg", *ABOUT)[0] == 0
    prompt = tomllib.loads((tmp_path / "fedsyn.toml").read_text())["prompt"]
    assert (
        prompt["examples"] == ['A "fine" film.', "Not {mine}."] and "film reviews" in prompt["lead"]
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--strategy", "fedrige"], "Did you mean 'fedridge'"),
        (["--strategy", "tan"], "for images"),
        (["--epsilon", "0"], "above 0"),
        (["--epsilon", "nan"], "above 0"),
        (["--test", "gone.csv"], "gone.csv"),
    ],
)
def test_a_bad_option_writes_nothing(init, tmp_path, options, cause):
    status, _, error = init(*options)
    assert status == 2 and cause in error and not (tmp_path / "fedsyn.toml").exists()


@pytest.mark.parametrize("privacy", [[], ["--epsilon", 8]], ids=["plain", "private"])
@pytest.mark.parametrize("problem", ["multi-label", "regression"])
def test_check_shows_each_kind_of_problem(init, fedsyn, tmp_path, problem, privacy):
    for file in (tmp_path / "train.csv", tmp_path / "test.csv"):
        texts = [row.partition(",")[0] for row in file.read_text().splitlines()[1:]]
        cells = cycle(["a", "b", "a#b", "b#a"] if problem == "multi-label" else [0, 0.3, 0.6, 0.9])
        file.write_text("\n".join(["text,label", *(f"{text},{next(cells)}" for text in texts)]))
    assert init("--test", "test.csv", *privacy)[0] == 0
    facts = json.loads(fedsyn("check", "fedsyn.toml", "--json")[1])
    words, clients = fedsyn("check", "fedsyn.toml")[1], facts["clients"]
    assert (facts["problem"], facts["train_rows"]) == (problem, 400) and problem in words
    assert facts["coverage"][0]["lost"] == 0 and "Coverage  " in words
    if problem == "regression":
        assert sum(c["mean"] * c["examples"] for c in clients) == pytest.approx(400 * 0.45)
    else:
        assert sum(c["labels"]["a"] for c in clients) == 300
