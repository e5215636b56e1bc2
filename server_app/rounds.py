"""Driving a strategy through its rounds, and recording what comes of them."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import asdict

import torch
from flwr.serverapp import Grid
from safetensors import SafetensorError

from fedsyn import Payload, Server, Strategy
from fedsyn.config.schema import METRICS
from fedsyn.protocol.local_grid import LocalGrid
from fedsyn.runs.breakdown import write_breakdown
from fedsyn.runs.cards import write_cards
from fedsyn.runs.distance import measure
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.notes import IN_A_STUDY, notes_on
from fedsyn.runs.plan import Plan
from fedsyn.runs.provenance import mark_models, provenance_of
from fedsyn.runs.summary import closing_summary, round_summary
from fedsyn.runs.tracking import tracking
from fedsyn.runs.yardstick import of_sampled, shortfalls
from fedsyn.runtime.cluster import check_nodes, cluster_address
from fedsyn.runtime.devices import explaining_memory
from fedsyn.server.checkpointer import Checkpointer
from fedsyn.server.enrollment import Enrollment
from fedsyn.server.membership import Membership
from fedsyn.server.progress import Progress
from fedsyn.server.result import create_run, headline
from fedsyn.training.evaluator import Evaluator
from fedsyn.utils.errors import RunError, cause_of, listing, printable

MEMORY_ADVICE = "Lower gpus.generator-memory or clients.at-once, or give gpus.server a freer GPU"


class Run:
    def __init__(self, grid: Grid, plan: Plan, folder: RunFolder, resumed: bool = False) -> None:
        self.started = time.monotonic()
        if resumed:
            folder.write_config(plan.config)  # its runtime settings may have changed
            folder.mark_running()
        else:
            plan = create_run(plan, folder)
        self.plan, self.folder, self.resumed = plan, folder, resumed
        self.progress = Progress(folder.log, plan.config.rounds, plan.hides_times)
        self.server = Server(grid, plan, folder, self.progress)
        self.checkpointer = Checkpointer(plan, folder, self.server, self.progress)
        self.enrollment = Enrollment(plan, self.server.clients, folder) if plan.deployed else None
        self.membership = Membership(plan, self.server.clients, self.enrollment)
        self.on_cluster = cluster_address() and not (plan.deployed or isinstance(grid, LocalGrid))
        self.evaluator: Evaluator | None = None

    def execute(self) -> None:
        secret_times = self.plan.hides_times  # trackers stamp what they get with its time
        trackers = tracking(self.plan.config, self.folder)
        with self._recording_failure():
            with closing(self.server), explaining_memory("running the server", MEMORY_ADVICE):
                strategy = self._open()
                with nullcontext(lambda: None) if secret_times else trackers as track:
                    self._run_rounds(strategy, track)
                outcome = self._save_models(strategy)
                if self.plan.generates:
                    with self._noting_failure("The synthetic texts were not measured"):
                        outcome |= measure(self.plan, self.folder, self.server.embed)
            self._complete(outcome)
        with self._noting_failure("The working files were not removed"):
            self.checkpointer.discard()
        if secret_times:
            with self._noting_failure("The trackers were not told"), trackers as track:
                track()
        if self.plan.config.tracking.report and len(self.plan.task.test):
            with self._noting_failure("report.html was not written"):
                from fedsyn.report.export import Report  # Matplotlib is slow to import

                Report([self.folder.path]).write_page(self.folder.path)
        self.progress.say(closing_summary(self.folder))

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = f"The server cannot use a file ({cause_of(error)}). Is its disk full?"
            self._mark("failed", cause)
            raise RunError(cause) from error
        except Exception as error:
            self._mark("failed", cause_of(error))
            raise
        except SystemExit:  # as after `flwr stop`
            self._mark("interrupted", "Stopped by the user.")
            raise

    def _mark(self, status: str, cause: str) -> None:
        with suppress(OSError):
            self.folder.mark_unfinished(status, cause)

    @contextmanager
    def _noting_failure(self, consequence: str) -> Iterator[None]:
        """The run has completed, whatever becomes of this."""
        try:
            yield
        except Exception as error:
            self.progress.say(f"Note: {consequence} ({cause_of(error)}).")

    def _open(self) -> Strategy:
        """Load the server's models now, so that a bad one is found before any client trains."""
        plan, task = self.plan, self.plan.task
        self.checkpointer.load()
        rows = "private" if plan.config.dp_guarantee else f"{len(task.train):,}"
        rows = "the sites'" if plan.deployed else rows
        self.progress.say(
            f"{plan.config.strategy.name} on {rows} training rows, scored on "
            f"{len(task.test):,}; {plan.compute.device.type}; writing to {self.folder.path}"
        )
        for note in notes_on(plan):
            self.progress.say(f"Note: {printable(note)}")
        self.membership.withdraw(self.progress.round + 1, was_begun=self.resumed)
        if self.enrollment:
            self.enrollment.handshake()
        if self.on_cluster and plan.spec.uses_clients:
            self._check_cluster()
        if plan.uses_generator:  # first, since vLLM measures the memory that is free
            _ = self.server.generator
        if plan.spec.uses_global_model:
            self.evaluator = Evaluator(task.tests, self.server.model) if len(task.test) else None
            _ = self.server.model
        if self.enrollment and not self.enrollment.has_enrolled:
            self.enrollment.enrol()  # last, since sites set their ε aside for good
            self.checkpointer.commit_enrollment()
        turn = self.server.clients.turn
        strategy = plan.strategy(self.server, plan.settings)
        if self.server.clients.turn > turn:
            self.checkpointer.obstacle = "asks its clients in __init__, which would ask them again"
        self.checkpointer.restore(strategy)
        self.evaluator = self.evaluator if strategy.ends_with_model else None
        self.progress.seconds["load"] += time.monotonic() - self.started
        return strategy

    def _check_cluster(self) -> None:
        written = filter(None, [self.folder.path, self.plan.config.clients.state_folder])
        waiting = self.progress.waiting_for("the Ray cluster")
        nodes = check_nodes(list(written), self.plan.client_inputs, waiting)
        self.progress.say(f"All {nodes} node(s) of the Ray cluster see the run's files and code")

    def _run_rounds(self, strategy: Strategy, track: Callable[[], None]) -> None:
        rounds, began, clients = self.plan.config.rounds, time.monotonic(), self.server.clients
        for done, number in enumerate(range(self.progress.round + 1, rounds + 1), 1):
            if self.membership.update(number):  # a site is on record before it can spend ε
                self.checkpointer.commit(strategy, self.checkpointer.scores, self._seconds())
            self.progress.round = number
            figures = self._run_round(strategy, number)
            texts = self._count_texts()
            if number == rounds and self.plan.scores_alone:
                self._score_clients_alone()
            is_due = number % self.plan.config.evaluation.every == 0 or number == rounds
            scores = self._evaluate() if is_due else self._unscored()
            record = {"round": number, **scores, "texts": texts or None, **self._costs()}
            record |= self._noise(number)
            reserved = ("delta", "privacy_unit", "missing", "joined", "withdrawn")
            if taken := figures.keys() & {*record, *reserved}:
                raise RunError(f"A strategy cannot report {listing(sorted(taken))}; fedsyn does.")
            record |= self.membership.changes(number)
            record |= {"missing": absent} if (absent := clients.dropouts.end_round()) else {}
            left = (time.monotonic() - began) / done * (rounds - number)
            if self.plan.hides_times:
                record["seconds"], left = None, 0
            self.folder.add_metrics(record | figures)
            self.checkpointer.commit(strategy, scores, self._seconds())
            track()
            name = METRICS[metric := self.plan.task.metric]
            mean = name if self.plan.spec.is_centralized else f"clients' mean{of_sampled(scores)}"
            shown = {
                f"global {name}": scores[metric] if self.evaluator else None,
                mean: scores[f"client_{metric}_mean"],
            }
            summary = round_summary(shown | figures, scores["epsilon"], texts, left)
            self.progress.say(f"round {number}/{rounds}  {summary}")

    def _run_round(self, strategy: Strategy, number: int) -> dict[str, float]:
        config = self.plan.config
        self.membership.continue_models()
        if number == 1 and config.clients.head == "ridge":
            if self.plan.extension:  # the head must fit the embedder as it has been fine-tuned
                self.server.clients.everyone().load(self.server.model.trained())
            self.server.fit_head()
        figures = strategy.run_round(number)
        if number == config.rounds and strategy.head_fits(config) > 1:
            self.server.refit_head()
        return figures

    def _score_clients_alone(self) -> None:
        server, clients = self.server, self.server.clients
        if self.plan.spec.trains_clients:
            rounds = clients.rounds_drawn()
            members = [c for c in clients.active if c.alone is None and str(c.id) in rounds]
            if members:
                clients.score_alone("query.alone", members, Payload({"rounds": rounds}))
        elif self.evaluator:
            tokens, labels = self.evaluator.main
            embeddings = server.head.model.embeddings(tokens)
            server.head.score_alone(clients.everyone(), embeddings, torch.from_numpy(labels))

    def _noise(self, number: int) -> Record:
        trains = self.plan.spec.is_centralized and self.server.clients.all[0].version
        budget = self.plan.budget(0) if trains else None
        return {"noise_multiplier": budget.phases(number)[-1].noise} if budget else {}

    def _count_texts(self) -> Record:
        if not self.server.has_generated:
            return {}
        tally = asdict(self.server.generator.end_round())
        self.checkpointer.texts.update(tally)
        return tally

    def _unscored(self) -> Record:
        self.server.clients.flush()
        nothing = headline(self.plan.task.metric, None, [])
        return {**nothing, "clients": [], "epsilon": self.server.epsilon}

    def _evaluate(self) -> Record:
        global_scores = None
        if self.evaluator:
            with self.progress.phase("evaluate-global", len(self.plan.task.test), "texts"):
                global_scores = self.evaluator(self.server.model)
        if self.plan.scores_clients:
            self.server.clients.evaluate()
        self.server.clients.flush()
        is_holder = self.plan.spec.tunes_generator and self.plan.spec.is_centralized
        are_listed = self.plan.lists_clients and not (is_holder or self.plan.skips_tuning)
        clients = self.server.clients.all if are_listed else []
        metric = self.plan.task.metric
        are_scored = any(client.scores or client.alone is not None for client in clients)
        sampled = self.server.clients.sample_size if are_scored else None
        return {
            **({"clients_scored": sampled} if sampled else {}),
            **headline(
                metric, global_scores, [client.scores for client in clients if client.scores]
            ),
            "epsilon": self.server.epsilon,
            "clients": [
                {"id": c.id, "model": c.model, "examples": c.examples}
                | {metric: None, **c.scores, "epsilon": c.epsilon}
                | ({} if c.alone is None else {f"{metric}_alone": c.alone})
                | ({} if c.own_noise is None else {"epsilon_own_noise": c.own_noise})
                | ({"sums_from": c.sums_from} if c.sums_from else {})
                | ({"outlier": True} if c.is_outlier else {})
                | ({"attack": kind} if (kind := self.plan.config.attack.kind_of(c.id)) else {})
                | {"device": c.device, "peak_memory_bytes": c.peak_memory}
                for c in clients
            ],
        }

    def _seconds(self) -> Record:
        if self.plan.hides_times:
            return {"total": None}
        total = self.checkpointer.earlier_seconds + time.monotonic() - self.started
        seconds = {"total": total, **self.progress.seconds}
        return {phase: round(s, 3) for phase, s in seconds.items()}

    def _peak_memory(self) -> int | None:
        """It is withheld if private rows were in this process, since it would tell of them."""
        is_shared = isinstance(self.server.clients.transport.grid, LocalGrid)
        config = self.plan.config
        is_secret = (is_shared and config.dp_guarantee) or config.protects_own_rows
        return None if is_secret else self.plan.compute.peak_memory(ever=True)

    def _costs(self) -> Record:
        transport = self.server.clients.transport
        traffic = {"bytes_up": transport.bytes_up, "bytes_down": transport.bytes_down}
        return traffic | {"seconds": self._seconds()}

    def _save_models(self, strategy: Strategy) -> Record:
        plan, server = self.plan, self.server
        has_global = plan.spec.uses_global_model and strategy.ends_with_model
        outcome: Record = {"global_model": plan.config.server.model if has_global else None}
        if has_global:
            server.model.save(self.folder.model())
        if self.evaluator:
            answers = self.evaluator.last_answers or self.evaluator.answers(server.model)
            write_breakdown(self.folder, plan.task.problem, server.labels, *answers)
        if plan.uses_generator:
            server.generator.save(self.folder.adapter)
        is_held_out = plan.config.evaluation.held_out and plan.lists_clients
        # A study's folder holds its runs, so there private scores would have no place beside one.
        is_secret = plan.config.protects_own_rows and IN_A_STUDY in os.environ
        if is_held_out and not (self.enrollment or plan.spec.is_centralized or is_secret):
            outcome["held_out"] = server.clients.score_held_out(self._final(has_global))
            if plan.config.protects_own_rows:
                beside = self.folder.private_scores.name
                self.progress.note(
                    f"The held-out scores lie outside ε, so they are in ../{beside}."
                )
        if self.enrollment:
            runs = provenance_of(self.folder, self.folder.read_result() | self.checkpointer.scores)
            outcome["held_out"] = self.enrollment.finish(
                self._final(has_global), server.epsilon, runs
            )
        elif plan.scores_clients and plan.saves_client_models:
            server.clients.export(as_global=plan.spec.is_centralized)
            if plan.spec.is_centralized:
                outcome["global_model"] = plan.config.clients.models[0].name
        return outcome

    def _final(self, has_global: bool) -> Payload:
        """Return the global model's weights, and the rounds that training alone is to repeat."""
        server = self.server
        weights = server.model.trained() | server.model.frozen() if has_global else {}
        is_wanted = self.plan.config.evaluation.alone and self.plan.lists_clients
        return Payload({"alone": server.clients.rounds_drawn()} if is_wanted else {}, weights)

    def _complete(self, outcome: Record) -> None:
        result, checkpointer = self.folder.read_result(), self.checkpointer
        metrics = self.folder.read_metrics()
        absences = Counter(c["id"] for record in metrics for c in record.get("missing", ()))
        for client, rounds in sorted(absences.items()):
            self.progress.note(f"Client {client} was missing from {rounds} round(s).")
        for record in self.server.clients.dropouts.end_round():
            self.progress.note(f"At the end, {record['reason']} It lacks the final models.")
        result |= {
            "status": "completed",
            "texts": dict(checkpointer.texts) or None,
            "peak_memory_bytes": self._peak_memory(),
            "seconds_saved": 0.0 if self.plan.hides_times else round(self.server.seconds_saved, 3),
        }
        result |= outcome | checkpointer.scores | self._costs() | self.membership.record()
        result["notes"] += [*shortfalls(result), *self.progress.notes]
        mark_models(self.folder, provenance_of(self.folder, result))
        write_cards(self.folder, result, self.plan.config.data)
        self.folder.write_result(result)
