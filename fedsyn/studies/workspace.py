"""Locking and checking the folder that a study writes to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedsyn.utils.errors import InputError
from fedsyn.utils.files import locked


@contextmanager
def alone_in(out: Path) -> Iterator[None]:
    """Lock the folder, or a second command would take a running job for an abandoned one."""
    with ExitStack() as stack:
        try:
            out.mkdir(parents=True, exist_ok=True)
            refusal = f"Another command is running in {out}; wait for it to end."
            stack.enter_context(locked(out / ".lock", refusal))
        except OSError as error:
            raise InputError(
                f"Cannot write to {out} ({error.strerror}); name another --out."
            ) from None
        yield


def check_is_ours(out: Path, record: str) -> None:
    """Refuse a folder with anything in it, unless `record` shows that we made it."""
    if out.is_dir() and not (out / record).is_file() and any(out.glob("[!.]*")):
        raise InputError(f"{out} is not empty and has no {record}; name a new folder.")
