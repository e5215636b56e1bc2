"""`fedsyn predict`, and the same answers from the card's code."""

import csv
import io
import json
import re
import subprocess
import sys

import numpy as np
import pytest

from fedsyn.runs import progress, saved
from fedsyn.utils.spreadsheets import as_text
from tests.problems import toy_files
from tests.problems.toy_files import TAGS

TEXTS = [row["text"] for row in toy_files.rows(20, seed=3)]
TEXTS.append("the plot is dull " * 60 + "the film is very good " * 30)
WITHOUT_FEDSYN = """
import json, sys
sys.modules["fedsyn"] = None
for code in json.load(sys.stdin):
    exec(code, found := {})
    shares = found["probabilities"].tolist() if "probabilities" in found else None
    print(json.dumps([found["predictions"], shares]))
"""


@pytest.fixture
def predicted(fedsyn, tmp_path):
    def call(run, texts, *options, encoding="utf-8"):
        records = [{"id": place, "text": text} for place, text in enumerate(texts)]
        file = toy_files.write(tmp_path / "new.csv", records, encoding)
        status, out, err = fedsyn("predict", run.path, file, *options)
        assert status == 0, err
        return list(csv.DictReader(io.StringIO(out))), err

    return call


def card_code(run):
    (code,) = re.findall(r"```python\n(.*?)```", (run.model() / "README.md").read_text(), re.S)
    code = code.replace('folder = "model"', f"folder = {str(run.model())!r}")
    return code.replace("\ntexts = ", f"\ntexts = {TEXTS}  # ")


def assert_same(rows, predictions, shares):
    cells = [json.loads(row["prediction"]) for row in rows]
    if shares is None:
        assert list(rows[0]) == ["id", "text", "prediction"]
        np.testing.assert_allclose(cells, predictions, rtol=1e-4)
    else:
        ours = [[float(row[f"probability_{tag}"]) for tag in TAGS] for row in rows]
        np.testing.assert_allclose(ours, shares, atol=1e-4)
        assert cells == predictions


@pytest.mark.parametrize("problem", ["multi-label", "regression"])
def test_the_cards_code_answers_as_predict_does(predicted, run_of, problem):
    exec(card_code(run := run_of(problem)), found := {})
    shares = found["probabilities"].tolist() if problem == "multi-label" else None
    assert_same(predicted(run, TEXTS)[0], found["predictions"], shares)


@pytest.mark.full
def test_every_kind_of_saved_model_answers_the_same_without_fedsyn(predicted, run_of, tmp_path):
    kinds = [(), ("clients.tuning=lora", "rounds=1"), ("strategy.name=fedridge",)]
    runs = [run_of(problem, *own) for problem in ("multi-label", "regression") for own in kinds]
    command, jobs = [sys.executable, "-c", WITHOUT_FEDSYN], json.dumps(list(map(card_code, runs)))
    done = subprocess.run(command, input=jobs, text=True, capture_output=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for run, line in zip(runs, done.stdout.splitlines(), strict=True):
        rows = predicted(run, TEXTS)[0]
        assert_same(rows, *json.loads(line))
        if run.read_result()["data"]["problem"] == "regression":
            assert np.mean([float(row["prediction"]) for row in rows]) > 1000


def test_small_batches_give_the_same_rows_with_progress(predicted, run_of, monkeypatch):
    run, texts = run_of("multi-label"), ["", "", "", *TEXTS[:6], "", "the plot is dull"]
    whole, quiet = predicted(run, texts)
    monkeypatch.setattr(saved, "BATCH_ROWS", 3)
    monkeypatch.setattr(progress, "PROGRESS_SECONDS", 0)
    rows, err = predicted(run, texts)
    assert [row["prediction"] for row in rows] == [row["prediction"] for row in whole]
    assert [row["prediction"] for row in rows[-2:]] == ["", "[]"]
    assert re.findall(r"Predicted (\d+) of 11", err) == ["3", "6", "9", "11"]
    assert "4 row(s) have no text" in quiet


def test_a_batch_is_bounded_in_characters():
    texts = [("a" * 150_000, "b" * 50_000)] * 7
    assert [len(texts[batch]) for batch in saved.batches_of(texts)] == [3, 3, 1]


def test_predict_takes_an_encoding(predicted, run_of):
    rows, _ = predicted(run_of("regression"), ["да"], "--encoding", "koi8-r", encoding="koi8-r")
    assert rows[0]["text"] == "да"


def test_predict_prints_nothing_before_it_fails(fedsyn, run_of, tmp_path):
    run, lines = run_of("regression"), [json.dumps({"text": "good"})] * 30_000
    (tmp_path / "late.jsonl").write_text("\n".join([*lines, "{broken"]))
    status, out, err = fedsyn("predict", run.path, "late.jsonl")
    assert (status, out) == (2, "") and "line 30001" in err.replace(",", "")
    (tmp_path / "other.csv").write_text("id,review\n1,good\n")
    status, out, err = fedsyn("predict", run.path, "other.csv")
    assert (status, out) == (2, "") and "--text" in err and "data.text" not in err


@pytest.mark.parametrize(
    "cell",
    [
        *("+44 20 7946 0958", "+1 (555) 010-9999", "+49 30/901820", "+1-202-555-0143 x12"),
        *("-5%", "+2.5 %", "-1,234.50", "-$20", "-3,5 €", "-4 °C", "-1e-3", "-.5", "-", "--"),
    ],
)
def test_a_plain_value_stays_as_it_is(cell):
    assert as_text(cell) == cell


@pytest.mark.parametrize(
    "cell",
    [
        *("=1+1", "=5", "+1+1", "-2+3", "-2*3", "@SUM(1)", "+SUM(A1)", "-A1", " =A1", "\t=A1"),
        *("-5%+A1", "+44 20 7946 0958+NOW()", "-5\n=A1", "+1234567!A1", "-1E1(2)"),
    ],
)
def test_a_formula_becomes_text(cell):
    assert as_text(cell) == f"'{cell}"
