"""`make gpu`, as far as a CPU can run it."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gpu
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests import toy


def test_without_a_gpu_it_says_so_and_starts_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--out", str(tmp_path / "out")])
    with pytest.raises(SystemExit, match="sees no GPU"):
        gpu.main()
    assert not (tmp_path / "out").exists()


def test_a_part_that_fails_is_marked_and_the_next_still_runs(tmp_path):
    def part(code):
        return lambda args: [("row", gpu.run(args.out / "part.log", "-c", code)[-1])]

    parts = {"A": part("exit(3)"), "B": part("print(1 + 1)")}
    lines, succeeded = gpu.table(parts, SimpleNamespace(out=tmp_path))
    assert lines[2:] == ["| A | | **failed with status 3; see part.log** |", "| B | row | 2 |"]
    assert not succeeded


@pytest.mark.full
def test_a_rehearsal_fills_every_row(classifier_folder, tmp_path):
    (tmp_path / "sst2").mkdir()
    for split, count in (("train", 400), ("validation", 64)):
        rng, labels = random.Random(split), [row % 2 for row in range(count)]
        sentences = [toy.sentence(list(toy.WORDS)[label], rng) for label in labels]
        rows = pa.table({"sentence": sentences, "label": labels})
        pq.write_table(rows, tmp_path / "sst2" / f"{split}.parquet")
    options = ["--rehearse", "--model", classifier_folder("bert"), "--at-once=2", "--tuning=lora"]
    command = [sys.executable, Path(gpu.__file__), *options, "--out", tmp_path / "out"]
    env = os.environ | {"FEDSYN_DATA_DIR": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    table = (tmp_path / "out/table.md").read_text()
    for row in (
        r"`tests/gpu` \| \d+ passed",
        r"1 at once \| [\d,]+ examples/s; [\d.]+ GB a worker on cpu",
        r"2 at once \| [\d,]+ examples/s",
        r"DP-SGD, lora \| .*\d× Opacus",
        r"sampling 256 texts \| [\d.]+ GB at its peak; [\d,]+ tokens/s",
        r"reward step's speed \| [\d.]+×",
    ):
        assert re.search(row, table), table
