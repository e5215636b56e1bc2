"""Files that a crash leaves with their old content or their new, never a part."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsyn.utils.errors import InputError


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a draft path, for a file or a folder, that becomes `path` on success."""
    draft = path.with_name(f".{path.name}.draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)  # one that a killed process left
    try:
        yield draft
        if draft.is_dir():
            # safetensors writes for the owner alone, whatever the umask says.
            for file in draft.rglob("*.safetensors"):
                file.chmod(draft.stat().st_mode & 0o666)
            remove(path)
        draft.replace(path)
    finally:
        remove(draft)


@contextmanager
def durably(path: Path) -> Iterator[Path]:
    """The same for a file that must outlast a power cut."""
    with atomically(path) as draft:
        yield draft
        flush(draft)
    flush(path.parent)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Those that a killed writer left: ours, and safetensors' own."""
    for draft in [*folder.glob(".*.draft"), *folder.glob(".tmp??????")]:
        remove(draft)


@contextmanager
def locked(file: Path, refusal: str | None = None) -> Iterator[None]:
    """Wait for the file's lock or, given a `refusal`, raise that. A lock dies with its process."""
    with file.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (fcntl.LOCK_NB if refusal else 0))
        except BlockingIOError:
            raise InputError(refusal) from None
        yield


def last_written(path: Path) -> int | None:
    """Of a file, or of anything in a folder."""
    entries = [path, *path.rglob("*")] if path.exists() else []
    return max((entry.stat().st_mtime_ns for entry in entries), default=None)


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    text = json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False)
    write_text(path, text + "\n")


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def read_versioned(path: Path, newest: int, what: str) -> dict[str, Any]:
    """A JSON record with a `format`. `what` is what its folder should be."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        is_newer = content["format"] > newest
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path.parent} is not {what}: it has no readable {path.name}.") from None
    if is_newer:
        raise InputError(f"{path.parent} was written by a newer fedsyn; upgrade to open it.")
    return content
