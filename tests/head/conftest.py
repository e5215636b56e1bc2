import csv

import pytest

from tests import toy
from tests.sites import LABELS


@pytest.fixture(scope="session")
def ridge(run_locally):
    return lambda *more, **where: run_locally("strategy.name=fedridge", LABELS, *more, **where)


@pytest.fixture(scope="session")
def ridge_run(ridge):
    return ridge("evaluation.alone=true", "tracking.report=true")


@pytest.fixture(scope="session")
def test_rows(toy_config):
    with (toy_config.parent / "test.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="session")
def one_model(classifier_folder):
    return f"clients.models={classifier_folder('bert')}"


@pytest.fixture(scope="session")
def noisy_labels(tmp_path_factory):
    """Overrides for rows of which one in five has the wrong label."""
    folder, overrides = tmp_path_factory.mktemp("noisy"), []
    for name, seed in (("train", 1), ("test", 2)):
        right = toy.write_reviews(folder / "right.csv", 2400, seed).read_text()
        wrong = toy.write_reviews(folder / "wrong.csv", 600, seed + 2, flipped=True).read_text()
        (folder / f"{name}.csv").write_text(right + wrong.partition("\n")[2])
        overrides.append(f"data.{name}={folder / name}.csv")
    return overrides
