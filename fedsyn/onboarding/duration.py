"""Estimating a run's duration from its floating-point operations and this machine's speed."""

import math
import time
from functools import cache

import numpy as np
import torch

from fedsyn.data.splits import subsample
from fedsyn.models.building import random_features
from fedsyn.models.hub import load_model_config, measuring_tokenizer
from fedsyn.models.tokens import set_keep, tokenize
from fedsyn.runs.plan import Plan
from fedsyn.runtime.arithmetic import fast_arithmetic

USUAL_PASSES = 10  # of a strategy that chooses them during the run
START_SECONDS = 25  # imports, Flower and Ray
EFFICIENCY = 0.65  # a model's speed, relative to one large matrix product
BACKWARD = 3.5  # a training step's work, in forward passes
SMALL_MODEL = 1.5e6  # the overhead per token of any model, in operations
DECODING = 2.0  # a generated token's work, in forward passes
SAMPLED_TEXTS = 1000


def estimated_seconds(plan: Plan) -> float | None:
    """Return None for images and for fine-tuning a generator, whose costs are not modelled."""
    if plan.task.format or plan.strategy.spec.tunes_generator:
        return None
    return START_SECONDS + _Work(plan).total() / (EFFICIENCY * _speed(plan))


class _Work:
    """Counts a run's floating-point operations."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config = plan, plan.config
        self.texts = subsample(plan.task.train, SAMPLED_TEXTS, seed=0).texts
        self.synthetic = plan.strategy.synthetic_texts(plan.config, plan.settings)
        evaluations = math.ceil(plan.config.rounds / plan.config.evaluation.every)
        self.scorings = evaluations * len(plan.task.test)
        self.most_tokens = plan.config.generator.max_new_tokens * plan.prompts.sentences
        self.row = cache(self._row)

    def total(self) -> float:
        plan, config = self.plan, self.config
        rows, work = len(plan.task.train), 0.0
        if plan.strategy.spec.uses_clients and plan.strategy.spec.trains_clients:
            work += sum(self._client(id, len(own)) for id, own in enumerate(plan.partition))
        work += sum(rows * self.row(name) for name in plan.embedders)
        if plan.has_head:
            width = load_model_config(config.server.model).hidden_size
            features, solvers = random_features(config, width), 8 + config.clients.count
            fits = plan.strategy.head_fits(config)
            work += fits * rows * (self.row(config.server.model) + 3 * features**2)
            work += solvers * features**3 / 2
        if plan.strategy.spec.uses_global_model:
            epochs = getattr(plan.settings, "passes", 1) or USUAL_PASSES
            passes = 1 if plan.has_head else BACKWARD * epochs
            work += passes * self.synthetic[0] * self._text(config.server.model)
            work += self.scorings * self.row(config.server.model)
        if plan.uses_generator and config.generator.backend == "transformers":
            tokens = config.rounds * config.generator.texts_per_round * self.most_tokens
            work += DECODING * tokens * _per_token(config.generator.model, writes=True)
        return work

    def _client(self, client: int, rows: int) -> float:
        plan, config = self.plan, self.config
        name, settings = plan.model_name(client), config.clients.settings_of(client)
        trainings = plan.strategy.trainings(config.rounds, plan.settings) * config.clients.fraction
        own = trainings * settings.examples_read(rows) * (1 + plan.scores_alone)
        scored, distilled = (config.clients.fraction * count for count in self.synthetic)
        distillation = (settings.distil_epochs or 1) * distilled * self._text(name)
        if distilled and plan.has_head and not config.dp_noise:
            distillation += (settings.distil_epochs or 1) * rows * self.row(name)
        test_rows = self.scorings + len(plan.task.test)
        scoring = scored * self._text(name) + test_rows * self.row(name)
        return (BACKWARD * (own * self.row(name) + distillation) + scoring) * bool(rows)

    def _row(self, name: str) -> float:
        """A row's length counts all of its windows."""
        tokenizer = measuring_tokenizer(name)
        tokenizer.model_max_length = self.config.data.max_length
        set_keep(tokenizer, self.config.data.keep)
        return float(np.mean(tokenize(tokenizer, self.texts).lengths)) * _per_token(name)

    def _text(self, name: str) -> float:
        """Most synthetic texts end well before their limit."""
        return self.most_tokens / 2 * _per_token(name)


def _per_token(name: str, writes: bool = False) -> float:
    config = load_model_config(name).get_text_config()
    weights = 12 * config.hidden_size**2 * config.num_hidden_layers
    return 2 * (weights + writes * config.vocab_size * config.hidden_size) + SMALL_MODEL


def _speed(plan: Plan) -> float:
    """Measure operations per second, as the best of a few matrix products."""
    compute = plan.compute
    size = 1024 if compute.device.type == "cpu" else 4096
    matrix, times = torch.ones(size, size, device=compute.device, dtype=compute.dtype), []
    for _ in range(5):
        began = time.perf_counter()
        with fast_arithmetic(compute.device):
            (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)
