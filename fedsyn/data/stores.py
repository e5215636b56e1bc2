"""Where a built-in task's splits are kept: in a local folder, or else on the hub."""

import os
from pathlib import Path
from typing import Any

from fedsyn.utils.errors import InputError, cause_of

DATA_FOLDER = "FEDSYN_DATA_DIR"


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
