"""How time and `predict`'s memory grow at ten times the rows, and at ten times the length.

Times are processor seconds. Each ratio is also given net of the same command on a tiny file, since
its start would otherwise hide any growth. The texts are random words.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli_w
from commands import FEDSYN

MODEL = "google/bert_uncased_L-2_H-128_A-2"
WORDS = ["the", "a", "of", "and", "market", "team", "film", "game", "year", "people", "city"]
LABELS = ["good", "bad"]
MOST = 12  # times as long, at ten times the size
TINY = 40, 10  # rows, and words in each
SERIES = {"rows": [(1000, 20), (10_000, 20)], "length": [(100, 300), (100, 3000)]}
# Reading and predicting are quicker than training, and so get this many times the rows.
MORE_ROWS = {"check": 20, "run": 1, "predict": 4}


def write_texts(file, rows, words):
    rng = random.Random(f"{file.name} {rows} {words}")
    with file.open("w", newline="") as out:
        writer = csv.writer(out)
        writer.writerow(["text", "label"])
        for label in rng.choices(LABELS, k=rows):
            writer.writerow([" ".join(rng.choices([*WORDS, label], k=words)), label])
    return file


def write_config(folder, train):
    config = {
        "rounds": 1,
        "strategy": {"name": "fedavg"},
        "data": {"train": str(train), "test": str(write_texts(folder / "test.csv", *TINY))},
        "partition": {"kind": "iid"},
        "evaluation": {"alone": False},
        "tracking": {"report": False},
        "clients": {"count": 4, "models": [MODEL], "epochs": 1},
        "server": {"model": MODEL},
    }
    (file := folder / "config.toml").write_text(tomli_w.dumps(config))
    return file


def cost_of(*arguments):
    """Return the command's processor seconds and its peak memory in MB."""
    with tempfile.TemporaryFile("w+") as log:
        command = [*FEDSYN, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)  # polling would miss a short peak
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    bytes_each = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * bytes_each / 1e6


def measure(folder, command, rows, words):
    """`predict` uses the model of the tiny run."""
    file = write_texts(folder / "rows.csv", rows, words)
    if command == "predict":
        return cost_of("predict", folder / "run-{}-{}".format(*TINY), file)
    options = ["--engine", "local", "--out", folder / f"run-{rows}-{words}"] * (command == "run")
    return cost_of(command, write_config(folder, file), *options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SERIES, action="append")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of rows")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for command, more in MORE_ROWS.items():
            start, _ = measure(Path(name), command, *TINY)
            print(f"{command} on a tiny file: {start:.1f} s", flush=True)
            for series in options.only or SERIES:
                sizes = [(round(n * more * options.scale), words) for n, words in SERIES[series]]
                (short, low), (long, high) = (measure(Path(name), command, *own) for own in sizes)
                # The difference of two nearly equal times is mostly noise.
                net = (
                    f"{(long - start) / (short - start):.1f}×" if short > 1.2 * start else "unclear"
                )
                print(
                    f"  {series}, {' to '.join(f'{n:,} × {words:,} words' for n, words in sizes)}: "
                    f"{short:.1f} to {long:.1f} s ({long / short:.1f}×, net {net}; "
                    f"at most {MOST}×); peak memory {low:.0f} to {high:.0f} MB "
                    f"({high / low:.2f}×)",
                    flush=True,
                )


if __name__ == "__main__":
    main()
