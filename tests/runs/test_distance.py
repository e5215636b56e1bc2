import csv

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm

from fedsyn import InputError, load_config
from fedsyn.report.export import write_report
from fedsyn.runs.distance import distances, frechet_distance, published_texts
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.planning import make_plan
from fedsyn.utils.spreadsheets import write_csv


def closed_form(means, covariances):
    root = sqrtm(covariances[0] @ covariances[1]).real
    return np.square(means[0] - means[1]).sum() + np.trace(sum(covariances) - 2 * root)


def test_large_samples_of_two_gaussians_give_the_closed_form():
    random = np.random.default_rng(0)
    means, roots = random.normal(size=(2, 4)), random.normal(size=(2, 4, 4))
    samples = means[:, None] + random.normal(size=(2, 50_000, 4)) @ roots
    expected = closed_form(means, roots.mT @ roots)
    assert frechet_distance(*samples) == pytest.approx(expected, rel=0.02)
    of_moments = closed_form(samples.mean(1), [np.cov(own.T) for own in samples])
    assert frechet_distance(*samples) == pytest.approx(of_moments)


def test_it_is_exact_with_fewer_rows_than_dimensions():
    sample = np.random.default_rng(0).normal(size=(10, 50))
    centred = sample - sample.mean(0)
    assert frechet_distance(sample, sample[::-1]) == pytest.approx(0, abs=1e-9)
    assert frechet_distance(centred, 3 * centred + 1) == pytest.approx(
        50 + 2**2 * np.trace(np.cov(sample.T))
    )


def points(count, shift=0.0):
    """Stand-ins for texts, which are their own embeddings, and sorted as a file's rows may be."""
    drawn = np.random.default_rng(count).normal(size=(count, 32))
    return list(map(tuple, drawn[drawn[:, 0].argsort()] + shift))


@pytest.mark.parametrize(
    ("synthetic", "real", "size"), [(3000, 1500, 500), (100, 1500, 100), (3000, 201, 100)]
)
def test_texts_like_the_real_ones_score_as_those_do_whatever_their_number(synthetic, real, size):
    alike = distances(points(synthetic), points(real), torch.tensor, seed=0)
    assert alike["sample_size"] == size
    assert alike["frechet_distance"] == pytest.approx(alike["frechet_distance_real"], rel=0.2)
    # Opposite shifts cancel the sampling error of the means, and leave the shift's squared length.
    shifted = [distances(points(synthetic, s), points(real), torch.tensor, seed=0) for s in (1, -1)]
    mean = np.mean([own["frechet_distance"] for own in shifted])
    assert mean - alike["frechet_distance"] == pytest.approx(32)


def test_a_handful_of_rows_gets_no_distance():
    assert distances(points(500), points(30), torch.tensor, seed=0) is None


def test_the_texts_are_measured_as_they_were_generated(tmp_path):
    texts = [("=1+1", "- a list"), ("'tis so", 'one, "two"'), ("'", "-5")]
    write_csv(tmp_path / "synthetic.csv", [{"a": a, "b": b, "label": "x"} for a, b in texts])
    assert published_texts(RunFolder(tmp_path), 2) == texts


def test_the_baselines_distance_is_in_its_result_and_its_report(run_locally, toy_run, tmp_path):
    run = run_locally("strategy.name=zero-shot", "rounds=1", "generator.texts-per-round=64")
    result = run.read_result()
    measured = result["synthetic_set"]
    assert measured["texts"] == measured["sample_size"] == result["texts"]["kept"]
    assert measured["embedder"] == result["global_model"]
    assert "synthetic_set" not in toy_run.read_result()

    write_report([run.path], tmp_path)
    with (tmp_path / "summary.csv").open(encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    for key in ("frechet_distance", "frechet_distance_real"):
        assert float(row[f"{key}_mean"]) == measured[key] > 0
        assert f"<td>{measured[key]:.3f}</td>" in (tmp_path / "report.html").read_text()


def test_an_embedder_that_cannot_be_opened_is_refused_before_the_run(toy_config, tmp_path):
    with pytest.raises(InputError, match="Cannot open the model"):
        make_plan(load_config(toy_config, [f"evaluation.embedder={tmp_path}"]))
