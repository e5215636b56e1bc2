"""Opening a pretrained model as a classifier: its head, its tokenizer, and the checks on both."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from tokenizers.processors import TemplateProcessing

from fedsyn.config.schema import TrainingConfig
from fedsyn.data.labels import label_key
from fedsyn.models.hub import (
    check_weights,
    load_model_config,
    load_weights,
    measuring_tokenizer,
    without_weights,
)
from fedsyn.models.tokens import POOLS_AT_END
from fedsyn.models.tuning import check_tuning
from fedsyn.problems import SINGLE_LABEL, MultiLabel, Problem, Regression
from fedsyn.utils.errors import InputError

ALL_WEIGHTS = TrainingConfig()


def with_head(name: str, labels: Sequence[str], problem: Problem, seed: int) -> Any:
    """Load the network. Its head is drawn from `seed`, but for the labels that it knows."""
    saved = load_model_config(name)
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
    return network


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
    # A row that spells a special token, such as HTML's "</s>", is read as the text that it is.
    tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = True
    if network.config.is_encoder_decoder:
        tokenizer.init_kwargs[POOLS_AT_END] = True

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
    measuring_tokenizer(name)  # refuses a model that has none
    longest = _positions(load_model_config(name)) - taken
    if max_length > longest:
        raise InputError(
            f"data.max-length is {max_length}, but {name!r} reads {longest} tokens of a text; "
            "lower it."
        )


def _positions(config: Any) -> float:
    """The tokenizer's limit does not tell, since a saved one has that of its last training."""
    positions = getattr(config, "max_position_embeddings", None) or 0
    if positions <= 0:  # T5 and XLNet have relative positions alone.
        return math.inf
    embeddings = getattr(without_weights(config), "embeddings", None)
    # RoBERTa, MPNet and their kin count positions from one beyond the padding token's id.
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return positions if padding is None else positions - padding - 1
