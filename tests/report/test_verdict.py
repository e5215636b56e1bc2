import csv
import json
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import ttest_rel

from fedsyn.report.classes import Classes
from fedsyn.report.export import Report
from fedsyn.report.statistics import Difference
from fedsyn.report.tables import Verdict, pair_records, summary_records
from fedsyn.report.texts import distinct_pairs
from fedsyn.report.verdict import GLOBAL
from fedsyn.runs.comparison import Cell, write_cells

SCORES = st.integers(0, 872).map(lambda right: right / 872)


def private(unit, epsilon):
    terms = {"reproducible": False, "trusts_server": unit == "client", "sizes_disclosed": True}
    unlisted = {"clients": []} if unit == "client" else {}
    return {"epsilon": epsilon, "delta": 1e-5, "privacy_unit": unit, "privacy": terms} | unlisted


@given(st.lists(st.tuples(SCORES, SCORES), min_size=2, max_size=8))
def test_the_interval_is_that_of_scipys_paired_test(pairs):
    ours, theirs = zip(*pairs, strict=True)
    assume(stdev(a - b for a, b in pairs) > 1e-6)
    difference = Difference.of(dict(enumerate(ours)) | {99: 1.0}, dict(enumerate(theirs)))
    expected = ttest_rel(ours, theirs)
    assert difference.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert difference.within_noise == (expected.pvalue >= 0.05)


def test_pairing_finds_a_steady_gap_that_the_spread_would_hide(run_like, tmp_path):
    scores = {
        "fedstg": [0.6, 0.7, 0.8],
        "fedavg": [0.58, 0.679, 0.781],
        "fedprox": [0.7, 0.5, 0.75],
    }
    for name, by_seed in scores.items():
        for seed in (2, 0, 1) if name == "fedavg" else range(3):
            run_like(f"strategy.name={name}", f"seed={seed}", accuracy=by_seed[seed])
    (block,) = blocks = Report([tmp_path / "runs"]).blocks
    assert [(row.name, block.gap(GLOBAL, row)) for row in block.rows] == [
        ("fedstg", "best"),
        ("fedavg", "−0.020 [−0.022, −0.018]"),
        ("fedprox", "−0.050 [−0.423, +0.323] ≈"),
    ]
    for record in summary_records(blocks):
        assert record["accuracy_mean"] == pytest.approx(fmean(scores[record["strategy"]]))
        assert record["accuracy_std"] == pytest.approx(stdev(scores[record["strategy"]]))


def test_different_guarantees_and_different_problems_are_never_compared(run_like, tmp_path):
    run_like()
    run_like("strategy.name=feddf", "partition.alpha=0.1")
    run_like("strategy.name=fedavg", "privacy.epsilon=8", **private("example", 7.99))
    run_like("strategy.name=fedprox", "privacy.epsilon=8", **private("example", 7.98))
    run_like("strategy.name=fedadam", "privacy.epsilon=1", **private("example", 0.99))
    run_like("strategy.name=dp-fedavg", "privacy.epsilon=8", **private("client", 7.99))
    run_like(
        "strategy.name=dp-fedavg",
        "privacy.epsilon=8",
        "clients.count=99",
        **private("client", 7.99),
    )
    void = "privacy.epsilon=8", "privacy.reproducible=true"
    run_like("strategy.name=ffa-lora", *void, **private("example", 7.99))
    report = Report([tmp_path / "runs"])

    assert {(p["strategy"], p["minus"]) for p in pair_records(report.blocks)} == {
        ("fedavg", "fedprox")
    }
    epsilons = {r["strategy"]: r["epsilon"] for r in summary_records(report.blocks)}
    assert epsilons["ffa-lora"] is epsilons["fedstg"] is None and epsilons["fedavg"] == 7.99
    (chart,) = (chart for chart in report.charts if chart.name == "accuracy-by-epsilon")
    drawn = {panel.x_label.split()[2]: {s.label for s in panel.series} for panel in chart.panels}
    assert drawn == {"example": {"fedavg", "fedprox", "fedadam"}, "client": {"dp-fedavg"}}


def test_clients_without_a_global_model_and_pooled_rows_do_not_lead(run_like, toy_run, tmp_path):
    def scoring(accuracy):
        return [client | {"accuracy": accuracy} for client in toy_run.read_result()["clients"]]

    run_like(accuracy=0.6, clients=scoring(0.5))
    run_like("strategy.name=local", accuracy=0.9, clients=scoring(0.9), global_model=None)
    run_like("strategy.name=central", accuracy=0.95, clients=scoring(0.95), pooled=True)
    _, lines = Report([tmp_path / "runs"]).verdict.blocks[0]
    assert [[line[0], *line[2:6]] for line in lines] == [
        ["central (pooled)", "0.950", "+0.350 (one seed) ≈", "", ""],
        ["fedstg", "0.600", "best", "0.500", "−0.400 (one seed) ≈"],
        ["local", "", "", "0.900", "best"],
    ]


def test_only_runs_that_differ_in_nothing_but_the_seed_are_averaged(run_like, tmp_path):
    run_like("seed=0")
    run_like("seed=1", "clients.at-once=1", "strategy.fedprox.mu=1.0")
    run_like("seed=1")
    run_like("seed=2", status="failed", error="A power cut.")
    run_like("seed=3", "rounds=9")
    report = Report([tmp_path / "runs"])
    assert [(row.name, [r.seed for r in row.runs], len(row.unfinished)) for row in report.rows] == [
        ("fedstg (rounds = 2)", [0, 1], 1),
        ("fedstg (rounds = 9)", [3], 0),
    ]
    assert any("repeats of a seed" in note for note in report.notes)


def test_a_strategy_does_not_lead_by_failing_on_the_hard_seed(run_like, tmp_path):
    for seed, score in enumerate([0.82, 0.81, 0.70]):
        run_like(f"seed={seed}", accuracy=score)
        outcome = {"status": "failed", "error": ""} if seed == 2 else {"accuracy": score - 0.02}
        run_like(f"seed={seed}", "strategy.name=fedadam", **outcome)
    (block,) = Report([tmp_path / "runs"]).blocks
    assert block.leader(GLOBAL).name == "fedstg"


def test_a_strategys_own_settings_are_shown_and_unread_ones_split_no_row(run_like, tmp_path):
    no_generator = {"generator_backend": None}
    run_like()
    run_like("strategy.name=fedmd")
    run_like("strategy.name=fedavg", "rounds=20", **no_generator)
    run_like("strategy.name=fedavg", "rounds=20", "seed=1", "generator.top-k=1", **no_generator)
    report = Report([tmp_path / "runs"])
    assert len(report.rows) == 3
    assert [n for n in report.notes if "Unlike" in n] == [
        "Unlike the others, fedavg has rounds = 20."
    ]


def test_varying_a_strategys_own_key_gives_rows_that_are_ranked_together(run_like, tmp_path):
    key, shared = "strategy.fedprox.mu", run_like("strategy.name=fedavg")
    cells = []
    for mu in ("0.1", "1.0"):
        for run in (run_like("strategy.name=fedprox", f"{key}={mu}"), shared):
            cells.append(Cell(run.read_result()["strategy"], {key: mu}, 0, f"runs/{run.path.name}"))
    write_cells(tmp_path, cells)
    (block,) = Report([tmp_path]).blocks
    assert {row.name for row in block.rows} == {"fedprox (mu = 0.1)", "fedprox (mu = 1)", "fedavg"}


def test_a_runs_note_says_whom_it_concerns(run_like, tmp_path):
    for seed in range(2):
        run_like(f"seed={seed}", notes=["Of all."])
        run_like(f"seed={seed}", "strategy.name=fedavg", notes=["Of all.", "Of one."])
    assert Report([tmp_path / "runs"]).notes[-2:] == ["Of all.", "fedavg: Of one."]


def test_runs_on_a_file_that_has_changed_are_not_paired(run_like, tmp_path):
    run_like()
    other = run_like("strategy.name=fedavg")
    partition = json.loads((other.path / "partition.json").read_text())
    (other.path / "partition.json").write_text(json.dumps(partition | {"train_sha256": "0"}))
    assert not list(pair_records(Report([tmp_path / "runs"]).blocks))


def test_a_run_report_has_its_files_and_the_runs_own_figures(fedsyn, toy_run, tmp_path):
    assert fedsyn("report", toy_run.path, "--out", "out")[0] == 0
    result = toy_run.read_result()
    with (tmp_path / "out/summary.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert float(row["accuracy_mean"]) == result["accuracy"]
    assert float(row["client_accuracy_mean"]) == result["client_accuracy_mean"]
    assert float(row["worst_client_mean"]) == min(c["accuracy"] for c in result["clients"])
    assert (int(row["bytes_up"]), row["epsilon"], row["accuracy_std"]) == (
        result["bytes_up"],
        "",
        "",
    )
    for name in ("accuracy-by-round", "accuracy-by-bytes", "label-mix", "clients", "generator"):
        assert (tmp_path / f"out/figures/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / f"out/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    assert list(map(sum, toy_run.read_label_counts())) == [c["examples"] for c in result["clients"]]

    status, _, error = fedsyn("report", tmp_path / "out/figures")
    assert status == 2 and "no run folder" in error


def test_a_private_run_writes_a_page_without_its_label_mix(run_locally):
    private = ["privacy.epsilon=8", 'data.labels=["negative", "positive"]', "clients.count=2"]
    quick = ["strategy.name=local", "rounds=1", "clients.epochs=1", "clients.batch-size=128"]
    run = run_locally(*private, *quick, "tracking.report=true")
    page = (run.path / "report.html").read_text()
    assert "8.00 per example" in page and "Disclosed size" in page and "label mix" not in page


def test_tables_keep_names_as_text():
    verdict = Verdict(["Strategy"], [("a_b & 50%", [[r"<b>|[x](y) \input{z}"]])])
    assert r"| \<b\>\|[x]\(y) \\input{z} |" in verdict.markdown([])
    assert r"\emph{a\_b \& 50\%}" in verdict.latex()
    assert r"$<$b$>$$|${[}x{]}(y) \textbackslash{}input\{z\} \\" in verdict.latex()


def test_per_class_scores_are_blank_where_they_are_undefined():
    folder = SimpleNamespace(read_confusion=lambda: [[3, 0, 1, 0], [2, 0, 0, 0], [0] * 4, [0] * 4])
    run = SimpleNamespace(folder=folder, result={"data": {"labels": list("abcd")}})
    assert [line[:5] for line in Classes.of(run).lines] == [
        ["a", "4", "0.600", "0.750", "0.667"],
        ["b", "2", "", "0.000", "0.000"],
        ["c", "0", "0.000", "", "0.000"],
        ["d", "0", "", "", ""],
    ]


def test_diversity_counts_distinct_word_pairs():
    assert distinct_pairs(["a good film", "A good plot", "dull"]) == 3 / 4
