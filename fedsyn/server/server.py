"""What a strategy works with: the clients, the global model and the generator."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

from flwr.serverapp import Grid
from torch import Tensor

from fedsyn.data.examples import Text
from fedsyn.generation.backend import Chat
from fedsyn.generation.backends import GeneratorSpec
from fedsyn.generation.cache import CachingBackend
from fedsyn.generation.generator import Generator, Sample
from fedsyn.models.building import new_classifier, new_embedder, new_language_model
from fedsyn.models.classifier import Classifier
from fedsyn.models.continuing import continue_from
from fedsyn.models.embedder import Embedder
from fedsyn.models.sentence_classifier import SentenceClassifier
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.client_level import PrivateMean
from fedsyn.privacy.ledger import Ledger
from fedsyn.privacy.randomness import SecureRng
from fedsyn.problems import problem_of
from fedsyn.runs.embedding_cache import scratch_of
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.runs.synthetic import copy_ledgers, write_synthetic_set
from fedsyn.runs.tuned_generator import TunedGenerator
from fedsyn.runtime.devices import Compute, explaining_memory
from fedsyn.runtime.distributed import ProcessGroup
from fedsyn.server.client_sampler import mean_request
from fedsyn.server.clients import Clients
from fedsyn.server.head_fitter import HeadFitter
from fedsyn.server.one_shot import OneShot
from fedsyn.server.progress import Progress
from fedsyn.server.result import generator_as_begun, record_generator_precision
from fedsyn.training.objectives import Objective
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import BudgetUsedUp, RunError, printable
from fedsyn.utils.files import remove
from fedsyn.utils.seeds import derive_seed, random_stream


class Server:
    """Each call seeds itself from the run's seed and its place in the round, and shows progress."""

    def __init__(self, grid: Grid, plan: Plan, folder: RunFolder, progress: Progress) -> None:
        self.config = plan.config
        self.labels, self.text_columns = plan.task.label_names, plan.task.text_columns
        self.test, self.problem = plan.task.test, problem_of(plan.task)
        self.clients = Clients(grid, plan, folder, progress)
        if plan.config.clients.head == "ridge":
            self.clients.head = lambda: self.model.frozen()
        self._plan = plan
        self.folder = folder
        self._progress = progress
        self._resources = ExitStack()
        self._resources.callback(remove, scratch_of(self.clients.common.run))
        self._embedders: dict[str, Embedder] = {}
        self._spec: GeneratorSpec | None = None
        self._cache: CachingBackend | None = None

    def close(self) -> None:
        """Stop the generator's server, and delete what simulated clients have cached."""
        self._progress.watch = lambda: None
        self._resources.close()

    @cached_property
    def model(self) -> Classifier:
        """The global model."""
        model, extension = self.new_model(self.config.server.model), self._plan.extension
        if extension and extension.continues_global:
            continue_from(extension.earlier.model(), model)
        return model

    def new_model(self, name: str, labels: list[str] | None = None) -> Classifier:
        """Load a pretrained classifier, with the global model's fine-tuning method."""
        config, plan = self.config, self._plan
        task = replace(plan.task, label_names=labels or self.labels)
        return new_classifier(name, task, config, config.server, plan.compute)

    def new_language_model(self) -> Classifier:
        """Load the generator as clients begin to fine-tune it, on the CPU and not to be run."""
        return new_language_model(self._plan.task, self.config, Compute.choose("cpu"), is_run=False)

    @cached_property
    def head(self) -> HeadFitter:
        if not (isinstance(self.model, SentenceClassifier) and self.config.server.head == "ridge"):
            raise RunError('A closed-form head needs server.head = "ridge".')
        return HeadFitter(self.model)

    def fit_head(self) -> None:
        """Solve for the global model's head from sums over every client's rows."""
        if self.clients.active:
            name = printable(self.config.server.model)
            self._progress.say(f"Clients embed their rows with {name}")
        if self.config.is_one_shot:
            OneShot(self._plan, self.clients, self.head).fit()
        else:
            self.head.fit(self.clients.everyone(), self.labels)

    def refit_head(self) -> None:
        """Solve for the head again on the fine-tuned embedder, and give clients the result.

        Averaging shifts all embeddings alike, which would leave the old head's threshold far off.
        """
        self.clients.everyone().load(self.model.trained())
        try:
            self.fit_head()
        except BudgetUsedUp:
            self._progress.note("Too little ε was left for a new head, so the first one stays.")
        self.clients.everyone().load(self.model.frozen())

    def embed_globally(self, texts: Sequence[Text]) -> Tensor:
        """Embed texts with the embedder beneath the closed-form head."""
        with self._progress.phase("embed", len(texts), "texts"):
            return self.head.model.embedder(texts)

    @property
    def epsilon(self) -> float | None:
        """The most that any ledger has spent."""
        if not self.config.dp_guarantee:
            return None
        spent = [self._ledger.epsilon()] if self._ledger else []
        if extension := self._plan.extension:  # its list includes clients that this run lacks
            spent += filter(None, extension.spent.values())
        return max([*spent, *(client.epsilon or 0.0 for client in self.clients.all)])

    def private_mean(self, clipping_norm: float, quantile: float | None) -> PrivateMean:
        """Build the mechanism of client-level DP. One call of it a round spends the target ε."""
        privacy, phase = self.config.dp_guarantee, self._plan.client_level_phase()
        if privacy is None or phase is None:
            raise RunError("A private mean needs [privacy], and the setting 'client-level-dp'.")
        ledger, run = Ledger(self.folder.ledger()), self.folder.read_result()["run_id"]
        rng = SecureRng(self.config.seed if privacy.reproducible else None)

        def charge(step: Phase) -> None:
            request = mean_request(self._progress.round)
            ledger.charge(step, run, request, pending=request)

        return PrivateMean(phase, len(self.clients.all), charge, rng, clipping_norm, quantile)

    def score_clients_alone(self) -> None:
        """Record the clients' scores as the baseline, if they have only trained alone so far."""
        if self.config.evaluation.alone and self._plan.scores_clients:
            self.clients.evaluate()
            for client in self.clients.all:
                client.alone = client.scores.get(self.problem.metric)

    def shared_texts(self) -> list[Text]:
        """Draw a round's unlabelled texts from `data.public`, or else generate them."""
        count, public = self.config.generator.texts_per_round, self._plan.public_texts
        if public:
            number = self._plan.earlier_rounds + self._progress.round
            rows = random_stream(self.config.seed, "public", number).permutation(len(public))
            return [public[row] for row in rows[:count]]
        samples = self.generate(count)
        self.record_texts(samples)
        return [sample.text for sample in samples]

    def inherit_ledger(self, earlier: RunFolder) -> None:
        """Count what an earlier run spent, for a strategy that continues that run's work."""
        if self.config.dp_guarantee:
            copy_ledgers(earlier, self.folder)

    def use_generator(self, tuned: TunedGenerator) -> None:
        """Generate with it from now on. The labels of `generate` are then its histogram's cells."""
        ProcessGroup.current().shut_down()  # the other ranks' GPUs are needed no longer
        self._spec = tuned.spec(self.config.generator)

    @property
    def has_generated(self) -> bool:
        return "generator" in vars(self)

    @cached_property
    def generator(self) -> Generator:
        plan, run = self._plan, self.folder.read_result()["run_id"]
        waiting = self._progress.waiting_for("the generator's server")
        spec = generator_as_begun(self._spec or plan.generator, self.folder)
        opening = spec.open(plan.placement, self.config.seed, run, self.folder.path, waiting)
        generator, self._progress.watch = self._resources.enter_context(opening)
        record_generator_precision(self.folder, generator.backend.precision)
        if cache := spec.settings.cache:
            self._cache = spec.caching(generator.backend, cache, plan.placement.generator)
            generator.backend = self._cache
        return generator

    @property
    def seconds_saved(self) -> float:
        """The time saved by texts that another run had already generated."""
        return self._cache.seconds_saved if self._cache else 0.0

    def generate(
        self, count: int, labels: list[int] | None = None, known: Iterable[Text] | None = None
    ) -> list[Sample]:
        """Generate texts for `count` labels, by default uniformly drawn, and drop unusable ones.

        Given the texts that are `known`, duplicates and refusals are unusable too.
        """
        return self._generate(count, labels, None, known)

    def generate_from(self, requests: Sequence[tuple[int, Chat]]) -> list[Sample]:
        """Generate texts for these labels and chats, as `generator.prompts.draw` gives them."""
        return self._generate(len(requests), [y for y, _ in requests], [c for _, c in requests])

    def embed(self, name: str, texts: Sequence[Text]) -> Tensor:
        if name not in self._embedders:
            self._embedders[name] = new_embedder(name, self.config, self._plan.compute)
        with self._progress.phase("embed", len(texts), "texts"):
            return self._embedders[name](texts)

    def publish(self, texts: Sequence[Text], labels: Sequence[int]) -> None:
        """Write them as the run's synthetic data set, in place of any earlier one."""
        label = self.config.data.label_columns[0]
        rows = [
            {**dict(zip(self.text_columns, text, strict=True)), label: self.labels[own]}
            for text, own in zip(texts, labels, strict=True)
        ]
        self.publish_rows(rows)

    def publish_rows(self, rows: Sequence[Record]) -> None:
        write_synthetic_set(self.folder, rows, self.config, self.epsilon)

    def prefer(self, pairs: Sequence[tuple[Sample, Sample]], beta: float) -> None:
        """Train the generator by DPO towards the first of each pair, which share their prompt."""
        with (
            self._progress.phase("prefer", len(pairs), "pairs") as phase,
            explaining_memory("training the generator", "Lower generator.micro-batch-tokens"),
        ):
            traces = [(better.trace, worse.trace) for better, worse in pairs]
            self.generator.prefer(traces, beta, self._seed("prefer"), phase.advance)

    def reinforce(self, samples: Sequence[Sample], rewards: Tensor) -> None:
        """Train the generator on texts that it has written since its last update."""
        with (
            self._progress.phase("reward", len(samples), "texts") as phase,
            explaining_memory("training the generator", "Lower generator.micro-batch-tokens"),
        ):
            self.generator.reinforce(samples, rewards, self._seed("reward"), phase.advance)

    def fit(self, texts: Sequence[Text], objective: Objective, passes: int) -> None:
        """Train the global model, with one optimizer for the whole run."""
        self._fit(self._trainer, texts, objective, passes)

    def fit_afresh(
        self,
        model: Classifier,
        texts: Sequence[Text],
        objective: Objective,
        passes: int,
        schedule: Callable[[float], float],
    ) -> None:
        """Train any model with a new optimizer, whose learning rate follows `schedule`."""
        trainer = Trainer(model, self.config.server)
        trainer.schedule = schedule
        self._fit(trainer, texts, objective, passes)

    def record_texts(self, samples: Sequence[Sample], **figures: Tensor) -> None:
        """Add the texts to synthetic.jsonl, each with its entry of every one of `figures`."""
        self.folder.add_texts(
            {
                "round": self._progress.round,
                "label": self.labels[sample.label],
                **dict(zip(("text", "text_pair"), sample.text, strict=False)),
                **{name: values[row].item() for name, values in figures.items()},
            }
            for row, sample in enumerate(samples)
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the weights and optimizers that it has made so far."""
        made = vars(self)
        return {
            "model": self.model.weights() if "model" in made else {},
            "moments": self._trainer.optimizer_state() if "_trainer" in made else {},
            "head": self.head.state_dict() if "head" in made else {},
            "entries": len(self._ledger.phases()) if self._ledger else 0,
            "generator": self.generator.state_dict() if self.has_generated else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("entries"):
            Ledger(self.folder.ledger()).check_not_older(state["entries"])
        if state["model"]:
            self.model.load_weights(state["model"])
        if state["moments"]:
            self._trainer.load_optimizer_state(state["moments"])
        if state.get("head"):
            self.head.load_state_dict(state["head"])
        if state["generator"]:
            self.generator.load_state_dict(state["generator"])

    @property
    def _ledger(self) -> Ledger | None:
        return Ledger(file) if (file := self.folder.ledger()).exists() else None

    @cached_property
    def _trainer(self) -> Trainer:
        return Trainer(self.model, self.config.server)

    def _generate(
        self,
        count: int,
        labels: list[int] | None,
        chats: list[Chat] | None,
        known: Iterable[Text] | None = None,
    ) -> list[Sample]:
        sentences = self._plan.prompts.sentences
        unit = "texts" if sentences == 1 else "sentences"
        with (
            self._progress.phase("generate", count * sentences, unit) as phase,
            explaining_memory("generating", "Lower generator.batch-size"),
        ):
            seed = self._seed("generate")
            return self.generator.write(count, seed, phase.advance, labels, chats, known)

    def _fit(
        self, trainer: Trainer, texts: Sequence[Text], objective: Objective, passes: int
    ) -> None:
        with (
            self._progress.phase("train-global", len(texts) * passes, "texts") as phase,
            explaining_memory("training the global model", "Lower server.batch-size"),
        ):
            tokens = trainer.classifier.tokenize(texts)
            trainer.fit(tokens, objective, passes, self._seed("train-global"), phase.advance)

    def _seed(self, action: str) -> int:
        earlier = [rounds] if (rounds := self._plan.earlier_rounds) else []
        return derive_seed(self.config.seed, "server", self.clients.next_request(action), *earlier)
