"""The built-in image tasks."""

from dataclasses import dataclass

from fedsyn.data.images.pixels import ImageFormat

GREY = ImageFormat(1, 28)
CIFAR = ImageFormat(3, 32, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
IMAGENET = ImageFormat(3, 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), kept=224 / 256)


@dataclass(frozen=True)
class BuiltinImages:
    name: str
    repository: str
    format: ImageFormat
    classes: int = 10
    subset: str | None = None
    test_split: str = "test"


BUILTIN_IMAGES = {
    task.name: task
    for task in (
        BuiltinImages("mnist", "ylecun/mnist", GREY),
        BuiltinImages("fashion-mnist", "zalando-datasets/fashion_mnist", GREY),
        BuiltinImages("kmnist", "tanganke/kmnist", GREY),
        BuiltinImages("emnist", "tanganke/emnist_mnist", GREY),
        BuiltinImages("cifar10", "uoft-cs/cifar10", CIFAR),
        BuiltinImages("svhn", "ufldl-stanford/svhn", ImageFormat(3, 32), subset="cropped_digits"),
        BuiltinImages(
            "imagenet", "ILSVRC/imagenet-1k", IMAGENET, classes=1000, test_split="validation"
        ),
    )
}
