"""A run's plan: all that is settled before any training, and what follows from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedsyn.config.schema import Config, Settings
from fedsyn.data.examples import Task, Text
from fedsyn.data.federated import FederatedDataset
from fedsyn.data.stores import data_folder
from fedsyn.data.tasks import load_public_texts
from fedsyn.generation.prompts import Prompts
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget, inherited, noises_for
from fedsyn.runs.budgets import budget_of, reference_of
from fedsyn.runs.extending import Extension
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.provenance import earlier_runs, provenance_of
from fedsyn.runs.tuned_generator import TunedGenerator
from fedsyn.runtime.devices import Compute
from fedsyn.runtime.placement import Placement
from fedsyn.strategy import Spec, Strategy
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
        runs = (reference_of(self.config, c, self.dataset.sizes[c]) for c in self.extreme_clients)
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

    @property
    def extreme_clients(self) -> set[int]:
        """Each model's smallest and largest client, as calibrating all takes minutes."""
        by_model: dict[str, list[int]] = {}
        for client in np.argsort(self.dataset.sizes).tolist():
            if self.dataset.sizes[client]:
                by_model.setdefault(repr(self.config.clients.model_of(client)), []).append(client)
        return {clients[end] for clients in by_model.values() for end in (0, -1)}
