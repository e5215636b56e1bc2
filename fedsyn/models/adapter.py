"""A language model's LoRA adapter as a folder in peft's format, which vLLM reads too."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
import transformers
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file

from fedsyn.models.hub import load_tokenizer, load_weights, revision_of
from fedsyn.utils.errors import InputError
from fedsyn.utils.files import atomically

WEIGHTS = "adapter_model.safetensors"


def save_adapter(network: Any, base: str, folder: Path) -> None:
    """`base` names the pretrained model. A frozen A is saved like a trained one."""
    layers = {name: own for name, own in network.named_modules() if isinstance(own, LoraLayer)}
    tensors = {
        f"base_model.model.{name}.{matrix}.weight": getattr(layer, matrix)["default"].weight
        for name, layer in layers.items()
        for matrix in ("lora_A", "lora_B")
    }
    layer = next(iter(layers.values()))
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        revision=revision_of(base),
        r=layer.r["default"],
        lora_alpha=layer.lora_alpha["default"],
        target_modules=_targets(network, set(layers)),
        fan_in_fan_out=layer.fan_in_fan_out,
        inference_mode=True,
    )
    with atomically(folder) as draft:
        config.save_pretrained(str(draft))
        save_file(
            {key: own.detach().float().cpu() for key, own in tensors.items()}, draft / WEIGHTS
        )


def with_adapter(network: Any, folder: Path) -> Any:
    """Return the network with that adapter merged into its weights."""
    if not (folder / WEIGHTS).is_file():  # peft would try a pickle.
        raise InputError(f"{folder} has no {WEIGHTS}; restore it.")
    embeddings, output = network.get_input_embeddings(), network.get_output_embeddings()
    model = peft.PeftModel.from_pretrained(network, str(folder))
    adapted = {own.get_base_layer() for own in model.modules() if isinstance(own, LoraLayer)}
    if embeddings.weight is output.weight and adapted & {embeddings, output}:
        # Merging into one of two tied layers would change the other too.
        output.weight = copy.deepcopy(output.weight)
        network.config.tie_word_embeddings = False
    return model.merge_and_unload()


@contextmanager
def merged_copy(base: str, adapter: Path) -> Iterator[str]:
    """Yield a temporary folder with the whole model, which a server runs faster than LoRA."""
    with TemporaryDirectory(prefix="fedsyn-") as folder:
        network = load_weights(transformers.AutoModelForCausalLM, base, dtype="auto")
        with_adapter(network, adapter).save_pretrained(folder)
        del network
        load_tokenizer(base).save_pretrained(folder)
        yield folder


def _targets(network: Any, adapted: set[str]) -> list[str]:
    """Use short names such as `q_proj`, unless they would also match layers without LoRA."""
    short = {name.rpartition(".")[2] for name in adapted}
    matched = {name for name, _ in network.named_modules() if name.rpartition(".")[2] in short}
    return sorted(short if matched == adapted else adapted)
