"""Whole runs of cpu/sst2 against their peers, start-up included. Run it on an idle machine.

python benchmarks/whole_run.py --only fedstg    # against the form of its authors' script
python benchmarks/whole_run.py --only fedavg    # against Flower's FedAvg at its best settings
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from commands import FEDSYN, flwr_run, measure, run_fedsyn
from timing import hardware, seconds

from fedsyn import load_config
from fedsyn.config.load import override_tables
from fedsyn.config.tables import dotted
from fedsyn.runs.planning import make_plan

CONFIG, REFERENCE = "cpu/sst2", Path(__file__).parent / "reference"
# Both peers get their rows from fedsyn. A key that ends in a dot stands for its whole table.
READ_BY_BOTH = (
    *("seed", "partition.", "data.limit", "data.test-limit", "clients.count", "clients.epochs"),
    *("clients.batch-size", "clients.learning-rate"),
)
READ_BY_PEER = {
    "fedavg": (*READ_BY_BOTH, "rounds"),
    "fedstg": (
        *READ_BY_BOTH,
        *("device", "prompt.", "clients.models", "server.model", "server.batch-size"),
        *("server.learning-rate", "generator.model", "generator.texts-per-round"),
        *("generator.learning-rate", "generator.max-new-tokens", "generator.temperature"),
        *("generator.top-k", "generator.top-p", "generator.no-repeat-ngram-size"),
        *(
            "strategy.fedstg.passes",
            "strategy.fedstg.client-passes",
            "strategy.fedstg.reward-texts",
        ),
    ),
}


def unread(part, overrides):
    """Return the keys that would change our side of that comparison, and not its peer."""
    keys = [key for table in override_tables(overrides) for key, _ in dotted(table)]
    read = READ_BY_PEER.get(part)
    tables = tuple(key for key in read or () if key.endswith("."))
    return [key for key in keys if read and key not in read and not key.startswith(tables)]


def fedstg(folder, overrides):
    compare("fedstg, one round", reference_loop, folder, ["rounds=1", *overrides])


def fedavg(folder, overrides):
    compare("fedavg", flowers_fedavg, folder, ["strategy.name=fedavg", *overrides])


def compare(title, peer, folder, overrides):
    ours = show("fedsyn", *run_fedsyn(folder / "ours", CONFIG, overrides))
    theirs = show(peer.__name__.replace("_", " "), *peer(folder, overrides))
    print(f"{title}: {theirs / ours:.2f}×", flush=True)


def reference_loop(folder, overrides):
    run = measure([sys.executable, REFERENCE / "fedstg.py", CONFIG, *overrides])
    return run, json.loads(run.output.splitlines()[-1])


def flowers_fedavg(folder, overrides):
    plan, rows = make_plan(load_config(CONFIG, overrides)), folder / "peer"
    clients, config = plan.config.clients, plan.config
    rows.mkdir()
    parts = {id: plan.dataset.examples(id) for id in range(clients.count)}
    for name, own in (parts | {"test": plan.task.test}).items():
        content = [[text for (text,) in own.texts], own.labels.tolist()]
        (rows / f"{name}.json").write_text(json.dumps(content))
    settings = {"folder": str(rows), "model": config.server.model, "rounds": config.rounds}
    settings |= {"batch-size": clients.batch_size, "learning-rate": clients.learning_rate}
    settings |= {"epochs": clients.epochs}
    return flwr_run(REFERENCE / "fedavg", rows, clients.count, 1, settings)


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


def show(name, run, result):
    keys = ("accuracy", "client_accuracy_mean", "seconds")
    figures = {key: result[key] for key in keys if key in result}
    print(f"{name}: {run.seconds:.1f} s, {figures}", flush=True)
    return run.seconds


def main():
    parts = {part.__name__: part for part in (start, fedstg, fedavg, share)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for both sides")
    parser.add_argument("--only", choices=parts, action="append")
    args = parser.parse_args()
    for name in args.only or parts:
        if keys := unread(name, args.overrides):
            parser.error(
                f"The peer of {name} does not read {', '.join(keys)}. Leave that out, or choose "
                "other parts with --only."
            )
    print(hardware(), flush=True)
    for name in args.only or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), args.overrides)


if __name__ == "__main__":
    main()
