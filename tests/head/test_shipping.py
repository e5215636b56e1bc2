"""A run's model outside the run: its card, its files, new rows, and as another run's start."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from sklearn.metrics import confusion_matrix

import fedsyn as api
from fedsyn import InputError
from fedsyn.models.classifier import Classifier
from tests import toy

WITHOUT_FEDSYN = """
import json, sys
sys.modules["fedsyn"] = None
for code, texts in json.load(sys.stdin):
    texts = [text if isinstance(text, str) else tuple(text) for text in texts]
    exec(code.replace("texts = ", f"texts = {texts}  # "), found := {})
    print(json.dumps([found["predictions"], found["probabilities"].tolist()]))
"""


@pytest.mark.slow
def test_the_cards_lines_predict_the_same_without_fedsyn(
    ridge, ridge_run, run_locally, toy_run, one_model, test_rows, tmp_path
):
    texts = [row["text"] for row in test_rows[:20]] + ["the film is " * 60 + "good"]
    pairs = [(row["text"], row["second"]) for row in test_rows[:20]]
    short = [one_model, "rounds=1", "clients.steps=3", "strategy.name=central"]
    cases = [
        (ridge_run, texts),
        (ridge("privacy.epsilon=8", 'data.text=["text", "second"]'), pairs),
        (run_locally(*short, "clients.head=ridge", "clients.tuning=lora"), texts),
        (run_locally(*short, "clients.tuning=prefix", 'data.text=["text", "second"]'), pairs),
        (toy_run, texts),
    ]
    jobs = []
    for run, own in cases:
        (code,) = re.findall(r"```python\n(.*?)```", (run.model() / "README.md").read_text(), re.S)
        jobs.append((code.replace('"model"', repr(str(run.model()))), own))
    command = [sys.executable, "-c", WITHOUT_FEDSYN]
    done = subprocess.run(
        command, input=json.dumps(jobs), text=True, capture_output=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    for (run, own), line in zip(cases, done.stdout.splitlines(), strict=True):
        result, (predictions, probabilities) = api.open_run(run.path), json.loads(line)
        expected = [list(shares.values()) for shares in result.probabilities(own)]
        torch.testing.assert_close(probabilities, expected, atol=1e-4, rtol=0)
        assert predictions == result.predict(own)


def test_the_card_gives_data_scores_and_epsilon(ridge, ridge_run):
    card, result = (ridge_run.model() / "README.md").read_text(), ridge_run.read_result()
    assert "`train.csv`, 400 training rows" in card and "no guarantee" in card
    assert f"| accuracy | {result['accuracy']:.3f} |" in card and "training alone" in card
    private = (ridge("privacy.epsilon=2").model() / "README.md").read_text()
    assert re.search(r"ε = (1\.99\d|2\.000) at δ = 1e-05, per example", private)
    assert "400" not in private.partition("- Data")[2].partition("\n")[0]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_a_models_files_follow_the_umask(ridge, run_locally, umask, mode):
    before = os.umask(umask)
    try:
        runs = ridge(), run_locally("rounds=1", "clients.steps=1", "generator.texts-per-round=8")
    finally:
        os.umask(before)
    files = [file for run in runs for file in run.path.rglob("*") if file.is_file()]
    assert {file.stat().st_mode & 0o777 for file in files} == {mode}


def test_evaluate_scores_new_rows_by_their_predictions(
    fedsyn, toy_run, toy_config, test_rows, tmp_path
):
    same = json.loads(fedsyn("evaluate", toy_run.path, toy_config.parent / "test.csv", "--json")[1])
    for key in ("accuracy", "auroc", "calibration_error"):
        assert same[key] == pytest.approx(toy_run.read_result()[key], abs=1e-6)

    true = [
        toy.opposite(row["label"]) if n % 7 == 0 else row["label"]
        for n, row in enumerate(test_rows)
    ]
    lines = [f"{row['text']};{y.upper()}" for row, y in zip(test_rows, true, strict=True)]
    (tmp_path / "new.csv").write_text("\n".join(["Review;Verdict", *lines, ";positive"]))
    options = [
        "evaluate",
        toy_run.path,
        "new.csv",
        "--text",
        "review",
        "--label",
        "verdict",
        "--client",
        2,
    ]
    facts, predicted = (
        json.loads(fedsyn(*options, "--json")[1]),
        api.open_run(toy_run.path).predict([row["text"] for row in test_rows], 2),
    )
    assert facts["confusion"] == confusion_matrix(true, predicted).tolist()
    (tn, fp), (fn, tp) = facts["confusion"]
    assert facts["macro_f1"] == pytest.approx(tp / (2 * tp + fp + fn) + tn / (2 * tn + fp + fn))
    assert "On 200 rows" in (shown := fedsyn(*options)[1]) and "skipped 1 row" in shown

    (tmp_path / "other.csv").write_text("text,label\nthe film,neutral\n")
    status, _, error = fedsyn("evaluate", toy_run.path, "other.csv")
    assert status == 2 and "line 2: the label 'neutral'" in error


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "gpt2"])
def test_a_saved_head_is_matched_by_label_name(classifier_folder, cpu, tmp_path, family):
    def logits(name, labels, seed):
        model = Classifier.pretrained(str(name), labels, 16, cpu, seed)
        return model, model.logits(model.tokenize([("the film is good",), ("dull",)]))

    model, saved = logits(classifier_folder(family), ["a", "b", "c"], seed=0)
    model.save(tmp_path / "model")
    torch.testing.assert_close(
        logits(tmp_path / "model", ["C", "a", "b"], 1)[1], saved[:, [2, 0, 1]]
    )
    wider = logits(tmp_path / "model", ["b", "new", "a", "c"], 1)[1]
    torch.testing.assert_close(wider[:, [0, 2, 3]], saved[:, [1, 0, 2]])
    assert not torch.allclose(logits(tmp_path / "model", ["x", "y", "z"], 1)[1], saved)


@pytest.mark.parametrize("earlier", ["toy_run", "ridge_run"])
def test_a_run_from_a_saved_model_keeps_its_score_in_any_label_order(run_locally, request, earlier):
    first = request.getfixturevalue(earlier)
    settings = ["strategy.name=central", f"clients.models={first.model()}", "rounds=1"]
    settings += ["clients.steps=1", "clients.learning-rate=1e-9"]
    second = run_locally(*settings, 'data.labels=["positive", "negative"]').read_result()
    assert second["accuracy"] == first.read_result()["accuracy"] > 0.9


def test_a_closed_form_head_cannot_take_on_a_new_label(run_locally, ridge_run):
    settings = ["strategy.name=central", f"clients.models={ridge_run.model()}"]
    with pytest.raises(InputError, match=r"does not know the label\(s\) mixed"):
        run_locally(*settings, 'data.labels=["positive", "negative", "mixed"]')
