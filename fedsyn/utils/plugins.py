"""Finding a user's own class or function by `package.module:name`."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from fedsyn.utils.errors import InputError, cause_of


def is_plugin(name: str) -> bool:
    module, _, attribute = name.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), attribute))


def load_plugin(name: str, what: str) -> Any:
    module, _, attribute = name.partition(":")
    if Path(f"{module}.py").is_file() and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot load the {what} {name!r} ({cause_of(error)}). Install its package, or put "
            "its file in the working directory or on PYTHONPATH."
        ) from error
