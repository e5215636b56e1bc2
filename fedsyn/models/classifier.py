"""A Hugging Face sequence classifier with its own tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from fedsyn.config.schema import TrainingConfig
from fedsyn.data.examples import Examples
from fedsyn.models.encoders import logits_of, quicken_dropout
from fedsyn.models.hub import load_tokenizer
from fedsyn.models.pretrained import ALL_WEIGHTS, fit_tokenizer, with_head
from fedsyn.models.tokens import Inputs, longest_first, tokenize, windows_of
from fedsyn.models.tuning import load_tuned, save_tuned, tune
from fedsyn.models.windows import over_windows
from fedsyn.problems import SINGLE_LABEL, Problem, Regression, saved_problem
from fedsyn.runtime.arithmetic import fast_arithmetic, to_device
from fedsyn.runtime.devices import Compute
from fedsyn.utils.errors import RunError
from fedsyn.utils.files import atomically

# Inference keeps no activations, so it can take far larger batches than training.
TOKENS_PER_INFERENCE_BATCH = 2048
WINDOWS_PER_INFERENCE_PASS = 16
PROBE_TEXTS = [("the", "and"), ("the film is the film", "very good"), ("is", "the very dull plot")]


@dataclass
class Classifier:
    network: Any
    tokenizer: Any
    compute: Compute
    problem: Problem = field(default=SINGLE_LABEL, kw_only=True)

    @classmethod
    def pretrained(
        cls,
        name: str,
        labels: Sequence[str],
        max_length: int,
        compute: Compute,
        seed: int,
        settings: TrainingConfig = ALL_WEIGHTS,
        shared_seed: int = 0,
        problem: Problem = SINGLE_LABEL,
    ) -> "Classifier":
        """A pretrained model. Its head is drawn from `seed`, but for the labels that it knows."""
        tokenizer, network = load_tokenizer(name), with_head(name, labels, problem, seed)
        fit_tokenizer(tokenizer, network, max_length)
        quicken_dropout(network)
        random_pooler = any("pooler" in key for key in network.random_weights)
        network = tune(network, settings, random_pooler, shared_seed)
        return cls(network.to(compute.device), tokenizer, compute, problem=problem)

    @classmethod
    def saved(cls, folder: Path, compute: Compute) -> "Classifier":
        network = load_tuned(transformers.AutoModelForSequenceClassification, folder)
        tokenizer, problem = load_tokenizer(str(folder)), saved_problem(network.config)
        return cls(network.to(compute.device), tokenizer, compute, problem=problem)

    def weights(self) -> dict[str, Tensor]:
        """Return all that training can change. A tied tensor appears under one name."""
        trained = ((n, p) for n, p in self.network.named_parameters() if p.requires_grad)
        return dict(chain(trained, self.network.named_buffers()))

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, tensor in self.weights().items():
            tensor.copy_(weights[name])
        self.after_loading()

    state_dict, load_state_dict = weights, load_weights  # the names that a checkpoint looks for

    def after_loading(self) -> None:
        """Bring up to date whatever follows from the weights."""

    def trained(self) -> dict[str, Tensor]:
        """Return a copy of the trainable parameters on the CPU. Only these need to be sent."""
        named = self.network.named_parameters()
        return {name: p.detach().to("cpu", copy=True) for name, p in named if p.requires_grad}

    def frozen(self) -> dict[str, Tensor]:
        """Return the tensors that must be sent too, since neither training nor files give them."""
        return {}

    def load_trained(self, weights: dict[str, Tensor]) -> None:
        self.load_weights(dict(self.network.named_buffers()) | weights)

    def save(self, folder: Path) -> None:
        self.problem.describe(self.network.config)
        with atomically(folder) as draft, self._in_own_units():
            save_tuned(self.network, draft, folder)
            self.tokenizer.save_pretrained(draft)

    def tokenize(self, texts: Any) -> Inputs:
        return tokenize(self.tokenizer, texts)

    def read(self, examples: Examples) -> Inputs:
        return self.tokenize(examples.inputs)

    def probe_batch(self) -> Inputs:
        """Return three public rows of different lengths, each of one window."""
        return windows_of(self.tokenize(PROBE_TEXTS))

    def forward(self, batch: dict[str, Tensor], most_windows: int | None = None) -> Tensor:
        """Return each row's logits. At most `most_windows` windows are in memory at once."""
        device = self.compute.device
        return over_windows(lambda inputs: [self._run(inputs)], batch, device, most_windows)[0]

    @torch.no_grad()
    def logits(self, tokens: Inputs) -> Tensor:
        """Return each text's logits, on the CPU and without dropout."""
        self.network.eval()
        logits = torch.empty(len(tokens), self.classes)
        with fast_arithmetic(self.compute.device):
            # Fetched only at the end, so that a GPU never waits for the next batch.
            batches = [
                (rows, self.forward(tokens.batch(rows), WINDOWS_PER_INFERENCE_PASS))
                for rows in self._inference_batches(tokens)
            ]
            for rows, own in batches:
                logits[rows] = own.cpu()
        if not logits.isfinite().all():
            raise RunError("The model's logits are not finite: lower its learning rate.")
        return logits

    def forward_with_features(
        self, batch: dict[str, Tensor], most_windows: int | None = None
    ) -> Sequence[Tensor]:
        return over_windows(self._run_with_features, batch, self.compute.device, most_windows)

    @torch.no_grad()
    def features(self, tokens: Inputs, alone: bool = False) -> Tensor:
        """Return the output layer's input for each text, on the CPU and without dropout.

        With `alone` each text is a batch, so that no other can change its last digits.
        """
        self.network.eval()
        features = torch.empty(len(tokens), self.output_layer.weight.shape[1])
        for rows in np.arange(len(tokens))[:, None] if alone else self._inference_batches(tokens):
            _, own = self.forward_with_features(tokens.batch(rows), WINDOWS_PER_INFERENCE_PASS)
            features[rows] = own.cpu()
        return features

    @property
    def output_layer(self) -> Any:
        return self._traced_output_layer

    @property
    def classes(self) -> int:
        return self.network.config.num_labels

    @contextmanager
    def _in_own_units(self) -> Iterator[None]:
        """Fold a regression's scaling into the output layer, so that plain transformers has it."""
        if not isinstance(problem := self.problem, Regression):
            yield
            return
        tensors = [own.data for own in (self.output_layer.weight, self.output_layer.bias)]
        before = [own.clone() for own in tensors]
        tensors[0].mul_(problem.scale)
        tensors[1].copy_(problem.outputs(tensors[1]))
        try:
            yield
        finally:
            for own, original in zip(tensors, before, strict=True):
                own.copy_(original)

    def _run(self, batch: dict[str, Tensor]) -> Tensor:
        """Return the logits of each window."""
        inputs = {name: to_device(tensor, self.compute.device) for name, tensor in batch.items()}
        with self.compute.autocast():
            return logits_of(self.network, inputs).float()

    def _run_with_features(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        logits, _, features = self._traced_run(batch)
        # A decoder scores every position, and classifies by the last that is no padding token.
        if features.dim() != 2:
            is_text = batch["input_ids"] != self.tokenizer.pad_token_id
            features = features[torch.arange(len(features)), is_text.cumsum(1).argmax(1)]
        return logits, features.float()

    @cached_property
    @torch.no_grad()
    def _traced_output_layer(self) -> Any:
        self.network.eval()
        return self._traced_run(self.probe_batch().batch(np.arange(1)))[1]

    def _traced_run(self, batch: dict[str, Tensor]) -> tuple[Tensor, Any, Tensor]:
        """Return the logits, the output layer and that layer's input.

        Architectures name it differently, but it is the last layer to run with an output per class.
        """
        calls: list[tuple[Any, Tensor]] = []
        with ExitStack() as hooks:
            for layer in self.network.modules():
                weight = getattr(layer, "weight", None)
                if isinstance(weight, Tensor) and weight.shape[:-1] == (self.classes,):
                    hook = layer.register_forward_pre_hook(lambda m, x: calls.append((m, x[0])))
                    hooks.callback(hook.remove)
            logits = self._run(batch)
        return logits, *calls[-1]

    def _inference_batches(self, tokens: Inputs) -> Iterator[np.ndarray]:
        scale = 8 if self.compute.device.type == "cuda" else 1  # Smaller batches leave a GPU idle.
        return longest_first(tokens.lengths, scale * TOKENS_PER_INFERENCE_BATCH)
