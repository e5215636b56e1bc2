"""Strategies × seeds on one config, as a Markdown table of mean ± standard deviation.

Every run gets one CPU thread, so its numbers do not depend on how many go at once.
"""

import argparse
import json
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, stdev

FEDSYN = Path(sysconfig.get_path("scripts"), "fedsyn")


def run(args, strategy, seed):
    folder = args.out / f"{strategy}-seed{seed}"
    settings = [*args.overrides, f"strategy.name={strategy}", f"seed={seed}", "clients.threads=1"]
    subprocess.run(
        [FEDSYN, "run", args.config, *settings, "--engine", "local", "--out", folder],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return json.loads((folder / "result.json").read_text())


def spread(values):
    if None in values:
        return ""
    return f"{mean(values):.3f} ± {stdev(values):.3f}" if len(values) > 1 else f"{values[0]:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--strategies", default="fedstg,zero-shot,local")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()

    with ThreadPoolExecutor(args.jobs) as pool:
        pending = {
            strategy: [pool.submit(run, args, strategy, seed) for seed in range(args.seeds)]
            for strategy in args.strategies.split(",")
        }
    print(
        "| Strategy | Accuracy | By seed | Clients' mean | Sent by clients |\n|---|---|---|---|---|"
    )
    for strategy, futures in pending.items():
        results = [future.result() for future in futures]
        accuracies = [result["accuracy"] for result in results]
        cells = [
            f"`{strategy}`",
            spread(accuracies),
            ", ".join(f"{accuracy:.3f}" for accuracy in accuracies),
            spread([result["client_accuracy_mean"] for result in results]),
            f"{mean(result['bytes_up'] for result in results) / 1e3:.0f} kB",
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
