"""Putting the weights of a saved model back into one that trains."""

from pathlib import Path

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from fedsyn.models.building import saved_classifier
from fedsyn.models.classifier import Classifier
from fedsyn.models.pretrained import unscale
from fedsyn.models.sentence_classifier import SentenceClassifier
from fedsyn.problems import Regression
from fedsyn.runtime.devices import Compute

CONTINUABLE_TUNINGS = ("full", "last-layer", "lora")


@torch.no_grad()
def continue_from(folder: Path, model: Classifier) -> None:
    """`model` must have the pretrained model and the fine-tuning method of the saved one."""
    saved = saved_classifier(folder, Compute.choose("cpu"))
    # A closed-form head is solved for anew, or has never changed.
    has_own_head = isinstance(saved, SentenceClassifier)
    if isinstance(model.problem, Regression) and not has_own_head:
        unscale(saved.output_layer, model.problem)
    network = saved.network
    tensors = dict(network.named_parameters()) | dict(network.named_buffers())
    for name, tensor in model.weights().items():
        if ".lora_" not in name and not (has_own_head and name.startswith("head.")):
            tensor.copy_(tensors[name.replace(".base_layer.", ".")])
    for name, layer in model.network.named_modules():
        if isinstance(layer, LoraLayer):
            _unmerge(layer, tensors[f"{name}.weight"])
    model.after_loading()


def _unmerge(layer: LoraLayer, merged: Tensor) -> None:
    """The merged weight differs from the pretrained one by B·A, whose rank is LoRA's."""
    (adapter,) = layer.scaling
    change = (merged - layer.get_base_layer().weight.cpu()) / layer.scaling[adapter]
    if adapter in layer.lora_embedding_A:  # There it is A that starts at zero, and B at random.
        a, b = layer.lora_embedding_B[adapter].T, layer.lora_embedding_A[adapter].T
    else:
        a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        change = change.T if layer.fan_in_fan_out else change
    if a.requires_grad and change.any():
        directions = torch.linalg.svd(change, full_matrices=False).Vh[: len(a)]
        a[: len(directions)] = directions.to(a.device) * a.norm(dim=1).mean()
    b.copy_(change @ torch.linalg.pinv(a.cpu()))
