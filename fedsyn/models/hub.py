"""Opening models from the Hugging Face hub or a folder: safetensors only, and no remote code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
)

from fedsyn.utils.errors import InputError, Unavailable, listing

# A new classification head is expected, and its warning would bury the progress lines.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# Otherwise a repository without safetensors goes to a service that opens a pull request.
os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"

_FETCHED: set[tuple[Any, str, str | None]] = set()
_FILES: dict[tuple[str, str], Path | None] = {}


def load_model_config(name: str) -> Any:
    return _open(transformers.AutoConfig, name)


def without_weights(config: Any) -> Any:
    """Build the base model on the meta device, to look at its layers."""
    if type(config) not in transformers.MODEL_MAPPING:
        raise InputError(
            f"transformers has no base model for a {config.model_type}; choose another."
        )
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config)


def load_generation_config(name: str) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(name)
    except OSError:
        return transformers.GenerationConfig.from_model_config(load_model_config(name))


def load_tokenizer(name: str) -> Any:
    tokenizer = _open(transformers.AutoTokenizer, name)
    # Without its files, transformers builds an empty tokenizer that reads every word as unknown.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"The model {name!r} has no tokenizer files; save its tokenizer beside it."
        )
    # Otherwise a text's positions, and so its logits, would depend on the others in its batch.
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    return tokenizer


def measuring_tokenizer(name: str) -> Any:
    """Return a tokenizer that all checks share, since a multilingual one takes seconds to load."""
    return _shared_tokenizer(name, version_of(name))


@lru_cache(maxsize=3)
def _shared_tokenizer(name: str, version: str) -> Any:
    return load_tokenizer(name)


def check_weights(name: str) -> None:
    with _explaining(name):
        files = ("model.safetensors", "model.safetensors.index.json")
        is_cached = revision_of(name) and isinstance(try_to_load_from_cache(name, files[0]), str)
        if not (is_cached or any(transformers.utils.has_file(name, file) for file in files)):
            raise OSError("It has no model.safetensors.")


def load_weights(auto_class: Any, name: str, **options: Any) -> Any:
    """Only a pooler, and a classifier's head, may be absent from the files and start at random.

    The model's `random_weights` names them.
    """
    model, report = _open(
        auto_class, name, use_safetensors=True, output_loading_info=True, **options
    )
    absent = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    is_classifier = auto_class is transformers.AutoModelForSequenceClassification
    body = f"{model.base_model_prefix}." if is_classifier else ""
    if needed := sorted(key for key in absent if key.startswith(body) and "pooler" not in key):
        raise InputError(
            f"The weights of {name!r} do not fit a {type(model).__name__}: "
            f"{listing(needed, most=3)} would be random. Name a model of that kind, or save it "
            "again with save_pretrained."
        )
    model.random_weights = absent
    return model


def find_file(name: str, file: str) -> Path | None:
    """Return one of the model's files, downloading it if needed, or None if it has no such file."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    if (name, file) not in _FILES:
        with _explaining(name):
            try:
                _FILES[name, file] = Path(hf_hub_download(name, file))
            except EntryNotFoundError as error:
                # Offline, only the cache can tell a file that is absent from one not yet fetched.
                if not (_has_status(error, 404) or try_to_load_from_cache(name, file)):
                    raise
                _FILES[name, file] = None
    return _FILES[name, file]


def revision_of(name: str) -> str | None:
    """Return the hub commit of a cached model, or None for a folder."""
    if Path(name).is_dir():
        return None
    try:
        cached = try_to_load_from_cache(name, "config.json")
    except ValueError:  # A server's name for a model, such as "llama3:8b", is no hub name.
        return None
    return Path(cached).parent.name if isinstance(cached, str) else None


def version_of(name: str) -> str:
    """Return a string that changes whenever the model does."""
    if not Path(name).is_dir():
        return f"{name}@{revision_of(name)}"
    files = sorted(file for file in Path(name).iterdir() if file.is_file())
    return str([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def _open(auto_class: Any, name: str, **options: Any) -> Any:
    """Ask the hub about each part only once per process, since even a cached one takes seconds."""
    part = auto_class, name, revision_of(name)
    with _explaining(name):
        opened = auto_class.from_pretrained(
            name, trust_remote_code=False, local_files_only=part in _FETCHED, **options
        )
    _FETCHED.add((auto_class, name, revision_of(name)))
    return opened


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        causes = list(_causes(error))
        access = (
            f"ask for access at https://huggingface.co/{name}, then run `hf auth login` or set "
            "HF_TOKEN"
        )
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            raise Unavailable(f"The model {name!r} is gated: {access}.") from error
        if _has_status(error, 403):
            raise Unavailable(
                f"Cannot open the model {name!r}: the hub denies access. Check its name; if it is "
                f"gated, {access}."
            ) from error
        if any(isinstance(cause, LocalEntryNotFoundError) for cause in causes):
            raise Unavailable(
                f"Cannot open the model {name!r}: the hub is out of reach, and it is not in the "
                f"cache. Download it elsewhere and name its folder; if it is gated, {access}."
            ) from error
        raise InputError(
            f"Cannot open the model {name!r}. Give a name on the Hugging Face hub, or a folder "
            "with config.json, a tokenizer and safetensors weights; for a private one, run "
            f"`hf auth login` or set HF_TOKEN. ({str(error).splitlines()[0]})"
        ) from error


def _has_status(error: BaseException, status: int) -> bool:
    return any(
        isinstance(cause, HfHubHTTPError) and cause.response.status_code == status
        for cause in _causes(error)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
