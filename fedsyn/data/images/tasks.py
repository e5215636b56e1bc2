"""Loading an image task from [data]."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from fedsyn.config.schema import DataConfig
from fedsyn.data.examples import VALIDATION, Examples, Task
from fedsyn.data.folders import holds_images
from fedsyn.data.images.builtin import BUILTIN_IMAGES
from fedsyn.data.images.pixels import Decoder, ImageFormat, Images
from fedsyn.data.images.sources import Source, from_builtin, from_folders, from_function
from fedsyn.data.labels import MAX_CLASSES
from fedsyn.utils.errors import InputError, listing
from fedsyn.utils.plugins import is_plugin

INSPECTED = 32  # this many test images decide the channels and the size
MIN_SIZE, LARGEST_DEFAULT = 8, 224


def has_images(data: DataConfig) -> bool:
    if data.train:
        return holds_images(data.train)
    return data.name in BUILTIN_IMAGES or is_plugin(data.name or "")


def read_image_task(data: DataConfig, by_content: bool = False) -> Task:
    """Read every row and the given test sets, without splitting or subsampling.

    With `by_content`, an image is named by its own hash, so that no other image affects its name.
    """
    builtin = None if data.train else BUILTIN_IMAGES.get(data.name or "")

    def source(folder: Path | None, split: str) -> Source:
        if folder:
            return from_folders(folder)
        return from_builtin(builtin, split) if builtin else from_function(str(data.name), split)

    train, tests = source(data.train, "train"), {}
    if data.test or not data.train:
        tests[""] = source(data.test, builtin.test_split if builtin else "test")
    if data.validation and data.score_on == "validation":
        tests[VALIDATION] = from_folders(data.validation)
    names = data.labels or train.classes
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(f"{train.name} has {len(names)} class(es); 2 to {MAX_CLASSES} are needed.")
    if builtin or not (data.channels and data.image_size):
        format = builtin.format if builtin else _format_of(tests.get("", train))
        if data.channels and data.channels != format.channels:
            format = ImageFormat(data.channels, format.size, kept=format.kept)
        format = replace(format, size=data.image_size or format.size)
    else:
        format = ImageFormat(data.channels, data.image_size)

    def examples(source: Source) -> Examples:
        ids = {name: number for number, name in enumerate(names)}
        if unknown := sorted(set(source.labels) - ids.keys()):
            raise InputError(
                f"{source.name} has the class {unknown[0]!r}, which is not among the task's "
                f"({listing(names)}). Rename it, or list every class in data.labels."
            )
        rows = np.arange(len(source.labels))
        images = Images(Decoder(source.image, len(rows), format, data.workers), rows)
        labels = np.array([ids[label] for label in source.labels], dtype=np.int64)
        name = source.name_by_content if by_content else lambda row: f"{source.digest}/{row}"
        return Examples([(name(row),) for row in rows.tolist()], labels, images=images)

    notes = [note for source in (train, *tests.values()) for note in source.notes]
    held_out = {suffix: examples(source) for suffix, source in tests.items()}
    name = builtin.name if builtin else None
    return Task(name, ["image"], list(names), examples(train), held_out, notes)


def _format_of(source: Source) -> ImageFormat:
    step = max(1, len(source.labels) // INSPECTED)
    try:
        images = [source.image(row) for row in range(0, len(source.labels), step)]
    except OSError as error:
        raise InputError(str(error)) from None
    if not images:
        raise InputError(f"{source.name} has no images.")
    is_grey = all(p.mode != "P" and Image.getmodebase(p.mode) == "L" for p in images)
    side = int(np.median([min(image.size) for image in images]))
    return ImageFormat(1 if is_grey else 3, min(max(side, MIN_SIZE), LARGEST_DEFAULT))
