"""Driving a strategy through its rounds, and recording what comes of them."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict

from flwr.serverapp import Grid

from fedsyn import Server
from fedsyn.devices import explaining_memory
from fedsyn.errors import RunError, cause_of, listing
from fedsyn.federation.cluster import check_nodes, cluster_address
from fedsyn.federation.local_grid import LocalGrid
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.runs.progress import Progress
from fedsyn.runs.result import headline, open_run
from fedsyn.runs.summary import closing_summary, printable, round_summary
from fedsyn.runs.tracking import tracking
from fedsyn.training.metrics import Evaluator

MEMORY_ADVICE = "Lower gpus.generator-memory or clients.at-once, or give gpus.server a freer GPU"


class Run:
    def __init__(self, grid: Grid, plan: Plan, folder: RunFolder) -> None:
        self.started = time.monotonic()
        self.plan, self.folder = plan, folder
        open_run(plan, folder)
        self.progress = Progress(folder.log, plan.config.rounds)
        self.server = Server(grid, plan, folder, self.progress)
        self.on_cluster = bool(cluster_address()) and not isinstance(grid, LocalGrid)
        self.evaluator: Evaluator | None = None
        self.texts: Counter[str] = Counter()

    def execute(self) -> None:
        # Trackers stamp what they get with its time, which would tell who took part.
        secret_times = self.plan.strategy.protects_whole_clients
        try:
            with closing(self.server), explaining_memory("running the server", MEMORY_ADVICE):
                self._open()
                with nullcontext(lambda: None) if secret_times else self._tracking() as track:
                    scores = self._run_rounds(track)
                self._save_models()
            self._complete(scores)
        except Exception as error:
            self.folder.mark_unfinished("failed", cause_of(error))
            raise
        if secret_times:
            with self._noting_failure("The trackers were not told"), self._tracking() as track:
                track()
        if self.plan.config.tracking.report:
            with self._noting_failure("report.html was not written"):
                from fedsyn.report.writing import Report  # Matplotlib is slow to import

                Report([self.folder.path]).write_page(self.folder.path)
        self.progress.say(closing_summary(self.folder))

    def _tracking(self) -> AbstractContextManager[Callable[[], None]]:
        return tracking(self.plan.config, self.folder)

    @contextmanager
    def _noting_failure(self, consequence: str) -> Iterator[None]:
        """The run has completed, whatever becomes of this."""
        try:
            yield
        except Exception as error:
            self.progress.say(f"Note: {consequence} ({cause_of(error)}).")

    def _open(self) -> None:
        """Load the server's models now, so that a bad one is found before any client trains."""
        plan, task = self.plan, self.plan.task
        rows = "private" if plan.config.guarantee else f"{len(task.train):,}"
        self.progress.say(
            f"{plan.config.strategy.name} on {rows} training rows, scored on "
            f"{len(task.test):,}; {plan.compute.device.type}; writing to {self.folder.path}"
        )
        for note in plan.notes:
            self.progress.say(f"Note: {printable(note)}")
        if plan.config.guarantee:
            self.progress.say("Counts of skipped or repeated rows are left to `fedsyn check`.")
        if self.on_cluster and plan.strategy.uses_clients:
            self._check_cluster()
        if plan.uses_generator:  # first, since vLLM measures the memory that is free
            _ = self.server.generator
        if plan.strategy.uses_global_model:
            self.evaluator = Evaluator(task.tests, self.server.model)
        self.progress.seconds["load"] = time.monotonic() - self.started

    def _check_cluster(self) -> None:
        written = filter(None, [self.folder.path, self.plan.config.clients.state_folder])
        waiting = self.progress.waiting_for("the Ray cluster")
        nodes = check_nodes(list(written), self.plan.client_inputs, waiting)
        self.progress.say(f"All {nodes} node(s) of the Ray cluster see the run's files and code")

    def _run_rounds(self, track: Callable[[], None]) -> Record:
        strategy = self.plan.strategy(self.server, self.plan.settings)
        self.evaluator = self.evaluator if strategy.ends_with_model else None
        rounds, began = self.plan.config.rounds, time.monotonic()
        for number in range(1, rounds + 1):
            self.progress.round = number
            figures = strategy.run_round(number)
            texts = self._count_texts()
            is_due = number % self.plan.config.evaluation.every == 0 or number == rounds
            unscored: Record = {"accuracy": None, "client_accuracy_mean": None, "clients": []}
            scores = self._evaluate() if is_due else {**unscored, "epsilon": self.server.epsilon}
            record = {"round": number, **scores, "texts": texts or None, **self._costs()}
            record |= self._noise(number)
            if taken := figures.keys() & {*record, "delta", "privacy_unit"}:
                raise RunError(f"A strategy cannot report {listing(sorted(taken))}; fedsyn does.")
            left = (time.monotonic() - began) / number * (rounds - number)
            if self.plan.strategy.protects_whole_clients:  # a round's time tells who took part
                record["seconds"], left = None, 0
            self.folder.add_metrics(record | figures)
            track()
            mean = "accuracy" if self.plan.strategy.pools_rows else "clients' mean"
            shown = {
                "global accuracy": scores["accuracy"] if self.evaluator else None,
                mean: scores["client_accuracy_mean"],
            }
            summary = round_summary(shown | figures, scores["epsilon"], texts, left)
            self.progress.say(f"round {number}/{rounds}  {summary}")
        return scores

    def _noise(self, number: int) -> Record:
        trains = self.plan.strategy.pools_rows and self.server.clients.all[0].version
        budget = self.plan.budget(0) if trains else None
        return {"noise_multiplier": budget.phases(number)[-1].noise} if budget else {}

    def _count_texts(self) -> Record:
        if not self.server.has_generated:
            return {}
        tally = asdict(self.server.generator.end_round())
        self.texts.update(tally)
        return tally

    def _evaluate(self) -> Record:
        global_scores = None
        if self.evaluator:
            with self.progress.phase("evaluate-global", len(self.plan.task.test), "texts"):
                global_scores = self.evaluator(self.server.model)
        clients = self.server.clients.all if self.plan.scores_clients else []
        if clients:
            self.server.clients.evaluate()
        return {
            **headline(global_scores, [client.scores for client in clients if client.examples]),
            "epsilon": self.server.epsilon,
            "clients": [
                {"id": c.id, "model": c.model, "examples": c.examples}
                | {"accuracy": None, **c.scores, "epsilon": c.epsilon}
                | {"device": c.device, "peak_memory_bytes": c.peak_memory}
                for c in clients
            ],
        }

    def _costs(self) -> Record:
        transport = self.server.clients.transport
        seconds = {"total": time.monotonic() - self.started, **self.progress.seconds}
        if self.plan.strategy.protects_whole_clients:
            seconds = {"total": float(f"{seconds['total']:.1g}")}
        return {
            "bytes_up": transport.bytes_up,
            "bytes_down": transport.bytes_down,
            "seconds": {phase: round(spent, 3) for phase, spent in seconds.items()},
        }

    def _save_models(self) -> None:
        if self.evaluator:
            self.server.model.save(self.folder.model())
        if self.plan.uses_generator:
            self.server.generator.save(self.folder.adapter)
        if self.plan.scores_clients:
            self.server.clients.export(as_global=self.plan.strategy.pools_rows)

    def _complete(self, scores: Record) -> None:
        global_model = self.plan.config.server.model if self.evaluator else None
        if self.plan.strategy.pools_rows and self.plan.scores_clients:
            global_model = self.plan.config.clients.models[0].name
        outcome = {
            "status": "completed",
            "global_model": global_model,
            "texts": dict(self.texts) or None,
            "seconds_saved": round(self.server.seconds_saved, 3),
        }
        self.folder.write_result(
            {**self.folder.read_result(), **outcome, **scores, **self._costs()}
        )
