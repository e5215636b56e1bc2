import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import InputError
from fedsyn.config.schema import DataConfig, PartitionConfig
from fedsyn.data.partition import partition_units
from fedsyn.data.tasks import load_task
from fedsyn.data.units import units_of


def write(path, persons):
    with path.open("w", newline="") as file:
        rows = [(f"row {row}", "ab"[row % 3 % 2], person) for row, person in enumerate(persons)]
        csv.writer(file).writerows([("text", "label", "Patient"), *rows])
    return path


@given(st.lists(st.integers(0, 25), min_size=10, max_size=90), st.integers(0, 9), st.booleans())
def test_no_split_limit_or_partition_separates_a_persons_rows(tmp_path_factory, extra, seed, iid):
    persons = [*range(12), *extra]
    data = DataConfig(train=write(tmp_path_factory.mktemp("d") / "t.csv", persons), limit=60)
    task = load_task(data, seed, "patient")
    partitioned = partition_units(
        task.train, 3, PartitionConfig(kind="iid" if iid else "dirichlet"), seed
    )

    assert sorted(np.concatenate(partitioned)) == list(range(len(task.train)))
    for part in (task.test, *map(task.train.take, partitioned)):
        owners = [persons[int(text.split()[1])] for (text,) in part.texts]
        assert all(owners.count(owner) == persons.count(owner) for owner in owners)
        assert [len({owners[row] for row in unit}) for unit in units_of(part)] == [1] * len(
            set(owners)
        )


def test_one_person_in_several_spellings_is_one_unit(tmp_path):
    train = write(tmp_path / "train.csv", ["P 1", "p  1 ", "7", "7.0", "007", "70"])
    task = load_task(DataConfig(train=train, test=write(tmp_path / "t.csv", ["x"])), 0, "patient")
    assert sorted(unit.tolist() for unit in units_of(task.train)) == [[0, 1], [2, 3, 4], [5]]


@pytest.mark.parametrize(
    ("train", "test", "column", "message"),
    [
        (["a", "", "b"], ["c"], "patient", "line 3: 'patient' is empty"),
        (["a", "b", "b"], ["B"], "patient", r"1 person\(s\) have rows both"),
        (["a", "b", "b"], ["c"], "patients", "Did you mean 'Patient'"),
    ],
)
def test_persons_who_could_not_be_protected_are_refused(tmp_path, train, test, column, message):
    data = DataConfig(train=write(tmp_path / "a.csv", train), test=write(tmp_path / "b.csv", test))
    with pytest.raises(InputError, match=message):
        load_task(data, 0, column)
