"""SIGKILL and failing writes at random moments, in runs with the tests' toy models.

    OMP_NUM_THREADS=1 python benchmarks/crashes.py          # FedSTG, on all three engines
    OMP_NUM_THREADS=1 python benchmarks/crashes.py --kills  # FedAvg, 100 kills in one deployment

Each run is resumed until it completes. Unless its noise is secret, it must end with every figure,
text and weight of an unbroken simulation. With privacy, each trained state that is ever seen on a
client's disk counts as released, and its ledger must hold at least as many trainings at all times.
"""

import argparse
import json
import random
import resource
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests import sites, toy
from tests.finished import FinishedRun

PRIVATE = ["privacy.epsilon=4", "clients.batch-size=40"]
PRIVACY = {"none": [], "reproducible": [*PRIVATE, "privacy.reproducible=true"], "secret": PRIVATE}
VICTIMS = ["server", "site", "supernode", "resident", "request", "supernode", "request"]
FAULTS = [  # where it runs, who is hit, how, and how often without privacy and with it
    ("local", "server", "kill", 6, 6),
    ("ray", "server", "kill", 2, 1),
    ("ray", "worker", "kill", 2, 1),
    ("deployed", "server", "kill", 2, 2),
    ("deployed", "request", "kill", 2, 2),
    ("deployed", "site", "kill", 2, 2),
    ("local", "server", "write", 4, 4),
    ("deployed", "request", "write", 1, 1),
]
UNSCORED = "federation.score-sites=false"  # it saves an exchange in each round
MAX_SECONDS = 1800  # for one run, with all its faults


@dataclass
class Bench:
    folder: Path
    config: Path  # of a simulation of `files`
    files: list[Path]
    models: Path
    rng: random.Random
    settings: list[str] = field(default_factory=list)  # these override a trial's own
    unbroken: dict = field(default_factory=dict)  # simulations, by their settings

    def deployment(self):
        home = Path(tempfile.mkdtemp(dir=self.folder))
        return sites.RealDeployment(home / "deployed", self.files, self.models)

    def survive(self, engine, faults, privacy, real=None):
        """Strike with each (victim, how), in as many runs as it takes. Check and return them."""
        self.rng.shuffle(faults := list(faults))
        trials = []
        while faults:
            trial = Trial(self, Path(tempfile.mkdtemp(dir=self.folder)), engine, privacy, real)
            trial.run(faults)
            trial.check()
            trials.append(trial)
        return trials


class Trial:
    def __init__(self, bench, home, engine, privacy, real):
        self.bench, self.rng, self.privacy, self.real = bench, bench.rng, privacy, real
        self.home, self.out, self.engine = home, FinishedRun(home / "out"), engine
        self.settings = [sites.LABELS, f"clients.count={len(bench.files)}", "clients.epochs=2"]
        self.settings += [f"rounds={4 if real else 8}", "generator.texts-per-round=64"]
        self.settings += ["federation.score-sites=true", *PRIVACY[privacy], *bench.settings]
        self.released = defaultdict(set)
        self.out.path.mkdir()  # so that the first start may say --resume too
        self.process, self.starts, self.began = None, 0, time.monotonic()

    def run(self, faults):
        deadline, moment, most = self.began + MAX_SECONDS, None, 2 * len(faults) + 5
        try:
            while self.out.status() != "completed" or self.process.poll() is None:
                assert time.monotonic() < deadline and self.starts < most, self.home
                self._keep_going()
                self._audit()
                moment = moment or self._draw_moment()
                if faults and self.out.status() != "completed" and moment():
                    if self._strike(*faults[-1]):
                        self._say(f"{' of the '.join(faults.pop()[::-1])}, {len(faults)} to go")
                        moment = None
                    else:  # there is no such process just now
                        time.sleep(self.rng.uniform(0, 0.5))
                time.sleep(0.05 if self.real else 0.02)
        finally:
            self.process.kill()
        self._say(f"the run has completed, after {self.starts} start(s)")

    def check(self):
        if self.privacy != "none":
            self._audit()
            assert self.released and self.out.read_result()["epsilon"] <= 4
        if self.privacy == "secret":
            return
        ignored = ("bytes_up", "bytes_down") if self.real else ()  # a lost message goes twice
        (ours, weights), (theirs, expected) = (
            run.numbers(*ignored) for run in (self.out, self._unbroken())
        )
        for kept in self._at_sites():
            weights |= {
                f.relative_to(kept): f.read_bytes() for f in kept.glob("clients/**/*.safetensors")
            }
        if UNSCORED in self.settings:
            ours, theirs = (list(map(without_clients_scores, own)) for own in (ours, theirs))
        first = bool(self.real)  # a deployment's result describes its sites, too
        assert weights == expected and ours[first:] == theirs[first:], self.home

    def _unbroken(self):
        if (key := tuple(self.settings)) not in self.bench.unbroken:
            self.bench.unbroken[key] = run = FinishedRun(self.home / "unbroken")
            self._start(run, "--engine", "local").wait()
        return self.bench.unbroken[key]

    def _say(self, news):
        print(f"  {time.monotonic() - self.began:4.0f} s: {news}", flush=True)

    def _keep_going(self):
        if self.real:
            self.real.revive()
        is_down = self.process is None or self.process.poll() is not None
        if (
            is_down
            and self.out.status() != "completed"
            and (not self.real or self.real.is_serving())
        ):
            if self.process and self.process.returncode > 0:
                self._say(f"the run has failed, and is resumed; see {self.home / 'errors.log'}")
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
        line = self._lines() + (self.rng.randint(0, 1) if self.real else self.rng.randint(1, 20))
        pause, due = self.rng.uniform(0, 1.5 if self.real else 0.1), []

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
            if self.real and victim == "server":
                self.process.kill()  # the submitter could only report the loss
            if processes and (victim == "server" or not self.real):
                self.process.wait()
            return bool(processes)
        return False

    def _processes(self, victim):
        if self.real:
            name = "server" if victim == "server" else self.rng.choice(self.real.sites)
            is_whole = victim in ("server", "site")
            return self.real.tree(name) if is_whole else self.real.named(name, victim)
        own = psutil.Process(self.process.pid)
        if self.engine == "local":
            return [own]
        mark = "ClientAppActor" if victim == "worker" else "flwr-simulation"
        return [p for p in own.children(recursive=True) if mark in " ".join(p.cmdline()[:2])][:1]

    def _at_sites(self):
        if not (self.real and self.out.has_result()):
            return []
        run = self.out.read_result()["run_id"]
        return [self.real.folder / site / "state" / "runs" / run for site in self.real.sites]

    def _audit(self):
        for run in [self.out.path, *self._at_sites()] if self.privacy != "none" else []:
            with suppress(FileNotFoundError):  # pruned as we looked
                for state in list(run.glob("state/*/*-train-*.safetensors")):
                    ledger = run / "clients" / state.parent.name / "ledger.json"
                    self.released[ledger].add(hash(state.read_bytes()))
        for ledger, states in self.released.items():
            kinds = [entry["kind"] for entry in json.loads(ledger.read_text())["entries"]]
            assert len(kinds) - kinds.count("size") >= len(states), ledger


def without_clients_scores(record):
    """A simulation scores its clients in any case."""
    kept = [{key: own[key] for key in ("id", "examples", "epsilon")} for own in record["clients"]]
    return record | {"clients": kept, "client_accuracy_mean": None}


def report(where, faults, privacy, trials):
    counts = Counter(f"{how} of the {victim}" for victim, how in faults)
    struck = ", ".join(f"{count} × {fault}" for fault, count in sorted(counts.items()))
    verdicts = ["equal to the unbroken simulation"] * (privacy != "secret")
    verdicts += ["no ledger fell short"] * (privacy != "none")
    runs = f"{len(trials)} run(s), started {sum(trial.starts for trial in trials)} time(s)"
    print(f"{where}, privacy {privacy}: {struck} in {runs}: {' and '.join(verdicts)}", flush=True)


def strike_engines(bench, engines):
    for engine in engines:
        with bench.deployment() if engine == "deployed" else nullcontext() as real:
            for column, privacy in enumerate(("none", "secret")):
                own = [
                    (v, how) for e, v, how, *n in FAULTS if e == engine for _ in range(n[column])
                ]
                report(engine, own, privacy, bench.survive(engine, own, privacy, real))


def strike_deployment(bench, kills, kinds):
    """Starting a run costs more than a kill, so each kind of privacy has about one long run."""
    faults = [(VICTIMS[number % len(VICTIMS)], "kill") for number in range(kills)]
    rounds = 3 + round(0.7 * kills / len(kinds))
    bench.settings = ["strategy.name=fedavg", f"clients.models={bench.models / 'bert'}"]
    bench.settings += [f"rounds={rounds}", "clients.epochs=1", UNSCORED]
    with bench.deployment() as real:
        for number, privacy in enumerate(kinds):
            own = faults[number :: len(kinds)]
            report("deployed", own, privacy, bench.survive("deployed", own, privacy, real))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engines", nargs="+", default=["local", "ray", "deployed"])
    parser.add_argument("--kills", type=int, nargs="?", const=100, metavar="N")
    parser.add_argument("--privacy", nargs="+", choices=PRIVACY, default=list(PRIVACY))
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="crashes"))
    print(f"The runs are in {folder}", flush=True)
    models = [toy.save_classifier(folder / family, family) for family in ("bert", "distilbert")]
    generator = folder / "llama" if options.kills else toy.save_generator(folder / "llama")
    files = sites.write_files(folder)[:2]
    config = sites.simulating(toy.write_config(folder, *models, generator), files)
    bench = Bench(folder, config, files, folder, random.Random(options.seed))
    if options.kills:
        strike_deployment(bench, options.kills, options.privacy)
    else:
        strike_engines(bench, options.engines)


if __name__ == "__main__":
    main()
