"""Atomic writes, file locks and versioned JSON records."""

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
    remove(draft)  # A killed process may have left one.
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
    """Write a file atomically, and flush it so that it survives a power cut."""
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
    """Remove our drafts and safetensors' temporary files, which a killed process leaves."""
    for draft in [*folder.glob(".*.draft"), *folder.glob(".tmp??????")]:
        remove(draft)


@contextmanager
def locked(file: Path, refusal: str | None = None) -> Iterator[None]:
    """Lock the file. If it is already locked, raise `refusal` or, without one, wait."""
    with file.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (fcntl.LOCK_NB if refusal else 0))
        except BlockingIOError:
            raise InputError(refusal) from None
        yield


def last_written(path: Path) -> int | None:
    """Return the latest modification time of a file, or of anything in a folder."""
    entries = [path, *path.rglob("*")] if path.exists() else []
    return max((entry.stat().st_mtime_ns for entry in entries), default=None)


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    text = json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False)
    write_text(path, text + "\n")


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


@contextmanager
def open_versioned(
    path: Path, newest: int, damaged: Exception, newer: Exception
) -> Iterator[dict[str, Any]]:
    """Yield a JSON record with a `format`. A failure to parse it in the block raises `damaged`."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["format"] > newest:
            raise newer
        yield content
    except (OSError, ValueError, KeyError, TypeError):
        raise damaged from None


def read_versioned(path: Path, newest: int, what: str) -> dict[str, Any]:
    """Read a record that marks its folder as `what`, such as "a run folder"."""
    damaged = InputError(f"{path.parent} is not {what}: it has no readable {path.name}.")
    newer = InputError(f"{path.parent} was written by a newer fedsyn; upgrade to open it.")
    with open_versioned(path, newest, damaged, newer) as content:
        return content
