"""A digest of a pretrained model that is the same for a hub copy and for a folder copy."""

import hashlib
import json
from pathlib import Path
from typing import Any

from fedsyn.models.hub import find_file, load_tokenizer
from fedsyn.models.pipeline import ENCODER, MODULES, PROMPTS, WEIGHTS
from fedsyn.utils.errors import InputError, Unavailable
from fedsyn.utils.files import write_text

# These config keys tell where and how a model was saved, and not what it computes.
INCIDENTAL = ("_name_or_path", "transformers_version")
PROBE = "The Café's naïve co-op paid $1,234.50:\tÜber Straße, Привет, 東京!"


def digest_of(name: str, cache: Path | None = None) -> str:
    """Digest the weights, config and tokenizer. The folder `cache` saves reading weights again."""
    shards = set(_json(name, f"{WEIGHTS}.index.json").get("weight_map", {}).values())
    weights = (
        [_found(name, WEIGHTS)] if not shards else [find_file(name, s) for s in sorted(shards)]
    )
    if not all(weights):
        raise InputError(f"Cannot open the weights of {name!r}; download the whole model.")
    settings = ["config.json"]
    if modules := _json(name, MODULES):
        paths = [module["path"] for module in modules if module["path"]]
        settings += [MODULES, PROMPTS, ENCODER, *(f"{path}/config.json" for path in paths)]
        weights += [_found(name, f"{path}/{WEIGHTS}") for path in paths]
    parts = [
        [_file_digest(file, cache) for file in weights if file],
        [_json(name, file) for file in settings],
        _tokenization(name),
    ]
    return _digest(parts)


def _tokenization(name: str) -> list[Any]:
    """A tokenizer is compared once loaded, since it can be saved as different sets of files."""
    tokenizer = load_tokenizer(name)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    merges = backend and json.loads(backend.to_str())["model"].get("merges")
    return [tokenizer.get_vocab(), merges, tokenizer.encode(PROBE, PROBE)]


def _file_digest(file: Path, cache: Path | None) -> str:
    status = file.stat()
    stamp = [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    entry = cache and cache / _digest(stamp)
    if entry and entry.is_file() and (known := entry.read_text(encoding="utf-8")):
        return known
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    if entry:
        write_text(entry, digest)
    return digest


def _found(name: str, file: str) -> Path | None:
    try:
        return find_file(name, file)
    except Unavailable:  # Offline, a file that is not in the cache is not loaded either.
        return None


def _json(name: str, file: str) -> Any:
    content = json.loads(found.read_bytes()) if (found := _found(name, file)) else {}
    if isinstance(content, dict):
        return {key: value for key, value in content.items() if key not in INCIDENTAL}
    return content


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
