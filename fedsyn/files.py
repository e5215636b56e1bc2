"""Files that a crash leaves with their old content or their new, never a part."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsyn.errors import InputError


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a draft path, for a file or a new folder, that becomes `path` on success."""
    draft = path.with_name(f".{path.name}.draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        draft.replace(path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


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
