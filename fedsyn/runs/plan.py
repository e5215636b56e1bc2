"""A run's plan: everything that can be decided, or refused, before any training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedsyn.config.schema import ClientsConfig, Config, Settings
from fedsyn.config.tables import dotted, spell
from fedsyn.config.validate import validate
from fedsyn.data.examples import Task, Text
from fedsyn.data.federated import FederatedDataset
from fedsyn.data.stores import data_folder
from fedsyn.data.tasks import load_public_texts
from fedsyn.generation.prompts import Prompts
from fedsyn.generation.task_prompts import complete_prompt
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget, inherited, noises_for
from fedsyn.runs.budgets import budget_of, reads_rows, reference_of, releases_size
from fedsyn.runs.checks import (
    check_folders,
    check_frozen_a,
    check_head,
    check_language,
    check_models,
    check_problem,
    check_task,
)
from fedsyn.runs.extending import Extension, after_earlier_run
from fedsyn.runs.federation import check_federation, without_rows
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.provenance import EXTENDED, earlier_runs, inheriting_epsilon, provenance_of
from fedsyn.runs.safeguards import check_new_run, check_public_inputs, check_rows
from fedsyn.runs.tracking import check_trackers
from fedsyn.runs.tuned_generator import TunedGenerator, borrowed_generator, with_generator_of
from fedsyn.runs.unseen import check_initial_models
from fedsyn.runtime.devices import Compute
from fedsyn.runtime.placement import Placement
from fedsyn.strategy import Spec, Strategy, find_strategy, strategy_settings, with_strategy_settings
from fedsyn.utils.errors import InputError

if TYPE_CHECKING:
    from fedsyn.generation.backends import GeneratorSpec


@dataclass(frozen=True)
class Plan:
    config: Config  # with the prompt and the strategy's settings written out
    strategy: type[Strategy]
    settings: Settings
    placement: Placement
    dataset: FederatedDataset
    prompts: Prompts
    missing_requirements: tuple[str, ...] = ()  # what this machine lacks for the generator's server
    deployed: bool = False  # if so, the rows are at sites and the dataset is empty
    awaits_sizes: bool = False  # if so, the defaults that follow from noisy sizes are still unset
    overridden: tuple[str, ...] = ()  # a note for each written value that the strategy replaced
    extension: Extension | None = None
    tuned: TunedGenerator | None = None  # an earlier run's, in place of the pretrained generator

    @classmethod
    def of(cls, config: Config, deployed: bool = False, begun: RunFolder | None = None) -> "Plan":
        """Draft a plan and check that it can run here. `begun` is the folder of a resumed run."""
        plan = cls.draft(config, deployed, begun)
        plan.check_ready()
        return plan

    @classmethod
    def draft(
        cls, config: Config, deployed: bool = False, begun: RunFolder | None = None
    ) -> "Plan":
        if begun:
            from fedsyn.runs.defaults import as_begun

            config = as_begun(config, begun.read_config())
        settings = strategy_settings(config.strategy)
        placement = Placement.of(config)
        check_folders(config)
        check_trackers(config.tracking)
        chosen = find_strategy(config.strategy.name)
        written, config = config, chosen.configure(config, settings)
        overridden = tuple(_overridden(written, config))
        config = after_earlier_run(config)
        check_head(config, chosen.spec)
        check_problem(config, chosen.spec)
        if chosen.spec.is_centralized or deployed:
            partition = config.partition.model_copy(update={"column": None})
            config = config.model_copy(update={"partition": partition})
        if not config.partition.column:  # else the rows say how many clients there are
            check_federation(config, deployed)
        if not begun:
            check_new_run(config)
        check_public_inputs(config)
        config, dataset = (
            without_rows(config) if deployed else (config, FederatedDataset.of(config))
        )
        task = dataset.task
        if task.holders:
            config = chosen.configure(_with_clients(config, len(dataset.rows)), settings)
            check_federation(config, deployed)
        check_task(config, task)
        stored = begun.read_config().prompt if begun else None
        is_prompted = chosen.spec.uses_generator and not task.format
        prompt = complete_prompt(config.prompt, task, stored, is_prompted)
        prompts = Prompts.of(prompt, task.label_names, len(task.text_columns))
        prompts = replace(prompts, continues_texts=chosen.spec.generator == "continuing")
        if tuned := borrowed_generator(config, chosen.spec, task):
            config, prompts = with_generator_of(config, tuned), tuned.prompts(task.label_names)
        plan = cls(
            config=with_strategy_settings(config).model_copy(update={"prompt": prompt}),
            strategy=chosen,
            settings=settings,
            placement=placement,
            dataset=dataset,
            prompts=prompts,
            deployed=deployed,
            overridden=overridden,
            tuned=tuned,
        )
        missing_requirements = tuple(check_models(plan))
        plan = replace(plan, extension=Extension.of(plan))
        if not begun:
            check_language(plan)
            check_frozen_a(plan)
            check_initial_models(config, task, plan.models)
        from fedsyn.runs.defaults import with_threads

        threaded = with_threads(plan.config, chosen.spec.trains_clients, deployed)
        plan = replace(plan, config=threaded, missing_requirements=missing_requirements)
        if placement.vllm_gpus:
            from fedsyn.runs.memory import with_vllm_share

            plan = replace(plan, placement=with_vllm_share(plan))
        has_sizes = releases_size(config) and not deployed
        if begun:
            return plan.with_sizes(begun.read_sizes() if has_sizes else None)
        is_apart = plan.extension and not plan.extension.reads_rows_again
        earlier = [run for run in plan.earlier_runs if not (is_apart and run.get(EXTENDED))]
        config = inheriting_epsilon(plan.config, earlier, deployed)
        plan = replace(plan, config=config, awaits_sizes=has_sizes)
        foreseen = plan.foreseen() if plan.awaits_sizes else plan.with_sizes(None)
        check_rows(foreseen.config, foreseen.dataset)
        return plan._without_sizes() if plan.awaits_sizes else foreseen

    def with_sizes(self, released: Sequence[int] | None) -> "Plan":
        """Complete the plan with the noisy sizes, if clients release any."""
        dataset = self.dataset.with_sizes(self.config, released) if released else self.dataset
        plan = replace(self, dataset=dataset, awaits_sizes=False)
        is_unread = self.config.partitions_by_hash and not reads_rows(self.config)
        if self.spec.is_client_level_dp or is_unread:
            plan = plan._without_sizes()
        plan = replace(plan, config=plan._with_defaults())
        plan._check_budgets()
        return plan

    def foreseen(self) -> "Plan":
        """Complete the plan with exact sizes, to show to the data holder. It is never run."""
        exact = [max(units, 1) for units in self.dataset.units]
        return self.with_sizes(exact) if self.awaits_sizes else self

    def check_ready(self) -> None:
        if self.missing_requirements:
            raise InputError("\n".join(self.missing_requirements))

    @property
    def spec(self) -> Spec:
        return self.strategy.spec

    @property
    def task(self) -> Task:
        return self.dataset.task

    @property
    def partition(self) -> list[np.ndarray]:
        return self.dataset.rows

    @property
    def hides_times(self) -> bool:
        """Timings would reveal a client's size, and which clients took part in a round."""
        is_secret = self.config.data.is_own or self.deployed or self.spec.is_client_level_dp
        return bool(self.config.dp_guarantee) and is_secret

    @property
    def earlier_runs(self) -> list[Record]:
        """The runs that trained the models which this one starts from."""
        tuned = [self.config.generator.model] * self.spec.tunes_generator
        runs = earlier_runs([*self.models, *tuned]) + (
            self.extension.runs if self.extension else []
        )
        if self.skips_tuning and (continued := self.config.generator.from_run):
            # The ledgers that it takes over count these, whichever models it names itself.
            runs = RunFolder(continued).read_result().get("started_from", []) + runs
        if self.tuned:
            model = {"model": str(self.tuned.weights)}
            runs += [run | model for run in provenance_of(self.tuned.folder)]
        return list({run["run"]: run for run in runs}.values())

    @property
    def skips_tuning(self) -> bool:
        """Whether the run only repeats the later stages of the one that tuned the generator."""
        return self.spec.tunes_generator and self.config.generator.from_run is not None

    @property
    def earlier_rounds(self) -> int:
        """An extension's random draws go on from those of the runs before it."""
        return self.extension.rounds if self.extension else 0

    @property
    def kept_sums(self) -> dict[int, Record]:
        """The clients whose one-shot sums stand, so that they are asked nothing."""
        return self.extension.kept if self.extension else {}

    def is_asked(self, client: int) -> bool:
        return client not in self.kept_sums and not self.config.membership.is_withdrawn(client, 1)

    @property
    def uses_generator(self) -> bool:
        return self.spec.uses_generator and not self.public_texts

    @property
    def generates(self) -> bool:
        """Whether the run generates texts, with a pretrained or a fine-tuned generator."""
        return self.uses_generator or self.spec.tunes_generator

    @property
    def public_texts(self) -> list[Text]:
        return self.public[0]

    @property
    def lists_clients(self) -> bool:
        """Whether the result lists each client with its size and ε."""
        return self.spec.uses_clients and not self.spec.is_client_level_dp

    def model_name(self, client: int) -> str:
        if self.spec.trains_clients:
            return self.config.clients.model_of(client).name
        heads = [self.config.server.model] * self.has_head
        return ", ".join(self.embedders + heads) or "no model"

    @property
    def has_head(self) -> bool:
        """Whether the run solves for a closed-form head."""
        return self.config.server.head == "ridge"

    @property
    def embedders(self) -> list[str]:
        return self.strategy.embedders(self.settings)

    @property
    def shares_tests(self) -> bool:
        return self.config.federation.score_sites or not self.deployed

    @property
    def scores_clients(self) -> bool:
        has_models = self.spec.trains_clients and not self.spec.tunes_generator
        return self.lists_clients and has_models and self.shares_tests and len(self.task.test) > 0

    @property
    def saves_client_models(self) -> bool:
        return self.config.clients.keep_models is not False or self.spec.is_centralized

    @property
    def clients_hold_updates(self) -> bool:
        """Whether a client's model is a mere update of the global one, which a rerun repeats."""
        is_averaged = self.spec.sends_weights and self.strategy.local_training is None
        has_one_model = len({model.name for model in self.config.clients.models}) == 1
        return is_averaged and has_one_model and not self.config.dp_noise

    @property
    def scores_alone(self) -> bool:
        """Whether clients also train alone as a baseline, which under DP would cost ε."""
        config, spec = self.config, self.spec
        if not config.evaluation.alone or config.dp_noise or spec.is_centralized:
            return False
        if spec.trains_clients:
            return self.scores_clients
        return self.has_head and self.shares_tests

    @property
    def loads_client_models(self) -> bool:
        """Whether the server's machine loads the client models. Sites check their own."""
        has_any = self.spec.uses_clients and self.spec.trains_clients
        return has_any and (self.spec.sends_weights or not self.deployed)

    def client_level_phase(self) -> Phase | None:
        """Return the server's noise for the whole run under client-level DP."""
        config = self.config
        if not (config.dp_guarantee and self.spec.is_client_level_dp):
            return None
        phase = Phase(config.clients.fraction, 1.0, config.rounds)
        earlier = inherited(config.dp_guarantee)
        return replace(phase, noise=noises_for(config.dp_guarantee, [phase], beside=earlier)[0])

    def budget(self, client: int) -> Budget | None:
        """Return the budget that a private client will also compute for itself."""
        size = self.dataset.sizes[client]
        has_one = self.config.dp_noise and size and self.lists_clients
        return budget_of(self.config, client, size) if has_one else None

    @cached_property
    def reference(self) -> Record | None:
        """The private run that a low-batch proxy run imitates, at its costliest client."""
        if self.config.dp_guarantee or not (self.config.dp_noise and self.lists_clients):
            return None
        runs = (reference_of(self.config, c, self.dataset.sizes[c]) for c in self._extremes())
        return max(runs, key=lambda run: run["epsilon"])

    @property
    def compute(self) -> Compute:
        return self.placement.server

    @property
    def generator(self) -> "GeneratorSpec":
        from fedsyn.generation.backends import GeneratorSpec

        if self.tuned:
            return self.tuned.spec(self.config.generator, self.task.label_names)
        return GeneratorSpec(self.config.generator, self.prompts, self.spec.generator == "trained")

    @property
    def client_inputs(self) -> list[Path]:
        """The files and folders that simulated clients read."""
        data, models = self.config.data, list(map(Path, self.embedders))
        models += [Path(model.name) for model in self.config.clients.models]
        models += [Path(self.config.server.model)] * self.has_head
        paths = [*data.labelled_files, data_folder(), *(m for m in models if m.is_absolute())]
        return list(dict.fromkeys(filter(None, paths)))

    @property
    def classifiers(self) -> list[str]:
        """The pretrained classifiers that the strategy will use."""
        names = [self.config.server.model] if self.spec.uses_global_model else []
        if self.spec.uses_clients and self.spec.trains_clients:
            names += [model.name for model in self.config.clients.models]
        return list(dict.fromkeys(names))

    @property
    def readers(self) -> list[str]:
        """The classifiers and embedders that read the texts, and that this machine opens."""
        if self.task.format:
            return []
        names = [self.config.server.model] * (self.spec.uses_global_model or self.has_head)
        if self.loads_client_models and not self.spec.tunes_generator:
            names += [model.name for model in self.config.clients.models]
        return names + self.embedders

    @property
    def models(self) -> list[str]:
        generator = [self.config.generator.model] if self.uses_generator else []
        return self.classifiers + self.embedders + generator

    @cached_property
    def public(self) -> tuple[list[Text], list[str]]:
        """The texts of `data.public`, and notes on them."""
        file = self.config.data.public
        if file and self.spec.generator == "public-or-frozen":
            return load_public_texts(file, self.task.text_columns, self.task.test.texts)
        return [], []

    def _without_sizes(self) -> "Plan":
        if self.deployed:
            return self
        return replace(self, dataset=replace(self.dataset, sizes=[1] * len(self.partition)))

    def _with_defaults(self) -> Config:
        from fedsyn.runs import defaults

        spec, config = self.spec, self.config
        if not self.deployed:
            config = defaults.with_delta(config, sum(self.dataset.sizes))
        trains = spec.uses_clients and spec.trains_clients
        if trains and not (self.task.format or spec.tunes_generator):
            # A simulation of sites knows no more than their server would, and so gives its numbers.
            at_sites, classes = self.deployed or config.data.sites, len(self.task.label_names)
            local_models = self.classifiers if spec.sends_weights or not at_sites else []
            sizes = [] if at_sites or spec.is_client_level_dp else self.dataset.sizes
            private = bool(config.dp_noise) and not spec.is_client_level_dp
            config = defaults.with_training(config, sizes, classes, local_models, private)
        if spec.tunes_generator:
            config = defaults.with_generator_training(config)
        if spec.uses_global_model and not (self.task.format or self.has_head):
            config = defaults.with_server_rate(config)
        return defaults.settled(config)

    def _check_budgets(self) -> None:
        self.client_level_phase()
        for client in self._extremes():
            self.budget(client)

    def _extremes(self) -> set[int]:
        """Return each model's smallest and largest client, as calibrating all takes minutes."""
        by_model: dict[str, list[int]] = {}
        for client in np.argsort(self.dataset.sizes).tolist():
            if self.dataset.sizes[client]:
                by_model.setdefault(repr(self.config.clients.model_of(client)), []).append(client)
        return {clients[end] for clients in by_model.values() for end in (0, -1)}


def _overridden(written: Config, configured: Config) -> Iterator[str]:
    """Yield a note for each value, other than a default, that `Strategy.configure` has changed."""
    values = written.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    # Where a key has a value for each fine-tuning method, the user has written the new one too.
    tables = {"clients": written.clients, "server": written.server}
    single = dict(dotted(values | {name: t.table_for(t.tuning) for name, t in tables.items()}))
    used = dict(dotted(configured.as_table()))
    for key, value in dotted(values):
        if key in single and value is not None and used.get(key) != value:
            action = f"uses {spell(used[key])} instead" if key in used else "leaves it unset"
            yield f"The config has {key} = {spell(value)}, but {written.strategy.name} {action}."


def _with_clients(config: Config, count: int) -> Config:
    clients = validate(ClientsConfig, config.clients.as_table() | {"count": count}, "clients.")
    return config.model_copy(update={"clients": clients})
