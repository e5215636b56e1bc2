"""Everything that needs a GPU, in one Markdown table. `make gpu` runs this on the first GPU.

It downloads BERT-base and SST-2. The generator has random weights, which take 16 GB of disk while
it runs and need a card of 24 GB. A part that fails is marked, and the others still run.
"""

import argparse
import json
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from fedsyn.config.schema.training import TUNINGS

ROOT = Path(__file__).parents[1]
CLIENTS = 10


class Failed(Exception):
    pass


def run(log, *command):
    """Run Python in a process of its own, which frees the GPU as it ends. Return its lines."""
    command = [sys.executable, *map(str, command)]
    print(shlex.join(command), flush=True)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    log.write_text(done.stdout + done.stderr)
    if done.returncode:
        raise Failed(f"failed with status {done.returncode}; see {log.name}")
    return done.stdout.strip().splitlines()


def gpu_tests(args):
    lines = run(args.out / "tests.log", "-m", "pytest", "-q", "tests/gpu", "--confcutdir=tests/gpu")
    yield "`tests/gpu`", lines[-1]


def shared_card(args):
    """Time the second of three rounds, since the first starts the workers and the last scores."""
    settings = [
        *("strategy.name=local", "partition.alpha=100", "rounds=3", "evaluation.every=3"),
        *(f"data.limit={args.rows}", "data.test-limit=64", "tracking.report=false"),
        *(f"clients.models={args.model}", f"clients.count={CLIENTS}", "clients.epochs=1"),
        *("clients.keep-models=false", "clients.threads=1"),
        "device=cpu" if args.rehearse else "gpus.clients=0",
    ]
    for at_once in (1, args.at_once):
        folder = args.out / f"at-once-{at_once}"
        command = ["-m", "fedsyn", "run", "fedstg-paper", "--engine=ray", "--out", folder]
        run(folder.with_suffix(".log"), *command, *settings, f"clients.at-once={at_once}")
        first, second, last = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        clients, seconds = last["clients"], second["seconds"]["total"] - first["seconds"]["total"]
        rate = sum(client["examples"] for client in clients) / seconds
        peak = max(client["peak_memory_bytes"] for client in clients)
        devices = ", ".join(sorted({client["device"] for client in clients}))
        yield (
            f"{CLIENTS} clients, {at_once} at once",
            f"{rate:,.0f} examples/s; {peak / 1e9:.1f} GB a worker on {devices}; "
            f"accuracy {last['client_accuracy_mean']:.3f}",
        )


def private_training(tuning, args):
    options = ["--model", args.model, *(["--rows=128", "--batch=32", "--turns=1"] * args.rehearse)]
    log = args.out / f"private-{tuning}.log"
    yield args.model, run(log, "benchmarks/private_speed.py", *options, "--tuning", tuning)[-1]


def generator_memory(args):
    figures, options = args.out / "generator.json", ["--rehearse", "--turns=1"] * args.rehearse
    log = figures.with_suffix(".log")
    run(log, "benchmarks/generator_memory.py", "--figures", figures, *options)
    yield from json.loads(figures.read_text()).items()


def table(parts, args):
    """Return the table's lines, and whether every part succeeded."""
    lines, succeeded = ["| Part | Measurement | Result |", "|---|---|---|"], True
    for title, part in parts.items():
        try:
            for measurement, result in part(args):
                lines.append(f"| {title} | {measurement} | {result} |")
        except Failed as failure:
            lines.append(f"| {title} | | **{failure}** |")
            succeeded = False
    return lines, succeeded


def card():
    gpu = torch.cuda.get_device_properties(0)
    return f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu", help="a new folder")
    parser.add_argument("--model", default="bert-base-uncased")
    parser.add_argument("--rows", type=int, default=20_000, help="of all clients together")
    parser.add_argument("--at-once", type=int, default=4, help="clients that share the card")
    parser.add_argument("--tuning", default=",".join(TUNINGS), help="methods to train privately")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes, without a GPU")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit(f"PyTorch {torch.__version__} sees no GPU, so there is nothing to measure.")
    if args.at_once < 2:
        sys.exit("It takes two clients to share a card; raise --at-once.")
    args.out = args.out.resolve()
    if args.out.exists():
        sys.exit(f"{args.out} exists; remove it, or name another --out.")
    args.out.mkdir(parents=True)

    parts = {
        "Tests": gpu_tests,
        f"{args.model} under Ray": shared_card,
        **{f"DP-SGD, {name}": partial(private_training, name) for name in args.tuning.split(",")},
        "Toy generator" if args.rehearse else "Llama-3.1-8B's shape": generator_memory,
    }
    lines, succeeded = table(parts, args)
    where = "A rehearsal with toy sizes" if args.rehearse else card()
    text = "\n".join([f"{where}, PyTorch {torch.__version__}:", "", *lines, ""])
    (file := args.out / "table.md").write_text(text, encoding="utf-8")
    print(f"\n{text}\nThis is in {file}.")
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
