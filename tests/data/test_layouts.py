"""Files as other tools write them: encodings, fixed layouts, splits, and sizes."""

import gzip
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from PIL import Image

from fedsyn import InputError
from fedsyn.config.load import load_config
from fedsyn.config.schema import DataConfig
from fedsyn.data import limits, readers
from fedsyn.data.images.tasks import has_images
from fedsyn.data.readers import has_own_test, read_held_out, read_parts, read_table
from fedsyn.data.tasks import load_task, read_text_task

RUSSIAN = ["Посылка пришла на неделю позже", "Не могу войти в личный кабинет", "Счёт выставлен"]  # noqa: RUF001
ROWS = {
    split: [{"text": f"{split} text {i}", "label": "ab"[i % 2]} for i in range(count)]
    for split, count in (("train", 6), ("dev", 4), ("test", 2))
}


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    path.write_bytes(text.encode(encoding))
    return path


def as_csv(texts):
    return "text,label\n" + "".join(f"{text},{'ab'[i % 2]}\n" for i, text in enumerate(texts))


def texts_of(examples):
    return [text for (text,) in examples.texts]


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", RUSSIAN),
        ("koi8-r", RUSSIAN),
        ("utf-16-le", RUSSIAN),
        ("gbk", ["我的包裹还没有送到", "这个月的账单多收了钱", "我无法登录自己的账号"]),
        ("shift_jis", ["荷物がまだ届いていません", "今月の請求が高すぎます"]),
        ("iso2022_jp", ["荷物がまだ届いていません", "今月の請求が高すぎます"]),
    ],
)
def test_an_encoding_is_detected(tmp_path, encoding, texts):
    assert (
        read_table(write(tmp_path / "a.csv", as_csv(texts), encoding), []).column("text") == texts
    )


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
def test_letters_that_come_late_decide_the_encoding(tmp_path, encoding):
    path = write(tmp_path / "a.csv", as_csv(["plain " * 200] * 500 + RUSSIAN), encoding)
    table = read_table(path, ["text"])
    assert (table.encoding, table.column("text")[-3:]) == (encoding, RUSSIAN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1251"])
def test_a_test_file_is_unicode_or_in_the_declared_encoding(tmp_path, encoding):
    train = write(tmp_path / "a.csv", as_csv(RUSSIAN), "cp1251")
    test = write(tmp_path / "b.csv", as_csv(RUSSIAN), encoding)
    task = read_text_task(DataConfig(train=train, test=test, encoding="windows-1251"), None)
    assert texts_of(task.train) == texts_of(task.test) == RUSSIAN


def test_a_declared_encoding_is_obeyed_and_a_private_run_needs_one(tmp_path):
    path = write(tmp_path / "a.csv", as_csv(RUSSIAN), "cp1251")
    assert read_table(path, [], "latin-1").rows[0][0] == RUSSIAN[0].encode("cp1251").decode("l1")
    with pytest.raises(InputError, match="not a text encoding"):
        read_table(path, [], "base64")
    with pytest.raises(InputError, match='encoding = "cp1251"'):
        read_text_task(DataConfig(train=path), None, private=True)
    task = read_text_task(DataConfig(train=path, encoding="cp1251"), None, private=True)
    assert texts_of(task.train) == RUSSIAN


def studio(*annotations):
    results = (
        [{"from_name": "topic", "type": next(iter(own)), "value": own}] for own in annotations
    )
    return {"id": 1, "data": {"text": "hi"}, "annotations": [{"result": own} for own in results]}


A, B, SPAN = {"choices": ["a"]}, {"choices": ["b", "a"]}, {"start": 0, "end": 2, "labels": ["X"]}
MINIMAL = {"text": "hi", "annotator": 1, "annotation_id": 2, "lead_time": 3.5}


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        (
            "a.train",
            "__label__a one, two\n\n__label__a __label__b three\nfour __label__b\n",
            {"text": ["one, two", "three", "four"], "label": ["a", '["a", "b"]', "b"]},
        ),
        ("a.csv", "'text','label'\n'it''s, so','a'\n", {"text": ["it's, so"], "label": ["a"]}),
        ("a.csv", "text,label\n'so, so',a\nfine,b\n", {"text": ["so, so", "fine"]}),
        (
            "a.csv",
            "text,label\n'tis,a\n'so',b\nit's,a\nx,b\n",
            {"text": ["'tis", "'so'", "it's", "x"]},
        ),
        ("a.csv", "k,v,,\na,all fine,,\nb,one, two,3\n", {"v": ["all fine", "one, two,3"]}),
        ("a.csv", '"Your\ncomment",label\nfine,a\n', {"Your\ncomment": ["fine"]}),
        ("a.jsonl", '{"a": {"b": "x"}}\n{"c": [1]}\n', {"a.b": ["x", ""], "c": ["", "[1]"]}),
        ("a.jsonl", '{"text": "hi", "label": ["a"], "Comments": []}', {"label": ['["a"]']}),
        (
            "a.json",
            [studio(A), studio(B), studio(), studio(A, B), studio(B, A, A)],
            {"data.text": ["hi"] * 5, "choices": ["a", '["a", "b"]', "", "", "a"]},
        ),
        ("a.json", [studio({"rating": 4})], {"rating": ["4"]}),
        (
            "a.json",
            [MINIMAL | {"topic": B, "stars": [{"rating": 4}]}, MINIMAL | {"topic": "a"}],
            {"topic": ['["a", "b"]', "a"], "stars": ["4", ""]},
        ),
    ],
)
def test_a_layout_gives_plain_columns(tmp_path, name, content, columns):
    for wanted in ([], list(columns)):
        table = read_table(write(tmp_path / name, content), wanted)
        assert {column: table.column(column) for column in columns} == columns


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Rome NNP B-LOC\nfell VBD O\n\nIt PRP O\nrose VBD O\n"),
        ("a.tsv", "Rain\tNOUN\nfell\tVERB\n.\tPUNCT\n\n" * 3),
        ("a.conllu", "# text = Go on\n1\tGo" + "\t_" * 8 + "\n2\ton" + "\t_" * 8 + "\n\n"),
        ("a.csv", "word,tag\nRome,B-LOC\nfell,O\n"),
        ("a.json", [{"tokens": ["Rome", "fell"], "ner_tags": [1, 0]}]),
        ("a.json", [{"text": "Rome fell", "label": [[0, 4, "LOC"]]}]),
        ("a.json", [{"text": "Rome", "entities": [{"start_offset": 0, "end_offset": 4}]}]),
        ("a.json", [studio(SPAN)]),
        ("a.json", [MINIMAL | {"label": [SPAN]}]),
    ],
)
def test_tags_of_words_are_refused(tmp_path, name, content):
    with pytest.raises(InputError, match="does not label texts"):
        read_table(write(tmp_path / name, content), [])


def test_tags_beside_a_label_are_no_obstacle(tmp_path):
    rows = [{"text": "to Rome", "tokens": ["to", "Rome"], "slots": ["O", "B-TO"], "intent": "go"}]
    assert read_table(write(tmp_path / "a.json", rows), []).column("intent") == ["go"]


@pytest.mark.parametrize("layout", ["json", "files", "shards", "classes"])
def test_a_source_brings_its_own_splits(tmp_path, layout):
    source = write(tmp_path / "a.json", ROWS) if layout == "json" else tmp_path
    for split, rows in ROWS.items():
        if layout == "files":
            write(tmp_path / f"reviews_{split}.csv", as_csv(row["text"] for row in rows))
        for place, row in enumerate(rows):
            if layout == "shards":
                write(tmp_path / "data" / f"{split}-0{place}-of-06.jsonl", json.dumps(row))
            if layout == "classes":
                write(tmp_path / split / row["label"] / f"{place}.txt", row["text"] + "\n")
    task = load_task(DataConfig(train=source), seed=0)
    tuned = load_task(DataConfig.model_validate({"train": source, "score-on": "validation"}), 0)
    for split, own in (("train", tuned.train), ("test", task.test), ("dev", tuned.test)):
        labels = [task.label_names[label] for label in own.labels]
        assert sorted(zip(texts_of(own), labels, strict=True)) == [
            (row["text"], row["label"]) for row in ROWS[split]
        ]
    assert has_own_test(source) and len(read_held_out(source, []).rows) == 2


def test_the_validation_split_stands_in_for_an_unlabelled_test_split(tmp_path):
    path = write(tmp_path / "a.json", ROWS | {"test": [{"text": "hidden", "label": -1}]})
    assert texts_of(load_task(DataConfig(train=path), 0).test) == [r["text"] for r in ROWS["dev"]]


def test_folders_of_texts_are_told_from_folders_of_images(tmp_path):
    write(tmp_path / "a" / "1.txt", "café")
    write(tmp_path / "a" / "2.txt", "naïve", "utf-16")
    write(tmp_path / "b" / "1.txt", ". ".join(RUSSIAN), "cp1251")
    write(tmp_path / "b" / ".DS_Store", "\0")
    assert read_table(tmp_path, []).column("text") == ["café", "naïve", ". ".join(RUSSIAN)]
    assert not has_images(DataConfig(train=tmp_path))
    for name in ("a/1.png", "a/2.png", "b/1.png"):
        Image.new("L", (8, 8)).save(tmp_path / name)
    assert has_images(DataConfig(train=tmp_path))


def test_a_saved_data_set_keeps_its_splits_and_the_names_within_lists(tmp_path):
    import datasets

    labels = datasets.List(datasets.ClassLabel(names=["x", "y"]))
    features = datasets.Features(text=datasets.Value("string"), labels=labels)
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "labels": [[0, 1], []]}, features)
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "a.parquet")
    for path in (tmp_path / "saved", tmp_path / "a.parquet"):
        table = read_table(path, [])
        assert (table.rows, table.class_names) == (
            [["a", "[0, 1]"], ["b", "[]"]],
            {"labels": ["x", "y"]},
        )
    assert read_held_out(tmp_path / "saved", []).rows == [["b", "[]"]]


def test_only_a_prefix_makes_a_name_the_hubs(tmp_path):
    with pytest.raises(InputError, match=r"There is no file .* hf:owner/name"):
        read_table(tmp_path / "owner" / "name", [])
    config = load_config(write(tmp_path / "a.toml", '[data]\ntrain = "hf:owner/name:subset"'))
    assert config.data.train == Path("hf:owner/name:subset")


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet"])
def test_parts_are_the_whole_and_have_no_row_limit(tmp_path, monkeypatch, name):
    rows = ROWS["train"]
    write(tmp_path / "a.csv", content := as_csv(row["text"] for row in rows))
    write(tmp_path / "a.tsv", content.replace(",", "\t"))
    write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", 4)
    monkeypatch.setattr(limits, "MAX_ROWS", 5)
    monkeypatch.setattr(readers, "PART_ROWS", 4)
    parts = [part.column("text") for part in read_parts(tmp_path / name, ["text"])]
    assert parts == [[row["text"] for row in own] for own in (rows[:4], rows[4:])]
    with pytest.raises(InputError, match="over 5 rows"):
        read_table(tmp_path / name, ["text"])


def test_small_files_that_unpack_to_much_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 2**20)
    shared = pyarrow.DictionaryArray.from_arrays([0] * 100, ["a" * 20_000])
    pyarrow.parquet.write_table(pyarrow.table({"text": shared}), tmp_path / "a.parquet")
    write(tmp_path / "a.jsonl", "\n".join(json.dumps({f"k{i}": 1}) for i in range(3000)))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text,label\n" + b"a,b\n" * 2**19))
    book = openpyxl.Workbook()
    for _ in range(100):
        book.active.append(["a" * 20_000, "b"])
    book.save(tmp_path / "a.xlsx")
    for name in ("a.parquet", "a.jsonl", "a.csv.gz", "a.xlsx"):
        with pytest.raises(InputError, match=r"1 MiB of text|2,000 columns"):
            read_table(tmp_path / name, [])


@pytest.mark.parametrize(
    "content", ["a = " + "[" * 5000, "a." * 5000 + "a = 1"], ids=["list", "key"]
)
def test_a_config_that_nests_without_end_is_refused(tmp_path, content):
    with pytest.raises(InputError, match="too deeply"):
        load_config(write(tmp_path / "a.toml", content))
