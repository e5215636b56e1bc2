"""Whether two runs are the same: which settings count, and digests of their inputs and code."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from fedsyn.config.schema import RUNTIME_ONLY_KEYS, Config, PartitionConfig
from fedsyn.config.tables import dotted
from fedsyn.data.federated import FederatedDataset
from fedsyn.data.tasks import load_task
from fedsyn.runs.checkpoint import Checkpoint
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.strategy import with_strategy_settings
from fedsyn.utils.files import last_written
from fedsyn.utils.plugins import is_plugin

ROOT, OWN_PACKAGES = Path(__file__).parents[2], ("fedsyn", "strategies", "server_app", "client_app")
DATA_FILES = ("data.train", "data.sites", "data.test", "data.validation", "data.public")
ROWS = "training rows (of a private file, its time of change)"  # a key in checkpoints


def relevant_settings(config: Config, unread: Iterable[str] = ()) -> Record:
    """Return the settings that can change a run's numbers, without the `unread` tables."""
    left_out = RUNTIME_ONLY_KEYS | dict.fromkeys(unread, True)
    table = config.model_dump(mode="json", by_alias=True, exclude=left_out)
    name = config.strategy.name
    return table | {"strategy": {"name": name, name: table["strategy"].get(name, {})}}


def changed_settings(folder: RunFolder, plan: Plan) -> list[str]:
    """Return the keys in which a stored run differs. A key that it lacks has its default."""
    from fedsyn.runs.defaults import settled  # it imports transformers, which is slow

    stored = settled(folder.read_config())
    if stored.strategy.name == plan.config.strategy.name:
        stored = with_strategy_settings(stored)
    before, now = _settings_read(stored, plan), _settings_read(plan.config, plan)
    return [key for key in before | now if before.get(key) != now.get(key)]


def differences(folder: RunFolder, plan: Plan, free: tuple[str, ...] = ()) -> list[str]:
    """Name the settings or inputs in which a stored run differs, but for keys that start so."""
    if changed := [key for key in changed_settings(folder, plan) if not key.startswith(free)]:
        return changed
    if folder.status() != "completed":
        saved = saved_inputs(folder)
        return [name for name, value in inputs_of(plan).items() if saved[name] != value]
    # A completed run has no checkpoint, and a private one keeps no digest of its rows.
    now = plan.task.train.fingerprint(), plan.task.test.fingerprint()
    digests = zip(("training rows", "test rows"), folder.read_digests(), now, strict=True)
    return [name for name, before, digest in digests if before not in (None, digest)]


def inputs_of(plan: Plan) -> Record:
    """Return what must not change between a run's attempts, besides its settings."""
    from fedsyn.models.hub import version_of  # transformers is slow to import

    tuned = [str(plan.tuned.weights)] if plan.tuned else []
    return {
        "kind of run (deployed or simulated)": plan.deployed,
        ROWS: rows_stamp(plan.config, plan.dataset),
        "clients.state-folder": str(plan.config.clients.state_folder),
        "test rows": plan.task.test.fingerprint(),
        "public texts": _digest(plan.public_texts),
        "models": [version_of(name) for name in plan.models + tuned],
    }


def saved_inputs(folder: RunFolder) -> Record:
    inputs = Checkpoint(folder.checkpoint).read("inputs")
    if isinstance(stamp := inputs[ROWS], list):  # in format 1, the exact sizes came first
        inputs[ROWS] = [time for time in stamp if not isinstance(time, list)]
    return inputs


def rows_stamp(config: Config, dataset: FederatedDataset) -> object:
    if not config.protects_own_rows:
        return dataset.fingerprint
    # A digest would let anyone who can guess the private file confirm the guess.
    return list(map(last_written, filter(None, [config.data.train, *(config.data.sites or ())])))


def experiment_digest(plan: Plan, cache: dict[str, list[str]]) -> str:
    """Digest all that decides a run's numbers but its seed. `cache` saves reading data again."""
    config, inputs = plan.config, inputs_of(plan)
    settings = _settings_read(config, plan)
    for key in ("seed", *DATA_FILES):  # files count by their rows, not by their paths
        del settings[key]
    if plan.uses_generator and config.generator.backend == "openai":
        settings["generator.url"] = config.generator.url  # a model's name means little without it
    if earlier := config.generator.from_run or config.membership.earlier_run:
        settings["earlier"] = last_written(earlier / "result.json")
    rows = _all_rows(config, cache)
    return _digest([settings, rows, inputs["public texts"], inputs["models"], code_digest(plan)])


def code_digest(plan: Plan) -> str:
    files = code_files(plan).items()
    return _digest({name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files})


def code_files(plan: Plan) -> dict[str, Path]:
    """Return fedsyn's source files and the plan's plug-ins, by names that hold on any machine."""
    own = (file for package in OWN_PACKAGES for file in (ROOT / package).rglob("[!.]*.py"))
    files = {file.relative_to(ROOT).as_posix(): file for file in own}
    classes = [*plan.strategy.__mro__, *getattr(plan.strategy, "flower_class", object).__mro__]
    plugins = filter(is_plugin, [*plan.classifiers, plan.config.data.name or ""])
    names = [kind.__module__ for kind in classes] + [name.partition(":")[0] for name in plugins]
    waiting = [(name, Path(str(getattr(sys.modules.get(name), "__file__", "")))) for name in names]
    while waiting:
        name, file = waiting.pop()
        package = name.partition(".")[0]
        is_new = name not in files and package not in (*OWN_PACKAGES, *sys.stdlib_module_names)
        if is_new and file.suffix == ".py" and file.is_file():
            files[name] = file
            with suppress(SyntaxError, ImportError):  # the run may never import this file
                waiting += _local_imports(name, file)
    return files


def _local_imports(name: str, file: Path) -> Iterator[tuple[str, Path]]:
    """Yield the files in a module's folder that its imports could name, lazy ones included."""
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    prefix, imported = f"{package}." if package else "", []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            imported += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    for module in imported:
        if module.startswith(prefix):
            path = file.parent.joinpath(*module.removeprefix(prefix).split("."))
            yield from ((module, path.with_suffix(".py")), (module, path / "__init__.py"))


def _settings_read(config: Config, plan: Plan) -> Record:
    spec = plan.strategy.spec
    is_read = {
        "partition": spec.uses_clients and not spec.is_centralized,
        "clients": spec.uses_clients,
        "generator": spec.uses_generator or spec.tunes_generator,
        "prompt": plan.generates,
    }
    return dict(dotted(relevant_settings(config, [key for key in is_read if not is_read[key]])))


def _all_rows(config: Config, cache: dict[str, list[str]]) -> list[Any]:
    """Digest the data before `data.limit` applies, since each seed draws other rows."""
    stamps = [(str(file), last_written(file)) for file in config.data.labelled_files]
    if config.protects_own_rows:  # as in rows_stamp
        return stamps
    source = (
        config.data.model_copy(update={"limit": None, "test_limit": None}),
        0,
        config.privacy.unit_column if config.privacy else None,
        PartitionConfig(column=config.partition.column, values=config.partition.values),
    )
    if (key := repr([source, stamps])) not in cache:
        task = load_task(*source)
        cache[key] = [rows.fingerprint() for rows in (task.train, *task.tests.values())]
    return cache[key]


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
