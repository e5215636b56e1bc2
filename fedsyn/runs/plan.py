"""Everything that can be settled, and refused, before any training."""

from dataclasses import dataclass

import numpy as np

from fedsyn.config.schema import Config, Settings, StrategyConfig
from fedsyn.data.examples import Task
from fedsyn.data.labels import is_number
from fedsyn.data.partition import partition
from fedsyn.data.tasks import load_task
from fedsyn.devices import Compute
from fedsyn.errors import listing
from fedsyn.generation.prompts import Prompts
from fedsyn.generation.task_prompts import complete_prompt
from fedsyn.strategy import Strategy, find_strategy, strategy_settings


@dataclass(frozen=True)
class Plan:
    config: Config  # with the prompt and the strategy's settings written out
    strategy: type[Strategy]
    settings: Settings
    compute: Compute
    task: Task
    partition: list[np.ndarray]
    prompts: Prompts

    @classmethod
    def of(cls, config: Config) -> "Plan":
        settings = strategy_settings(config.strategy)
        compute = Compute.choose(config.device, config.precision)
        task = load_task(config.data, config.seed)
        prompt = complete_prompt(config.prompt, task)
        tables = {**config.strategy.tables, config.strategy.name: settings.as_table()}
        strategy = StrategyConfig(name=config.strategy.name, **tables)
        plan = cls(
            config=config.model_copy(update={"prompt": prompt, "strategy": strategy}),
            strategy=find_strategy(config.strategy.name),
            settings=settings,
            compute=compute,
            task=task,
            partition=partition(
                task.train.labels, config.clients.count, config.partition, config.seed
            ),
            prompts=Prompts.of(prompt, task.label_names, len(task.text_columns)),
        )
        plan._check_models()
        return plan

    @property
    def classifiers(self) -> list[str]:
        """The pretrained classifiers that the strategy will use."""
        names = [self.config.server.model] if self.strategy.uses_global_model else []
        if self.strategy.uses_clients:
            names += [model.name for model in self.config.clients.models]
        return list(dict.fromkeys(names))

    @property
    def models(self) -> list[str]:
        generator = [self.config.generator.model] if self.strategy.uses_generator else []
        return self.classifiers + generator

    @property
    def notes(self) -> list[str]:
        """What the user should know before trusting the result."""
        notes = list(self.task.notes)
        empty = [client for client, rows in enumerate(self.partition) if not len(rows)]
        if empty and self.strategy.uses_clients:
            notes.append(
                f"The partition leaves {len(empty)} client(s) without rows ({listing(empty)}). "
                "They take no part and have no score."
            )
        if self.strategy.uses_generator and all(map(is_number, self.prompts.labels)):
            notes.append(
                "The labels are numbers, which tell the generator nothing. Say what each means in "
                f'[prompt.labels], as in: "{self.task.label_names[0]}" = "a complaint".'
            )
        return notes

    def _check_models(self) -> None:
        # Imported last: transformers takes seconds, and most mistakes are found without it.
        from fedsyn.generation.in_process import check_generator
        from fedsyn.models.classifier import check_classifier

        for name in self.classifiers:
            check_classifier(name, self.config.data.max_length)
        if self.strategy.uses_generator:
            check_generator(self.config.generator, self.prompts.longest(), self.prompts.sentences)
