"""A user's own file, from `init` to predictions."""

import csv
import json
import random
import tomllib

import pytest
from sklearn.metrics import confusion_matrix

import fedsyn as api
from fedsyn.generation.prompts import Prompts
from fedsyn.models.building import saved_classifier
from tests import toy


def tickets(count=120):
    rng = random.Random(0)
    labels = rng.choices(list(toy.WORDS), k=count)
    sites = rng.choices(["North", "south ", "South", "East"], k=count)
    return [[n, sites[n], toy.sentence(y, rng), y] for n, y in enumerate(labels)]


def write(path, rows, header=("Id", "Hospital", "Message", "Mood")):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([*filter(None, [header]), *rows])
    return path


@pytest.mark.parametrize(
    ("header", "columns"),
    [(("Id", "Hospital", "Message", "Mood"), ("Message", "Mood")), (None, ("#3", "#4"))],
)
def test_init_finds_the_columns_and_quotes_no_row(fedsyn, tmp_path, header, columns):
    rows = tickets()
    write(tmp_path / "a.csv", rows, header)
    label = [] if header else ["--label", "#4"]  # without names, two columns could be it
    about = ["--strategy", "fedstg-plus", "--about", 'notes on "films" {here}\n']
    status, out, _ = fedsyn("init", "a.csv", *label, *about)
    written = (tmp_path / "fedsyn.toml").read_text()
    config = api.load_config("fedsyn.toml")
    assert status == 0 and f"Text      {columns[0]!r}" in out and "Rows      120" in out
    assert (*config.data.text, config.data.label) == columns
    assert config.data.labels == ["negative", "positive"]
    chat = Prompts.of(config.prompt, config.data.labels, 1).longest()
    assert 'notes on "films" {here}, on the subject of negative' in chat.user
    assert not any(row[2] in written + out for row in rows)
    assert fedsyn("init", "a.csv")[0] == 2 and (tmp_path / "fedsyn.toml").read_text() == written


def test_init_takes_pairs_and_weighs_rare_labels(fedsyn, tmp_path):
    rows = [[f"a b {n}", f"c d {n}", int(n < 4)] for n in range(60)]
    write(tmp_path / "a.csv", [["Export"], [], ["question1", "question2", "same"], *rows], None)
    assert "The labels are numbers" in fedsyn("init", "a.csv", "--strategy", "fedmd")[1]
    config = tomllib.loads((tmp_path / "fedsyn.toml").read_text())
    assert (config["data"]["text"], config["data"]["label"]) == (["question1", "question2"], "same")
    assert config["clients"]["class-weights"] == "balanced"


def table(header, row, count=12):
    labels = ("spam", "ham")
    return "\n".join([*header, *(row.format(n=n, y=labels[n % 2], k=n % 3) for n in range(count))])


@pytest.mark.parametrize(
    ("content", "outcome"),
    [
        (table([], "a private note {n},class_{y}"), ("#1", "#2")),
        (table([], '"a private note {n}\na, b, c\nd, e, f",{y}'), ("#1", "#2")),
        (table(["a private first note,once"], "a private note {n},{y}"), "starts with a header"),
        (table(["text,spam"], "a private note {n},{y}"), ("text", "spam")),
        (table(["0,1"], "a private note {n},{k}"), ("0", "1")),
        (
            table(["Exported by,a private name", "text,label"], "a private {n},{y}"),
            ("text", "label"),
        ),
        (table(["when,text,y"], "on the morning of day {n},private {n},{y}"), ("text", "y")),
        (
            table(["patient,note,finding"], "private {y},a private note {n},d{k}"),
            ("note", "finding"),
        ),
        (table(["a,note,b"], "private {y},a private note {n},d{k}"), "name one with --label"),
    ],
)
def test_init_guesses_right_or_asks_and_gives_no_row_away(fedsyn, tmp_path, content, outcome):
    (tmp_path / "a.csv").write_text(content)
    status, out, err = fedsyn("init", "a.csv")
    if isinstance(outcome, str):
        assert status == 2 and outcome in err and "private" not in err
    else:
        data = api.load_config("fedsyn.toml").data
        assert (*data.text, data.label) == outcome and "Rows      12:" in out
        assert "private" not in out + (tmp_path / "fedsyn.toml").read_text()


def test_preview_writes_for_each_label_and_needs_no_file(fedsyn, toy_config, tmp_path):
    gone = ["data.train=gone.csv", "data.test=gone-too.csv"]
    assert "data.labels" in fedsyn("preview", toy_config, *gone)[2]
    status, out, _ = fedsyn(
        "preview", toy_config, *gone, 'data.labels=["negative", "positive"]', "--texts", 40
    )
    assert status == 0 and not list(tmp_path.iterdir())
    for label, section in zip(toy.WORDS, out.split("\n\n"), strict=True):
        heading, *texts = section.splitlines()
        assert heading.startswith(f"{label}: write {label}")
        assert sum(any(word in text for word in toy.WORDS[label]) for text in texts) > 20


def test_a_column_names_the_clients(fedsyn, toy_config, run_locally, tmp_path):
    rows = tickets()
    file = write(tmp_path / "a.csv", rows, ("id", "site", "text", "label"))
    overrides = [f"data.train={file}", "partition.column=Site", "strategy.name=local", "rounds=1"]
    facts = json.loads(fedsyn("check", toy_config, *overrides, "--json")[1])
    assert [client["holder"] for client in facts["clients"]] == ["east", "north", "south"]
    expected = [
        [row[0] for row in rows if row[1].strip().lower() == site]
        for site in ("east", "north", "south")
    ]
    assert run_locally(*overrides).read_partition()[0] == expected

    write(file, [[n % 7, *row[1:]] for n, row in enumerate(rows)], ("id", "site", "text", "label"))
    overrides += ["privacy.epsilon=inf"]
    assert "pay ε at each" in fedsyn("check", toy_config, *overrides, "privacy.unit-column=id")[2]


def test_long_texts_are_counted_and_can_keep_their_tail(
    fedsyn, toy_config, run_locally, tmp_path, cpu
):
    rows = [
        [f"{'the film is ' * 4 * (n % 4 == 0)}{row[2]}", row[3]] for n, row in enumerate(tickets())
    ]
    file = write(tmp_path / "a.csv", rows, ("text", "label"))
    overrides = [f"data.train={file}", "data.max-length=12", "strategy.name=central", "rounds=1"]
    whole, cut = (
        json.loads(fedsyn("check", toy_config, *overrides, f"data.keep={keep}", "--json")[1])
        for keep in ("all", "head")
    )
    assert (whole["share_cut"], whole["share_in_windows"]) == (0, 0.25)
    assert (cut["share_cut"], cut["share_in_windows"]) == (0.25, 0)
    assert "25.0% of texts are over" in fedsyn("check", toy_config, *overrides)[1]

    model = saved_classifier(run_locally(*overrides, "data.keep=head-and-tail").model(), cpu)
    long, ends = "the film is very dull " + "and " * 9, "the film is very dull "
    kept, expected = (model.tokenize([(t + "the plot is very good",)]) for t in (long, ends))
    assert kept.columns["input_ids"].tolist() == expected.columns["input_ids"].tolist()


@pytest.mark.parametrize("strategy", ["central", "fedavg"])
def test_python_runs_and_its_scores_are_those_of_its_predictions(toy_config, tmp_path, strategy):
    overrides = [f"strategy.name={strategy}", "rounds=1", "clients.steps=6", "tracking.report=true"]
    overrides += [f"clients.models={api.load_config(toy_config).server.model}"]
    result = api.run(toy_config, overrides, out=tmp_path / "run")
    with (toy_config.parent / "test.csv").open() as file:
        texts, true = zip(*((r["text"], r["label"]) for r in csv.DictReader(file)), strict=True)
    predicted, shares = result.predict(texts), [p["positive"] for p in result.probabilities(texts)]

    assert result == api.open_run(tmp_path / "run") and result.epsilon is None
    positives, negatives = (
        [p for p, y in zip(shares, true, strict=True) if y == label]
        for label in ("positive", "negative")
    )
    wins = [(p > n) + (p == n) / 2 for p in positives for n in negatives]
    assert result.scores["auroc"] == pytest.approx(sum(wins) / len(wins), abs=1e-3)
    lines = (result.folder / "confusion.csv").read_text().splitlines()[1:]
    counts = [[int(cell) for cell in line.split(",")[1:]] for line in lines]
    assert counts == confusion_matrix(true, predicted).tolist()
    (tn, fp), (fn, tp) = counts
    macro_f1 = tp / (2 * tp + fp + fn) + tn / (2 * tn + fp + fn)
    assert result.scores["macro_f1"] == pytest.approx(macro_f1)
    assert "Taken for positive" in (result.folder / "report.html").read_text()
    with pytest.raises(api.InputError, match="a list of strings"):
        result.predict("one text")


def test_another_metric_drives_the_report(fedsyn, toy_run, tmp_path):
    status, out, _ = fedsyn("report", toy_run.path, "--metric", "auprc", "--out", "out")
    with (tmp_path / "out" / "summary.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert status == 0 and out.startswith("AUPRC") and "accuracy_mean" not in row
    assert float(row["auprc_mean"]) == toy_run.read_result()["auprc"]
