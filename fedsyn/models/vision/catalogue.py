"""Image networks by name, or by a user's `module:function`."""

import re
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsyn.data.images.pixels import ImageFormat
from fedsyn.models.vision import small
from fedsyn.models.vision.normalizer_free import nf_resnet50
from fedsyn.models.vision.residual import densenet3, group_norm, resnet20, resnet50, wide_resnet
from fedsyn.utils.errors import InputError, cause_of, suggest
from fedsyn.utils.plugins import is_plugin, load_plugin

Builder = Callable[[int, int, int], nn.Module]  # It takes channels, size and classes.

NETWORKS: dict[str, Builder] = {
    "linear": small.linear,
    "logistic": small.logistic,
    "mlp": small.mlp,
    "lenet": small.lenet,
    "grey-cnn": small.grey_cnn,
    "cifar-cnn": small.cifar_cnn,
    "resnet20": lambda c, _, n: resnet20(c, n, [16, 32, 64, 128, 256], [5, 5, 5, 2, 2]),
    "resnet20-small": lambda c, _, n: resnet20(c, n, [16, 32, 64], [4, 4, 3]),
    "resnet20-medium": lambda c, _, n: resnet20(c, n, [32, 64, 128], [6, 6, 5], stem_groups=8),
    "resnet50": resnet50,
    "nf-resnet50": nf_resnet50,
}
WIDE = re.compile(r"wide-resnet-(\d{2,3})-([1-9]\d?)((?:\+(?:branch|shortcut|head))*)")
DENSE = re.compile(r"densenet3-(\d{2,3})")
EXAMPLES = ["wide-resnet-16-4", "densenet3-40"]


def build_network(
    name: str, format: ImageFormat, classes: int, replace_batch_norm: bool = False
) -> nn.Module:
    build, shape = _builder(name), (format.channels, format.size, format.size)
    try:
        network = build(format.channels, format.size, classes)
        if replace_batch_norm:
            for path, layer in list(network.named_modules()):
                if isinstance(layer, _BatchNorm):
                    network.set_submodule(path, group_norm(layer.num_features))
        with torch.no_grad():
            outputs = tuple(network.eval()(torch.zeros(2, *shape)).shape)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The model {name!r} cannot read images of {shape} ({cause_of(error).splitlines()[0]}"
            "). Change data.image-size or data.channels, or choose another."
        ) from error
    if outputs != (2, classes):
        raise InputError(f"The model {name!r} must give a logit for each of {classes} classes.")
    return network


def has_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(layer, _BatchNorm) for layer in network.modules())


def _builder(name: str) -> Builder:
    if wide := WIDE.fullmatch(name):
        depth, widening, places = int(wide[1]), int(wide[2]), wide[3].split("+")
        if depth % 6 != 4:
            raise InputError(f"The depth of {name!r} must be 6n + 4, such as 10, 16 or 22.")
        return lambda channels, _, classes: wide_resnet(channels, classes, depth, widening, places)
    if dense := DENSE.fullmatch(name):
        return lambda channels, _, classes: densenet3(channels, classes, int(dense[1]))
    if is_plugin(name):
        return load_plugin(name, "model")
    if name not in NETWORKS:
        raise InputError(
            f"The task has images, and {name!r} is not an image network. "
            f"{suggest(name, [*NETWORKS, *EXAMPLES])} Name your own as package.module:function."
        )
    return NETWORKS[name]
