"""The fine-tuning methods, which choose the weights that train and add adapters or prompts."""

import copy
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from fedsyn.config.schema import TrainingConfig
from fedsyn.models.hub import load_weights, without_weights
from fedsyn.models.prompted import BASE, Prompted, as_bert
from fedsyn.models.scaling import ScaledLinear
from fedsyn.utils.errors import InputError, listing

# We know these families' layer names. Others support only full, last-layer and LoRA fine-tuning.
ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta")
SCALED_OUTPUTS = ("query", "value", "intermediate.dense", "pooler.dense", "q_lin", "v_lin", "lin1")
SCALED_INPUTS = ("output.dense", "out_lin", "lin2")
# These are the names of the query and value projections, or of one layer that holds them both.
QUERY_AND_VALUE = (
    *(("query", "value"), ("q_proj", "v_proj"), ("q_lin", "v_lin"), ("q", "v")),
    *(("Wqkv",), ("qkv_proj",), ("query_key_value",)),
)
DROPOUT_RATES = ("dropout", "dropout_prob", "dropout_p", "dropout_rate")


def check_tuning(name: str, config: Any, settings: TrainingConfig) -> int:
    """Refuse a method that the model cannot take. Return how many positions it takes up."""
    parts = settings.tuning.split("+")
    if parts[0] in ("soft-prompt", "prefix", "ia3") and config.model_type not in ENCODERS:
        raise InputError(
            f"{parts[0]} tuning needs one of {listing(ENCODERS)}, and {name!r} is a "
            f"{config.model_type}. Choose full, last-layer or lora."
        )
    if "lora" in parts and not _lora_targets(config, settings):
        raise InputError(f"Set lora-modules to the names of the attention projections of {name!r}.")
    return settings.prompt_length if parts[0] in ("soft-prompt", "prefix") else 0


def tune(
    network: Any,
    settings: TrainingConfig,
    random_pooler: bool,
    shared_seed: int = 0,
    with_head: bool = True,
) -> Any:
    """Prepare the network for its fine-tuning method. The head and a random pooler train too."""
    parts = settings.tuning.split("+")
    if "prefix" in parts and network.config.model_type == "distilbert":
        network, random_pooler = as_bert(network), True
    if settings.dropout is not None:
        _set_dropout(network, settings.dropout)
    if network.config.model_type in ("mpnet", "t5", "deberta-v2"):
        from fedsyn.models.relative_positions import look_up_per_example  # slow to import

        look_up_per_example(network)
    if parts == ["full"]:
        return network

    body = set(network.base_model.parameters())
    head = [
        parameter
        for name, parameter in network.named_parameters()
        if parameter not in body or (random_pooler and ".pooler." in name)
    ]
    network.requires_grad_(False)
    if "lora" in parts:
        if settings.lora_frozen_a:  # A is never sent, so every client must draw the same one.
            torch.manual_seed(shared_seed)
        _add_lora(network, settings)
    if "ia3" in parts:
        for name, layer in list(network.base_model.named_modules()):
            if isinstance(layer, nn.Linear) and name.endswith(SCALED_OUTPUTS + SCALED_INPUTS):
                scaled = ScaledLinear(layer, on_inputs=name.endswith(SCALED_INPUTS))
                network.base_model.set_submodule(name, scaled)
    for parameter in head if with_head else []:
        parameter.requires_grad_(True)
    if parts[0] in ("soft-prompt", "prefix"):
        return Prompted(network, settings.prompt_length, deep=parts[0] == "prefix")
    return network


def save_tuned(network: Any, draft: Path, folder: Path) -> None:
    """LoRA and IA3 are merged into a plain model. A prompt cannot be, so it is a peft adapter."""
    if isinstance(network, Prompted):
        network.save_as_adapter(merged(copy.deepcopy(network.base)), draft, folder)
    elif all(parameter.requires_grad for parameter in network.parameters()):
        network.save_pretrained(draft)
    else:
        merged(copy.deepcopy(network)).save_pretrained(draft)


def load_tuned(auto_class: Any, folder: Path) -> Any:
    if not (folder / BASE).is_dir():
        return load_weights(auto_class, str(folder))
    if not (folder / "adapter_model.safetensors").is_file():  # peft would try a pickle.
        raise InputError(f"{folder} has no adapter_model.safetensors; restore it.")
    return peft.PeftModel.from_pretrained(load_weights(auto_class, str(folder / BASE)), folder)


def merged(network: Any) -> Any:
    for name, layer in list(network.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            network.set_submodule(name, layer.get_base_layer())
        elif isinstance(layer, ScaledLinear):
            network.set_submodule(name, layer.merged())
    return network


def _set_dropout(network: Any, rate: float) -> None:
    """A rate that is set in the config would be saved with the model, and outlast this run."""
    # Only Falcon reads its rates from the config at every step.
    configs = [network.config] if network.config.model_type == "falcon" else []
    for owner in [*network.modules(), *configs]:
        if isinstance(owner, nn.Dropout):
            owner.p = rate
        if isinstance(
            getattr(owner, "out_drop", None), nn.Identity
        ):  # ModernBERT's, at a rate of 0
            owner.out_drop = nn.Dropout(rate).train(owner.training)
        # Llama, T5 and BART store a rate and call F.dropout themselves.
        for name, old in vars(owner).items():
            if name.endswith(DROPOUT_RATES) and type(old) in (int, float):
                setattr(owner, name, rate)
            elif name == "layerdrop":  # It skips whole layers, so it is never raised.
                owner.layerdrop = min(old, rate)


def _add_lora(network: Any, settings: TrainingConfig) -> None:
    lora = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=_lora_targets(network.config, settings),
        fan_in_fan_out=network.config.model_type == "gpt2",
    )
    try:
        peft.inject_adapter_in_model(lora, network)
    except ValueError as error:
        raise InputError(f"lora-modules must name layers of the model. ({error})") from error
    del network.peft_config
    for layer in network.modules():
        if isinstance(layer, LoraLayer):
            layer.lora_A.requires_grad_(not settings.lora_frozen_a)


def _lora_targets(config: Any, settings: TrainingConfig) -> list[str] | None:
    """Default to the query and value projections."""
    known = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    if named := settings.lora_modules or known.get(config.model_type):
        return named
    layers = without_weights(copy.deepcopy(config)).named_modules()
    names = {name.rpartition(".")[2] for name, layer in layers if isinstance(layer, nn.Linear)}
    return next((list(own) for own in QUERY_AND_VALUE if names.issuperset(own)), None)
