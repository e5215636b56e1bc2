"""Label cells under a config that a user wrote, and partitions of all three kinds of problem."""

import csv
import random

import numpy as np
import pytest

from fedsyn import InputError
from fedsyn.config.schema import DataConfig, PartitionConfig
from fedsyn.config.validate import validate
from fedsyn.data.hashing import hashed_partition
from fedsyn.data.partition import partition_units
from fedsyn.data.spelling import listed_in, number_in
from fedsyn.data.tasks import read_text_task

MULTI, REGRESSION = {"problem": "multi-label"}, {"problem": "regression"}
JOINED = MULTI | {"label-separator": "#"}


@pytest.fixture
def read(tmp_path):
    def call(cells, config, first=0):
        rows = [
            [f"row {n}", *c] if type(c) is tuple else [f"row {n}", c] for n, c in enumerate(cells)
        ]
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["text", *config.get("label", ["label"])], *rows[first:]])
        return read_text_task(
            validate(DataConfig, {"train": tmp_path / "a.csv"} | config, ""), None
        )

    return call


@pytest.mark.parametrize(
    ("cells", "config", "expected"),
    [
        (["a#b", "B # a#a", "b", ""], JOINED, [[1, 1], [1, 1], [0, 1], [0, 0]]),
        (["a", "", "b", "-", "a#-"], JOINED | {"unlabelled": ["", "-"]}, [[1, 0], [0, 1], [1, 0]]),
        (['["a"]', "[]", "", '["b", null]', "a"], MULTI, [[1, 0], [0, 0], [0, 1], [1, 0]]),
        (["C#", "a#b"], JOINED | {"labels": ["a", "b", "C#"]}, [[0, 0, 1], [1, 1, 0]]),
        (["[2]", "[0, 1]"], MULTI | {"labels": ["x", "y", "z"]}, [[0, 0, 1], [1, 1, 0]]),
        (["[1, 0]", "[0, 0]"], MULTI | {"labels": ["x", "y"]}, [[1, 0], [0, 0]]),
        (["[1, 0]", "[1]"], JOINED | {"labels": ["x", "y"]}, [[1, 1], [0, 1]]),
        (
            [("1", ""), ("", ""), ("0", "0"), ("-1", "1")],
            MULTI | {"label": ["a", "b"], "unlabelled": ["", -1]},
            [[1, 0], [0, 0]],
        ),
        (["2,5", "-1e2", "[0.5]", "", "?"], REGRESSION | {"unlabelled": ["?"]}, [2.5, -100, 0.5]),
    ],
)
def test_cells_become_targets(read, cells, config, expected):
    assert read(cells, config).train.labels.tolist() == expected


@pytest.mark.parametrize(
    ("cells", "config", "fix"),
    [
        (["a", "b", "a#b"], {}, 'data.label-separator = "#"'),
        (["a", "b", "a#b"], MULTI, 'data.label-separator = "#"'),
        (["a", "b", "a;b"], JOINED, 'data.label-separator = ";"'),
        (["3", "7", "3,7"], {}, 'data.label-separator = ","'),
        (["a", "a#b"], {"labels": ["a", "b"]}, "data.label-separator"),
        (['["a"]', '["a", "b"]'], {}, 'data.problem = "multi-label"'),
        (["0.25", "0.5", "0.71"], {}, 'data.problem = "regression"'),
        (["a", "b", "-"], {}, 'data.unlabelled = ["-"]'),
        (['{"a": 1}', '[{"b": 1}]'], MULTI, "nested data"),
        (["[1, 0]", "[0, 1]"], MULTI, "Name the two in data.labels"),
        (["[1]", "[0, 1]"], MULTI | {"labels": ["x", "y"]}, "data.label-separator"),
        (["1.5", "3,500"], REGRESSION, "line 3: '3,500' is not a number"),
        ([("1", "2")], MULTI | {"label": ["a", "b"]}, "line 2: 'b' is '2'"),
    ],
)
def test_cells_that_would_become_wrong_classes_are_refused_with_the_fix(read, cells, config, fix):
    with pytest.raises(InputError) as error:
        read(cells, config)
    assert fix in str(error.value)


def test_cells_that_only_start_like_a_list_or_a_number_are_neither():
    assert listed_in("[" + "'a'  " * 5000 + "x]") is listed_in("[" + "1" * 5000 + "x]") is None
    assert [number_in(cell) for cell in ("nan", "inf", "1_0", "")] == [None] * 4


def several(rng):
    return "#".join(rng.sample("abcdef", rng.choice([0, 1, 1, 1, 2])))


PROBLEMS = {
    "multi-label": (several, JOINED | {"labels": list("abcdef")}),
    "regression": (lambda rng: rng.uniform(-1, 11), REGRESSION | {"range": [0.0, 10.0]}),
}


@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_small_alpha_skews_the_clients_targets(read, problem, is_private):
    (draw, config), rng = PROBLEMS[problem], random.Random(0)
    task = read([draw(rng) for _ in range(2000)], config)

    def skew(alpha):
        """The share of the targets' variance that lies between the clients."""
        settings, labels = PartitionConfig(alpha=alpha), task.train.labels.astype(float)
        if is_private:
            parts = hashed_partition(task.train, task.strata, 4, settings, seed=0)
        else:
            parts = partition_units(task.train, 4, settings, seed=0)
        gaps = (len(p) * np.sum((labels[p].mean(0) - labels.mean(0)) ** 2) for p in parts if len(p))
        return sum(gaps) / len(labels) / np.sum(labels.var(0))

    assert skew(0.05) > 0.15 and skew(1000.0) < 0.01


@pytest.mark.parametrize("problem", PROBLEMS)
def test_removing_a_private_row_changes_no_other_and_moves_none(read, problem):
    (draw, config), rng = PROBLEMS[problem], random.Random(1)
    cells = [{"regression": 1e6, "multi-label": "a#b#c#d#e#f"}[problem]]
    cells += [draw(rng) for _ in range(200)]

    def placed(task):
        rows = task.train
        parts = hashed_partition(rows, task.strata, 4, PartitionConfig(alpha=0.5), seed=0)
        return {rows.texts[r]: (c, rows.labels[r].tolist()) for c, p in enumerate(parts) for r in p}

    whole, without = placed(read(cells, config)), placed(read(cells, config, first=1))
    del whole["row 0",]
    assert whole == without and len({client for client, _ in whole.values()}) > 1
