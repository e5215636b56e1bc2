"""The closed-form head, and distillation, for several labels and for real values."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeCV

import fedsyn
from fedsyn.client import holder
from fedsyn.head.ridge import PENALTIES, Sums
from fedsyn.privacy.sums import bounded_products
from fedsyn.problems import MultiLabel
from fedsyn.runs.planning import make_plan
from tests.head.test_private_head import deviations, epsilon_by_dp_accounting  # noqa: F401
from tests.problems.toy_files import TAGS, rows

RIDGE = "strategy.name=fedridge"
PUBLIC = {"multi-label": f"data.labels={TAGS}", "regression": "data.range=[0.0, 10000.0]"}
MOODS = "negative", "positive", "negative very"  # what the toy generator is asked for each tag
BOTH = pytest.mark.parametrize("problem", PUBLIC)


@pytest.mark.parametrize("is_real", [False, True])
def test_the_penalty_is_as_good_as_the_best_by_leave_one_out(is_real):
    torch.manual_seed(0)
    features = torch.nn.functional.normalize(torch.randn(500, 40))
    scores = features @ torch.randn(40, 3) + 2 * torch.randn(500, 3)
    targets = scores[:, :1] / 9 - 0.3 if is_real else (scores > -0.5).float()
    search = RidgeCV(PENALTIES, store_cv_results=True).fit(features.double(), targets.double())
    errors = search.cv_results_.reshape(500, -1, len(PENALTIES)).sum(1).mean(0)
    found = Sums.unpacked(Sums.of([(features, targets)], is_real).packed()).best()
    assert found.error == pytest.approx(errors.min(), rel=0.02)
    fitted = features.double() @ found.weight.T
    np.testing.assert_allclose(found.deviation, fitted.std(0, correction=0), rtol=1e-4)


@BOTH
def test_the_head_is_the_same_at_any_label_skew(run_of, problem):
    skewed = "partition.kind=dirichlet", "partition.alpha=0.3", "evaluation.alone=true"
    runs = [fedsyn.open_run(run_of(problem, RIDGE, *own).path) for own in ((), skewed)]
    assert runs[0].score == pytest.approx(runs[1].score, abs=1e-3) and runs[0].score > 0.95
    alone = [client[f"{runs[1].metric}_alone"] for client in runs[1].record["clients"]]
    assert 0.3 < max(alone) <= runs[1].score + 0.01


@pytest.fixture
def moves(monkeypatch):
    """How far each private sum moves without its first row."""
    moves = []

    def with_and_without(factors, embeddings, labels, units, bound):
        whole = bounded_products(factors, embeddings, labels, units, bound)
        rest = bounded_products(factors, embeddings[1:], labels[1:], units[1:], bound)
        moves.append((whole - rest).norm().item())
        return whole

    monkeypatch.setattr(holder, "bounded_products", with_and_without)
    return moves


def test_no_row_moves_a_one_shot_sum_by_more_than_the_bound(run_locally, config_for, moves):
    settings = RIDGE, "strategy.fedridge.one-shot=true", PUBLIC["multi-label"], "clients.count=1"
    private = "data.public-test=true", "privacy.noise-multiplier=1"
    run_locally(*settings, *private, config=config_for("multi-label"))
    assert 0.5 < max(moves) <= 1 + 1e-6


@BOTH
def test_a_private_head_keeps_its_bound_and_its_epsilon(
    run_locally,
    config_for,
    moves,
    deviations,  # noqa: F811
    problem,
):
    noise = "privacy.noise-multiplier=0.5", "privacy.delta=1e-5"
    settings = RIDGE, PUBLIC[problem], "clients.count=1", "data.public-test=true", *noise
    result = fedsyn.open_run(run_locally(*settings, config=config_for(problem)).path)
    assert len(moves) == 7 and 0.9 < max(moves) <= 1 + 1e-6
    assert result.epsilon == pytest.approx(epsilon_by_dp_accounting(deviations), rel=1e-3)
    assert result.score > {"multi-label": 0.85, "regression": 0.8}[problem]


def test_distillation_is_the_divergence_of_each_labels_bernoulli_distribution():
    torch.manual_seed(0)
    student, teacher = torch.randn(2, 6, 4)
    both = (torch.distributions.Bernoulli(logits=own) for own in (teacher, student))
    expected = torch.distributions.kl_divergence(*both).sum(1).mean().item()
    assert MultiLabel().divergence(student, teacher).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("problem", "setting", "words"),
    [
        ("multi-label", "strategy.name=fedstg", "cannot serve a multi-label"),
        ("regression", "strategy.name=fedstg-plus", "cannot serve a regression"),
        ("regression", "strategy.name=fedmd", "needs data.public"),
        ("multi-label", "clients.class-weights=balanced", "need a single-label task"),
        ("regression", "privacy.epsilon=8", "data.range"),
    ],
)
def test_what_cannot_serve_a_problem_says_so_first(config_for, problem, setting, words):
    with pytest.raises(fedsyn.InputError, match=words):
        make_plan(fedsyn.load_config(config_for(problem), [setting]))


@pytest.mark.full
@pytest.mark.parametrize("head", ["random", "ridge"])
def test_heterogeneous_clients_teach_several_labels_through_logits(
    run_of, classifier_folder, generator_folder, head
):
    models = [classifier_folder(family) for family in ("bert", "distilbert")]
    own = "strategy.fedstg-plus"
    run = run_of(
        "multi-label",
        *("strategy.name=fedstg-plus", "rounds=1", f"server.head={head}", "clients.epochs=25"),
        *(f"clients.models={models}", "server.learning-rate=3e-3", f"{own}.final-splices=2000"),
        *(f"generator.model={generator_folder}", "generator.texts-per-round=64", f"{own}.passes=4"),
        *("generator.max-new-tokens=12", "prompt.system=''", "prompt.user=write {label} film"),
        *("prompt.openings=['']", "prompt.attributes={}"),
        *(f'prompt.labels."{tag}"={word}' for tag, word in zip(TAGS, MOODS, strict=True)),
    )
    result = run.read_result()
    assert result["micro_f1"] > 0.9 and min(c["micro_f1"] for c in result["clients"]) > 0.9


@pytest.mark.full
@BOTH
def test_feddf_distils_on_public_texts(run_of, tmp_path, problem):
    (tmp_path / "public.csv").write_text("\n".join(["text", *(r["text"] for r in rows(200, 5))]))
    settings = "strategy.name=feddf", f"data.public={tmp_path / 'public.csv'}"
    assert fedsyn.open_run(run_of(problem, *settings).path).score > 0.9


@pytest.mark.full
def test_a_saved_regression_model_goes_on_where_it_stopped(run_of):
    first = run_of("regression")
    again = f"clients.models={first.model()}", "clients.learning-rate=1e-9", "clients.epochs=1"
    expected = pytest.approx(first.read_result()["rmse"], rel=1e-3)
    assert run_of("regression", *again).read_result()["rmse"] == expected
