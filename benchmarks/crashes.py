"""SIGKILL and failing writes at random moments, in runs of FedSTG with the tests' toy models.

    OMP_NUM_THREADS=1 python benchmarks/crashes.py

Each run is resumed until it completes. Without privacy it must end with every figure, text and
weight of an unbroken one. With privacy, each trained state that is ever seen on a client's disk
counts as released, and its ledger must hold at least as many trainings at every moment.
"""

import argparse
import json
import random
import resource
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests import sites, toy
from tests.finished import FinishedRun

PRIVATE = ["privacy.epsilon=4", "clients.batch-size=40"]
FAULTS = [  # where it runs, who is hit, how, and how often without privacy and with it
    ("local", "server", "kill", 6, 6),
    ("ray", "server", "kill", 2, 1),
    ("ray", "worker", "kill", 2, 1),
    ("deployed", "server", "kill", 2, 2),
    ("deployed", "worker", "kill", 2, 2),
    ("deployed", "node", "kill", 2, 2),
    ("local", "server", "write", 4, 4),
    ("deployed", "worker", "write", 1, 1),
]
MAX_SECONDS = 1800  # for one run, with all its faults


@dataclass
class Bench:
    folder: Path
    config: Path  # of a simulation of `files`
    files: list[Path]
    models: Path
    rng: random.Random

    def survive(self, engine, faults, private):
        """Strike with each (victim, how), in as many runs as it takes. Check and return them."""
        self.rng.shuffle(faults := list(faults))
        trials = []
        while faults:
            home = Path(tempfile.mkdtemp(dir=self.folder))
            real = engine == "deployed" and sites.RealDeployment(
                home / "d", self.files, self.models
            )
            with real or nullcontext():
                trial = Trial(self, home, engine, private, real)
                trial.run(faults)
            trial.check()
            trials.append(trial)
        return trials


class Trial:
    def __init__(self, bench, home, engine, private, real):
        self.bench, self.rng, self.private, self.real = bench, bench.rng, private, real
        self.home, self.out, self.engine = home, FinishedRun(home / "out"), engine
        self.settings = [sites.LABELS, f"clients.count={len(bench.files)}", "clients.epochs=2"]
        self.settings += [f"rounds={4 if real else 8}", "generator.texts-per-round=64"]
        self.settings += PRIVATE if private else []
        self.released = defaultdict(set)
        self.out.path.mkdir()  # so that the first start may say --resume too
        self.process, self.starts = None, 0

    def run(self, faults):
        deadline, moment = time.monotonic() + MAX_SECONDS, None
        try:
            while self.out.status() != "completed" or self.process.poll() is None:
                assert time.monotonic() < deadline and self.starts < 30, self.home
                self._keep_going()
                self._audit()
                moment = moment or self._draw_moment()
                if (
                    faults
                    and self.out.status() != "completed"
                    and moment()
                    and self._strike(*faults[-1])
                ):
                    faults.pop()
                    moment = None
                time.sleep(0.02)
        finally:
            self.process.kill()

    def check(self):
        if self.private:
            self._audit()
            assert self.released and self.out.read_result()["epsilon"] <= 4
            return
        unbroken = FinishedRun(self.home / "unbroken")
        self._start(unbroken, "--engine", "local").wait()
        ignored = ("bytes_up", "bytes_down") if self.real else ()  # a lost message goes twice
        (ours, weights), (theirs, expected) = (r.numbers(*ignored) for r in (self.out, unbroken))
        for kept in self.home.glob("d/site-*/state/runs/*"):
            weights |= {
                f.relative_to(kept): f.read_bytes() for f in kept.glob("clients/**/*.safetensors")
            }
        assert weights == expected and ours[bool(self.real) :] == theirs[bool(self.real) :], (
            self.home
        )

    def _keep_going(self):
        if self.real:
            self.real.revive()
        is_down = self.process is None or self.process.poll() is not None
        if (
            is_down
            and self.out.status() != "completed"
            and (not self.real or self.real.is_serving())
        ):
            where = ["--federation", "sites"] if self.real else ["--engine", self.engine]
            self.process, self.starts = self._start(self.out, *where, "--resume"), self.starts + 1

    def _start(self, folder, *options):
        command = [*sites.FEDSYN, "run", self.bench.config, *self.settings, "--out", folder.path]
        env = self.real.submitter if self.real else None
        with (self.home / "errors.log").open("a") as log:
            return subprocess.Popen(
                [*command, *options], env=env, stdout=subprocess.DEVNULL, stderr=log
            )

    def _lines(self):
        return self.out.log.read_bytes().count(b"\n") if self.out.log.exists() else 0

    def _draw_moment(self):
        """A random while after a random number of further lines of progress."""
        line = self._lines() + self.rng.randint(1, 5 if self.real else 20)
        pause, due = self.rng.uniform(0, 10 if self.real else 0.1), []

        def has_come():
            if not due and self._lines() >= line:
                due.append(time.monotonic() + pause)
            return due and time.monotonic() > due[0]

        return has_come

    def _strike(self, victim, how):
        with suppress(psutil.Error):
            processes = self._processes(victim)
            for process in processes:
                if how == "kill":
                    process.kill()
                else:
                    size = round(10 ** self.rng.uniform(2, 4.5))  # a state has over 50 kB
                    process.rlimit(resource.RLIMIT_FSIZE, (size, size))
            if processes and not self.real:
                self.process.wait()
            return bool(processes)
        return False

    def _processes(self, victim):
        if self.real:
            name = "server" if victim == "server" else self.rng.choice(self.real.sites)
            return self.real.apps(name) if victim == "worker" else self.real.tree(name)
        own = psutil.Process(self.process.pid)
        if self.engine == "local":
            return [own]
        mark = "ClientAppActor" if victim == "worker" else "flwr-simulation"
        return [p for p in own.children(recursive=True) if mark in " ".join(p.cmdline()[:2])][:1]

    def _audit(self):
        for run in (
            [self.out.path, *self.home.glob("d/site-*/state/runs/*")] if self.private else []
        ):
            with suppress(FileNotFoundError):  # pruned as we looked
                for state in list(run.glob("state/*/*-train-*.safetensors")):
                    ledger = run / "clients" / state.parent.name / "ledger.json"
                    self.released[ledger].add(hash(state.read_bytes()))
        for ledger, states in self.released.items():
            assert len(json.loads(ledger.read_text())["entries"]) >= len(states), ledger


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engines", nargs="+", default=["local", "ray", "deployed"])
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="crashes"))
    models = [toy.save_classifier(folder / family, family) for family in ("bert", "distilbert")]
    config = toy.write_config(folder, *models, toy.save_generator(folder / "llama"))
    files = sites.write_files(folder)[:2]
    bench = Bench(
        folder, sites.simulating(config, files), files, folder, random.Random(options.seed)
    )
    for engine in options.engines:
        for private in (False, True):
            own = [
                (who, how) for e, who, how, *n in FAULTS if e == engine for _ in range(n[private])
            ]
            runs = len(bench.survive(engine, own, private))
            kills = sum(how == "kill" for _, how in own)
            verdict = "no ledger fell short" if private else "equal to the unbroken run"
            faults = f"{kills} kills and {len(own) - kills} failing writes"
            print(f"{engine}: {faults} in {runs} run(s), {verdict}", flush=True)
    print(f"The runs are in {folder}")


if __name__ == "__main__":
    main()
