"""What `fedsyn init` makes of the layouts that people have, judged by reading its config back."""

import csv
import json
import tomllib
from collections import Counter

import numpy as np
import pytest

import fedsyn as api
from fedsyn.data.tasks import load_task
from fedsyn.onboarding import drafting, recipes
from fedsyn.onboarding.labelling import round_range
from fedsyn.onboarding.languages import Models

SETS = [["red"], ["blue"], ["green"], ["red", "blue"], ["green", "red"], ["blue", "green", "red"]]
IDS = {"red": "0", "blue": "1", "green": "2"}
COUNTS = {"red": 24, "blue": 18, "green": 18}
BY_ID = {IDS[name]: rows for name, rows in COUNTS.items()}


@pytest.fixture
def init(fedsyn, tmp_path):
    """Write the columns, with texts unless they hold some. Return the task, or the error."""

    def call(*options, times=6, **columns):
        columns = {name: list(cells) * times for name, cells in columns.items()}
        rows = len(next(iter(columns.values())))
        if not any(" is " in str(cells[0]) for cells in columns.values()):
            columns["text"] = [f"this is the note of day {n}" for n in range(rows)]
        with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
        (tmp_path / "fedsyn.toml").unlink(missing_ok=True)
        status, call.out, error = fedsyn("init", "a.csv", *options)
        if status:
            assert status == 2 and "data." not in error
            return error
        call.config = tomllib.loads((tmp_path / "fedsyn.toml").read_text(encoding="utf-8"))
        return load_task(api.load_config("fedsyn.toml").data, seed=0)

    return call


def counts(task):
    own = sum(rows.label_counts(len(task.label_names)) for rows in (task.train, task.test))
    return dict(zip(task.label_names, own.tolist(), strict=True))


def sentences(word, rows=12):
    return [f"the {word} of day {n} is here at last" for n in range(rows)]


@pytest.mark.parametrize(
    "spell",
    [
        *(separator.join for separator in ["#", ",", ", ", ";", "|", "||", "/", " + ", " ", "\n"]),
        "\uff0c".join,
        json.dumps,
        str,
        lambda own: str(tuple(own)),
        lambda own: str(np.array(own)),
        lambda own: f"{{{','.join(own)}}}",
    ],
)
def test_several_labels_in_a_cell(init, spell):
    task = init(tags=map(spell, SETS))
    assert (task.problem, counts(task)) == ("multi-label", COUNTS)
    assert "multi-label" in init.out and "Rows      36:" in init.out


@pytest.mark.parametrize(
    "spell",
    [
        lambda own: ",".join(map(IDS.get, own)),
        lambda own: " ".join(map(IDS.get, own)),
        lambda own: [int(IDS[name]) for name in own],
        lambda own: [int(name in own) for name in IDS],
        lambda own: np.array([float(name in own) for name in IDS]),
    ],
)
def test_numbered_labels_and_vectors(init, spell):
    task = init(labels=map(spell, SETS))
    assert (task.problem, counts(task)) == ("multi-label", BY_ID)


@pytest.mark.parametrize(
    ("cells", "problem", "expected"),
    [
        ([[1, 0], [0, 1], [1, 1], [1, 0], [0, 0]], "multi-label", {"0": 18, "1": 12}),
        ([[1, 0], [0, 1], [1, 0]], "single-label", {"0": 12, "1": 6}),
        ([[0], [1], [0, 1], [0]], "multi-label", {"0": 18, "1": 12}),
        ([["a"], ["b"], []], "single-label", {"a": 6, "b": 6}),
    ],
)
def test_short_lists_and_two_label_vectors(init, cells, problem, expected):
    task = init(label=map(json.dumps, cells))
    assert (task.problem, counts(task)) == (problem, expected)


@pytest.mark.parametrize(("yes", "no"), [(1, 0), ("TRUE", "FALSE"), ("x", ""), (1.0, 0.0)])
def test_a_column_for_each_label(init, yes, no):
    columns = {name: [yes if name in own else no for own in SETS] for name in IDS}
    task = init(id=range(6), **columns)
    assert (task.problem, counts(task)) == ("multi-label", COUNTS)
    assert counts(init("--label", "red", "--label", "blue", **columns)) == {"red": 24, "blue": 18}


def test_flags_beside_a_label_are_no_labels(init):
    flags = {"verified": [0, 1, 1], "reply": [1, 0, 1]}
    assert counts(init(label=[0, 1, 0], **flags)) == {"0": 12, "1": 6}
    assert "name one with --label" in init(mood=["a", "b", "c"], **flags)


@pytest.mark.parametrize(
    "names",
    [
        ["C", "C#", "C++", "F#"],
        ["World", "Sci/Tech", "Sports"],
        ["Food, drink", "Home, garden", "Food"],
        ["Sports", "Sports/Golf", "Sports/Tennis", "Arts/Film", "Arts"],
        ["a|b|c", "a|b|d", "a|e", "f|g"],
        ["food#good", "food#bad", "staff#good", "staff#bad"],
        ["very good", "good", "neutral", "bad", "very bad", "not bad"],
        ["{billing}", "[login]", "(other)"],
        ["1", "2", "3", "4", "5"],
        ["1", "1.5", "2", "2.5", "3"],
        ["1", "1,5", "2", "4,5", "4", "5"],
        ["-1", "0", "1"],
        ["-1", "1"],
        ["-2", "-1", "0", "1", "2"],
        ["+", "-", "0"],
        ["NA", "EU", "APAC"],
        ["none", "racism", "sexism"],
    ],
    ids=str,
)
def test_real_class_names_stay_as_they_are(init, names):
    task = init(label=names)
    assert (task.problem, counts(task)) == ("single-label", dict.fromkeys(names, 6))


def test_a_doubtful_separator_is_asked_about_and_either_answer_works(init):
    names = ["blue", "green", "blue/green"]
    assert '--label-separator "/"' in init(label=names)
    assert counts(init("--label-separator", "/", label=names)) == {"blue": 12, "green": 12}
    assert counts(init("--problem", "single-label", label=names)) == dict.fromkeys(names, 6)


def test_an_error_advises_options_that_work(init):
    assert "with --class" in init(label=["no", "no.", "yes"])
    options = ["--class", "no", "--class", "no.", "--class", "yes"]
    assert counts(init(*options, label=["no", "no.", "yes"])) == {"no": 6, "no.": 6, "yes": 6}


@pytest.mark.parametrize("marker", ["-", "?", "N/A", "NaN", "null", "-1"])
@pytest.mark.parametrize("names", [["a", "b", "c"], ["0", "1", "2"]])
def test_unlabelled_rows_are_skipped_and_counted(init, names, marker):
    assert counts(init(label=[*names, *names, marker])) == dict.fromkeys(names, 12)
    assert f"6 row(s) labelled {marker!r} are skipped" in init.out


@pytest.mark.parametrize("spell", [str, lambda value: str(value).replace(".", ",")])
def test_scores_are_a_regression_task(init, spell):
    values = [round(0.13 + 0.16 * n, 2) for n in range(30)]
    task = init("--strategy", "fedavg", times=1, grade=[*map(spell, values), "n/a"])
    assert sorted([*task.train.labels, *task.test.labels]) == values
    assert task.bounds == (0, 5) and "regression" in init.out
    assert "class-weights" not in init.config["clients"]
    assert "cannot serve" in init("--strategy", "fedstg-plus", times=1, label=values)


def test_labels_that_never_stand_alone(init):
    cells = [f"t{n}|t{n + step}|t{n + 9}" for n in range(12) for step in (1, 4)]
    assert counts(init(times=1, tags=cells)) == Counter("|".join(cells).split("|"))


def test_several_labels_without_a_header(fedsyn, tmp_path):
    cells = ["blue#red", *["#".join(own) for own in SETS] * 2]
    rows = map(",".join, zip(sentences("note", 13), cells, strict=True))
    (tmp_path / "a.csv").write_text("\n".join(rows))
    assert "Rows      13: blue 7, green 6, red 9" in fedsyn("init", "a.csv")[1]


def test_scores_on_a_coarse_scale(init):
    assert init(label=[0, 0.25, 0.5, 0.75, 1]).bounds == (0, 1)
    assert init(similarity=[1, 2.5, 4, 5]).bounds == (1, 5)


def test_whole_numbers_are_values_only_if_named_or_asked(init):
    assert init(times=1, price=range(100, 400, 7)).problem == "regression"
    assert "--problem regression" in init(times=1, label=range(100, 400, 7))
    assert init("--problem", "regression", stars=range(1, 6)).bounds == (1, 5)


def test_a_private_config_shows_neither_an_extreme_nor_a_marker(init):
    def written(*odd):
        init("--epsilon", 8, times=1, label=[*(20.5 + n / 2 for n in range(100)), *odd])
        return init.config

    assert written(98765.4, "?") == written(-3.5, 44.5)
    assert init.config["data"]["range"] == [20, 70] and "data.range is public" in init.out


@pytest.mark.parametrize(
    ("ends", "expected"),
    [([0.147, 0.865], [0, 1]), ([-0.03, 0.021], [-0.03, 0.03]), ([1234, 5200], [1000, 6000])],
)
def test_a_range_is_rounded_outwards(ends, expected):
    assert round_range(np.array(ends)) == expected


@pytest.mark.parametrize(
    ("names", "strategy"),
    [
        (["#1 String", "#2 String"], "fedavg"),
        (["text_a", "text_b"], "fedavg"),
        (["claim", "evidence"], "fedavg"),
        (["title", "body"], "fedridge"),
    ],
)
def test_both_texts_of_a_row_are_read(init, names, strategy):
    texts = dict(zip(names, [sentences("top"), sentences("longer part")], strict=True))
    task = init(times=1, Quality=[0, 1] * 6, **{"#1 ID": range(12)}, **texts)
    assert (task.text_columns, counts(task)) == (names, {"0": 6, "1": 6})
    assert init.config["strategy"]["name"] == strategy


@pytest.mark.parametrize(
    "other", [{"why": sentences("reason")}, {"title": [*sentences("a", 11), ""]}]
)
def test_a_text_that_is_not_read_is_named(init, other):
    task = init(times=1, text=sentences("note"), label=["a", "b"] * 6, **other)
    assert task.text_columns == ["text"] and f"{next(iter(other))!r} is not read" in init.out


def test_the_encoding_is_written_down(fedsyn, tmp_path):
    rows = [f"the caf\u00e9 of day {n},{'ab'[n % 2]}\u00e9" for n in range(20)]
    (tmp_path / "a.csv").write_bytes("\n".join(["text,label", *rows]).encode("cp850"))
    assert fedsyn("init", "a.csv", "--encoding", "cp850")[0] == 0
    data = api.load_config("fedsyn.toml").data
    assert (data.encoding, data.labels) == ("cp850", ["a\u00e9", "b\u00e9"])


@pytest.mark.parametrize(
    "strategy", ["fedridge", "fedavg", "fedstg-plus", "dp-synthetic-text", "federated-generator"]
)
def test_a_recipe_names_only_the_models_for_the_language(init, monkeypatch, strategy):
    models = Models("for/all", "for/all", "for/all", "They are in Thai.", ("Thai",))
    monkeypatch.setattr(drafting, "models_for", lambda texts: models)
    init("--strategy", strategy, label=["a", "b"])
    config = init.config
    named = [config.get(table, {}).get("model") for table in ("server", "generator")]
    assert set(filter(None, named + config["clients"].get("models", []))) == {"for/all"}
    assert config["data"]["max-length"] == recipes.WINDOW and models.note in init.out
    assert strategy != "fedstg-plus" or "in Thai" in config["prompt"]["user"]
