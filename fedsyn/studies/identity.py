"""What decides a run's numbers: its settings, data, models and strategy's source."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from fedsyn.config.schema import RUNTIME_ONLY_KEYS, Config, PartitionConfig
from fedsyn.data.tasks import load_task
from fedsyn.models.hub import version_of
from fedsyn.runs.folder import Record
from fedsyn.runs.plan import Plan
from fedsyn.strategy import Strategy
from fedsyn.utils.files import last_written
from fedsyn.utils.plugins import is_plugin

DATA_FILES = ("train", "sites", "test", "validation", "public")


class Identities:
    """Digests that are equal for plans that, given one seed, are the same experiment."""

    def __init__(self) -> None:
        self._tasks: dict[str, list[str]] = {}

    def of(self, plan: Plan) -> str:
        sources = map(Path.read_bytes, source_files(plan))
        parts: Record = {
            "settings": _settings(plan),
            "data": self._data(plan.config),
            "public": plan.public_texts,
            "models": [version_of(name) for name in plan.models],
            "source": hashlib.sha256(b"\0".join(sources)).hexdigest(),
        }
        if earlier := plan.config.generator.from_run:
            parts["earlier"] = last_written(earlier / "result.json")
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def _data(self, config: Config) -> list[Any]:
        data = config.data
        if config.protects_own_rows:
            # A hash would let anyone who can guess the private file confirm it.
            return [(str(file), last_written(file)) for file in data.labelled_files]
        # All rows, since other seeds draw others.
        whole = data.model_copy(update={"limit": None, "test_limit": None})
        unit_column = config.privacy.unit_column if config.privacy else None
        source = whole, 0, unit_column, _by_column(config)
        key = repr([source, *(last_written(file) for file in data.labelled_files)])
        if key not in self._tasks:
            task = load_task(*source)
            self._tasks[key] = [rows.fingerprint() for rows in (task.train, *task.tests.values())]
        return self._tasks[key]


def _by_column(config: Config) -> PartitionConfig:
    return PartitionConfig(column=config.partition.column, values=config.partition.values)


def source_files(plan: Plan) -> list[Path]:
    """Of its strategy, its bases and other plug-ins, and those beside them that they may import."""
    strategy, named = plan.strategy, [*plan.classifiers, plan.config.data.name or ""]
    classes = [*strategy.__mro__, *getattr(strategy, "flower_class", object).__mro__]
    names = [c.__module__ for c in classes if c not in Strategy.__mro__]
    names += [name.partition(":")[0] for name in named if is_plugin(name)]
    modules = (sys.modules.get(name) for name in names)
    waiting = [(m.__name__, Path(str(getattr(m, "__file__", None)))) for m in modules if m]
    files: dict[str, Path] = {}
    while waiting:
        name, file = waiting.pop()
        if name not in files and file.suffix == ".py" and file.is_file():
            files[name] = file
            waiting += _neighbours(name, file)
    return [files[name] for name in sorted(files)]


def _settings(plan: Plan) -> Record:
    """Those that the strategy reads. Defaults are left out, so that new keys change nothing."""
    strategy = plan.strategy
    unused = {
        "partition": strategy.spec.is_centralized or not strategy.spec.uses_clients,
        "clients": not strategy.spec.uses_clients,
        "generator": not (strategy.spec.uses_generator or strategy.spec.tunes_generator),
        "prompt": not plan.uses_generator,
        "seed": True,
        "strategy": True,
    }
    data = {*RUNTIME_ONLY_KEYS["data"], *DATA_FILES}  # files count by their rows, not their paths
    left_out = RUNTIME_ONLY_KEYS | {"data": data} | {key: True for key in unused if unused[key]}
    tables = plan.config.model_dump(mode="json", exclude=left_out, exclude_defaults=True)
    if plan.uses_generator and plan.config.generator.backend == "openai":
        tables["url"] = plan.config.generator.url  # a model's name means little without it
    own = plan.settings.model_dump(mode="json", exclude_defaults=True)
    return {key: value for key, value in tables.items() if value} | {plan.config.strategy.name: own}


def _neighbours(name: str, file: Path) -> Iterator[tuple[str, Path]]:
    """Where its imports would be, if they lie in its folder. Some may not have happened yet."""
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    prefix, imported = f"{package}." if package else "", []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            imported += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    for module in imported:
        # The library itself lies beside a plug-in that is run from a checkout.
        if module.startswith(prefix) and module.partition(".")[0] != "fedsyn":
            path = file.parent.joinpath(*module.removeprefix(prefix).split("."))
            yield from ((module, path.with_suffix(".py")), (module, path / "__init__.py"))
