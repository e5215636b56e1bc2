"""Folders of text: a folder for each class, or the files and folders of several splits."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fedsyn.data import limits
from fedsyn.data.decoding import (
    UTF8,
    decoded_lines,
    encoding_of,
    is_wide,
    notes_on,
    opened,
    sample_of,
)
from fedsyn.data.table import Stream, Table
from fedsyn.utils.errors import InputError

TRAIN, VALIDATION, TEST = "train", "validation", "test"
IMAGE_SUFFIXES = {
    *(".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
LINE_SUFFIXES = {".csv", ".tsv", ".txt", ".ft", ".train", ".valid", ".dev", ".test"}
CONLL_SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio"}
TABLE_SUFFIXES = JSON_SUFFIXES | LINE_SUFFIXES | CONLL_SUFFIXES | {".xlsx", ".parquet"}
_TEXT_SUFFIXES = {"", ".txt", ".text", ".md", ".eml", ".rst"}
_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
_UNLABELLED = "unsup"  # IMDb keeps its unlabelled reviews beside the classes


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def split_named(name: str) -> str | None:
    """Find the split in a name such as `dev`, `reviews_test.csv` or `train-00000-of-00002`."""
    found = {_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def is_saved_dataset(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))


def holds_images(path: Path) -> bool:
    """Whether this is a folder of images, and not of texts. Its subfolders' first files tell."""
    if not os.path.isdir(path) or is_saved_dataset(path):  # noqa: PTH112
        return False
    images = texts = 0
    for file in _files(path):
        images += file.suffix.lower() in IMAGE_SUFFIXES
        texts += file.parent != path and (_is_text(file) or suffix_of(file) in TABLE_SUFFIXES)
        if images + texts == 1000:
            break
    return images > 0 and 2 * images >= texts  # each image may have a caption


def splits_in(folder: Path) -> dict[str, list[Path]]:
    """Return each split's files or its folder of classes, or nothing if none is for training."""
    found: dict[str, list[Path]] = defaultdict(list)
    for entry in _entries(folder):
        if (split := split_named(entry.name)) and entry.is_dir():
            inner = _entries(entry)
            shards = [own for own in inner if suffix_of(own) in TABLE_SUFFIXES - _TEXT_SUFFIXES]
            found[split] += [entry] if any(own.is_dir() for own in inner) else shards
        elif split and suffix_of(entry) in TABLE_SUFFIXES:
            found[split].append(entry)
    if not found.get(TRAIN):  # a copy of a hub repository keeps its files under data/
        return splits_in(folder / "data") if (folder / "data").is_dir() else {}
    for split, own in found.items():
        if len({re.sub(r"\d+|-[0-9a-f]{16}", "", path.name) for path in own}) > 1:
            raise InputError(
                f"{folder} has both {own[0].name} and {own[-1].name} for its {split} split. Name "
                "the files in data.train and data.test."
            )
    return {split: own for split, own in found.items() if own}


def read_classes(folder: Path, declared: str | None) -> Stream:
    """Read a row from each text file, whose label is the name of its folder under `folder`."""
    classes = [own for own in _entries(folder) if own.is_dir() and own.name != _UNLABELLED]
    found = [(file, own.name) for own in classes for file in _files(own)]
    if not (files := [(file, label) for file, label in found if _is_text(file)]):
        raise InputError(
            f"{folder} should hold a folder for each class, with its .txt files or images inside, "
            "or files such as train.csv and test.csv, or a data set from `save_to_disk`."
        )
    limits.check_shape(folder, len(files), 2)
    # Files are saved one by one, so those that are not Unicode may stand among those that are.
    others = (raw for file, _ in files if not (is_wide(raw := _bytes(file)) or _is_utf8(raw)))
    encoding = encoding_of(sample_of(others), declared)

    def rows() -> Iterator[tuple[int, list[str]]]:
        for number, (file, label) in enumerate(files, start=1):
            raw = _bytes(file)
            own = encoding_of(raw, None) if is_wide(raw) else UTF8 if _is_utf8(raw) else encoding
            yield number, ["".join(decoded_lines(io.BytesIO(raw), file, own)).strip(), label]

    notes = notes_on(f"Some files of {folder}", encoding, declared)
    if skipped := len(found) - len(files):
        notes.append(f"{folder}: skipped {skipped:,} file(s) that are not plain text.")
    if (folder / _UNLABELLED).is_dir():
        notes.append(f"{folder}: skipped {_UNLABELLED}/, whose texts are unlabelled.")
    table = Table(str(folder), ["text", "label"], [], [], notes=notes, encoding=encoding)
    return Stream(table, rows())


def _bytes(file: Path) -> bytes:
    with opened(file) as content:
        if file.stat().st_size > 4 * limits.MAX_CELL_CHARACTERS:
            raise limits.too_long(file, 1)
        return content.read()


def _is_utf8(raw: bytes) -> bool:
    return raw.decode(errors="replace").encode() == raw


def _is_text(file: Path) -> bool:
    return file.suffix.lower() in _TEXT_SUFFIXES or file.suffix[1:].isdigit()


def _entries(folder: Path) -> list[Path]:
    return sorted(own for own in folder.glob("[!.]*") if own.name != "__MACOSX")


def _files(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        yield from _files(entry) if entry.is_dir() else filter(Path.is_file, [entry])
