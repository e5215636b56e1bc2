import csv
import gzip
import io
import json
from datetime import datetime

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import InputError
from fedsyn.data import limits
from fedsyn.data.readers import read_table

WANTED = ["text", "label"]
ROWS = [("café, s'il vous plaît", "yes"), ("NA", "no"), ('a "quoted" word', "no")]
CLEAN = 'text,label\n"café, s\'il vous plaît",yes\nNA,no\n"a ""quoted"" word",no\n'


def rows_of(path):
    table = read_table(path, WANTED)
    return list(zip(*map(table.column, WANTED), strict=True))


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


cells = st.text(st.sampled_from('ab é😀,;|\t\n"\\'), min_size=1).map(str.strip).filter(bool)


@given(
    rows=st.lists(st.tuples(cells, st.sampled_from(["yes", "no"])), min_size=1, max_size=6),
    kind=st.sampled_from(["csv,", "csv;", "jsonl", "json", "xlsx", "parquet"]),
)
def test_any_table_survives_writing_and_reading(tmp_path_factory, rows, kind):
    path = tmp_path_factory.mktemp("table") / f"table.{kind.rstrip(',;')}"
    records = [dict(zip(WANTED, row, strict=True)) for row in rows]
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif kind == "xlsx":
        write_workbook(path, Rows=[WANTED, *rows])
    elif kind == "json":
        path.write_text(json.dumps(records, indent=2))
    elif kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        content = io.StringIO()
        csv.writer(content, delimiter=kind[-1]).writerows([WANTED, *rows])
        path.write_bytes(content.getvalue().encode())
    assert rows_of(path) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.csv", CLEAN.encode("utf-8-sig")),
        ("utf16.csv", CLEAN.encode("utf-16")),
        ("windows.csv", CLEAN.replace("\n", "\r\n").encode("cp1252")),
        ("padded.csv", CLEAN.replace("NA,", "NA\0,").encode()),
        ("old-mac.csv", CLEAN.replace("\n", "\r").encode()),
        ("ZIPPED.CSV.GZ", gzip.compress(CLEAN.encode(), mtime=0)),
        ("titled.csv", f"Export of May\n\n{CLEAN}".encode()),
        ("joined.csv", CLEAN.replace("NA,", "text,label\nNA,").encode()),
        ("blanks.csv", CLEAN.replace("NA,", "\n,\nNA,").encode()),
        ("headers.csv", CLEAN.replace("text,label", " Text , LABEL").encode()),
        ("trailing.csv", CLEAN.replace("\n", ",,\n").encode()),
        (
            "excel.tsv",
            CLEAN.replace(",l", "\tl").replace(",y", "\ty").replace(",n", "\tn").encode(),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them_give_the_clean_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert rows_of(tmp_path / name) == ROWS


@pytest.mark.parametrize("last", ['closes"', "never closes"])
def test_a_stray_quote_in_a_tsv_swallows_no_rows(tmp_path, last):
    (tmp_path / "glue.tsv").write_text(f'text\tlabel\n"opens\tyes\nplain\tno\n{last}\tno\n')
    assert rows_of(tmp_path / "glue.tsv") == [('"opens', "yes"), ("plain", "no"), (last, "no")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,label\nfine,yes\nnot, quoted,no\n", "line 3: 3 fields"),
        ("a.csv", b'text,label\n"two\nlines",yes\nshort\n', "line 4: 1 fields"),
        ("a.csv", b'text,label\nfine,yes\n"open,no\nnext,yes\n', "line 3: .*Close every quoted"),
        ("a.csv", b"texts;label\nfine;yes\n", "no column 'text'. Did you mean 'texts'"),
        ("a.csv", b"text,label,text\na,b,c\n", "2 columns named 'text'"),
        (
            "a.csv",
            b"text,label,,\nnot, quoted,no,\nall fine,no,,\n",
            "line 2: 4 fields under a header of 2",
        ),
        ("a.csv", b"text,label\n", "has no rows"),
        ("a.csv", b"", "is empty"),
        ("a.csv", "text,label\né,yes\n".encode() + b"\xe9,no\n", "line 3: not UTF-8"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": "b', "line 2: each line must be"),
        ("a.parquet", b"PAR1 cut short", "not a whole Parquet file"),
        ("a.csv.gz", b"plain", "Cannot read"),
        ("a.xlsx", b"text,label\n", "not a whole .xlsx file"),
        ("a.json", b'[{"text": "a"},\n{"text": ]', "line 2: each line must be"),
        ("a.csv", b"fine,yes\nalso,no\n", 'without a header row, call them "#1"'),
        ("a.docx", b"", "save it as .csv"),
    ],
)
def test_a_broken_file_is_refused_with_its_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path / name)


def test_the_size_limit_holds_for_what_a_file_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 1000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text,label\n" + b"a,b\n" * 1000))
    with pytest.raises(InputError, match="give a sample"):
        rows_of(tmp_path / "a.csv.gz")


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_single_column_keeps_its_empty_cells_and_line_breaks(tmp_path, name):
    (tmp_path / name).write_text('text\ngood\n\n"two\nlines"\n\n')
    assert read_table(tmp_path / name, ["text"]).column("text") == ["good", "", "two\nlines"]


@given(
    rows=st.lists(st.tuples(cells, st.sampled_from(["yes", "no"])), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "Export\n\n"]),
)
def test_any_way_of_saving_gives_the_rows(
    tmp_path_factory, rows, delimiter, encoding, ending, title
):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, lineterminator="\n").writerows([WANTED, *rows])
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_bytes((title + content.getvalue()).replace("\n", ending).encode(encoding))
    assert rows_of(path) == rows


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_without_a_header_columns_go_by_number_and_the_first_row_stays(tmp_path, name):
    (tmp_path / "a.csv").write_text(CLEAN.partition("\n")[2].replace("\n", ",\n")[:-1] + "x")
    write_workbook(tmp_path / "a.xlsx", Rows=ROWS)
    table = read_table(tmp_path / name, ["#1", "#2"])
    assert list(zip(table.column("#1"), table.column("#2"), strict=True)) == ROWS


def test_a_workbook_is_read_from_its_one_sheet_with_those_columns(tmp_path):
    header = [None, "Text ", "LABEL", "when"]
    rows = [["Export"], [], header, [None, 12, 1.0, datetime(2024, 5, 1)], [], [None, "x", "#N/A"]]
    path = write_workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Rows=rows, Hidden=rows)
    table = read_table(path, WANTED)
    assert rows_of(path) == [("12", "1"), ("x", "")]
    assert (table.lines, table.column("when")[0]) == ([4, 6], "2024-05-01")
    with pytest.raises(InputError, match="on the sheets May, June"):
        rows_of(write_workbook(path, May=rows, June=rows))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_text_beyond_the_limit_is_refused(tmp_path, name):
    text = "a" * 1_000_001
    (tmp_path / "a.csv").write_text(f"text,label\n{text},b")
    (tmp_path / "a.jsonl").write_text("\n" + json.dumps({"text": text, "label": "b"}))
    with pytest.raises(InputError, match=r"line 2: .* over 1,000,000 characters"):
        rows_of(tmp_path / name)
