"""A Hugging Face sequence classifier with its own tokenizer."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from fedsyn.config.schema import TrainingConfig
from fedsyn.data.examples import Examples
from fedsyn.data.labels import label_key
from fedsyn.models.encoders import logits_of, quicken_dropout
from fedsyn.models.hub import check_weights, load_model_config, load_tokenizer, load_weights
from fedsyn.models.tokens import Inputs, tokenize
from fedsyn.models.tuning import check_tuning, load_tuned, save_tuned, tune
from fedsyn.problems import SINGLE_LABEL, MultiLabel, Problem, Regression, saved_problem
from fedsyn.runtime.arithmetic import fast_arithmetic, to_device
from fedsyn.runtime.devices import Compute
from fedsyn.utils.errors import InputError, RunError
from fedsyn.utils.files import atomically

# Inference keeps no activations, so it can take far larger batches than training.
TOKENS_PER_INFERENCE_BATCH = 2048
ALL_WEIGHTS = TrainingConfig()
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
        tokenizer, saved = load_tokenizer(name), load_model_config(name)
        torch.manual_seed(seed)
        network = load_weights(
            transformers.AutoModelForSequenceClassification,
            name,
            num_labels=len(labels),
            id2label=dict(enumerate(labels)),
            label2id={label: index for index, label in enumerate(labels)},
            problem_type=problem.problem_type,
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
        )
        if has_head(saved) and saved.id2label != dict(enumerate(labels)):
            _match_head(network, name, saved_label_rows(saved, labels))
        if problem != SINGLE_LABEL:
            _start_head(_head_layers(network)[-1], problem, saved, labels)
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
        """Return three public rows of different lengths."""
        return self.tokenize(PROBE_TEXTS)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        inputs = {name: to_device(tensor, self.compute.device) for name, tensor in batch.items()}
        with self.compute.autocast():
            return logits_of(self.network, inputs).float()

    @torch.no_grad()
    def logits(self, tokens: Inputs) -> Tensor:
        """Return each text's logits, on the CPU and without dropout."""
        self.network.eval()
        logits = torch.empty(len(tokens), self.classes)
        with fast_arithmetic(self.compute.device):
            # Fetched only at the end, so that a GPU never waits for the next batch.
            batches = [(r, self.forward(tokens.batch(r))) for r in self._inference_batches(tokens)]
            for rows, own in batches:
                logits[rows] = own.cpu()
        if not logits.isfinite().all():
            raise RunError("The model's logits are not finite: lower its learning rate.")
        return logits

    def forward_with_features(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        logits, _, features = self._traced_forward(batch)
        # A decoder scores every position, and classifies by the last one before the padding.
        if features.dim() != 2:
            padding = (batch["attention_mask"] == 0).sum(1)
            features = features[torch.arange(len(features)), -1 - padding]
        return logits, features.float()

    @torch.no_grad()
    def features(self, tokens: Inputs, alone: bool = False) -> Tensor:
        """Return the output layer's input for each text, on the CPU and without dropout.

        With `alone` each text is a batch, so that no other can change its last digits.
        """
        self.network.eval()
        features = torch.empty(len(tokens), self.output_layer.weight.shape[1])
        for rows in np.arange(len(tokens))[:, None] if alone else self._inference_batches(tokens):
            features[rows] = self.forward_with_features(tokens.batch(rows))[1].cpu()
        return features

    @property
    @torch.no_grad()
    def output_layer(self) -> Any:
        self.network.eval()
        _, layer, _ = self._traced_forward(self.probe_batch().batch(np.arange(1)))
        return layer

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

    def _traced_forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, Any, Tensor]:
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
            logits = self.forward(batch)
        return logits, *calls[-1]

    def _inference_batches(self, tokens: Any) -> Iterator[np.ndarray]:
        return tokens.longest_first(TOKENS_PER_INFERENCE_BATCH)


def has_head(config: Any) -> bool:
    return any("Classification" in kind for kind in config.architectures or ())


def saved_label_rows(config: Any, labels: Sequence[str]) -> dict[int, int]:
    """Map the index of each label that a saved head knows by name to its row in that head."""
    saved = {label_key(str(label)): row for row, label in config.id2label.items()}
    return {n: saved[key] for n, key in enumerate(map(label_key, labels)) if key in saved}


@torch.no_grad()
def _match_head(network: Any, name: str, rows: dict[int, int]) -> None:
    """Give each label the output that was saved under its name, and the others a random one."""
    *hidden, output = _head_layers(network)
    for layer in [output] if rows else [*hidden, output]:
        layer.reset_parameters()
    if rows:
        saved = load_weights(transformers.AutoModelForSequenceClassification, name)
        pairs = zip(output.parameters(), _head_layers(saved)[-1].parameters(), strict=True)
        for ours, theirs in pairs:
            ours[list(rows)] = theirs[list(rows.values())].float()


@torch.no_grad()
def _start_head(output: Any, problem: Problem, saved: Any, labels: Sequence[str]) -> None:
    known = saved_label_rows(saved, labels) if has_head(saved) else {}
    if output.bias is None:  # as in GPT-2 and Llama
        if isinstance(problem, Regression):
            raise InputError(
                f"A {saved.model_type} classifier has no bias, which regression needs. Choose an "
                "encoder, such as distilbert-base-uncased."
            )
    elif isinstance(problem, Regression) and known:
        unscale(output, problem)
    elif isinstance(problem, MultiLabel):
        # From even odds, the first steps would only learn that labels are rare (Lin et al., 2017).
        output.bias[[n for n in range(len(labels)) if n not in known]] = -math.log(len(labels) - 1)


@torch.no_grad()
def unscale(output: Any, problem: Regression) -> None:
    """Turn a saved output layer, which answers in the label's own units, into one that trains."""
    output.weight.div_(problem.scale)
    output.bias.sub_(problem.centre).div_(problem.scale)


def _head_layers(network: Any) -> list[torch.nn.Linear]:
    body = set(network.base_model.modules())
    return [m for m in network.modules() if isinstance(m, torch.nn.Linear) and m not in body]


def fit_tokenizer(tokenizer: Any, network: Any, max_length: int) -> None:
    tokenizer.model_max_length = max_length
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    network.config.pad_token_id = tokenizer.pad_token_id

    # BERT tells a pair's sentences apart by segment ids, and DistilBERT takes none.
    takes_segments = "token_type_ids" in inspect.signature(network.forward).parameters and (
        "token_type_ids" in tokenizer.model_input_names
        or getattr(network.config, "type_vocab_size", 0) > 1
    )
    names = ["input_ids", *(["token_type_ids"] if takes_segments else []), "attention_mask"]
    # Also among the arguments that are saved, so that plain transformers feeds the model as we do.
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names

    # GPT-2's and Qwen's tokenizers would run a pair's two sentences together.
    if tokenizer.is_fast and not tokenizer.num_special_tokens_to_add(pair=True):
        separator = (tokenizer.pad_token, tokenizer.pad_token_id)
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="$A", pair=["$A", separator[0], "$B"], special_tokens=[separator]
        )


def check_classifier(name: str, max_length: int, settings: TrainingConfig = ALL_WEIGHTS) -> None:
    """Refuse a model that cannot serve as a classifier, without fetching its weights."""
    config = load_model_config(name)
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(
            f"The model {name!r} is a {config.model_type}, for which transformers has no sequence "
            "classifier. Choose one such as bert-base-uncased."
        )
    check_length(name, max_length, taken=check_tuning(name, config, settings))
    check_weights(name)


def check_length(name: str, max_length: int, taken: int = 0) -> None:
    """`taken` is how many of the model's positions a soft prompt or a prefix takes up."""
    positions = getattr(load_model_config(name), "max_position_embeddings", 0)
    limits = (positions, load_tokenizer(name).model_max_length)
    longest = min(limit for limit in limits if limit > 0) - taken
    if max_length > longest:
        raise InputError(
            f"data.max-length is {max_length}, but {name!r} reads {longest} tokens of a text; "
            "lower it."
        )
