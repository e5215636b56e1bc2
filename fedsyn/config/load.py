"""Reading a config: find the file, follow `extends`, and apply the overrides."""

import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import tomli_w

from fedsyn.config.schema import Config, StrategyConfig
from fedsyn.config.tables import TomlTable, merge, spell, without
from fedsyn.config.validate import check_keys, validate
from fedsyn.utils.errors import InputError, suggest
from fedsyn.utils.files import write_text

_PACKAGE = Path(__file__).parents[1]
# The configs are inside the package in a wheel, and beside it in a checkout or a Flower bundle.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
PLACEMENTS = SHIPPED / "placements"
PER_STRATEGY, SWEEP = "per-strategy", "sweep"
MAX_EXTENDS, MAX_CONFIG_BYTES = 32, 4 * 2**20
_DEEP_KEY = re.compile(r"""^[ \t\[]*+(?:[\w"' -]++\.){100}""", re.MULTILINE)


def load_config(source: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read a TOML file or a shipped config by name, with `KEY=VALUE` overrides."""
    return config_of(load_table(source, overrides))


def load_table(source: str | Path, overrides: Iterable[str] = ()) -> TomlTable:
    """Read a config as a plain table, before [per-strategy] and the defaults are applied."""
    written = _read_with_bases(find_config(source, Path.cwd()), ())
    return overridden(written, override_tables(overrides))


def override_tables(overrides: Iterable[str]) -> list[TomlTable]:
    return [_resolve(_parse_override(override), Path.cwd()) for override in overrides]


def overridden(table: TomlTable, overrides: Sequence[TomlTable]) -> TomlTable:
    """Apply the overrides, which also win over the values in [per-strategy]."""
    for override in overrides:
        own = {name: without(t, override) for name, t in table.get(PER_STRATEGY, {}).items()}
        table = merge(table | ({PER_STRATEGY: own} if own else {}), override)
    return table


def config_of(table: TomlTable) -> Config:
    general = {key: value for key, value in table.items() if key not in (PER_STRATEGY, SWEEP)}
    strategy = validate(StrategyConfig, general.get("strategy", {}), "strategy.").name
    own = table.get(PER_STRATEGY, {}).get(strategy, {})
    return validate(Config, merge({"data": {}, **general}, own))


def load_folder(source: str, overrides: Sequence[str] = ()) -> dict[str, Config]:
    """Load every config in a folder, or in a shipped folder, keyed by file name."""
    for folder in (_within(Path.cwd(), source), SHIPPED / source):
        if os.path.isdir(folder) and (files := sorted(folder.glob("[!.]*.toml"))):
            return {file.stem: load_config(file, overrides) for file in files}
    shipped = sorted({name.rpartition("/")[0] for name in shipped_configs()} - {""})
    raise InputError(f"{source} is not a folder of TOML files. {suggest(source, shipped)}")


def extending(config: Config, earlier: str | Path) -> Config:
    membership = config.membership.model_copy(update={"earlier_run": _within(Path.cwd(), earlier)})
    return config.model_copy(update={"membership": membership})


def save_config(config: Config, path: Path) -> None:
    write_text(path, tomli_w.dumps(config.as_table()))


def shipped_configs() -> list[str]:
    files = (file for file in SHIPPED.rglob("*.toml") if file.parent != PLACEMENTS)
    return sorted(file.relative_to(SHIPPED).with_suffix("").as_posix() for file in files)


def find_config(source: str | Path, folder: Path) -> Path:
    for candidate in (_within(folder, source), SHIPPED / f"{source}.toml"):
        if os.path.isfile(candidate):
            return candidate.resolve()
    raise InputError(
        f"There is no config file {folder / source}, and no shipped config of that name. "
        + suggest(str(source), shipped_configs())
    )


def _resolve_per_strategy(tables: Any, folder: Path) -> TomlTable:
    if not (isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
        raise InputError(
            f"{PER_STRATEGY} holds a table for each strategy, as in [{PER_STRATEGY}.fedavg]."
        )
    builtin = import_module("strategies").BUILT_IN
    resolved = {name: _resolve(table, folder) for name, table in tables.items()}
    for name, table in resolved.items():
        if name not in builtin and ":" not in name:
            raise InputError(f"[{PER_STRATEGY}.{name}] names no strategy. {suggest(name, builtin)}")
        check_keys(Config, table, f"{PER_STRATEGY}.{name}.")
        if "seed" in table or "name" in table.get("strategy", {}):
            raise InputError(f"[{PER_STRATEGY}.{name}] cannot set seed or strategy.name.")
    return resolved


def _within(folder: Path, name: str | Path) -> Path:
    # Unlike pathlib's, the functions of os.path do not raise on an unknown ~user or a long name.
    return Path(os.path.realpath(folder / os.path.expanduser(name)))


def _read_with_bases(path: Path, extended_by: tuple[Path, ...]) -> TomlTable:
    if path in extended_by:
        raise InputError(
            f"{path} extends itself, by way of {extended_by[-1]}; remove one `extends`."
        )
    if len(extended_by) > MAX_EXTENDS:
        raise InputError(f"{extended_by[0]} extends over {MAX_EXTENDS} files deep; merge some.")
    table = _resolve(read_toml(path), path.parent)
    base = table.pop("extends", None)
    if base is None:
        return table
    if not isinstance(base, str):
        raise InputError(f"{path}: `extends` takes one config's name or path, in quotes.")
    inherited = _read_with_bases(find_config(base, path.parent), (*extended_by, path))
    return overridden(inherited, [table])


def _resolve(table: TomlTable, folder: Path) -> TomlTable:
    """Merge in the `placement` that a table names, and make its paths absolute."""
    if PER_STRATEGY in table:
        table[PER_STRATEGY] = _resolve_per_strategy(table[PER_STRATEGY], folder)
    if isinstance(table.get(SWEEP), dict) and isinstance(table[SWEEP].get("space"), dict):
        _anchor_paths(table[SWEEP]["space"], folder)
    name = table.pop("placement", None)
    if name is None:
        return _anchor_paths(table, folder)
    for candidate in (_within(folder, str(name)), PLACEMENTS / f"{name}.toml"):
        if os.path.isfile(candidate):
            placement = _anchor_paths(read_toml(candidate), candidate.parent)
            return merge(placement, _anchor_paths(table, folder))
    shipped = sorted(file.stem for file in PLACEMENTS.glob("*.toml"))
    raise InputError(f"There is no placement {name!r}. {suggest(str(name), shipped)}")


def read_toml(path: Path) -> TomlTable:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is too large for a config. For data, use `fedsyn init`.")
        raw = path.read_bytes()
        utf16 = raw.startswith((b"\xff\xfe", b"\xfe\xff"))
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
        if _DEEP_KEY.search(text):  # tomllib needs quadratic time and memory for these
            raise RecursionError
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} nests its lists or tables too deeply for a config.") from None
    except tomllib.TOMLDecodeError as error:
        hint = "" if path.suffix.lower() == ".toml" else " For a file of data, use `fedsyn init`."
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None


def _parse_override(override: str) -> TomlTable:
    key, equals, value = override.partition("=")
    if equals:
        # The second form makes a bare word a string.
        for line in (override, f"{key}={spell(value)}"):
            try:
                return tomllib.loads(line)
            except (tomllib.TOMLDecodeError, RecursionError):
                if value.startswith("[") and value.endswith("]"):
                    raise InputError(
                        f"The value of {override!r} is not valid TOML. Strings in a list need "
                        f'quotes that the shell leaves alone: \'{key}=["a", "b"]\'.'
                    ) from None
    raise InputError(f"The override {override!r} is not of the form KEY=VALUE, as in rounds=2.")


def _anchor_paths(table: TomlTable, folder: Path) -> TomlTable:
    """Make files and local model folders absolute, so that the config runs from anywhere."""

    def file(name: Any) -> Any:
        if isinstance(name, list):
            return [file(item) for item in name]
        is_local = isinstance(name, str) and not name.startswith("hf:")
        return str(_within(folder, name)) if is_local else name

    def model(entry: Any) -> Any:
        if isinstance(entry, list):
            return [model(item) for item in entry]
        if isinstance(entry, dict) and "name" in entry:
            return {**entry, "name": model(entry["name"])}
        is_folder = entry and isinstance(entry, str) and os.path.isdir(file(entry))
        return file(entry) if is_folder else entry

    def command(name: Any) -> Any:
        # Resolving symbolic links would take the command out of its virtual environment.
        is_path = isinstance(name, str) and os.sep in name
        return os.path.abspath(folder / os.path.expanduser(name)) if is_path else name

    for section, key, anchor in (
        *(("data", key, file) for key in ("train", "sites", "test", "validation", "public")),
        ("clients", "models", model),
        ("server", "model", model),
        ("evaluation", "embedder", model),
        ("generator", "model", model),
        ("generator", "executable", command),
        *(("generator", key, file) for key in ("adapter-folder", "cache", "from-run")),
        ("clients", "state-folder", file),
        ("membership", "earlier-run", file),
    ):
        if isinstance(table.get(section), dict) and key in table[section]:
            table[section][key] = anchor(table[section][key])
    strategies = table.get("strategy")
    for own in strategies.values() if isinstance(strategies, dict) else ():
        if isinstance(own, dict) and "embedder" in own:
            own["embedder"] = model(own["embedder"])
    return table
