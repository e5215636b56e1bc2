"""The one training loop, for private rows and synthetic texts, on clients and on the server."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fedsyn.config.schema import TrainingConfig
from fedsyn.models.classifier import Classifier
from fedsyn.models.tokens import Inputs, window_counts
from fedsyn.models.windows import passes
from fedsyn.runtime.arithmetic import fast_arithmetic
from fedsyn.runtime.distributed import SINGLE_PROCESS
from fedsyn.training.custom_loss import CustomLoss
from fedsyn.training.embedding_updates import only_words_in, reusing_gradient
from fedsyn.training.moving_average import MovingAverage, load_raw_weights
from fedsyn.training.objectives import Objective, OwnLoss, Supervised
from fedsyn.utils.errors import RunError
from fedsyn.utils.seeds import derive_seed, random_stream

if TYPE_CHECKING:
    from fedsyn.privacy.step import DpSgd


RAW_WEIGHTS = "unaveraged."
# Sorting within pools, and not the whole set, changes a batch's members from epoch to epoch.
BATCHES_PER_POOL = 50

Correction = Callable[[dict[str, Tensor]], None]  # changes the parameters' gradients in place


class Trainer:
    """A classifier and its optimizer, whose moments carry over from one `fit` to the next."""

    def __init__(self, classifier: Classifier, settings: TrainingConfig) -> None:
        self.classifier = classifier
        self.settings = settings
        # This maps the fraction of a `fit` that is done to a factor on the learning rate.
        self.schedule: Callable[[float], float] = lambda done: 1.0
        self.views = 1  # how often each row is read in a step, under new augmentation and dropout
        self.process_group = SINGLE_PROCESS
        trained = [p for p in classifier.network.parameters() if p.requires_grad]
        self.optimizer = _optimizer(trained, settings)
        self.custom_loss: CustomLoss | None = None
        self.correct_gradients: Correction | None = None
        self._average: MovingAverage | None = None
        self._raw_weights: dict[str, Tensor] = {}

    @property
    def parameters(self) -> list[Tensor]:
        return self.optimizer.param_groups[0]["params"]

    def fit(
        self,
        tokens: Inputs,
        objective: Objective,
        epochs: int,
        seed: int,
        advance: Callable[[int], None] = lambda examples: None,
        steps: int | None = None,
    ) -> float:
        """Train for `steps`, or else `epochs`, drawing from `seed`, and return the mean loss."""
        self.classifier.compute.seed(seed + self.process_group.rank)
        random, size = random_stream(seed), self.settings.batch_size
        steps = steps or epochs * math.ceil(len(tokens) / size)
        batches = (r for _ in range(steps) for r in batches_by_length(tokens.lengths, size, random))
        network = self.classifier.network.train()
        total, seen = torch.zeros((), device=self.classifier.compute.device), 0
        windows = window_counts(tokens)
        needs_every_word = self.correct_gradients or self._average
        with (
            nullcontext() if needs_every_word else only_words_in(tokens, network, self.optimizer),
            reusing_gradient(network) as clear_gradients,
            fast_arithmetic(self.classifier.compute.device),
        ):
            for step, rows in enumerate(islice(batches, steps)):
                clear_gradients()
                total += self._backward(tokens, windows, objective, rows) * len(rows)
                self._step(step / steps)
                seen += len(rows)
                advance(len(rows))
        self.process_group.all_reduce([total])
        mean_loss = total.item() / seen
        if not math.isfinite(mean_loss):
            raise RunError("Training diverged (the loss is not finite): lower the learning rate.")
        return mean_loss

    def fit_privately(
        self,
        tokens: Inputs,
        objective: Supervised | OwnLoss,
        units: Sequence[np.ndarray],
        dp: "DpSgd",
        seed: int,
    ) -> None:
        """Train on the gradients that `dp` gives. No loss is returned: it has no noise."""
        losses = partial(self._losses, tokens, objective, dp.settings.physical_batch_size)
        # A unit's loss is the mean over its rows, so its views are averaged before the clipping.
        units = [unit.repeat(self.views) for unit in units] if self.views > 1 else units
        network = self.classifier.network.train()
        steps = dp.steps(network, losses, units, tokens.lengths, seed, window_counts(tokens))
        with closing(steps) as gradients, fast_arithmetic(self.classifier.compute.device):
            for step, _ in enumerate(gradients):
                if self.correct_gradients:  # what it draws must not reveal the secret dropout seed
                    torch.manual_seed(derive_seed(seed, "correction", step))
                self._step(step / dp.budget.phase.steps)

    @contextmanager
    def averaging(self, decay: float | None) -> Iterator[None]:
        """Afterwards the model is the moving average of its weights over the steps within."""
        self._average = MovingAverage(self.parameters, decay, self._raw_weights) if decay else None
        yield
        self._raw_weights, self._average = self._average.settle() if self._average else {}, None

    def undo_averaging(self) -> None:
        load_raw_weights(self.parameters, self._raw_weights)

    def add_proximal_term(self, strength: float) -> None:
        """Add (strength / 2)·‖w − w_now‖² to every later loss."""

        def pull_back(parameters: dict[str, Any]) -> None:
            for name, parameter in parameters.items():
                parameter.grad.add_(parameter.detach() - anchors[name], alpha=strength)

        if strength:
            anchors = {name: p.detach().clone() for name, p in self.classifier.weights().items()}
            self.correct_gradients = pull_back

    def optimizer_state(self) -> dict[str, Tensor]:
        """Return the optimizer's state as flat tensors, which safetensors can store."""
        state = self.optimizer.state_dict()["state"]
        own = {f"{index}.{name}": state[index][name] for index in state for name in state[index]}
        return own | {RAW_WEIGHTS + key: tensor for key, tensor in self._raw_weights.items()}

    def load_optimizer_state(self, moments: dict[str, Tensor]) -> None:
        saved = self.optimizer.state_dict()
        for key, tensor in moments.items():
            if key.startswith(RAW_WEIGHTS):
                self._raw_weights[key.removeprefix(RAW_WEIGHTS)] = tensor
            else:
                index, name = key.split(".")
                saved["state"].setdefault(int(index), {})[name] = tensor.clone()
        self.optimizer.load_state_dict(saved)

    def _backward(
        self, tokens: Inputs, windows: np.ndarray, objective: Objective, rows: np.ndarray
    ) -> Tensor:
        """Set the batch's gradient, and return this rank's part of its mean loss.

        A pass takes as many windows as a batch has rows, so long texts need no more memory.
        """
        own, size = self.process_group.shard(rows), self.settings.batch_size
        total, most = torch.zeros(()), size * self.views
        # A custom loss may compare the rows of a batch, so it sees them together.
        is_whole = self.custom_loss and len(own)
        for part in [own] if is_whole else passes(own, windows[own], size):
            read = part.repeat(self.views)
            if self.custom_loss:
                loss = self._losses(tokens, objective, most, read).mean()
            else:
                loss = objective(self.classifier.forward(tokens.batch(read), most), read)
            (loss := loss * (len(part) / len(rows))).backward()
            total = total + loss.detach()
        if self.process_group.size > 1:
            for parameter in (p for p in self.parameters if p.grad is None):
                parameter.grad = torch.zeros_like(parameter)
            self.process_group.all_reduce(p.grad for p in self.parameters if p.grad is not None)
        return total

    def _losses(
        self, tokens: Inputs, objective: Any, most_windows: int, rows: np.ndarray
    ) -> Tensor:
        model, batch = self.classifier, tokens.batch(rows)
        if self.custom_loss:
            return self.custom_loss.per_row(model, batch, objective, rows, most_windows)
        return objective.per_row(model.forward(batch, most_windows), rows)

    def _step(self, done: float) -> None:
        if self.correct_gradients:  # after any clipping and noise, so it costs no ε
            named = self.classifier.network.named_parameters()
            self.correct_gradients({name: p for name, p in named if p.grad is not None})
        self.optimizer.param_groups[0]["lr"] = self.settings.learning_rate * self.schedule(done)
        self.optimizer.step()
        self._raw_weights = {}  # they are of earlier weights now
        if self._average:
            self._average.update()


def batches_by_length(
    lengths: np.ndarray, batch_size: int, random: np.random.Generator
) -> list[np.ndarray]:
    """Split one epoch into random batches of similar length, which need little padding."""
    batches = []
    for pool in _split(random.permutation(len(lengths)), batch_size * BATCHES_PER_POOL):
        batches += _split(pool[np.argsort(lengths[pool], kind="stable")], batch_size)
    return [batches[index] for index in random.permutation(len(batches))]


def _split(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _optimizer(parameters: list[Tensor], settings: TrainingConfig) -> torch.optim.Optimizer:
    rate, decay = settings.learning_rate, settings.weight_decay
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, rate, settings.momentum, weight_decay=decay)
    return torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=True)
