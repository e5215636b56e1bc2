"""Labelled images from class folders, from Parquet, from the hub, or from a user's function."""

import hashlib
import io
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedsyn.data.folders import IMAGE_SUFFIXES
from fedsyn.data.images.builtin import BuiltinImages
from fedsyn.data.stores import hub_split, local_split
from fedsyn.utils.errors import InputError, listing
from fedsyn.utils.plugins import load_plugin

SAMPLED = 64  # a data set's digest hashes about this many images
NAMING_BYTES = 2**16


@dataclass(frozen=True)
class Source:
    name: str
    image: Callable[[int], Image.Image]
    labels: list[str]  # by row
    classes: list[str]
    digest: str  # changes when the images do
    notes: list[str] = field(default_factory=list)
    files: list[Path] | None = None

    def name_by_content(self, row: int) -> str:
        """Hash an image. The start of a file identifies it without the cost of decoding."""
        if self.files is None:
            return hashlib.sha256(self.image(row).tobytes()).hexdigest()
        with self.files[row].open("rb") as file:
            return hashlib.sha256(file.read(NAMING_BYTES)).hexdigest()


def image_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """List the images under a folder, and its other files. Hidden files are ignored."""
    images: list[Path] = []
    others: list[Path] = []
    for entry in sorted(folder.glob("[!.]*")):
        if entry.is_dir():
            inner = image_files(entry)
            images, others = images + inner[0], others + inner[1]
        else:
            (images if entry.suffix.lower() in IMAGE_SUFFIXES else others).append(entry)
    return images, others


def open_image(file: Path) -> Image.Image:
    try:
        with Image.open(file) as image:
            return image.copy()
    except (OSError, Image.DecompressionBombError) as error:
        # A private run would show an InputError, and with it the file's name.
        raise OSError(f"{file} is not a readable image ({error}); repair or remove it.") from None


def from_folders(folder: Path) -> Source:
    images, others = image_files(folder)
    if not images or any(file.parent == folder for file in images):
        raise InputError(
            f"{folder} should hold a folder for each class, with all its images "
            f"({listing(sorted(IMAGE_SUFFIXES), most=10)}) inside those."
        )
    labels = [file.relative_to(folder).parts[0] for file in images]
    stamps = [(str(f), (stat := f.stat()).st_size, stat.st_mtime_ns) for f in images]
    notes = [f"{folder}: skipped {len(others):,} file(s) that are not images."] if others else []

    def image(row: int) -> Image.Image:
        return open_image(images[row])

    classes = sorted(set(labels))
    return Source(str(folder), image, labels, classes, _digest(stamps), notes, images)


def from_builtin(task: BuiltinImages, split: str) -> Source:
    if file := local_split(task.name, split):
        import pyarrow.parquet

        try:
            return _from_arrow(str(file), pyarrow.parquet.read_table(file))
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"Cannot read {file} as Parquet: {error}") from None
    table = hub_split(task.name, split, task.repository, task.subset)
    return _from_arrow(f"{task.repository} {split}", table)


def from_function(name: str, split: str) -> Source:
    """`function(split)` gives a sequence of (image, label), as a PyTorch data set is."""
    rows = load_plugin(name, "data set")(split)
    targets = getattr(rows, "targets", None)
    given = [rows[row][1] for row in range(len(rows))] if targets is None else targets
    labels = [str(label.item() if hasattr(label, "item") else label) for label in given]
    if classes := [str(name) for name in getattr(rows, "classes", [])]:
        name_of = {str(number): name for number, name in enumerate(classes)}
        labels = [name_of.get(label, label) for label in labels]

    def image(row: int) -> Image.Image:
        return _as_image(rows[row][0], name)

    classes = classes or sorted(set(labels), key=lambda n: (len(n) * n.isdigit(), n))
    return Source(f"{name}({split!r})", image, labels, classes, _sampled(image, labels))


def _from_arrow(name: str, table: Any) -> Source:
    column = next((c for c in ("image", "img") if c in table.column_names), None)
    if column is None or "label" not in table.column_names:
        raise InputError(f"{name} needs the columns `image` and `label`, as on the hub.")
    stored = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    numbers, encoded = table["label"].to_pylist(), table[column]
    names = stored.get("info", {}).get("features", {}).get("label", {}).get("names")
    names = names or [str(number) for number in range(max(numbers, default=0) + 1)]
    if len(set(names)) < len(names):  # ImageNet has two classes named "crane"
        names = [f"{number} {name}" for number, name in enumerate(names)]
    if min(numbers, default=-1) < 0:
        raise InputError(f"{name} has no rows, or rows without a label; use a labelled split.")

    def image(row: int) -> Image.Image:
        return Image.open(io.BytesIO(encoded[row]["bytes"].as_py()))

    labels = [names[number] for number in numbers]
    return Source(name, image, labels, names, _sampled(image, labels))


def _as_image(given: Any, source: str) -> Image.Image:
    if isinstance(given, Image.Image):
        return given
    array = np.asarray(given)
    if array.dtype != np.uint8 or array.shape[2:] not in ((), (3,)) or array.ndim < 2:
        raise InputError(
            f"{source} must give PIL images, or uint8 arrays of [height, width] or "
            "[height, width, 3]. Leave out its transform: fedsyn scales and augments."
        )
    return Image.fromarray(array)


def _sampled(image: Callable[[int], Image.Image], labels: list[str]) -> str:
    rows = range(0, len(labels), max(1, len(labels) // SAMPLED))
    return _digest([labels, [hashlib.sha256(image(row).tobytes()).hexdigest() for row in rows]])


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
