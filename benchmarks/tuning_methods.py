"""Central training with each tuning method: a line per method, seed and setting.

With --validate, scores come from rows cut from the training set instead of the test set, so that
settings can be chosen. Under privacy that choice is outside ε.
"""

import argparse
import csv
import io
import tempfile
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import numpy as np

from fedsyn import load_config
from fedsyn.config.schema import TUNINGS
from fedsyn.data.tasks import load_task
from fedsyn.federation.engines import run_plan
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.seeds import random_stream

VALIDATION_ROWS = 1500
MIN_WORDS = 12  # SST-2 trains mostly on short phrases, and is tested on sentences
SHARED_WORDS = 6  # its phrases are cut from one another, so rows that share as many are kin


def runs_of(words, length):
    return {tuple(words[start : start + length]) for start in range(len(words) - length + 1)}


def validation_split(config, folder):
    task = load_task(config.data, seed=0)
    texts, labels = task.train.texts, task.train.labels
    words = [" ".join(text).split() for text in texts]
    long = np.flatnonzero([len(row) >= MIN_WORDS for row in words])
    held_out = random_stream(0).permutation(long)[:VALIDATION_ROWS]
    lengths = range(1, SHARED_WORDS + 1)
    seen = set().union(*(runs_of(words[row], length) for row in held_out for length in lengths))
    kept = [
        r for r, w in enumerate(words) if seen.isdisjoint(runs_of(w, min(len(w), SHARED_WORDS)))
    ]
    for name, rows in (("train", kept), ("test", held_out)):
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            header = [*task.text_columns, "label"]
            csv.writer(file).writerows([header, *([*texts[r], labels[r]] for r in rows)])
    files = [f"data.{name}={folder / name}.csv" for name in ("train", "test")]
    return [*files, f"data.labels={task.label_names}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("grid", nargs="*", metavar="KEY=VALUE[,VALUE...]")
    parser.add_argument("--methods", default=",".join(TUNINGS))
    parser.add_argument("--validate", action="store_true")
    args = parser.parse_args()

    axes = [axis.split("=") for axis in (f"clients.tuning={args.methods}", *args.grid)]
    cells = product(*([f"{key}={value}" for value in values.split(",")] for key, values in axes))
    with tempfile.TemporaryDirectory() as scratch:
        fixed = ["clients.threads=1"]
        if args.validate:
            fixed += validation_split(load_config(args.config), Path(scratch))
        for cell in cells:
            plan = Plan.of(load_config(args.config, [*fixed, *cell]))
            folder = RunFolder(Path(tempfile.mkdtemp(dir=scratch)))
            with redirect_stdout(io.StringIO()):
                run_plan(plan, folder, "local")
            result = folder.read_result()
            figures = {k: v for k, v in result.items() if k.startswith(("accuracy", "epsilon"))}
            shown = [f"{name} {value:.4f}" for name, value in figures.items() if value is not None]
            print(*cell, *shown, f"{result['seconds']['total']:.0f} s", sep="  ", flush=True)


if __name__ == "__main__":
    main()
