"""`fedsyn sweep`: a hyperparameter search for each strategy, scored on validation rows."""

from collections.abc import Iterator
from pathlib import Path

from fedsyn.config.tables import TomlTable, merge
from fedsyn.data.builtin import BUILTINS
from fedsyn.runs.composition import attempts_in, foreseen_total, spent_total
from fedsyn.runs.notes import tell_holder
from fedsyn.studies import exports
from fedsyn.studies.jobs import Job, Jobs, alone_in, check_is_ours
from fedsyn.studies.pools import open_pool
from fedsyn.studies.proposals import propose, trials_of
from fedsyn.studies.space import Point, Search, read_sweep
from fedsyn.studies.trials import RECORD, History, Trial
from fedsyn.utils.errors import InputError, RunError, listing, printable


class Sweep:
    def __init__(self, table: TomlTable, out: Path) -> None:
        self.table, self.out = _with_one_test_set(table), out.expanduser().resolve()
        self.settings, self.searches = read_sweep(self.table)
        self.sizes = {search.name: trials_of(search, self.settings) for search in self.searches}
        check_is_ours(self.out, RECORD)
        self.configs = [search.config(next(search.extremes())) for search in self.searches]
        self.jobs = Jobs(self.out)
        self.trials: list[Trial] = []
        self._ended: set[str] = set()

    def export(self) -> None:
        """Write the files for Weights & Biases, and run nothing."""
        with alone_in(self.out):
            History(self.out)
            for file in exports.export_to_wandb(self.table, self.settings, self.searches, self.out):
                print(f"wandb sweep {file}")

    def run(self, engine: str, at_once: int | None) -> None:
        for config in self.configs:
            self.jobs.of(config, self._seeds)
        for note in self._notes():
            print(f"Note: {note}")
        tell_holder(self.jobs.notes_for_holder)
        pairs = zip(self.configs, self.sizes.values(), strict=True)
        for line in foreseen_total(c for c, n in pairs for _ in range(n * len(self._seeds))):
            print(printable(line))
        with alone_in(self.out), open_pool(self.jobs, self.configs, engine, at_once) as pool:
            history = History(self.out)
            # An earlier sweep's files may come from other data or another space.
            for name in (exports.TRIALS, exports.WINNERS):
                (self.out / name).unlink(missing_ok=True)
            exports.export_to_wandb(self.table, self.settings, self.searches, self.out)
            total = sum(self.sizes.values())
            print(f"{total} trials, {pool.size} run(s) at a time on {pool.where}", flush=True)
            for job in pool.run(self._jobs(history)):
                self._ended.add(job.name)
                self._conclude()
            spent = list(map(printable, spent_total(attempts_in(self.out / "runs"))))
            notes = self._notes() + spent
            print(exports.write_outcome(self.table, self.settings, self.trials, notes, self.out))
            print(*spent, sep="\n", end="\n" * bool(spent))
        scored = {trial.search.name for trial in self.trials if trial.score is not None}
        trials = self.out / exports.TRIALS
        if lost := [name for name in self.sizes if name not in scored]:
            raise RunError(f"Every trial of {listing(lost)} failed; see {trials}.")

    @property
    def _seeds(self) -> range:
        return range(self.configs[0].seed, self.configs[0].seed + self.settings.seeds)

    def _notes(self) -> list[str]:
        on_validation = [note for note in self.jobs.data_notes if "validation texts" in note]
        return [exports.NOT_COVERED, *on_validation]

    def _jobs(self, history: History) -> Iterator[Job]:
        """The searches take turns, so that each knows more scores when it proposes."""
        started: set[str] = set()
        for number in range(max(self.sizes.values())):
            for search in (s for s in self.searches if number < self.sizes[s.name]):
                if number == len(history.points(search)):
                    history.add(search, self._propose(search))
                trial = self._open(search, history.points(search)[number])
                self._conclude()
                for job in trial.jobs:
                    if job.name not in started:  # points that differ in an unread key share a run
                        started.add(job.name)
                        yield job

    def _propose(self, search: Search) -> Point:
        # A failure counts as the worst score, to steer the search away.
        own = [t for t in self.trials if t.search is search]
        worst = min([0.0, *(trial.score or 0.0 for trial in own)])  # R² can be negative
        tried = [(trial.point, worst if trial.error else trial.score) for trial in own]
        return propose(search, self.settings.method, self._seeds[0], tried)

    def _open(self, search: Search, point: Point) -> Trial:
        self.trials.append(trial := Trial(search, point))
        try:
            trial.jobs = self.jobs.of(search.config(point), self._seeds)
        except InputError as error:
            trial.error = str(error)
            self._announce(trial)
            if self.configs[0].protects_own_rows:  # the message may reveal exact sizes
                trial.error = "Its settings were refused."
        return trial

    def _conclude(self) -> None:
        for trial in self.trials:
            if not trial.has_ended and all(job.name in self._ended for job in trial.jobs):
                trial.conclude(self.settings.metric)
                self._announce(trial)

    def _announce(self, trial: Trial) -> None:
        count = f"[{sum(t.has_ended for t in self.trials)}/{sum(self.sizes.values())}]"
        outcome = f"failed. {trial.error}" if trial.error else f"{trial.score:.4f}"
        line = f"{count} {trial.search.name}, {exports.describe(trial.point)}: {outcome}"
        print(printable(line), flush=True)


def _with_one_test_set(table: TomlTable) -> TomlTable:
    """Fix the test split, or the validation rows would be test rows under a later seed."""
    data = table.get("data")
    if not isinstance(data, dict) or data.get("test"):
        return table
    task = BUILTINS.get(str(data.get("name")))
    is_cut = data.get("train") or (task and not task.tests)
    return merge({"data": {"test-seed": table.get("seed", 0)}}, table) if is_cut else table
