"""What a run will take in time, memory, disk and traffic, from its models' shapes alone."""

import math
from collections import Counter

from fedsyn.models.building import random_features
from fedsyn.models.hub import load_model_config, load_tokenizer
from fedsyn.models.shapes import FLOAT
from fedsyn.onboarding.duration import estimated_seconds
from fedsyn.runs.folder import Record
from fedsyn.runs.memory import client_shape, memory_by_device, server_shape
from fedsyn.runs.plan import Plan
from fedsyn.runs.summary import duration, size_in_words
from fedsyn.server.private_head import STEPS
from fedsyn.strategy import Sizes

BYTES_PER_TOKEN = 5  # of English text
OVERHEAD_BYTES = 250  # a round's scores, and the names and shapes of its tensors


def estimates(plan: Plan) -> Record:
    estimator = _Estimator(plan)
    traffic = estimator.traffic()
    up, down = map(round, traffic) if traffic else (None, None)
    sizes = {"memory": memory_by_device(plan), "disk": estimator.disk()}
    return sizes | {"bytes_up": up, "bytes_down": down, "seconds": estimated_seconds(plan)}


def describe(facts: Record) -> list[str]:
    memory = ", ".join(f"{size_in_words(n)} on {place}" for place, n in facts["memory"].items())
    up, down, seconds = facts["bytes_up"], facts["bytes_down"], facts["seconds"]
    return [
        "Time      not known for this run"
        if seconds is None
        else f"Time      about {duration(seconds)} on this machine",
        f"Memory    about {memory}",
        f"Disk      about {size_in_words(facts['disk'])} at the most, besides downloaded models",
        "Traffic   not known for this strategy"
        if up is None
        else f"Traffic   clients send about {size_in_words(up)} and receive {size_in_words(down)}",
    ]


class _Estimator:
    def __init__(self, plan: Plan) -> None:
        self.plan, config = plan, plan.config
        has_models = plan.strategy.spec.uses_clients and plan.strategy.spec.trains_clients
        active = [client for client, size in enumerate(plan.dataset.sizes) if size]
        kinds = Counter(config.clients.model_of(client).name for client in active if has_models)
        self.clients = [(client_shape(plan, name), n) for name, n in kinds.items()]
        self.server = server_shape(plan)
        self.sampled = math.ceil(round(config.clients.fraction * len(active), 9))

    def disk(self) -> int:
        """A client stores its last weights, and the checkpoint's with Adam's two moments."""
        plan = self.plan
        states = sum(n * 4 * shape.trained for shape, n in self.clients)
        values = states + self._saved() + self.server.parameters + 3 * self.server.trained
        has_texts = plan.uses_generator or plan.public_texts
        keeps_texts = has_texts and plan.strategy.clients_distil(plan.settings)
        holders = sum(n for _, n in self.clients) if keeps_texts else 0
        return FLOAT * values + holders * plan.config.generator.texts_per_round * self._text_bytes()

    def _saved(self) -> int:
        """Count the parameters of the clients' models that are saved with the run."""
        plan, config = self.plan, self.plan.config
        is_sampled = config.clients.keep_models is None and config.federation.aggregation == "mean"
        most = len(plan.dataset.sizes) if plan.saves_client_models else 0
        if is_sampled and plan.clients_hold_updates:  # They then all have the same model.
            most = config.evaluation.clients
        return sum(min(n, most) * shape.parameters for shape, n in self.clients)

    def _text_bytes(self) -> int:
        tokens = self.plan.config.generator.max_new_tokens * self.plan.prompts.sentences
        return BYTES_PER_TOKEN * tokens

    def traffic(self) -> tuple[float, float] | None:
        plan = self.plan
        count = sum(n for _, n in self.clients)
        sizes = Sizes(
            weights=FLOAT * sum(n * shape.trained for shape, n in self.clients) / max(count, 1),
            text=self._text_bytes(),
            logits=FLOAT * len(plan.task.label_names),
        )
        each = plan.strategy.traffic(plan.config, plan.settings, sizes)
        overhead = plan.strategy.spec.uses_clients * plan.config.rounds * OVERHEAD_BYTES
        up, down = (plan.config.clients.count * FLOAT * values for values in self._head_traffic())
        up += plan.config.clients.count * FLOAT * self._token_counts()
        return each and (
            self.sampled * (each[0] + overhead) + up,
            self.sampled * (each[1] + overhead) + down,
        )

    def _token_counts(self) -> int:
        plan, generator = self.plan, self.plan.config.generator
        if not (generator.token_bias and plan.spec.tunes_generator) or plan.skips_tuning:
            return 0
        return len(plan.task.label_names) * len(load_tokenizer(generator.model))

    def _head_traffic(self) -> tuple[int, int]:
        """Count the values that each client sends and receives for a closed-form head."""
        plan, config = self.plan, self.plan.config
        if not plan.has_head:
            return 0, 0
        width = load_model_config(config.server.model).hidden_size
        classes = len(plan.task.label_names)
        features = random_features(config, width)
        head = width * (width + features) + (features or width) * classes
        if config.is_one_shot:
            size = features or width
            up, down = size * (size // (2 if features else 1) + classes), width * (width + features)
        elif config.dp_noise:
            up, down = width * (width + STEPS * classes), (STEPS + 2) * head
        else:
            up, down = (width**2 + features**2) // 2 + (width + features) * classes, 2 * head
        fits, in_rounds = plan.strategy.head_fits(config), config.clients.head == "ridge"
        averaged = (fits - 1) * (self.server.trained + head)
        return fits * up, fits * down + in_rounds * config.rounds * head + averaged
