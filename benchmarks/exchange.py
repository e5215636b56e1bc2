"""What an exchange with a deployed site costs beyond its computation, in two checkouts.

    OMP_NUM_THREADS=1 python benchmarks/exchange.py OLD_CHECKOUT .

Each checkout deploys one site on loopback, with its own code and default settings, and runs FedAvg
with BERT-tiny: one exchange a round, with 17.5 MB each way. The same run in one process gives the
computation. Only the rounds' training phases count. The first, which includes warming up,
is left out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import mean

MODEL = "google/bert_uncased_L-2_H-128_A-2"


def measure(checkout, rounds):
    """Return the rounds' records of a deployment and of its simulation."""
    import tomli_w
    from huggingface_hub import hf_hub_download

    import fedsyn
    from tests import sites, toy

    assert all(Path(module.__file__).is_relative_to(checkout) for module in (fedsyn, sites))
    folder = Path.cwd()
    model = folder / Path(MODEL).name
    model.symlink_to(Path(hf_hub_download(MODEL, "config.json")).parent)
    rows = toy.write_reviews(folder / "site.csv", 64, seed=1)
    test = toy.write_reviews(folder / "test.csv", 32, seed=2)
    config = {
        "rounds": rounds,
        "device": "cpu",
        "strategy": {"name": "fedavg"},
        "data": {"labels": list(toy.WORDS), "test": str(test), "public-test": True},
        "clients": {"count": 1, "models": [MODEL], "epochs": 1, "threads": 1},
        "federation": {"score-sites": False},
        "tracking": {"report": False},
    }
    Path("deployed.toml").write_text(tomli_w.dumps(config))
    config["data"]["sites"] = [str(rows)]
    Path("local.toml").write_text(tomli_w.dumps(config))

    def records(run):
        file = Path(run, "metrics.jsonl")
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in lines]

    def command(run, *options):
        return [*sites.FEDSYN, "run", f"{run}.toml", "--out", folder / run, *options]

    subprocess.run(command("local", "--engine", "local"), stdout=subprocess.DEVNULL, check=True)
    with sites.RealDeployment(folder / "sites", [rows], folder) as real:
        submit = command("deployed", "--federation", "sites")
        submitter = subprocess.Popen(submit, env=real.submitter, stdout=subprocess.DEVNULL)
        real.wait_until(lambda: len(records("deployed")) == rounds or submitter.poll() is not None)
        submitter.terminate()
        submitter.wait()
    assert len(records("deployed")) == rounds, f"The run in {folder} has failed."
    return records("deployed"), records("local")


def overhead_of(checkout, rounds):
    """Measure in a process of its own, since it must import that checkout."""
    folder = tempfile.mkdtemp(prefix="exchange")
    command = [sys.executable, "-P", Path(__file__).resolve(), "--here", f"--rounds={rounds}"]
    env = os.environ | {"PYTHONPATH": str(checkout)}
    subprocess.run([*command, checkout], env=env, cwd=folder, check=True)
    runs = json.loads(Path(folder, "records.json").read_text())
    deployed, local = (
        [after["seconds"]["train"] - before["seconds"]["train"] for before, after in pairwise(run)]
        for run in runs
    )
    ours, theirs = ([record["accuracy"] for record in run] for run in runs)
    assert ours == theirs, f"The deployment in {folder} differs from its simulation."
    overhead = mean(deployed) - mean(local)
    print(
        f"{checkout}: exchanges of {', '.join(f'{seconds:.2f}' for seconds in deployed)} s, "
        f"of which {mean(local):.2f} s is computation and {overhead:.2f} s is overhead",
        flush=True,
    )
    return overhead


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=lambda name: Path(name).resolve())
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        Path("records.json").write_text(json.dumps(measure(*options.checkouts, options.rounds)))
        return
    first, *others = (overhead_of(checkout, options.rounds) for checkout in options.checkouts)
    for overhead in others:
        print(f"The overhead is {overhead / first:.0%} of the first checkout's.")


if __name__ == "__main__":
    main()
