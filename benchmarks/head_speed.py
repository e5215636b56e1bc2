"""A whole run of fedridge, against embedding the same rows with sentence-transformers alone.

    python benchmarks/head_speed.py banking77

Each side is a process of its own, timed from its start to its end. Run nothing beside it.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from own_files import TASKS, exported, initialised
from timing import hardware, seconds

from fedsyn import load_config
from fedsyn.utils.files import remove

EMBEDDING = """
import csv, sys
from sentence_transformers import SentenceTransformer

model, column, *files = sys.argv[1:]
texts = [row[column] for file in files for row in csv.DictReader(open(file, encoding="utf-8"))]
SentenceTransformer(model).encode(texts)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--out", type=Path, default=Path("runs/own-files"))
    parser.add_argument("--engines", nargs="+", default=["ray", "local"])
    given = parser.parse_args()
    out = given.out.resolve()
    file = initialised(given.task, out, "fedridge")
    config = load_config(file)

    def timed(*arguments):
        return seconds(lambda: subprocess.run([sys.executable, *arguments], check=True))

    alone = timed(
        "-c", EMBEDDING, config.server.model, *config.data.text, *exported(given.task, out)
    )
    lines = [hardware(), f"sentence-transformers {alone:.0f} s"]
    for engine in given.engines:
        remove(folder := out / f"timed-{engine}")
        took = timed("-m", "fedsyn", "run", file, "--engine", engine, "--out", folder)
        lines.append(f"fedridge on {engine} {took:.0f} s: {took / alone:.2f}×")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
