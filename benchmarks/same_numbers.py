"""Whether two commits compute the same: every figure, text and weight of many toy runs.

    python benchmarks/same_numbers.py main          # that commit against the working tree
    python benchmarks/same_numbers.py main~3 main

Each commit runs its own code on the same tiny models, through the public API alone.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHORT = ['data.labels=["negative", "positive"]', "clients.epochs=1", "generator.texts-per-round=24"]
NOISE = ["privacy.noise-multiplier=1", "privacy.reproducible=true", "clients.batch-size=50"]
SPLICES = "strategy.fedstg-plus={splices=30, final-splices=60, borrowed-texts=40, borrow-below=1.0}"
RUNS = {
    "fedstg": [],
    "fedstg-plus": [SPLICES],
    "fedstg-plus, with a head": [SPLICES, "server.head=ridge", "evaluation.alone=true"],
    "fedstg-plus, private": [SPLICES, "server.head=ridge", *NOISE],
    "fedridge": ["evaluation.alone=true"],
    "fedridge, shared noise": [*NOISE, "federation.secure-aggregation=true"],
    "fedavg": ["clients.models={bert}", "clients.fraction=0.5"],
    "fedavg, private from a head": ["clients.models={bert}", "clients.head=ridge", *NOISE],
    "fedprox": ["clients.models={bert}"],
    "fedadam": ["clients.models={bert}"],
    "ffa-lora": ["clients.models={bert}"],
    "dp-fedavg": ["clients.models={bert}", *NOISE],
    "flwr.serverapp.strategy:FedYogi": ["clients.models={bert}"],
    "fedmd": [],
    "feddf": [],
    "private-evolution": ["strategy.private-evolution.embedder={bert}", *NOISE],
    "popri": ["strategy.popri.embedder={bert}", *NOISE],
    "central": ["clients.ema-decay=0.9", "clients.schedule=cosine"],
    "dp-synthetic-text": ["clients.tuning=lora", *NOISE],
    "d2p2": ["clients.tuning=lora", *NOISE],
    "local": ["clients.tuning=prefix"],
    "zero-shot": [],
}
TIMES_AND_NAMES = {"seconds", "seconds_saved", "peak_memory_bytes", "run_id", "versions", "code"}
RUNNING = """
import json, sys, fedsyn
for out, settings in json.loads(sys.argv[2]).items():
    fedsyn.run(sys.argv[1], settings, out=out)
"""


def figures(value):
    """Drop times and sentences. Libraries may differ in the last digits of a float64 score."""
    if isinstance(value, float):
        return float(f"{value:.12g}")
    if isinstance(value, dict):
        return {k: figures(v) for k, v in value.items() if k not in {*TIMES_AND_NAMES, "notes"}}
    return list(map(figures, value)) if isinstance(value, list) else value


def numbers(folder):
    found = {"result.json": figures(json.loads((folder / "result.json").read_text()))}
    for file in folder.glob("*.jsonl"):
        found[file.name] = figures(list(map(json.loads, file.read_text().splitlines())))
    for file in folder.rglob("ledger.json"):
        entries = json.loads(file.read_text())["entries"]
        found[str(file.relative_to(folder))] = [entry | {"run": ""} for entry in entries]
    for file in folder.rglob("*.safetensors"):
        found[str(file.relative_to(folder))] = hashlib.sha256(file.read_bytes()).hexdigest()
    return found


def write_toys(folder):
    sys.path.insert(0, str(ROOT))
    from tests import toy

    models = [toy.save_classifier(folder / family, family) for family in ("bert", "distilbert")]
    toy.write_config(folder, *models, toy.save_generator(folder / "llama"))


def run_all(commit, toys, out):
    """Return the folder of that commit's runs, which are kept for the next comparison."""
    git = ["git", "-C", ROOT]
    name = commit and subprocess.check_output([*git, "rev-parse", commit], text=True).strip()
    runs = out / name if name else Path(tempfile.mkdtemp(dir=out))
    if (runs / "done").exists():
        return runs
    with tempfile.TemporaryDirectory() as checkout:
        if name:
            archive = subprocess.check_output([*git, "archive", name])
            subprocess.run(["tar", "x", "-C", checkout], input=archive, check=True)
        code, jobs = checkout if name else str(ROOT), {}
        for place, (title, own) in enumerate(RUNS.items()):
            own = [setting.replace("{bert}", str(toys / "bert")) for setting in own]
            jobs[str(runs / str(place))] = [f"strategy.name={title.split(',')[0]}", *SHORT, *own]
        command = [sys.executable, "-c", RUNNING, toys / "toy.toml", json.dumps(jobs)]
        env = os.environ | {"PYTHONPATH": code, "OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=code, env=env, check=True, stdout=subprocess.DEVNULL)
    (runs / "done").touch()
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("before")
    parser.add_argument("after", nargs="?")
    parser.add_argument("--out", type=Path, default=Path("runs/same-numbers"))
    given = parser.parse_args()
    toys = (out := given.out.resolve()) / "toys"
    if not (toys / "toy.toml").exists():
        toys.mkdir(parents=True, exist_ok=True)
        write_toys(toys)
    folders, differing = [run_all(own, toys, out) for own in (given.before, given.after)], 0
    for place, title in enumerate(RUNS):
        before, after = (numbers(folder / str(place)) for folder in folders)
        files = sorted(name for name in before | after if before.get(name) != after.get(name))
        differing += bool(files)
        print(f"{title}: {'differs in ' + ', '.join(files) if files else 'equal'}")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
