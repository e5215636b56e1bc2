import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import InputError
from fedsyn.config.schema import DataConfig
from fedsyn.data import builtin
from fedsyn.data.examples import Examples
from fedsyn.data.splits import stratified_split
from fedsyn.data.tasks import load_task


@pytest.fixture
def own_task(tmp_path):
    def load(train_labels, test_labels=None, header="text,label", **config):
        for name, values in (("train", train_labels), ("test", test_labels or train_labels)):
            lines = [f"{name} {row},{label}" for row, label in enumerate(values)]
            (tmp_path / f"{name}.csv").write_text("\n".join([header, *lines]))
        files = {"train": tmp_path / "train.csv", "test": tmp_path / "test.csv"}
        return load_task(DataConfig(**files | config), seed=0)

    return load


@pytest.fixture
def mnli_folder(tmp_path):
    """MNLI as the hub lays it out, with 9, 6 and 3 rows."""
    (tmp_path / "mnli").mkdir()
    sizes = {"train": 9, "validation_matched": 6, "validation_mismatched": 3}
    for split, size in sizes.items():
        columns = {
            "premise": [split] * size,
            "hypothesis": ["h"] * size,
            "label": [0, 1, 2] * (size // 3),
        }
        datasets.Dataset.from_dict(columns).to_parquet(tmp_path / "mnli" / f"{split}.parquet")
    files = "".join(f"  - {{split: {split}, path: mnli/{split}.parquet}}\n" for split in sizes)
    (tmp_path / "README.md").write_text(
        f"---\nconfigs:\n- config_name: mnli\n  data_files:\n{files}---\n"
    )
    return tmp_path


@pytest.mark.parametrize("source", ["hub", "folder"])
def test_a_builtin_task_comes_from_the_hub_or_a_folder(mnli_folder, monkeypatch, source):
    monkeypatch.delenv("FEDSYN_DATA_DIR", raising=False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", mnli_folder / "cache")
    if source == "hub":
        monkeypatch.setattr(builtin, "GLUE", str(mnli_folder))
    else:
        monkeypatch.setenv("FEDSYN_DATA_DIR", str(mnli_folder))

    task = load_task(DataConfig(name="mnli"), seed=0)

    assert task.label_names == ["entailment", "neutral", "contradiction"]
    assert task.train.labels.tolist() == [0, 1, 2] * 3
    assert task.test.texts == [("validation_matched", "h")] * 6
    assert task.tests["_mismatched"].texts == [("validation_mismatched", "h")] * 3


def test_an_unreachable_hub_points_to_the_data_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("FEDSYN_DATA_DIR", raising=False)
    monkeypatch.setattr(builtin, "GLUE", str(tmp_path))
    with pytest.raises(InputError, match=r"FEDSYN_DATA_DIR to a folder with sst2/train\.parquet"):
        load_task(DataConfig(name="sst2"), seed=0)


def test_the_demo_data_is_the_8530_rotten_tomatoes_sentences():
    task = load_task(DataConfig(name="rotten-tomatoes"), seed=0)
    assert np.bincount(task.train.labels).tolist() == [3839, 3839]
    assert np.bincount(task.test.labels).tolist() == [426, 426]
    assert not set(task.train.texts) & set(task.test.texts)


@pytest.mark.parametrize(
    ("values", "declared", "names", "ids"),
    [
        (["Spam", "ham", "spam ", "spam"], None, ["ham", "spam"], [1, 0, 1, 1]),
        (["10", "2.0", "2", "-1"], None, ["-1", "2", "10"], [2, 1, 1, 0]),
        (["caf\u00e9", "cafe\u0301", "bar"], None, ["bar", "caf\u00e9"], [1, 1, 0]),
        (["1", "0"], ["ham", "spam"], ["ham", "spam"], [1, 0]),
        (["b", "b"], ["c", "b", "a"], ["c", "b", "a"], [1, 1]),
        (["1", "2"], [1, 2], ["1", "2"], [0, 1]),
    ],
)
def test_labels_get_the_same_ids_however_they_are_spelt(own_task, values, declared, names, ids):
    task = own_task(values, labels=declared)
    assert (task.label_names, task.train.labels.tolist()) == (names, ids)


def test_a_file_keeps_the_builtin_task_only_if_it_has_its_labels(own_task):
    def builtin_for(labels):
        return own_task(labels, header="sentence,label", name="sst2").builtin

    assert builtin_for(["0", "1"]) == builtin_for(["Positive", "negative"]) == "sst2"
    assert builtin_for(["ham", "spam"]) is None
    assert own_task(["0", "1"], name="rotten-tomatoes").builtin is None


def test_a_parquet_files_own_label_names_decide_what_its_numbers_mean(tmp_path, monkeypatch):
    rows = datasets.Dataset.from_dict({"sentence": ["fine", "poor"], "label": [0, 1]})
    for split in ("train", "validation"):
        named = rows.cast_column("label", datasets.ClassLabel(names=["positive", "negative"]))
        named.to_parquet(tmp_path / "sst2" / f"{split}.parquet")
    monkeypatch.setenv("FEDSYN_DATA_DIR", str(tmp_path))
    task = load_task(DataConfig(name="sst2"), seed=0)
    assert [task.label_names[label] for label in task.test.labels] == ["positive", "negative"]


def test_incomplete_rows_are_skipped_and_counted(own_task):
    task = own_task(["a", "", "b"], ["a"])
    assert task.train.texts == [("train 0",), ("train 2",)]
    assert "skipped 1 row(s) without a text or a label, at line 3" in task.notes[0]


def test_labels_that_cannot_work_are_refused(own_task):
    with pytest.raises(InputError, match=r"test\.csv, line 3: the label 'c' is not among"):
        own_task(["a", "b"], ["a", "c"])
    with pytest.raises(InputError, match=r"both the labels 'a' and 'a\.'"):
        own_task(["a", "b", "a."])
    with pytest.raises(InputError, match="the label '1' is not among"):
        own_task(["fraud", "legit"], ["1", "0"])
    with pytest.raises(InputError, match="1 distinct label"):
        own_task(["a", "A"])
    with pytest.raises(InputError, match="1001 distinct label"):
        own_task(range(1001))


def test_limits_take_a_random_subset_of_a_sorted_file(own_task):
    task = own_task(["a"] * 100 + ["b"] * 100, limit=50, test_limit=20)
    assert (len(set(task.train.texts)), len(task.test)) == (50, 20)
    assert 15 <= task.train.labels.sum() <= 35


@given(
    st.lists(st.integers(2, 60), min_size=1, max_size=5), st.floats(0.05, 0.95), st.integers(0, 99)
)
def test_a_split_keeps_every_row_and_every_class(sizes, fraction, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    examples = Examples([(str(row),) for row in range(len(labels))], labels)
    train, test = stratified_split(examples, fraction, seed)
    assert sorted(train.texts + test.texts) == sorted(examples.texts)
    assert set(train.labels) == set(test.labels) == set(labels)
    assert np.all(abs(np.bincount(test.labels) - fraction * np.array(sizes)) <= 1)
