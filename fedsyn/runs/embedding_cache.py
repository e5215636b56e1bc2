"""A client's embeddings, kept on its disk between the exchanges of a run.

The next exchange may reach another process, and embedding is nearly all of the work. An embedding
reveals its row, and a killed run leaves its files. So they are encrypted, with a key that comes
with each request and is never stored.
"""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from cryptography.fernet import Fernet, InvalidToken
from torch import Tensor

from fedsyn.utils.files import atomically


def new_key() -> str:
    return Fernet.generate_key().decode()


def scratch_of(run: str) -> Path:
    """A private simulation caches here, since even these files' sizes must not be published."""
    return Path(tempfile.gettempdir(), f"fedsyn-embeddings-{run}")


def kept_embeddings(file: Path, key: str, embed: Callable[[], Tensor]) -> Tensor:
    """Read the embeddings if the file was written under that key, or compute and store them."""
    cipher = Fernet(key)
    with suppress(OSError, InvalidToken):
        return safetensors.torch.load(cipher.decrypt(file.read_bytes()))["embeddings"]
    embeddings = embed()
    with suppress(OSError):  # they can be computed again
        file.parent.mkdir(mode=0o700, exist_ok=True)
        with atomically(file) as draft:
            draft.write_bytes(cipher.encrypt(safetensors.torch.save({"embeddings": embeddings})))
    return embeddings
