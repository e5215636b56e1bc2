"""The one training loop, for private rows and synthetic texts, on clients and on the server."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from fedsyn.errors import RunError
from fedsyn.models.classifier import Classifier
from fedsyn.models.tokens import Tokens
from fedsyn.seeds import random_stream
from fedsyn.training.batching import batches_by_length
from fedsyn.training.objectives import Objective


class StepSettings(Protocol):
    @property
    def batch_size(self) -> int: ...
    @property
    def learning_rate(self) -> float: ...
    @property
    def weight_decay(self) -> float: ...


class Trainer:
    """A classifier and its AdamW, whose moments carry over from one `fit` to the next."""

    def __init__(self, classifier: Classifier, settings: StepSettings) -> None:
        self.classifier = classifier
        self.batch_size = settings.batch_size
        self.optimizer = torch.optim.AdamW(
            classifier.network.parameters(),
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def fit(
        self,
        tokens: Tokens,
        objective: Objective,
        epochs: int,
        seed: int,
        advance: Callable[[int], None] = lambda examples: None,
    ) -> float:
        """Train, with batches and dropout drawn from `seed`, and return the mean loss."""
        torch.manual_seed(seed)
        random = random_stream(seed)
        self.classifier.network.train()
        total = torch.zeros((), device=self.classifier.compute.device)
        with _reusing_embedding_gradient(self.classifier.network) as clear_gradients:
            for _ in range(epochs):
                for rows in batches_by_length(tokens.lengths, self.batch_size, random):
                    clear_gradients()
                    loss = objective(self.classifier.forward(tokens.batch(rows)), rows)
                    loss.backward()
                    self.optimizer.step()
                    total += loss.detach() * len(rows)
                    advance(len(rows))
        mean_loss = total.item() / (epochs * len(tokens))
        if not math.isfinite(mean_loss):
            raise RunError("Training diverged (the loss is not finite): lower the learning rate.")
        return mean_loss

    def moments(self) -> dict[str, Tensor]:
        """The optimizer's state as flat tensors, which safetensors can store."""
        state = self.optimizer.state_dict()["state"]
        return {f"{index}.{name}": state[index][name] for index in state for name in state[index]}

    def restore_moments(self, moments: dict[str, Tensor]) -> None:
        saved = self.optimizer.state_dict()
        for key, tensor in moments.items():
            index, name = key.split(".")
            saved["state"].setdefault(int(index), {})[name] = tensor.clone()
        self.optimizer.load_state_dict(saved)


@contextmanager
def _reusing_embedding_gradient(network: Any) -> Iterator[Callable[[], None]]:
    """Yield what clears the gradients before a step.

    The word table is most of a small model, and on a CPU it is slow to build its gradient in new
    memory at every step. A sparse gradient added into one dense buffer gives the same numbers.
    """
    table = network.get_input_embeddings()
    reuse = isinstance(table, torch.nn.Embedding) and table.weight.is_cpu
    buffer = torch.empty_like(table.weight) if reuse else None
    parameters = list(network.parameters())

    def clear() -> None:
        for parameter in parameters:
            parameter.grad = None
        if buffer is not None:
            table.weight.grad = buffer.zero_()

    table.sparse = reuse
    try:
        yield clear
    finally:
        table.sparse = False
        network.zero_grad()
