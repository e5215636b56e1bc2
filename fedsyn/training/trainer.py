"""The one training loop, for private rows and synthetic texts, on clients and on the server."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedsyn.errors import RunError
from fedsyn.models.classifier import Classifier
from fedsyn.models.tokens import Tokens
from fedsyn.seeds import random_stream
from fedsyn.training.batching import batches_by_length
from fedsyn.training.objectives import Objective, Supervised

if TYPE_CHECKING:
    from fedsyn.privacy.step import DpSgd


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
        self.settings = settings
        # The share of the learning rate, by the share of a `fit` that is done.
        self.schedule: Callable[[float], float] = lambda done: 1.0
        self._anchors: list[tuple[Tensor, Tensor]] = []
        self._pull = 0.0
        self.optimizer = torch.optim.AdamW(
            [parameter for parameter in classifier.network.parameters() if parameter.requires_grad],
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
        random, size = random_stream(seed), self.settings.batch_size
        batches = (
            r for _ in range(epochs) for r in batches_by_length(tokens.lengths, size, random)
        )
        steps = epochs * math.ceil(len(tokens) / size)
        self.classifier.network.train()
        total = torch.zeros((), device=self.classifier.compute.device)
        with _reusing_embedding_gradient(self.classifier.network) as clear_gradients:
            for step, rows in enumerate(batches):
                clear_gradients()
                loss = objective(self.classifier.forward(tokens.batch(rows)), rows)
                loss.backward()
                self._step(step / steps)
                total += loss.detach() * len(rows)
                advance(len(rows))
        mean_loss = total.item() / (epochs * len(tokens))
        if not math.isfinite(mean_loss):
            raise RunError("Training diverged (the loss is not finite): lower the learning rate.")
        return mean_loss

    def fit_privately(
        self,
        tokens: Tokens,
        objective: Supervised,
        units: Sequence[np.ndarray],
        dp: "DpSgd",
        seed: int,
    ) -> None:
        """Train on the gradients that `dp` gives. No loss is returned: it has no noise."""

        def losses(rows: np.ndarray) -> Tensor:
            return objective.per_row(self.classifier.forward(tokens.batch(rows)), rows)

        network = self.classifier.network.train()
        with closing(dp.steps(network, losses, units, tokens.lengths, seed)) as gradients:
            for step, _ in enumerate(gradients):
                self._step(step / dp.budget.phase.steps)

    def stay_near_here(self, strength: float) -> None:
        """Add (strength / 2)·‖w − w_now‖² to every later loss."""
        parameters = self.optimizer.param_groups[0]["params"] if strength else []
        self._anchors, self._pull = [(p, p.detach().clone()) for p in parameters], strength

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

    def _step(self, done: float) -> None:
        # After any clipping and noise: this term depends on no row.
        for parameter, anchor in self._anchors:
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - anchor, alpha=self._pull)
        self.optimizer.param_groups[0]["lr"] = self.settings.learning_rate * self.schedule(done)
        self.optimizer.step()


@contextmanager
def _reusing_embedding_gradient(network: Any) -> Iterator[Callable[[], None]]:
    """Yield what clears the gradients before a step.

    The word table is most of a small model, and on a CPU it is slow to build its gradient in new
    memory at every step. A sparse gradient added into one dense buffer gives the same numbers.
    """
    table = network.get_input_embeddings()
    reuse = (
        isinstance(table, torch.nn.Embedding) and table.weight.is_cpu and table.weight.requires_grad
    )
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
