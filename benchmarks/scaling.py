"""How a round's time and a run's memory grow with clients, rows and synthetic texts.

Each size is a run of its own on the `local` engine, so that Ray's memory hides no growth. A round's
work is the time spent inside models.
"""

import argparse
import json
import tempfile
from pathlib import Path

from commands import FEDSYN, measure
from timing import hardware

COMMON = ["cpu/sst2", "rounds=1", "clients.tuning=lora", "clients.keep-models=false"]
COMMON += [
    "partition.kind=iid",
    "data.test-limit=128",
    "tracking.report=false",
    "strategy.fedstg.reward-texts=16",
]
FEW_TEXTS, FEW_ROWS = "generator.texts-per-round=64", "data.limit=6700"
SERIES = {
    "clients": [[f"clients.count={count}", FEW_TEXTS] for count in (10, 100, 1000)],
    "rows": [[f"data.limit={rows}", FEW_TEXTS] for rows in (6700, 67000)],
    "texts": [[f"generator.texts-per-round={texts}", FEW_ROWS] for texts in (256, 2560)],
}


def run(overrides):
    with tempfile.TemporaryDirectory() as folder:
        command = [*FEDSYN, "run", *COMMON, *overrides, "--engine", "local", "--out", folder]
        measured = measure(command, watch_memory=True)
        result = json.loads(Path(folder, "result.json").read_text())
    return {
        "round, s": result["seconds"]["total"] - result["seconds"]["load"],
        "work, s": measured.computing,
        "memory, MB": measured.memory / 1e6,
        "all messages to one client, kB": result["bytes_down"] / len(result["clients"]) / 1e3,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SERIES, action="append")
    series = parser.parse_args().only or SERIES
    print(hardware())
    for name in series:
        first = None
        for overrides in SERIES[name]:
            figures = run(overrides)
            first = first or figures
            shown = (f"{key} {x:.1f} ({x / first[key]:.2f}×)" for key, x in figures.items())
            print(f"{overrides[0]}: {'; '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
