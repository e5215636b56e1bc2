"""Whole runs of cpu/sst2 against plain ones, start-up included. Run it on an idle machine."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from commands import FEDSYN, flwr_run, measure, run_fedsyn
from timing import seconds

from fedsyn import load_config
from fedsyn.runs.plan import Plan

CONFIG, REFERENCE = "cpu/sst2", Path(__file__).parent / "reference"


def fedstg(folder, overrides):
    overrides = ["rounds=1", *overrides]
    ours = run_fedsyn(folder / "ours", CONFIG, overrides)
    plain = measure([sys.executable, REFERENCE / "fedstg.py", CONFIG, *overrides])
    show("fedstg, one round", (plain, json.loads(plain.output.splitlines()[-1])), ours)


def fedavg(folder, overrides):
    overrides = ["strategy.name=fedavg", *overrides]
    plan, rows = Plan.of(load_config(CONFIG, overrides)), folder / "plain"
    clients, config = plan.config.clients, plan.config
    rows.mkdir()
    parts = {id: plan.dataset.examples(id) for id in range(clients.count)}
    for name, own in (parts | {"test": plan.task.test}).items():
        content = [[text for (text,) in own.texts], own.labels.tolist()]
        (rows / f"{name}.json").write_text(json.dumps(content))
    settings = {"folder": str(rows), "model": config.server.model, "rounds": config.rounds}
    settings |= {"batch-size": clients.batch_size, "learning-rate": clients.learning_rate}
    plain = flwr_run(REFERENCE / "fedavg", rows, clients.count, 1, settings)
    show("fedavg", plain, run_fedsyn(folder / "ours", CONFIG, overrides))


def share(folder, overrides):
    run, result = run_fedsyn(folder / "ours", CONFIG, overrides)
    print(f"phases: {result['seconds']}")
    print(
        f"in models: {run.computing:.0f} of {run.seconds:.0f} s, {run.computing / run.seconds:.1%}"
    )


def start(folder, overrides):
    for arguments, status in ((["--help"], 0), (["run", CONFIG, "clients.epoch=1"], 2)):

        def call(arguments=arguments, status=status):
            assert subprocess.run([*FEDSYN, *arguments], capture_output=True).returncode == status

        print(f"fedsyn {' '.join(arguments)}: {median(seconds(call) for _ in range(5)):.2f} s")


def show(title, plain, ours):
    for name, (run, result) in {"plain": plain, "fedsyn": ours}.items():
        scores = {key: result[key] for key in ("accuracy", "client_accuracy_mean") if key in result}
        print(f"{name}: {run.seconds:.1f} s, {scores}")
    print(f"{title}: {plain[0].seconds / ours[0].seconds:.1f}×", flush=True)


def main():
    parts = {part.__name__: part for part in (start, fedstg, fedavg, share)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, help="by default, all")
    parser.add_argument("--only", choices=parts, action="append")
    args = parser.parse_args()
    overrides = [f"seed={args.seed}", *([f"data.limit={args.rows}"] if args.rows else [])]
    for name in args.only or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), overrides)


if __name__ == "__main__":
    main()
