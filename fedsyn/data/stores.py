"""Where data sets are kept: in a local folder, or else on the hub."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from fedsyn.utils.errors import InputError, cause_of

DATA_FOLDER = "FEDSYN_DATA_DIR"
# The prefix keeps a mistyped file name off the network. It also counts after a resolved folder.
_HUB_NAME = re.compile(r"(?:^|/)hf:/*(?:datasets/)?([\w.-]+(?:/[\w.-]+)?(?::[\w.-]+)?)$")


def data_folder() -> Path | None:
    folder = os.environ.get(DATA_FOLDER)
    return Path(folder).absolute() if folder else None


def local_split(task: str, split: str) -> Path | None:
    if not (folder := data_folder()):
        return None
    if not folder.is_dir():
        raise InputError(f"{DATA_FOLDER} is '{folder}', which is not a folder; fix or unset it.")
    file = folder / task / f"{split}.parquet"
    return file if file.is_file() else None


def hub_split(task: str, split: str, repository: str, subset: str | None) -> Any:
    """Load a split from the Hugging Face hub as a memory-mapped Arrow table."""
    import datasets  # slow to import, and needed only here

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        return datasets.load_dataset(repository, subset, split=split).data.table
    except Exception as error:  # the hub's client and `datasets` share no base class
        raise InputError(
            f"Cannot load {task} from {repository} on the Hugging Face hub "
            f"({cause_of(error).splitlines()[0]}). Without internet, set {DATA_FOLDER} to a "
            f"folder with {task}/{split}.parquet."
        ) from error


def hub_name(path: Path) -> str | None:
    """Return the name in `hf:owner/name`, or in `hf:owner/name:subset`."""
    match = _HUB_NAME.search(path.as_posix())
    return match[1] if match else None


@cache
def hub_tables(name: str) -> dict[str, Any]:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    repository, _, subset = name.partition(":")
    try:
        return _tables(datasets.load_dataset(repository, subset or None))
    except Exception as error:
        raise InputError(
            f"Cannot load {name} from the Hugging Face hub ({cause_of(error).splitlines()[0]}). "
            "Write hf:owner/name or hf:owner/name:subset or, without internet, give a folder "
            "from `save_to_disk`."
        ) from error


def saved_tables(folder: Path) -> dict[str, Any]:
    import datasets

    try:
        return _tables(datasets.load_from_disk(str(folder)))
    except Exception as error:  # `datasets` passes on whatever its parsers raise
        raise InputError(
            f"{folder} is not a whole data set ({cause_of(error).splitlines()[0]}); save it again."
        ) from error


def _tables(loaded: Any) -> dict[str, Any]:
    """Return memory-mapped Arrow tables by split, each with its features in its schema."""
    splits = loaded if isinstance(loaded, dict) else {"": loaded}
    return {
        str(name): own.data.table.replace_schema_metadata(own.features.arrow_schema.metadata)
        for name, own in splits.items()
    }
