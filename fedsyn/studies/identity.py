"""What decides a run's numbers: its settings, data, models and strategy's source."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from fedsyn.config.schema import LOGISTICS, Config
from fedsyn.data.tasks import load_task
from fedsyn.models.hub import version_of
from fedsyn.runs.folder import Record
from fedsyn.runs.plan import Plan
from fedsyn.strategy import Strategy

DATA_FILES = {"train", "test", "validation", "public"}


class Identities:
    """Digests that are equal for plans that, given one seed, are the same experiment."""

    def __init__(self) -> None:
        self._tasks: dict[str, list[str]] = {}

    def of(self, plan: Plan) -> str:
        parts = {
            "settings": _settings(plan),
            "data": self._data(plan.config),
            "public": plan.public_texts,
            "models": [version_of(name) for name in plan.models],
            "source": source_digest(plan.strategy),
        }
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def _data(self, config: Config) -> list[Any]:
        data = config.data
        if config.guarantee and data.train:
            # A hash would let anyone who can guess the private file confirm it.
            return [(str(file), file.stat().st_mtime_ns) for file in data.labelled_files]
        # All rows, since other seeds draw others.
        whole = data.model_copy(update={"limit": None, "test_limit": None})
        source = whole, 0, config.privacy.unit_column if config.privacy else None
        if repr(source) not in self._tasks:
            task = load_task(*source)
            sets = task.train, *task.tests.values()
            self._tasks[repr(source)] = [examples.fingerprint() for examples in sets]
        return self._tasks[repr(source)]


def source_digest(strategy: type[Strategy]) -> str:
    """Of the files that define it and its bases, and those beside them that they import."""
    classes = [*strategy.__mro__, *getattr(strategy, "flower_class", object).__mro__]
    waiting = [sys.modules[c.__module__] for c in classes if c not in Strategy.__mro__]
    sources: dict[str, bytes] = {}
    while waiting:
        module = waiting.pop()
        file = _file_of(module)
        if file and module.__name__ not in sources:
            sources[module.__name__] = file.read_bytes()
            waiting += [
                imported
                for imported in _imports(module, sources[module.__name__])
                if (other := _file_of(imported)) and _are_neighbours(file, other)
            ]
    return hashlib.sha256(b"\0".join(sources[name] for name in sorted(sources))).hexdigest()


def _settings(plan: Plan) -> Record:
    """Those that the strategy reads. Defaults are left out, so that new keys change nothing."""
    strategy = plan.strategy
    unused = {
        "partition": strategy.pools_rows or not strategy.uses_clients,
        "clients": not strategy.uses_clients,
        "generator": not strategy.uses_generator,
        "prompt": not plan.uses_generator,
        "seed": True,
        "strategy": True,
    }
    left_out = LOGISTICS | {"data": DATA_FILES} | {key: True for key in unused if unused[key]}
    tables = plan.config.model_dump(mode="json", exclude=left_out, exclude_defaults=True)
    own = plan.settings.model_dump(mode="json", exclude_defaults=True)
    return {key: value for key, value in tables.items() if value} | {plan.config.strategy.name: own}


def _file_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file) if file and file.endswith(".py") else None


def _are_neighbours(file: Path, other: Path) -> bool:
    return other.parent == file.parent or (
        (file.parent / "__init__.py").is_file() and other.is_relative_to(file.parent)
    )


def _imports(module: ModuleType, source: bytes) -> Iterator[ModuleType]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.__package__)
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return (sys.modules[name] for name in names if name in sys.modules)
