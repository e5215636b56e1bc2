"""What users read after a multi-label or a regression run."""

import csv
import json
import shutil

import numpy as np
import pytest
from sklearn import metrics

import fedsyn as api
from fedsyn.config.load import load_table
from fedsyn.report.export import Report
from fedsyn.report.texts import GeneratedTexts
from fedsyn.runs.folder import RunFolder
from fedsyn.studies.space import read_sweep
from tests.problems import toy_files
from tests.problems.toy_files import TAGS

TEST_ROWS = toy_files.rows(100, seed=2)
TEXTS = [row["text"] for row in TEST_ROWS]
METRICS = {"multi-label": "micro_f1", "regression": "r2"}
both = pytest.mark.parametrize("problem", METRICS)


def test_fedavg_learns_several_labels(run_of):
    run = run_of("multi-label")
    result = api.open_run(run.path)
    true = np.array([[tag in row["tags"] for tag in TAGS] for row in TEST_ROWS])
    predicted = np.array([[tag in own for tag in TAGS] for own in result.predict(TEXTS)])
    assert result.score == pytest.approx(metrics.f1_score(true, predicted, average="micro"))
    assert result.score > 0.9 > 0.8 > result.record["commonest_labels"]["micro_f1"]
    matrices = metrics.multilabel_confusion_matrix(true, predicted)
    assert run.read_outcomes() == [[tp, fp, fn] for (_, fp), (fn, tp) in matrices]
    log = run.log.read_text()
    assert f"global micro-F1 {result.score:.3f}" in log and "commonest labels" in log


def test_fedavg_learns_values_in_the_thousands(run_of):
    run = run_of("regression")
    result = api.open_run(run.path)
    true, predicted = [row["price"] for row in TEST_ROWS], result.predict(TEXTS)
    assert result.score == pytest.approx(metrics.r2_score(true, predicted), abs=1e-5)
    assert result.score > 0.9 and result.accuracy is None and 150 < result.scores["rmse"] < 900
    np.testing.assert_allclose(run.read_values(), np.column_stack([true, predicted]), rtol=1e-5)
    assert "mean value" in run.log.read_text() and "accuracy" not in run.log.read_text()
    with pytest.raises(api.InputError, match="no probabilities"):
        result.probabilities(TEXTS)


@both
def test_evaluate_reads_a_file_as_the_run_read_its_own(fedsyn, run_of, tmp_path, problem):
    run, metric = run_of(problem), METRICS[problem]
    toy_files.write(tmp_path / "new.csv", [*TEST_ROWS, {"text": "bad", "tags": "?", "price": "?"}])
    site = RunFolder(shutil.copytree(run.path, tmp_path / "site"))
    result, data = site.read_result(), site.read_config().data
    result["data"]["reading"] = data.model_dump(include={"label", "label_separator", "unlabelled"})
    site.write_result(result)
    (site.path / "config.toml").unlink()
    for folder in (run, site):
        facts = json.loads(fedsyn("evaluate", folder.path, "new.csv", "--json")[1])
        assert (facts["rows"], facts[metric]) == (100, pytest.approx(result[metric], abs=1e-5))
    shown = fedsyn("evaluate", run.path, "new.csv")[1]
    assert "of always" in shown and "skipped 1 row" in shown
    assert ("precision" in shown.split("of always")[1]) == (problem == "multi-label")


def test_evaluate_follows_a_sites_own_numbering_of_the_labels(fedsyn, run_of, tmp_path):
    site, order = RunFolder(shutil.copytree(run_of("multi-label").path, tmp_path / "s")), TAGS[::-1]
    (site.path / "config.toml").unlink()
    result = site.read_result()
    result["data"]["reading"] = {"label": "tags", "labels": order}
    site.write_result(result)
    rows = [r | {"tags": [n for n, y in enumerate(order) if y in r["tags"]]} for r in TEST_ROWS]
    toy_files.write(tmp_path / "new.csv", rows)
    facts = json.loads(fedsyn("evaluate", site.path, "new.csv", "--json")[1])
    assert facts["outcomes"] == site.read_outcomes()


def test_evaluate_takes_a_column_for_each_label_in_any_order(fedsyn, run_of, tmp_path):
    run = run_of("multi-label")
    rows = [{"text": r["text"]} | {tag: int(tag in r["tags"]) for tag in TAGS} for r in TEST_ROWS]
    toy_files.write(tmp_path / "new.csv", rows)
    options = [word for tag in reversed(TAGS) for word in ("--label", tag)]
    facts = json.loads(fedsyn("evaluate", run.path, "new.csv", *options, "--json")[1])
    assert facts["outcomes"] == run.read_outcomes()


@both
def test_a_report_ranks_by_the_main_metric(run_of, problem):
    run = run_of(problem)
    report, score = Report([run.path]), run.read_result()[METRICS[problem]]
    ((title, (cells,)),) = report.verdict.blocks
    assert title.startswith(("micro-F1", "R²")) and cells[2] == f"{score:.3f}"
    names = [chart.name for chart in report.charts]
    assert ("predicted-against-true" in names) == (problem == "regression")
    assert ("label-mix" in names) == (problem == "multi-label")


def test_a_negative_r2_reaches_the_tables(run_of, tmp_path):
    run = RunFolder(shutil.copytree(run_of("regression").path, tmp_path / "run"))
    run.write_result(run.read_result() | {"r2": -1.5})
    verdict = Report([run.path]).verdict
    assert "$-$1.500" in verdict.latex() and "R$^2$" in verdict.latex()
    assert "| −1.500 |" in verdict.markdown([])


@both
def test_a_sweep_is_scored_by_the_main_metric(config_for, problem):
    table = load_table(str(config_for(problem)), ["sweep.space.clients.epochs=[1, 2]"])
    assert read_sweep(table)[0].metric == METRICS[problem]
    with pytest.raises(api.InputError, match=r"has no auroc; set sweep\.metric"):
        read_sweep(table | {"sweep": table["sweep"] | {"metric": "auroc"}})


def test_sample_texts_lose_their_escape_characters_and_nothing_else(tmp_path):
    folder, kept = RunFolder(tmp_path), "می\u200cشود\n你\u3000好"
    folder.add_texts([{"round": 1, "label": "a", "text": f"\x1b[31m{kept}\x07\x9b\u202e"}])
    assert GeneratedTexts.of(folder).samples[0]["text"] == f" [31m{kept}   "


@pytest.mark.full
@both
def test_compare_and_batch_show_the_main_metric(fedsyn, config_for, tmp_path, problem):
    config, metric = config_for(problem), METRICS[problem]
    options = ["--strategies", "fedavg,local", "--seeds", 1, "--jobs", 1]
    status, out, _ = fedsyn("compare", config, "clients.epochs=1", *options, "--out", "out")
    assert status == 0 and f": {metric} " in out
    with (tmp_path / "out/summary.csv").open() as file:
        assert all(row[f"{metric}_mean"] for row in csv.DictReader(file))
    section = "Each label" if problem == "multi-label" else "Predicted against true"
    assert section in (tmp_path / "out/report.html").read_text()
    options = ["clients.epochs=1", "strategy.name=central", "--engine", "local", "--out", "all"]
    out = fedsyn("batch", config.parent, *options)[1]
    score = RunFolder(tmp_path / "all/toy").read_result()[metric]
    assert f"{score:.3f}" in out.splitlines()[-1] and metric in out.splitlines()[-3]
    assert fedsyn("report", "all")[0] == 0
    assert metric in next(iter(json.loads((tmp_path / "all/curves.json").read_text()).values()))
