"""Everything that can be settled, and refused, before any training."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedsyn.config.schema import Config, Settings, StrategyConfig
from fedsyn.data.builtin import data_folder
from fedsyn.data.examples import Task, Text
from fedsyn.data.holdings import Holdings
from fedsyn.data.labels import is_number
from fedsyn.data.tasks import load_public_texts
from fedsyn.devices import Compute
from fedsyn.errors import InputError, listing
from fedsyn.generation.prompts import Prompts
from fedsyn.generation.task_prompts import complete_prompt
from fedsyn.placement import Placement
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget, with_noise
from fedsyn.runs.guarantee import caveats, check_public_inputs
from fedsyn.runs.tracking import check_trackers
from fedsyn.strategy import Strategy, find_strategy, strategy_settings

if TYPE_CHECKING:
    from fedsyn.generation.backends import GeneratorSpec


@dataclass(frozen=True)
class Plan:
    config: Config  # with the prompt and the strategy's settings written out
    strategy: type[Strategy]
    settings: Settings
    placement: Placement
    holdings: Holdings
    prompts: Prompts
    obstacles: tuple[str, ...] = ()  # what this machine lacks for the generator's server

    @classmethod
    def of(cls, config: Config) -> "Plan":
        """A plan that can run here."""
        plan = cls.draft(config)
        plan.check_ready()
        return plan

    @classmethod
    def draft(cls, config: Config) -> "Plan":
        settings = strategy_settings(config.strategy)
        placement = Placement.of(config)
        _check_folders(config)
        check_trackers(config.tracking)
        check_public_inputs(config)
        chosen = find_strategy(config.strategy.name)
        config = chosen.configure(config, settings)
        holdings = Holdings.of(config)
        task = holdings.task
        prompt = complete_prompt(config.prompt, task)
        tables = {**config.strategy.tables, config.strategy.name: settings.as_table()}
        strategy = StrategyConfig(name=config.strategy.name, **tables)
        plan = cls(
            config=config.model_copy(update={"prompt": prompt, "strategy": strategy}),
            strategy=chosen,
            settings=settings,
            placement=placement,
            holdings=holdings,
            prompts=Prompts.of(prompt, task.label_names, len(task.text_columns)),
        )
        plan._check_budgets()
        return replace(plan, obstacles=tuple(plan._check_models()))

    def check_ready(self) -> None:
        if self.obstacles:
            raise InputError("\n".join(self.obstacles))

    @property
    def task(self) -> Task:
        return self.holdings.task

    @property
    def partition(self) -> list[np.ndarray]:
        return self.holdings.rows

    @property
    def uses_generator(self) -> bool:
        return self.strategy.uses_generator and not self.public_texts

    @property
    def public_texts(self) -> list[Text]:
        return self._public[0]

    @property
    def keeps_client_models(self) -> bool:
        return self.strategy.uses_clients and not self.strategy.protects_whole_clients

    def client_level_phase(self) -> Phase | None:
        """The server's noise for the whole run, if it protects whole clients."""
        config = self.config
        if not (config.guarantee and self.strategy.protects_whole_clients):
            return None
        return with_noise(config.guarantee, Phase(config.clients.fraction, 1.0, config.rounds))[0]

    def budget(self, client: int) -> Budget | None:
        """What the client will work out for itself, if it trains privately."""
        config, size = self.config, self.holdings.sizes[client]
        if not (config.guarantee and size and self.keeps_client_models):
            return None
        run = config.rounds, self.settings
        uses = self.strategy.trainings(*run), self.strategy.releases(*run)
        return Budget.of(config.guarantee, config.clients.settings_of(client), size, *uses)

    @property
    def compute(self) -> Compute:
        return self.placement.server

    @property
    def generator(self) -> "GeneratorSpec":
        from fedsyn.generation.backends import GeneratorSpec

        return GeneratorSpec(self.config.generator, self.prompts, self.strategy.trains_generator)

    @property
    def client_inputs(self) -> list[Path]:
        """The files and folders that simulated clients read."""
        data, models = self.config.data, [Path(m.name) for m in self.config.clients.models]
        paths = [*data.labelled_files, data_folder(), *(m for m in models if m.is_absolute())]
        return list(dict.fromkeys(filter(None, paths)))

    @property
    def classifiers(self) -> list[str]:
        """The pretrained classifiers that the strategy will use."""
        names = [self.config.server.model] if self.strategy.uses_global_model else []
        if self.strategy.uses_clients:
            names += [model.name for model in self.config.clients.models]
        return list(dict.fromkeys(names))

    @property
    def models(self) -> list[str]:
        generator = [self.config.generator.model] if self.uses_generator else []
        return self.classifiers + generator

    @property
    def notes(self) -> list[str]:
        """What the user should know before trusting the result."""
        privacy, sizes = self.config.guarantee, self.holdings.sizes
        # The task's own notes count private rows.
        notes = caveats(self.config, max(sizes)) if privacy else list(self.task.notes)
        notes += self._public[1]
        if self.config.data.score_on == "validation":
            notes.append("Scores are on validation rows, for choosing settings; none is a result.")
        empty = [client for client, size in enumerate(sizes) if not size]
        if empty and self.keeps_client_models:
            notes.append(
                f"The partition leaves {len(empty)} client(s) without rows ({listing(empty)}). "
                "They take no part and have no score."
            )
        if self.uses_generator and all(map(is_number, self.prompts.labels)):
            notes.append(
                "The labels are numbers, which tell the generator nothing. Say what each means in "
                f'[prompt.labels], as in: "{self.task.label_names[0]}" = "a complaint".'
            )
        if self.uses_generator and self.config.generator.backend == "openai":
            notes.append(
                "OpenAI's protocol has no top-k and no ban on repeated n-grams, so the server's "
                "defaults stand in for generator.top-k and generator.no-repeat-ngram-size."
            )
        return notes

    @cached_property
    def _public(self) -> tuple[list[Text], list[str]]:
        file = self.config.data.public
        if file and self.strategy.takes_public_texts:
            return load_public_texts(file, self.task)
        return [], []

    def _check_budgets(self) -> None:
        """Those at the extremes of each model's clients: calibrating all could take minutes."""
        self.client_level_phase()
        by_model: dict[str, list[int]] = {}
        for client in np.argsort(self.holdings.sizes).tolist():
            if self.holdings.sizes[client]:
                by_model.setdefault(repr(self.config.clients.model_of(client)), []).append(client)
        for clients in by_model.values():
            self.budget(clients[0])
            self.budget(clients[-1])

    def _check_models(self) -> list[str]:
        # Imported last: transformers takes seconds, and most mistakes are found without it.
        from fedsyn.models.classifier import check_classifier

        config = self.config
        if self.strategy.uses_global_model:
            check_classifier(config.server.model, config.data.max_length, config.server)
        if self.strategy.uses_clients:
            for name in dict.fromkeys(model.name for model in config.clients.models):
                check_classifier(name, config.data.max_length, config.clients)
        return self.generator.obstacles() if self.uses_generator else []


def _check_folders(config: Config) -> None:
    for key, folder in (
        ("clients.state-folder", config.clients.state_folder),
        ("generator.adapter-folder", config.generator.adapter_folder),
    ):
        if folder and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):  # noqa: PTH112
            raise InputError(f"{key} is {folder}, which is no folder to write in; create it.")
