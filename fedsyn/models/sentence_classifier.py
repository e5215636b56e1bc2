"""A sentence embedder with a closed-form head, saved in the format of sentence-transformers."""

import copy
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsyn.config.schema import TrainingConfig
from fedsyn.data.examples import Task
from fedsyn.models.classifier import Classifier
from fedsyn.models.embedder import HEAD_LAYERS, Embedder, SentenceEncoder, check_embedder
from fedsyn.models.encoders import quicken_dropout
from fedsyn.models.hub import load_model_config, load_tokenizer
from fedsyn.models.pipeline import Dense, Normalize
from fedsyn.models.pretrained import saved_label_rows, unscale
from fedsyn.models.tokens import Documents, Inputs, Tokens
from fedsyn.models.tuning import check_tuning, merged, tune
from fedsyn.models.windows import over_windows, pooled_embeddings
from fedsyn.problems import SINGLE_LABEL, MultiLabel, Problem, Regression, saved_problem
from fedsyn.runtime.arithmetic import to_device
from fedsyn.runtime.devices import Compute
from fedsyn.utils.errors import InputError, RunError, listing
from fedsyn.utils.files import atomically

ACTIVATIONS = {"centre": "Identity", "expand": "ReLU", "output": "Identity"}


class Head(nn.Sequential):
    """Centres and normalises embeddings, optionally computes random features, and classifies."""

    centre: Dense
    output: Dense
    threshold: Tensor  # only in a multi-label head

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Head":
        """Build it from a `state_dict`. A head without an output layer returns features."""
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for name, activation in ACTIVATIONS.items():
            if f"{name}.weight" in tensors:
                layers[name] = Dense(tensors[f"{name}.weight"], tensors[f"{name}.bias"], activation)
            if name == "centre":
                layers["normalize"] = Normalize()
        head = cls(layers)
        if "threshold" in tensors:
            head.register_buffer("threshold", tensors["threshold"])
        return head

    @classmethod
    def blank(cls, width: int, random_features: int, classes: int) -> "Head":
        shapes = {"centre": (width, width), "output": (classes, random_features or width)}
        shapes |= {"expand": (random_features, width)} if random_features else {}
        weights = {f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
        return cls.of(weights | {f"{name}.bias": torch.zeros(s[0]) for name, s in shapes.items()})

    def with_threshold(self, threshold: float) -> "Head":
        return Head.of(self.state_dict() | {"threshold": torch.tensor([threshold])})

    def features(self, embeddings: Tensor) -> Tensor:
        """Return the output layer's inputs."""
        for name, layer in self.named_children():
            embeddings = embeddings if name == "output" else layer(embeddings)
        return embeddings

    def with_output(self, weight: Tensor, bias: Tensor) -> "Head":
        return Head.of(self.state_dict() | {"output.weight": weight, "output.bias": bias})


class SentenceNetwork(SentenceEncoder):
    head: Head


@dataclass
class SentenceClassifier(Classifier):
    """Gradients train its encoder alone. The head is solved for, and then stays as it is."""

    _embedded: list[tuple[Inputs, Tensor]] = field(default_factory=list, repr=False)

    @classmethod
    def open(
        cls,
        name: str,
        labels: Sequence[str],
        max_length: int,
        compute: Compute,
        seed: int,
        settings: TrainingConfig,
        shared_seed: int = 0,
        problem: Problem = SINGLE_LABEL,
    ) -> "SentenceClassifier":
        """Load the encoder and, unless a new ridge head will be set, its saved head."""
        torch.manual_seed(seed)
        embedder = Embedder.open(name, max_length, compute)
        encoder = embedder.network
        network = SentenceNetwork(encoder.base_model, encoder.pipeline)
        if settings.head != "ridge":
            network.head = _saved_head(name, encoder, labels)
            if isinstance(problem, Regression):
                unscale(network.head.output, problem)
            elif isinstance(problem, MultiLabel):
                problem = saved_problem(network.config)
        network.config.id2label = dict(enumerate(labels))
        network.config.label2id = {label: index for index, label in enumerate(labels)}
        quicken_dropout(network)
        tune(network, settings, random_pooler=False, shared_seed=shared_seed)
        if pooler := getattr(network.base_model, "pooler", None):  # Embeddings do not use it.
            pooler.requires_grad_(False)
        return cls(network.to(compute.device), embedder.tokenizer, compute, problem=problem)

    @classmethod
    def saved(cls, folder: Path, compute: Compute) -> "SentenceClassifier":
        name, frozen = str(folder), TrainingConfig(tuning="last-layer")
        config, length = load_model_config(name), load_tokenizer(name).model_max_length
        labels = [label for _, label in sorted(config.id2label.items())]
        return cls.open(name, labels, length, compute, 0, frozen, problem=saved_problem(config))

    @property
    def embedder(self) -> Embedder:
        return Embedder(self.network, self.tokenizer, self.compute)

    @property
    def head(self) -> Head:
        """Return a copy on the CPU."""
        tensors = self.network.head.state_dict().items()
        return Head.of({name: tensor.to("cpu", copy=True) for name, tensor in tensors})

    def set_head(self, head: Head) -> None:
        if isinstance(self.problem, MultiLabel) and not hasattr(head, "threshold"):
            head = head.with_threshold(self.problem.threshold)
        self.network.head = head.to(self.compute.device)
        self.after_loading()

    def after_loading(self) -> None:
        if hasattr(self.network.head, "threshold"):
            self.problem = MultiLabel(round(self.network.head.threshold.item(), 4))

    def frozen(self) -> dict[str, Tensor]:
        return self.head.state_dict(prefix="head.")

    def save(self, folder: Path) -> None:
        network, head, problem = self.network, self.head, self.problem
        if isinstance(problem, Regression):  # so that it answers in the label's own units
            weight, bias = problem.scale * head.output.weight, problem.outputs(head.output.bias)
            head = head.with_output(weight, bias)
        encoder, layers = merged(copy.deepcopy(network.base_model)), [Normalize(), *head]
        problem.describe(encoder.config)
        setattr(encoder.config, HEAD_LAYERS, len(layers))
        pipeline = replace(network.pipeline, layers=[*network.layers, *layers])
        with atomically(folder) as draft:
            encoder.save_pretrained(draft)
            self.tokenizer.save_pretrained(draft)
            pipeline.write(draft, encoder.config.hidden_size, self.tokenizer.model_max_length)

    def tokenize(self, texts: Any) -> Tokens | Documents:
        return self.embedder.tokenize(texts)

    def forward(self, batch: dict[str, Tensor], most_windows: int | None = None) -> Tensor:
        return self.forward_with_features(batch, most_windows)[0]

    def forward_with_features(
        self, batch: dict[str, Tensor], most_windows: int | None = None
    ) -> Sequence[Tensor]:
        """The head was solved on pooled embeddings, so the windows are pooled before it."""
        device, head = self.compute.device, self.network.head

        def embed(inputs: dict[str, Tensor]) -> list[Tensor]:
            with self.compute.autocast():
                return [self.network.embed(**{k: to_device(v, device) for k, v in inputs.items()})]

        (embeddings,) = over_windows(embed, batch, device, most_windows, pooled_embeddings)
        features = head.features(embeddings)
        return head.output(features), features

    @property
    def output_layer(self) -> Dense:
        return self.network.head.output

    def embeddings(self, tokens: Any) -> Tensor:
        """A frozen encoder caches its latest embeddings, such as those of the test set."""
        if any(parameter.requires_grad for parameter in self.network.parameters()):
            return self.embedder.embed(tokens)
        if not (known := [vectors for own, vectors in self._embedded if own is tokens]):
            self._embedded = [*self._embedded[-2:], (tokens, self.embedder.embed(tokens))]
        return known[0] if known else self._embedded[-1][1]

    def logits(self, tokens: Inputs) -> Tensor:
        head = self.head
        logits = torch.cat([head(part) for part in self.embeddings(tokens).split(4096)])
        if not logits.isfinite().all():
            raise RunError("The model's logits are not finite: lower its learning rate.")
        return logits


def is_sentence_classifier(name: str) -> bool:
    return hasattr(load_model_config(name), HEAD_LAYERS)


def check_sentence_classifier(
    name: str, task: Task, max_length: int, settings: TrainingConfig
) -> None:
    check_embedder(name, max_length)
    if check_tuning(name, load_model_config(name), settings):
        raise InputError(
            f"{settings.tuning} tuning changes the embeddings on which the closed-form head of "
            f"{name!r} was solved. Choose full, lora or ia3."
        )
    if settings.head != "ridge":
        _saved_rows(name, task.label_names)
        if (kind := saved_problem(load_model_config(name)).name) != task.problem:
            raise InputError(
                f"The head of {name!r} is {kind}, and this task is {task.problem}. Solve for a new "
                'one with fedridge, or with clients.head = "ridge".'
            )


def _saved_rows(name: str, labels: Sequence[str]) -> list[int]:
    rows = saved_label_rows(load_model_config(name), labels)
    if lacking := [label for place, label in enumerate(labels) if place not in rows]:
        raise InputError(
            f"The head of {name!r} does not know the label(s) {listing(lacking)}. Solve for a new "
            'one with fedridge, or with clients.head = "ridge".'
        )
    return list(rows.values())


def _saved_head(name: str, encoder: SentenceEncoder, labels: Sequence[str]) -> Head:
    """Load the head, with its outputs in the order of `labels`."""
    layers = [own for own in encoder.pipeline.layers[len(encoder.layers) :] if own.state_dict()]
    names = list(ACTIVATIONS) if len(layers) == len(ACTIVATIONS) else ["centre", "output"]
    head = Head.of(nn.ModuleDict(zip(names, layers, strict=True)).state_dict())  # type: ignore[arg-type]
    rows = _saved_rows(name, labels)
    return head.with_output(head.output.weight[rows], head.output.bias[rows])
